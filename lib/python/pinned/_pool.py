# SPDX-License-Identifier: MIT
"""Pools, their blocks and their statistics."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from . import _lib
from ._dlpack import bytes_interface, device_capsule, device_pair, host_capsule
from ._postponed import postponed_retry, release_or_postpone, with_room

Setting = str | int | None

_SETTING_BYTES = 256
_FALLBACK_BITS = 16
# DLPack's numbers for a consumer's stream.
_NO_STREAM, _LEGACY_STREAM = -1, 1

_host_pools: "weakref.WeakValueDictionary[int, Pool]" = weakref.WeakValueDictionary()
_watchers: list[Callable[[int, bool], None]] = []


@dataclasses.dataclass(frozen=True)
class Stats:
    """`struct pinned_stats`, with the backend by name and each fallback as a sentence."""

    requested_bytes: int
    allocated_bytes: int
    pending_bytes: int
    reserved_bytes: int
    peak_requested_bytes: int
    peak_allocated_bytes: int
    peak_pending_bytes: int
    peak_reserved_bytes: int
    reserving_bytes: int
    huge_bytes: int
    allocs: int
    frees: int
    failures: int
    remaps: int
    driver_calls: int
    fault_ns: int
    register_ns: int
    page_size: int
    backend: str
    node: int
    device: int
    threads: int
    registered: bool
    locked: bool
    fallbacks: tuple[str, ...]
    reserve_error: int
    in_graph: bool


def _settings_encode(text: str, named: dict[str, Setting]) -> bytes:
    parts = [text, *(f"{key}:{value}" for key, value in named.items())]
    return _lib.text(",".join(part for part in parts if part), "settings")


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for attribute in ("cuda_stream", "ptr"):
        stream = getattr(stream, attribute, stream)
    return _lib.unsigned(stream, "stream")


class Pool:
    """A pool of pinned host memory, or of the memory of the GPU numbered `device`.

    Settings come as text, as keywords or both: `Pool("node:1", host_max="8G")`. The pool is
    destroyed when it and all its blocks have been collected, and no CUDA graph uses them.
    """

    def __init__(
        self, settings: str = "", /, *, device: int | None = None, **named: Setting
    ) -> None:
        options = _lib.Options(ctypes.sizeof(_lib.Options), _settings_encode(settings, named))
        if device is None:
            self._handle = _lib.created(_lib.host_pool_create, options)
        else:
            device = _lib.unsigned(device, "device", 31)
            self._handle = _lib.created(_lib.device_pool_create, device, options)
        self.device = device
        _lib.when_collected(self, _pool_destroy, self._handle)
        if device is None:
            _host_pools[self._handle] = self
            for watcher in _watchers:
                watcher(self._handle, True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be copied or pickled; share memory with a SharedRegion")

    def alloc(self, size: int, stream: Any = None) -> "Block":
        """Allocates `size` bytes, for use on `stream` if one is given."""
        return Block(self, size, stream)

    def _scratch(self, size: int) -> "Block":
        """A block that only work which the pool is told about will use after it is collected."""
        return Block(self, size, _idle=True)

    def reserve(self, size: int, *, background: bool = False) -> None:
        """Grows the pool until it holds `size` bytes in all."""
        flags = _lib.BACKGROUND if background else 0
        with_room(lambda: _lib.reserve(self._handle, _lib.unsigned(size, "size"), flags))

    def trim(self, keep: int = 0) -> None:
        """Releases idle memory until the pool holds `keep` bytes."""
        postponed_retry()
        _lib.trim(self._handle, _lib.unsigned(keep, "keep"))

    def configure(self, settings: str = "", /, **named: Setting) -> None:
        """Changes all the settings given, or none of them on error."""
        _lib.pool_set(self._handle, _settings_encode(settings, named))

    def setting(self, key: str) -> str:
        """The value of one setting, as text that `configure` accepts."""
        value = ctypes.create_string_buffer(_SETTING_BYTES)
        _lib.pool_get(self._handle, _lib.text(key, "settings"), value, len(value))
        return value.value.decode()

    def stats(self) -> Stats:
        raw = _lib.Stats(ctypes.sizeof(_lib.Stats))
        _lib.pool_stats(self._handle, raw)
        values = {field.name: getattr(raw, field.name) for field in dataclasses.fields(Stats)}
        values["backend"] = (_lib.backend_name(raw.backend) or b"none").decode()
        reasons = (_lib.fallback_reason(self._handle, 1 << bit) for bit in range(_FALLBACK_BITS))
        values["fallbacks"] = tuple(reason.decode(errors="replace") for reason in reasons if reason)
        values["in_graph"] = bool(raw.in_graph)
        return Stats(**values)

    def reset_peaks(self) -> None:
        _lib.pool_reset_peaks(self._handle)

    def memory(self) -> tuple[int, int]:
        """The free and total bytes of the machine or the GPU, both limited by the pool's cap."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _lib.pool_memory(self._handle, free, total)
        return free.value, total.value


