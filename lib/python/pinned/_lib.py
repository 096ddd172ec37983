# SPDX-License-Identifier: MIT
"""pinned.h, as ctypes sees it. Every call releases the GIL, and a failure raises."""

import ctypes
import errno
import operator
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any, SupportsIndex

NATIVE = Path(__file__).resolve().parent / "_native"
LIBRARY = NATIVE / "lib" / "libpinned.so"
WHEELS_OWN = NATIVE / "lib" / "helpers.so"  # gather.c and status.c

HOST = -1
BACKGROUND = 1 << 0
INTERLEAVE = 1 << 1
IO_DIRECT = 1 << 0
IO_BUFFERED = 1 << 1
IO_DURABLE = 1 << 3
IO_STREAM = 1 << 4
IO_MEMORY = -0x4D454D


class Options(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("settings", c_char_p)]


class Stats(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("requested_bytes", c_uint64),
        ("allocated_bytes", c_uint64),
        ("pending_bytes", c_uint64),
        ("reserved_bytes", c_uint64),
        ("peak_requested_bytes", c_uint64),
        ("peak_allocated_bytes", c_uint64),
        ("peak_pending_bytes", c_uint64),
        ("peak_reserved_bytes", c_uint64),
        ("reserving_bytes", c_uint64),
        ("huge_bytes", c_uint64),
        ("allocs", c_uint64),
        ("frees", c_uint64),
        ("failures", c_uint64),
        ("remaps", c_uint64),
        ("driver_calls", c_uint64),
        ("fault_ns", c_uint64),
        ("register_ns", c_uint64),
        ("page_size", c_uint64),
        ("backend", ctypes.c_uint32),
        ("node", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("threads", ctypes.c_uint32),
        ("registered", ctypes.c_bool),
        ("locked", ctypes.c_bool),
        ("fallbacks", ctypes.c_uint16),
        ("reserve_error", ctypes.c_int32),
        ("in_graph", c_uint64),
    ]


class SharedOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("record_bytes", c_size_t),
        ("flags", ctypes.c_uint32),
        ("mode", ctypes.c_uint32),
    ]


class SharedInfo(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("ready_bytes", c_size_t),
        ("record_bytes", c_size_t),
        ("piece_bytes", c_size_t),
        ("label", ctypes.c_char * 256),
        ("created", ctypes.c_bool),
    ]


class IoRange(ctypes.Structure):
    _fields_ = [("fd", c_int), ("offset", c_uint64), ("size", c_size_t), ("data", c_void_p)]


class IoOptions(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("stream", c_void_p), ("flags", c_uint64), ("crc32", c_void_p)]


class IoStatus(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("done_bytes", c_uint64),
        ("total_bytes", c_uint64),
        ("reason", c_char_p),
        ("paths", ctypes.c_uint32),
        ("finished", ctypes.c_uint32),
    ]


_library = ctypes.CDLL(str(LIBRARY))


def _plain(name: str, result: Any, *parameters: Any) -> Any:
    function = _library["pinned_" + name]
    function.restype = result
    function.argtypes = parameters
    return function


_last_error = _plain("last_error", c_char_p)


def check(result: int, *_: Any) -> int:
    if result >= 0:
        return result
    message = _last_error().decode(errors="replace")
    if result == -errno.ENOMEM:
        raise MemoryError(message)
    if result == -errno.EINVAL:
        raise ValueError(message)
    raise OSError(-result, message)


def _checked(name: str, *parameters: Any) -> Any:
    function = _plain(name, c_int, *parameters)
    function.errcheck = check
    return function


_out = POINTER(c_void_p)

version: str = _plain("version", c_char_p)().decode()
backend_name = _plain("backend_name", c_char_p, c_int)
fallback_reason = _plain("fallback_reason", c_char_p, c_void_p, c_int)

