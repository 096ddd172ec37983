# SPDX-License-Identifier: MIT
"""Moves bytes between files and host or device memory with the library's loader."""

import contextlib
import ctypes
import math
import os
import stat
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from . import _lib
from ._array import empty
from ._pool import Pool, host_pool

_SIGNAL_CHECK_MS = 100

_Memory = TypeVar("_Memory")


class _OpenFile(Protocol):
    def fileno(self) -> int: ...


File = str | bytes | os.PathLike[str] | int | _OpenFile


@contextlib.contextmanager
def descriptor(file: File, flags: int) -> Iterator[int]:
    if isinstance(file, int):
        yield _lib.unsigned(file, "a descriptor", 31)
    elif isinstance(file, str | bytes | os.PathLike):
        # Without O_NONBLOCK, a FIFO would hang here instead of being refused.
        fd = os.open(file, flags | os.O_NONBLOCK, 0o666)
        try:
            os.set_blocking(fd, True)
            yield fd
        finally:
            os.close(fd)
    else:
        if hasattr(file, "flush"):
            file.flush()
        yield file.fileno()


def transfer(submit: Any, pool: Pool, ranges: Sequence[_lib.IoRange], flags: int = 0) -> None:
    """Runs one batch. However this ends, Ctrl-C included, nothing is left in flight."""
    options = _lib.IoOptions(ctypes.sizeof(_lib.IoOptions), None, flags)
    array = (_lib.IoRange * len(ranges))(*ranges)
    batch = ctypes.c_void_p()
    try:
        submit(pool._handle, array, len(array), options, batch)
        while not _lib.in_time(_lib.io_wait(batch, _SIGNAL_CHECK_MS)):
            pass
    finally:
        if batch:
            _lib.io_destroy(batch)


def _is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


@contextlib.contextmanager
def _extent(memory: Any, *, writing: bool) -> Iterator[tuple[int, int]]:
    """The address and size of an array, a tensor, a block or a buffer.

    They are valid only inside the block, since `array` may be all that holds the memory.
    """
    layout = getattr(memory, "__cuda_array_interface__", None)
    if layout is None:
        is_array = hasattr(memory, "__array_interface__") or hasattr(memory, "__array__")
        array = np.asarray(memory if is_array else memoryview(memory))
        if array.dtype.hasobject:
            raise ValueError("an array of Python objects cannot be read or written")
        # A view of a copy owns no data either, but the next one is somewhere else.
        copied = writing and is_array and array.size and not np.may_share_memory(array, memory)
        if copied or (array is not memory and array.flags.owndata):
            raise ValueError(f"a {type(memory).__name__} does not expose its own memory")
        layout = array.__array_interface__
    address, read_only = layout["data"]
    item_size = np.dtype(layout["typestr"]).itemsize
    if writing and read_only:
        raise ValueError("the destination is read-only")
    if not _is_contiguous(layout["shape"], layout.get("strides"), item_size):
        raise ValueError("the memory must be contiguous, in C order")
    yield address, math.prod(layout["shape"]) * item_size


def _bytes_after(fd: int, offset: int) -> int:
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("this is not a regular file, so its size is unknown")
    if offset > status.st_size:
        raise ValueError(f"offset {offset} is past the end of a file of {status.st_size} bytes")
    return status.st_size - offset


@overload
def read(
    file: File, *, offset: int = 0, size: int | None = None, pool: Pool | None = None
) -> NDArray[np.uint8]: ...
@overload
def read(
    file: File, out: _Memory, *, offset: int = 0, size: int | None = None, pool: Pool | None = None
) -> _Memory: ...
def read(
    file: File,
    out: Any = None,
    *,
    offset: int = 0,
    size: int | None = None,
    pool: Pool | None = None,
) -> Any:
    """Reads `size` bytes at `offset` into `out`, or into a new pinned array, and returns it.

    `size` defaults to all of `out`, or to the rest of the file. `out` is host or device memory
    that no queued work is using.
    """
    offset = _lib.unsigned(offset, "offset")
    pool = host_pool(pool)
    with descriptor(file, os.O_RDONLY) as fd:
        if out is None:
            wanted = _bytes_after(fd, offset) if size is None else _lib.unsigned(size, "size")
            out = empty(wanted, np.uint8, pool=pool)
        with _extent(out, writing=True) as (address, room):
            size = room if size is None else _lib.unsigned(size, "size")
            if size > room:
                raise ValueError(f"cannot read {size} bytes into a destination of {room}")
            transfer(_lib.io_read, pool, [_lib.IoRange(fd, offset, size, address)])
    return out


def write(
    file: File, data: Any, *, offset: int = 0, durable: bool = False, pool: Pool | None = None
) -> None:
    """Writes host or device memory at `offset`. A missing file is created; none is truncated."""
    offset = _lib.unsigned(offset, "offset")
    pool = host_pool(pool)
    with (
        _extent(data, writing=False) as (address, size),
        descriptor(file, os.O_WRONLY | os.O_CREAT) as fd,
    ):
        ranges = [_lib.IoRange(fd, offset, size, address)]
        transfer(_lib.io_write, pool, ranges, _lib.IO_DURABLE if durable else 0)
