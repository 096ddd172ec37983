# SPDX-License-Identifier: MIT
"""Pinned memory that several processes map."""

import contextlib
import ctypes
import errno
import math
import os
from multiprocessing import context, reduction
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _lib
from ._array import Shape, layout_check
from ._pool import Pool, bytes_interface, host_pool

_in_graphs: list[tuple[int, Pool | None]] = []


class SharedRegion:
    """At least `size` zeroed bytes that other processes can map.

    Send it through `multiprocessing`, or pass on the descriptor from `export`. It is closed when
    it and all its arrays have been collected.
    """

    def __init__(self, size: int, *, pool: Pool | None = None) -> None:
        pool = host_pool(pool)
        size = _lib.unsigned(size, "size")
        _regions_retry()
        self._own(_lib.created(_lib.shared_create, pool._handle, size), pool)

    @classmethod
    def from_fd(cls, fd: int, *, pool: Pool | None = None) -> "SharedRegion":
        """Maps an exported region, and registers it with CUDA only if `pool` is given."""
        host = None if pool is None else host_pool(pool)._handle
        region = cls.__new__(cls)
        region._own(_lib.created(_lib.shared_import, host, _lib.unsigned(fd, "fd", 31)), pool)
        return region

    def _own(self, handle: int, pool: Pool | None) -> None:
        self._handle = handle
        self.ptr: int = _lib.shared_data(handle)
        self.size: int = _lib.shared_size(handle)
        _lib.when_collected(self, _region_close, handle, pool)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SharedRegion travels through multiprocessing or as a descriptor only")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return bytes_interface(self.ptr, self.size)

    def export(self) -> int:
        """A new descriptor for the region, which the caller closes."""
        fd = ctypes.c_int()
        _lib.shared_export(self._handle, fd)
        return fd.value

    def array(self, shape: Shape, dtype: DTypeLike = float, *, offset: int = 0) -> NDArray[Any]:
        """An array that starts `offset` bytes into the region."""
        sizes, kind = layout_check(shape, dtype)
        end = _lib.unsigned(offset, "offset") + math.prod(sizes) * kind.itemsize
        if end > self.size:
            raise ValueError(f"the array would end at byte {end} of a region of {self.size}")
        return np.ndarray(sizes, kind, np.asarray(self), offset)


def _region_close(handle: int, pool: Pool | None) -> None:
    """A region that a CUDA graph still uses stays open until `_regions_retry`."""
    try:
        _lib.shared_close(handle)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        _in_graphs.append((handle, pool))


def _regions_retry() -> None:
    with contextlib.suppress(IndexError):  # another thread is doing the same
        for _ in range(len(_in_graphs)):
            _region_close(*_in_graphs.pop(0))


def _region_reduce(region: SharedRegion) -> tuple[Any, ...]:
    fd = region.export()
    duplicate = reduction.DupFd(fd)
    # For a process being spawned DupFd takes no copy, so the descriptor must outlive the start.
    if starting := context.get_spawning_popen():
        _lib.when_collected(starting, os.close, fd)
    else:
        os.close(fd)
    return _region_rebuild, (duplicate,)


def _region_rebuild(duplicate: Any) -> SharedRegion:
    fd = duplicate.detach()
    try:
        return SharedRegion.from_fd(fd)
    finally:
        os.close(fd)


reduction.register(SharedRegion, _region_reduce)
