# SPDX-License-Identifier: MIT
"""Reads stored tensors, or slices of them, into tensors of any layout, dtype and device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ... import _lib
from ..._transfers import RANGE, Progress, Transfers
from .._empty import tensor_make
from .descriptors import OpenFile
from .tensors import (
    BUFFER_BYTES,
    halves,
    is_plain,
    is_reachable,
    pool_for,
    streams_wait,
    values_copy,
)

# Reading through a gap of this size costs less than another system call.
_GAP_BYTES = 256
# Bounds the memory that a batch's list takes.
_BATCH_RANGES = 1 << 18
# Bounds the descriptors in use, if the caller opens each file only when it comes to it.
_BATCH_FILES = 32


class Stored(NamedTuple):
    """A tensor in a file. `view` gives only its layout, in a storage that begins at `offset`."""

    file: OpenFile
    offset: int
    view: torch.Tensor


class _Runs(NamedTuple):
    """Describes a view as `number` runs, each a stretch of `length` elements in the file.

    There is one run for each index into the view's first `dims` dimensions. A run may include small
    gaps.
    """

    dims: int
    number: int
    length: int


def _runs_find(view: torch.Tensor) -> _Runs:
    if view.is_contiguous():
        return _Runs(0, 1, view.numel())
    dims, length = view.dim(), 1
    while dims:
        size, stride = view.size(dims - 1), view.stride(dims - 1)
        if size > 1 and (stride - length) * view.element_size() > _GAP_BYTES:
            break
        dims, length = dims - 1, length + (size - 1) * stride
    return _Runs(dims, math.prod(view.shape[:dims]), length)


def _ranges_make(stored: Stored, runs: _Runs, address: int) -> bytes:
    """An array of the loader's ranges, which put the runs side by side at `address`."""
    view, item = stored.view, stored.view.element_size()
    start, size = stored.offset + int(view.storage_offset()) * item, runs.length * item
    if runs.number == 1:
        return bytes(_lib.IoRange(stored.file.fd, start, size, address))
    offsets = np.array(start)
    for dim in range(runs.dims):
        offsets = np.add.outer(offsets, np.arange(view.size(dim)) * (view.stride(dim) * item))
    ranges = np.empty(runs.number, RANGE)
    ranges["fd"], ranges["offset"], ranges["size"] = stored.file.fd, offsets.ravel(), size
    ranges["data"] = address + size * np.arange(runs.number)
    return ranges.tobytes()


class _Reader:
    """Gathers ranges into batches, and runs one while the caller prepares the next."""

    def __init__(self, transfers: Transfers, flags: int) -> None:
        self._transfers = transfers
        self._flags = flags
        self._clear()

    def _clear(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._files: set[OpenFile] = set()
        self._ranges: list[bytes] = []
        self._count = 0

    def _start(self) -> None:
        self._transfers.wait()
        if self._ranges:
            # Even a new tensor's memory may be in use by kernels that are still queued.
            streams_wait(self._tensors)
            ranges = np.frombuffer(b"".join(self._ranges), RANGE)
            pool, keep = pool_for(self._tensors), (self._tensors, self._files)
            self._transfers.start(_lib.io_read, pool, ranges, self._flags, keep=keep)
            self._clear()

    def _add(self, memory: torch.Tensor, stored: Stored, runs: _Runs) -> None:
        self._tensors.append(memory)
        self._files.add(stored.file)
        self._ranges.append(_ranges_make(stored, runs, memory.data_ptr()))
        self._count += runs.number
        if self._count >= _BATCH_RANGES or len(self._files) >= _BATCH_FILES:
            self._start()

    def _read_through_buffer(self, tensor: torch.Tensor, stored: Stored, runs: _Runs) -> None:
        view = stored.view
        shape = (*view.shape[: runs.dims], runs.length)
        buffer = tensor_make(shape, view.dtype, tensor.device)
        self._add(buffer, stored, runs)
        self.finish()
        strides = (*buffer.stride()[:-1], *view.stride()[runs.dims :])
        values_copy(tensor, buffer.as_strided(view.shape, strides))
        streams_wait([tensor])

    def _read_through_host(self, tensor: torch.Tensor, stored: Stored) -> None:
        """Copies the tensor whole, because a lazy device cannot be filled through its slices."""
        whole = tensor_make(tensor.shape, tensor.dtype, "cpu")
        self.read(whole, stored)
        self.finish()
        values_copy(tensor, whole)

    def read(self, tensor: torch.Tensor, stored: Stored) -> None:
        view, runs = stored.view, _runs_find(stored.view)
        few, elements = runs.number <= _BATCH_RANGES, runs.number * runs.length
        if few and elements == view.numel() and tensor.dtype == view.dtype and is_plain(tensor):
            self._add(tensor, stored, runs)  # the runs are exactly the tensor's memory
        elif not is_reachable(tensor):
            self._read_through_host(tensor, stored)
        elif few and elements * max(view.element_size(), tensor.element_size()) <= BUFFER_BYTES:
            self._read_through_buffer(tensor, stored, runs)
        else:
            for half, view_half in zip(halves(tensor), halves(view), strict=True):
                self.read(half, stored._replace(view=view_half))

    def finish(self) -> None:
        self._start()
        self._transfers.wait()


def tensors_fill(
    pairs: Iterable[tuple[torch.Tensor, Stored]], flags: int, progress: Progress | None = None
) -> None:
    """Fills each tensor from the stored one of the same shape. They are complete on return."""
    with Transfers(progress) as transfers:
        reader = _Reader(transfers, flags)
        for tensor, stored in pairs:
            if tensor.numel() and not tensor.is_meta:
                reader.read(tensor, stored)
        reader.finish()


def tensor_read(stored: Stored, flags: int, device: torch.device) -> torch.Tensor:
    tensor = tensor_make(stored.view.shape, stored.view.dtype, device)
    tensors_fill([(tensor, stored)], flags)
    return tensor