host_pool_create = _checked("host_pool_create", POINTER(Options), _out)
device_pool_create = _checked("device_pool_create", c_int, POINTER(Options), _out)
default_pool = _checked("default_pool", c_int, _out)
pool_destroy = _checked("pool_destroy", c_void_p)
pool_set = _checked("pool_set", c_void_p, c_char_p)
pool_get = _checked("pool_get", c_void_p, c_char_p, c_char_p, c_size_t)
pool_stats = _checked("pool_stats", c_void_p, POINTER(Stats))
pool_reset_peaks = _checked("pool_reset_peaks", c_void_p)
pool_memory = _checked("pool_memory", c_void_p, POINTER(c_size_t), POINTER(c_size_t))
reserve = _checked("reserve", c_void_p, c_size_t, c_uint)
trim = _checked("trim", c_void_p, c_size_t)

alloc = _checked("alloc", c_void_p, c_size_t, _out)
alloc_async = _checked("alloc_async", c_void_p, c_size_t, c_void_p, _out)
free = _checked("free", c_void_p, c_void_p)
free_idle = _checked("free_idle", c_void_p, c_void_p)
block_set_data = _checked("block_set_data", c_void_p, c_void_p, c_void_p)
record_stream = _checked("record_stream", c_void_p, c_void_p, c_void_p)
record_work = _checked("record_work", c_void_p, c_void_p, c_void_p)
_wait = _plain("wait", c_int, c_void_p, c_void_p, c_int)

copy = _checked("copy", c_void_p, c_void_p, c_size_t, c_void_p)

shared_create = _checked("shared_create", c_void_p, c_size_t, _out)
shared_export = _checked("shared_export", c_void_p, POINTER(c_int))
shared_import = _checked("shared_import", c_void_p, c_int, _out)
shared_data = _plain("shared_data", c_void_p, c_void_p)
shared_size = _plain("shared_size", c_size_t, c_void_p)
shared_close = _checked("shared_close", c_void_p)
shared_open = _checked("shared_open", c_void_p, c_char_p, c_size_t, POINTER(SharedOptions), _out)
shared_unlink = _checked("shared_unlink", c_void_p, c_char_p)
shared_wait = _plain("shared_wait", c_int, c_void_p, c_size_t, c_size_t, c_int)
shared_query = _checked("shared_query", c_void_p, POINTER(SharedInfo))
shared_set_label = _checked("shared_set_label", c_void_p, c_char_p)

io_read = _checked("io_read", c_void_p, c_void_p, c_size_t, POINTER(IoOptions), _out)
io_write = _checked("io_write", c_void_p, c_void_p, c_size_t, POINTER(IoOptions), _out)
io_wait = _plain("io_wait", c_int, c_void_p, c_int)
_io_query = _checked("io_query", c_void_p, POINTER(IoStatus))
io_destroy = _plain("io_destroy", c_int, c_void_p)


def in_time(result: int) -> bool:
    """Turns the result of a timed wait into whether the work is done."""
    return result != -errno.ETIMEDOUT and check(result) == 0


def wait(pool: int, address: int, timeout_ms: int) -> bool:
    return in_time(_wait(pool, address, timeout_ms))


def io_done_bytes(batch: c_void_p) -> int:
    status = IoStatus(ctypes.sizeof(IoStatus))
    _io_query(batch, status)
    return int(status.done_bytes)


def created(function: Any, *arguments: Any) -> int:
    """Calls a function whose last parameter receives a pointer, and returns the pointer."""
    pointer = c_void_p()
    function(*arguments, pointer)
    return pointer.value or 0


def unsigned(value: SupportsIndex, name: str, bits: int = 64) -> int:
    """Refuses what ctypes would silently wrap."""
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def text(value: str, name: str) -> bytes:
    """Refuses what C would silently cut short."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise ValueError(f"{name} cannot contain a NUL character: {value!r}")
    return value.encode()


def when_collected(
    owner: object, function: Callable[..., object], *arguments: object
) -> Callable[[], object]:
    """Like weakref.finalize, but not at exit, when the memory may still be in use."""
    finalizer = weakref.finalize(owner, function, *arguments)
    finalizer.atexit = False
    return finalizer
