# SPDX-License-Identifier: MIT
"""Pinned memory that several processes map."""

import ctypes
import errno
import math
import os
import time
from multiprocessing import context, reduction
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _lib
from ._array import Shape, layout_check
from ._dlpack import bytes_interface, device_pair, host_capsule
from ._pool import Pool, host_pool
from ._postponed import postponed_retry, release_or_postpone

_WAIT_SLICE_MS = 100  # how often a wait checks for Ctrl-C


class SharedRegion:
    """At least `size` zeroed bytes that other processes can map.

    Send it through `multiprocessing`, or pass on the descriptor from `export`. It is closed when
    it and all its arrays have been collected. `open` explains the options.
    """

    name: str | None = None

    def __init__(
        self,
        size: int,
        *,
        record: int | None = None,
        background: bool = False,
        interleave: bool = False,
        pool: Pool | None = None,
    ) -> None:
        pool = host_pool(pool)
        size = _lib.unsigned(size, "size")
        postponed_retry()
        if record is None and not background and not interleave:
            self._own(_lib.created(_lib.shared_create, pool._handle, size), pool)
        else:
            self._open(pool, size, _options(record, interleave, 0), background)

    @classmethod
    def open(
        cls,
        name: str,
        size: int | None = None,
        *,
        record: int | None = None,
        background: bool = False,
        interleave: bool = False,
        mode: int = 0o600,
        pool: Pool | None = None,
    ) -> "SharedRegion":
        """Opens the region called `name`, which keeps its contents until it is unlinked.

        If you give a `size`, a missing region is created. `record` promises that no copy to or from
        a GPU crosses a multiple of that many bytes. With `background`, the call returns before the
        region is pinned. `interleave` spreads a new region over the NUMA nodes.

        A `mode` of 0o660 lets the creator's group open the region. Other members must then give
        that mode too, or no size.
        """
        _lib.text(name, "a region's name")
        region = cls.__new__(cls)
        region.name = name
        postponed_retry()
        options = _options(record, interleave, mode)
        region._open(host_pool(pool), _positive(size, "size"), options, background)
        return region

    @staticmethod
    def unlink(name: str, *, pool: Pool | None = None) -> None:
        """Removes the name. The memory is freed once no process has the region open."""
        _lib.shared_unlink(host_pool(pool)._handle, _lib.text(name, "a region's name"))

    @classmethod
    def from_fd(cls, fd: int, *, pool: Pool | None = None) -> "SharedRegion":
        """Maps an exported region, and registers it with CUDA only if `pool` is given."""
        host = None if pool is None else host_pool(pool)._handle
        region = cls.__new__(cls)
        region._own(_lib.created(_lib.shared_import, host, _lib.unsigned(fd, "fd", 31)), pool)
        return region

    def _open(self, pool: Pool, size: int, options: _lib.SharedOptions, background: bool) -> None:
        name = None if self.name is None else self.name.encode()
        self._own(_lib.created(_lib.shared_open, pool._handle, name, size, options), pool)
        if not background:
            self.wait()

    def _own(self, handle: int, pool: Pool | None) -> None:
        self._handle = handle
        self.ptr: int = _lib.shared_data(handle)
        self.size: int = _lib.shared_size(handle)
        _lib.when_collected(self, release_or_postpone, lambda: _region_close(handle, pool))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SharedRegion travels through multiprocessing or as a descriptor only")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return bytes_interface(self.ptr, self.size)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_pair(None)

    def __dlpack__(self, **options: Any) -> Any:
        return host_capsule(self, **options)

    def _info(self) -> _lib.SharedInfo:
        info = _lib.SharedInfo(ctypes.sizeof(_lib.SharedInfo))
        _lib.shared_query(self._handle, info)
        return info

    @property
    def created(self) -> bool:
        """Whether this object's call made the region."""
        return bool(self._info().created)

    @property
    def record(self) -> int | None:
        return self._info().record_bytes or None

    @property
    def ready_bytes(self) -> int:
        """How much is pinned so far in this process."""
        return int(self._info().ready_bytes)

    @property
    def label(self) -> str | None:
        """A short text that all of a named region's processes see. None until one sets it."""
        return self._info().label.decode(errors="replace") or None

    @label.setter
    def label(self, label: str | None) -> None:
        _lib.shared_set_label(self._handle, None if label is None else _lib.text(label, "a label"))

    def wait(self, offset: int = 0, size: int | None = None, timeout: float | None = None) -> bool:
        """Moves a range to the front of the queue for pinning, and waits until it is pinned.

        By default the range goes to the region's end. Returns False after `timeout` seconds.
        """
        offset = _lib.unsigned(offset, "offset")
        size = max(self.size - offset, 0) if size is None else _lib.unsigned(size, "size")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left_ms = max(0, (deadline - time.monotonic()) * 1000)
            slice_ms = math.ceil(min(left_ms, _WAIT_SLICE_MS))
            pinned = _lib.in_time(_lib.shared_wait(self._handle, offset, size, slice_ms))
            if pinned or left_ms <= _WAIT_SLICE_MS:
                return pinned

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


def _positive(value: int | None, name: str) -> int:
    """Turns None into 0, as C expects. A real 0 is refused, since it is probably a mistake."""
    if value == 0:
        raise ValueError(f"{name} cannot be 0")
    return 0 if value is None else _lib.unsigned(value, name)


def _options(record: int | None, interleave: bool, mode: int) -> _lib.SharedOptions:
    """Always asks for background pinning. Python then waits, where Ctrl-C can interrupt it."""
    return _lib.SharedOptions(
        ctypes.sizeof(_lib.SharedOptions),
        _positive(record, "record"),
        _lib.BACKGROUND | (_lib.INTERLEAVE if interleave else 0),
        _lib.unsigned(mode, "mode", 32),
    )


def _region_close(handle: int, pool: Pool | None) -> bool:
    """False while a CUDA graph still uses the region. Its `pool` has to last until then."""
    try:
        _lib.shared_close(handle)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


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
