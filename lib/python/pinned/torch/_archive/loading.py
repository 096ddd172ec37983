# SPDX-License-Identifier: MIT
"""Stands in for the zip reader of `torch.load`, and reads the storages with the loader.

The unpickler may use a storage as soon as it has asked for it, so each is complete by then. It asks
in the order of their keys. To keep the loader busy, the next ones are read ahead, on the guess that
they go to the same device.
"""

import collections
import contextlib
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _lib
from ..._transfers import RANGE, Transfers, read_flags
from .._checkpoint.tensors import pool_for, streams_wait
from .._empty import tensor_make
from .._fallback import stock_on_error
from .._private import ARCHIVE
from .._uncompiled import uncompiled
from . import layout, places, stock
from .places import Place

# The most that is held, on a guess, before the unpickler has asked for it.
_AHEAD_BYTES = 256 << 20
# PyTorch reads smaller storages. They are often on another device, as an optimizer's steps are.
_MIN_STORAGE_BYTES = 128 << 10
# A storage that was not read ahead gets a batch of its own if it has this size.
_MIN_BATCH_BYTES = 4 << 20

_CPU = torch.device("cpu")
_STORAGE_NAME = re.compile(rb"[^/]*/(data/(\d{1,20}))")
_GPU_NAME = re.compile(r"cuda(?::(0|[1-9]\d{0,2}))?")


def _device_choose(map_location: object, location: object) -> torch.device:
    """The GPU that PyTorch is sure to move the storage to. In any doubt, it gets it on the CPU."""
    if isinstance(map_location, dict):
        location = map_location.get(location, location)
    elif isinstance(map_location, str | torch.device):
        location = str(map_location)
    elif map_location is not None:
        return _CPU
    match = _GPU_NAME.fullmatch(location) if isinstance(location, str) else None
    if not (match and stock.restores_as_usual() and torch.cuda.is_available()):
        return _CPU
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    return torch.device("cuda", index) if index < torch.cuda.device_count() else _CPU


def _memory_make(size: int, device: torch.device) -> torch.Tensor:
    tensor = tensor_make([size], torch.uint8, device)
    if tensor.is_cpu:
        # NumPy's view also fixes the storage's size, as PyTorch's own reader does.
        places.huge_pages_advise(tensor.numpy().ctypes.data, size)
    return tensor


class _Reading(NamedTuple):
    tensor: torch.Tensor
    transfers: Transfers


