# SPDX-License-Identifier: MIT
"""Finds where the bytes of a path, an open file or a buffer lie, so that the loader can reach them.

Whatever is not known to hold its bytes unchanged raises ValueError, and is left to PyTorch.
"""

import contextlib
import ctypes
import fcntl
import io
import mmap
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import _lib
from .._checkpoint.descriptors import has_lock
from .._private import DCP_FILES, DCP_READING_FILE, DCP_WRITING_FILE

# An archive goes through the loader if it has this many bytes in all, and for the average record.
MIN_BYTES = 8 << 20
MIN_RECORD_BYTES = 128 << 10

# Wrappers that pass every call on, each with the attribute that holds what it wraps. fsspec's is
# what Lightning reads from.
_WRAPPERS = {
    "tempfile._TemporaryFileWrapper": "file",
    "fsspec.implementations.local.LocalFileOpener": "f",
    DCP_WRITING_FILE: "raw",
    DCP_READING_FILE: "base_stream",
}
_DCP_MODULES = {kind.rpartition(".")[0] for kind in (DCP_WRITING_FILE, DCP_READING_FILE)}
# Those that take reads and writes in any order, by statfs()'s type. One that FUSE puts in front of
# an object store, for example, may refuse them or fetch the whole object again for each.
_FILE_SYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "XFS",
    0x9123683E: "Btrfs",
    0x2FC12FC1: "ZFS",
    0x01021994: "tmpfs",
    0x794C7630: "overlayfs",
    0x6969: "NFS",
    0x0BD00BD0: "Lustre",
    0x47504653: "GPFS",
}

_libc = ctypes.CDLL(None)


class Place(NamedTuple):
    """An archive of `size` bytes at `start` of a file, or in memory that `owner` keeps."""

    fd: int
    start: int
    size: int
    owner: object = None

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= self.size - size:
            raise ValueError("a range passes the end of the archive")
        if self.fd == _lib.IO_MEMORY:
            return ctypes.string_at(self.start + offset, size)
        return os.pread(self.fd, size, self.start + offset)


def is_worthwhile(size: int, records: int) -> bool:
    return size >= max(MIN_BYTES, records * MIN_RECORD_BYTES)


def address_of(memory: bytes | memoryview) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def huge_pages_advise(address: int, size: int) -> None:
    """New memory fills as fast as it faults. A block of malloc() this large is a whole mapping."""
    if size >= 4 << 20:
        lead = address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + size)
        _libc.madvise(start, length, mmap.MADV_HUGEPAGE)


def _kind(file: object) -> str:
    return f"{type(file).__module__}.{type(file).__name__}"


def _stream_find(file: Any) -> Any:
    """The BytesIO or Python's own binary file that `file` is, or wraps."""
    while attribute := _WRAPPERS.get(_kind(file)):
        file = getattr(file, attribute, None)
    if type(file).__module__ in _DCP_MODULES and DCP_FILES.usable():
        DCP_FILES.turn_off(f"{_kind(file)} is unknown")
    buffered = type(file) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
    known = type(file.raw if buffered else file) is io.FileIO or type(file) is io.BytesIO
    if not known or vars(file).keys() & {"read", "readinto", "write"}:
        raise ValueError(f"a {_kind(file)} may change the bytes on their way")
    return file


def _file_system_check(file: int | str) -> None:
    status = (ctypes.c_ulong * 32)()  # a struct statfs, which starts with the type
    if isinstance(file, int):
        _libc.fstatfs(file, status)
    else:
        _libc.statfs(os.fsencode(file), status)
    if status[0] not in _FILE_SYSTEMS:
        raise ValueError("the file system may need its transfers in order")


def _file_size(file: int | str) -> int:
    status = os.stat(file)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("this is not a regular file")
    _file_system_check(file)
    return status.st_size


def source_find(file: Any, position: int) -> Place:
    """The archive that starts where `file.tell()` gave `position`."""
    stream = _stream_find(file)
    start = position + stream.tell() - file.tell()
    if type(stream) is io.BytesIO:
        memory = stream.getvalue()  # unlike getbuffer(), shares what the buffer was made from
        fd, base, end = _lib.IO_MEMORY, address_of(memory), len(memory)
    else:
        stream.flush()
        memory, fd, base, end = None, stream.fileno(), 0, _file_size(stream.fileno())
    if _kind(file) == DCP_READING_FILE:
        end = min(end, file.offset + file.len)
    return Place(fd, base + start, end - start, memory)


@contextlib.contextmanager
def _path_create(path: str, size: int) -> Iterator[Place]:
    try:
        _file_size(path)
    except FileNotFoundError:
        _file_system_check(os.path.dirname(os.path.realpath(path)))
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        yield Place(fd, 0, size)
    finally:
        os.close(fd)


def _is_locked(fd: int) -> bool:
    """Opening a file breaks its lease, and closing it drops the process's POSIX locks on it."""
    return has_lock(fd) or fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_UNLCK


@contextlib.contextmanager
def _made_readable(fd: int) -> Iterator[int]:
    """A descriptor that the loader can map, as it must to write from many threads; or else `fd`."""
    with contextlib.ExitStack() as stack:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        with contextlib.suppress(OSError):
            if flags & os.O_ACCMODE == os.O_WRONLY and not _is_locked(fd):
                kept = flags & (os.O_SYNC | os.O_DIRECT)
                fd = os.open(f"/proc/thread-self/fd/{fd}", os.O_RDWR | kept)
                stack.callback(os.close, fd)
        yield fd


@contextlib.contextmanager
def _file_extend(stream: Any, size: int, last: bool) -> Iterator[Place]:
    """Closing a second descriptor tells watchers that a file is complete, so it must be `last`."""
    stream.flush()
    fd, start = stream.fileno(), stream.tell()
    if start != _file_size(fd) or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND:
        raise ValueError("the archive may not be the file's end")
    try:
        with _made_readable(fd) if last else contextlib.nullcontext(fd) as writable:
            yield Place(writable, start, size)
    except BaseException:
        os.ftruncate(fd, start)
        raise
    stream.seek(start + size)


@contextlib.contextmanager
def _buffer_fill(buffer: io.BytesIO, size: int) -> Iterator[Place]:
    if buffer.tell() or buffer.getvalue():
        raise ValueError("the buffer is not empty")
    # It adopts these bytes, which nothing has touched. Growing it would fault them on one thread.
    buffer.__init__(bytes(size))  # type: ignore[misc]
    try:
        with buffer.getbuffer() as memory:
            huge_pages_advise(address_of(memory), size)
            yield Place(_lib.IO_MEMORY, address_of(memory), size)
    except BaseException:
        buffer.truncate(0)
        raise
    buffer.seek(size)


def destination_open(file: Any, size: int) -> contextlib.AbstractContextManager[Place]:
    """The place for an archive. After a failure, PyTorch can start over on the same `file`."""
    if isinstance(file, str):
        return _path_create(file, size)
    stream = _stream_find(file)
    if type(stream) is io.BytesIO:
        return _buffer_fill(stream, size)
    return _file_extend(stream, size, last=not stream.tell() and _kind(file) != DCP_WRITING_FILE)
