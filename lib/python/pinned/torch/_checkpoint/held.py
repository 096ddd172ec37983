# SPDX-License-Identifier: MIT
"""Keeps files readable without a descriptor for each, of which a process has few."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from ... import _lib
from .descriptors import OpenFile, descriptor_close, descriptor_open, kept_close, unless_refused

# Python's mmap would keep a descriptor, and PyTorch's counts as committed memory.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_ssize_t, ctypes.c_size_t

_MFD_CLOEXEC = 1


def _memory_file() -> int:
    """`os.memfd_create`, which a Python built for an older glibc, such as conda's, lacks."""
    fd: int = _libc.memfd_create(b"pinned-tensor", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class HeldFile:
    """The file that `path` named when `file` was opened, even once it is replaced or removed.

    A mapping holds it, and a read opens it by its name, while it has that name. Only a file that
    cannot be mapped stays open, since a daemon closes unknown descriptors and reuses their numbers.
    """

    def __init__(self, path: Path, file: OpenFile) -> None:
        self._path = str(path.absolute())
        self._status = os.fstat(file.fd)
        self._share(file)
        size = self._status.st_size
        self._address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fd, 0)
        self._unmappable = file if self._address == -1 else None
        if not self._unmappable:
            _lib.when_collected(self, _libc.munmap, self._address, size)
        _lib.when_collected(self, kept_close)

    def _share(self, file: OpenFile) -> OpenFile:
        """Lets the tensors that are read together use one descriptor."""
        self._shared = os.getpid(), weakref.ref(file)
        return file

    def _reopened(self) -> OpenFile | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            file = OpenFile(self._path)
            if os.path.samestat(os.fstat(file.fd), self._status):
                return file
        return None

    def _copied(self, offset: int, size: int) -> OpenFile:
        data = (ctypes.c_char * size).from_address(self._address + offset)
        with open(_memory_file(), "wb") as copy:
            copy.write(data)
            return OpenFile(f"/proc/self/fd/{copy.fileno()}")

    def open(self, offset: int, size: int) -> tuple[OpenFile, int]:
        """Returns a file that has these bytes, and their offset in it."""
        process, shared = self._shared
        if file := self._unmappable or (process == os.getpid() and shared()) or self._reopened():
            return self._share(file), offset
        return self._copied(offset, size), 0

    @contextlib.contextmanager
    def open_alone(self, offset: int, size: int) -> Iterator[tuple[OpenFile, int]]:
        """`open` for one read. It needs no finalizer, which drops a signal handler's exception."""
        file = self._unmappable or self._reopened()
        if not file:
            file, offset = self._copied(offset, size), 0
        yield file, offset
        if file is not self._unmappable:
            file.close()

    def try_read(self, offset: int, size: int, address: int) -> bool:
        """A short cut for few bytes. After False, a read through `open` succeeds or tells why."""
        return bool(unless_refused(self._read, offset, size, address))

    def _read(self, offset: int, size: int, address: int) -> bool:
        fd = descriptor_open(self._path)
        try:
            count = os.preadv(fd, [(ctypes.c_char * size).from_address(address)], offset)
            status = os.fstat(fd)  # afterwards: a read that races with a truncation gives zeros
        finally:
            descriptor_close(fd)
        whole = count == size and offset + size <= status.st_size
        return whole and os.path.samestat(status, self._status)