class _Storages:
    """The large storages of an archive that PyTorch's reader has opened."""

    def __init__(self, place: Place, original: Any, stack: contextlib.ExitStack) -> None:
        self._place = place
        self._original = original
        self._stack = stack
        self._flags = read_flags(None, place.size)
        found = sorted(
            (int(match[2]), match[1].decode(), size, header)
            for name, (size, header) in layout.directory_read(place.read, place.size).items()
            if size >= _MIN_STORAGE_BYTES and (match := _STORAGE_NAME.fullmatch(name))
        )
        self.sizes = {name: size for _, name, size, _ in found}
        self._headers = {name: header for _, name, _, header in found}
        self._unread = collections.OrderedDict(self.sizes)
        self._ahead: dict[str, _Reading] = {}
        self._ahead_bytes = 0
        self._ahead_limit = _AHEAD_BYTES

    def _offset(self, name: str) -> int:
        offset = layout.data_find(self._place.read, self._headers[name])
        if offset + self.sizes[name] > self._place.size:
            raise ValueError("a record passes the end of the archive")
        if offset != self._original.get_record_offset(name):
            raise ValueError("PyTorch finds a record elsewhere")
        return self._place.start + offset

    def _start(self, names: Sequence[str], device: torch.device) -> dict[str, _Reading]:
        offsets = [self._offset(name) for name in names]
        tensors = [_memory_make(self.sizes[name], device) for name in names]
        ranges = [
            (self._place.fd, offset, tensor.nbytes, tensor.data_ptr())
            for offset, tensor in zip(offsets, tensors, strict=True)
        ]
        if device != _CPU:
            streams_wait(tensors)  # queued kernels may still be using the memory
        transfers = self._stack.enter_context(Transfers())
        pool, keep = pool_for(tensors), (tensors, self._place)
        transfers.start(_lib.io_read, pool, np.array(ranges, RANGE), self._flags, keep=keep)
        return {name: _Reading(t, transfers) for name, t in zip(names, tensors, strict=True)}

    def widen(self, gpu: torch.device) -> None:
        """Says that all storages go to `gpu`. One large batch is far faster than many small."""
        room = min(self._place.size, torch.cuda.get_device_properties(gpu).total_memory // 4)
        self._ahead_limit = max(self._ahead_limit, room)

    def _read_ahead(self, device: torch.device) -> None:
        """Once half is used up, fills up again in one batch."""
        if self._ahead_bytes > self._ahead_limit // 2:
            return
        names = []
        for name, size in self._unread.items():
            if self._ahead_bytes + size > self._ahead_limit:
                break
            names.append(name)
            self._ahead_bytes += size
        for name in names:
            del self._unread[name]
        if names:
            self._ahead.update(self._start(names, device))

    def read(self, name: str, device: torch.device) -> torch.Tensor | None:
        """The storage's bytes, or None if PyTorch would read them sooner."""
        self._read_ahead(device)
        self._unread.pop(name, None)
        if reading := self._ahead.pop(name, None):
            self._ahead_bytes -= self.sizes[name]
            self._read_ahead(device)
            reading.transfers.wait()
            if reading.tensor.device == device:
                return reading.tensor
        if self.sizes[name] < _MIN_BATCH_BYTES:
            return None
        reading = self._start([name], device)[name]
        self._read_ahead(device)
        reading.transfers.wait()
        return reading.tensor


@uncompiled
class Reader:
    """PyTorch's own reader checks the archive, and serves every call that we do not."""

    def __init__(self, file: Any, map_location: object, weights_only: bool) -> None:
        self._file = file
        self._map_location = map_location
        self._weights_only = weights_only
        self._position = file.tell()
        self._opener = ARCHIVE.reader_open(file)
        self._storages: _Storages | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Any:
        self._original = self._opener.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stop()
        self._opener.__exit__(*failure)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def _storages_find(self) -> _Storages:
        if torch.utils.data.get_worker_info():
            raise ValueError("a DataLoader's workers keep the cores busy already")
        place = places.source_find(self._file, self._position)
        if not places.is_worthwhile(place.size, len(self._original.get_all_records())):
            raise ValueError("the archive or its records are small")
        order = self._original.has_record("byteorder") and self._original.get_record("byteorder")
        if order != sys.byteorder.encode() and (order or not stock.assumes_native_order()):
            raise ValueError("the bytes will be swapped")
        storages = _Storages(place, self._original, self._stack)
        # Any other load runs the program's code, which may need the GPU's memory meanwhile.
        if self._weights_only and isinstance(self._map_location, str | torch.device):
            device = _device_choose(self._map_location, None)
            if device != _CPU:
                storages.widen(device)
        return storages

    def _stop(self) -> None:
        """Drops what was read ahead, and leaves all later records to PyTorch."""
        self._stack.close()
        self._storages = None
        vars(self)["get_storage_from_record"] = self._original.get_storage_from_record

    def _storage_read(self, name: str, size: int, location: object) -> torch.Tensor | None:
        with stock_on_error():
            self._storages = self._storages or self._storages_find()
            if self._storages.sizes.get(name) == size:
                return self._storages.read(name, _device_choose(self._map_location, location))
        self._stop()
        return None

    def get_storage_from_record(self, name: str, size: int, kind: type) -> Any:
        if size >= _MIN_STORAGE_BYTES:
            found = self._storage_read(name, size, stock.location_wanted(sys._getframe(1)))
            if found is not None:
                return found
        return self._original.get_storage_from_record(name, size, kind)
