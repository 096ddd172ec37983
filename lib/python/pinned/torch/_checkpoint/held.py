# SPDX-License-Identifier: MIT
"""Keeps files readable without a descriptor for each, of which a process has few."""

import contextlib
import ctypes
import mmap
import os
import weakref
from pathlib import Path

from ... import _lib
from .reading import OpenFile

# Python's mmap would keep a descriptor, and PyTorch's counts as committed memory.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_ssize_t, ctypes.c_size_t

_MFD_CLOEXEC = 1

# The one descriptor that stays open between reads, for as long as its file is held.
_kept_open: "weakref.WeakKeyDictionary[HeldFile, OpenFile]" = weakref.WeakKeyDictionary()


def kept_close() -> None:
    _kept_open.clear()


# A daemon closes the descriptors that it inherits, and then reuses their numbers.
os.register_at_fork(after_in_child=kept_close)


def _memory_file() -> int:
    """`os.memfd_create`, which a Python built for an older glibc, such as conda's, lacks."""
    fd: int = _libc.memfd_create(b"pinned-tensor", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class HeldFile:
    """The file that `path` named when `file` was opened, even once it is replaced or removed.

    A mapping holds it. Unless it is open, a read opens it by its name, while it has that name.
    """

    def __init__(self, path: Path, file: OpenFile) -> None:
        self._path = path.absolute()
        self._status = os.fstat(file.fd)
        self._open = weakref.ref(file)
        size = self._status.st_size
        self._address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fd, 0)
        if self._address == -1:
            self._kept = file
        else:
            _lib.when_collected(self, _libc.munmap, self._address, size)

    def _reopen(self) -> OpenFile | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            file = OpenFile(self._path)
            if os.path.samestat(os.fstat(file.fd), self._status):
                self._open = weakref.ref(file)
                return file
        return None

    def keep_open(self) -> None:
        """Spares later reads the opening, until `kept_close` or this call for another file."""
        if not self._open() and (file := self._reopen()):
            kept_close()
            _kept_open[self] = file

    def open(self, offset: int, size: int) -> tuple[OpenFile, int]:
        """Returns a file that has these bytes, and their offset in it."""
        if file := self._open() or self._reopen():
            return file, offset
        data = (ctypes.c_char * size).from_address(self._address + offset)
        with open(_memory_file(), "wb") as copy:
            copy.write(data)
            return OpenFile(f"/proc/self/fd/{copy.fileno()}"), 0