def _is_in_graph(handle: int) -> bool:
    stats = _lib.Stats(ctypes.sizeof(_lib.Stats))
    with contextlib.suppress(PermissionError):  # the pool is a parent process's
        _lib.pool_stats(handle, stats)
    return bool(stats.in_graph)


def _pool_release(handle: int) -> bool:
    if _is_in_graph(handle):
        return False
    _lib.pool_destroy(handle)
    return True


def _pool_destroy(handle: int) -> None:
    for watcher in _watchers:
        watcher(handle, False)
    try:
        if _is_in_graph(handle):
            _lib.trim(handle, 0)  # this also gives a destroyed graph time to be reported
            postponed_retry()  # so that such pools do not pile up
    finally:
        release_or_postpone(functools.partial(_pool_release, handle))


def host_pools_watch(watcher: Callable[[int, bool], None]) -> None:
    """Calls `watcher(handle, alive)` for every host `Pool`: as it is made, and as it is destroyed.

    Pools that already exist are reported at once.
    """
    _watchers.append(watcher)
    for reference in _host_pools.valuerefs():
        if pool := reference():
            watcher(pool._handle, True)


class Block:
    """`size` bytes at the address `ptr`, which return to `pool` when this object is collected.

    `numpy.asarray` views a host block, and `cupy.asarray` or `torch.as_tensor` a device block.
    Both kinds support DLPack. Unless a stream has been named for the block, its memory is reused
    only after all the GPU work that was queued before it was collected.
    """

    def __init__(self, pool: Pool, size: int, stream: Any = None, *, _idle: bool = False) -> None:
        self.pool = pool
        self.size = _lib.unsigned(size, "size")
        self._stream = stream
        self._named = stream is not None
        self.ptr = with_room(self._take)
        _lib.when_collected(self, _block_free, pool, self.ptr, _idle)
        if self.size and pool.device is None and stream is None and not _idle:
            # Tells PyTorch's shim that no tensor owns the block.
            _lib.block_set_data(pool._handle, self.ptr, pool._handle)

    def _take(self) -> int:
        if self._stream is None:
            return _lib.created(_lib.alloc, self.pool._handle, self.size)
        handle = _stream_handle(self._stream)
        return _lib.created(_lib.alloc_async, self.pool._handle, self.size, handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Block cannot be copied or pickled; share memory with a SharedRegion")

    def record_work(self, stream: Any) -> None:
        """Keeps the memory from reuse until the work queued on `stream` so far is done."""
        if self.size:
            self._named = True
            _lib.record_work(self.pool._handle, self.ptr, _stream_handle(stream))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.pool.device is not None:
            raise AttributeError("a device block has no __array_interface__")
        return bytes_interface(self.ptr, self.size)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.pool.device is None:
            raise AttributeError("a host block has no __cuda_array_interface__")
        return bytes_interface(self.ptr, self.size)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_pair(self.pool.device)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self.pool.device is None:
            return host_capsule(self, stream=stream, **options)
        capsule = device_capsule(self, self.ptr, self.size, self.pool.device, **options)
        if self.size and stream != _NO_STREAM:
            self._hand_to(stream or _LEGACY_STREAM)
        return capsule

    def _hand_to(self, stream: int) -> None:
        """Waits for the block's known work, and records that `stream` may use it from now on."""
        if self._stream is not None and (_stream_handle(self._stream) or _LEGACY_STREAM) != stream:
            self.record_work(self._stream)
        _lib.wait(self.pool._handle, self.ptr, -1)
        if self._named:
            _lib.record_stream(self.pool._handle, self.ptr, _stream_handle(stream))


def _block_free(pool: Pool, address: int, idle: bool) -> None:
    (_lib.free_idle if idle else _lib.free)(pool._handle, address)


def default_pool(device: int | None = None) -> Pool:
    """The process's own host pool, or its pool for a GPU. PyTorch and CuPy use these."""
    number = _lib.HOST if device is None else _lib.unsigned(device, "device", 31)
    pool = Pool.__new__(Pool)
    pool._handle = _lib.created(_lib.default_pool, number)
    pool.device = device
    return pool


@functools.cache
def unregistered_pool() -> Pool:
    """For work that involves no GPU, and so must not start CUDA."""
    return Pool(cuda="off")


os.register_at_fork(after_in_child=unregistered_pool.cache_clear)


def host_pool(pool: Pool | None) -> Pool:
    if pool is None:
        return default_pool()
    if pool.device is not None:
        raise ValueError(f"this needs a host pool, not the pool of device {pool.device}")
    return pool


def reserve(size: int, *, background: bool = False) -> None:
    """`Pool.reserve` on the default host pool."""
    default_pool().reserve(size, background=background)


def trim(keep: int = 0) -> None:
    """`Pool.trim` on the default host pool."""
    default_pool().trim(keep)


def stats() -> Stats:
    """`Pool.stats` of the default host pool."""
    return default_pool().stats()


def configure(settings: str = "", /, **named: Setting) -> None:
    """`Pool.configure` on the default host pool."""
    default_pool().configure(settings, **named)
