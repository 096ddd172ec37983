# SPDX-License-Identifier: MIT
"""Opens and closes files for reading, without costing the program its `fcntl` locks.

Closing any descriptor of a file drops all the locks that the process has on it. So one that could
do that is kept instead. It serves the file's next read, and is closed once the lock has gone.

Finalizers call this, so it takes no lock of its own: whoever removes an entry owns its descriptor.
"""

import fcntl
import os
import struct
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from ... import _lib

_Result = TypeVar("_Result")
_Inode = tuple[int, int]

_FLOCK = struct.Struct("h30x")  # of `struct flock`, only the type matters
_ANY_LOCK = _FLOCK.pack(fcntl.F_WRLCK)
# A kept descriptor has this position, which tells it from one of the program's. A daemon closes
# descriptors that it does not know, and reuses their numbers.
_KEPT_POSITION = 0x7F1D_C0DE


class _Kept(NamedTuple):
    fd: int
    inode: _Inode | None


_kept: dict[_Kept, bool] = {}  # a set that has `pop(key, default)`


def unless_refused(call: Callable[..., _Result], *args: object) -> _Result | None:
    """None if a system call fails. Another OSError, as a signal handler's TimeoutError, goes on."""
    try:
        return call(*args)
    except OSError as error:
        if error.errno is None:
            raise
        return None


def has_lock(fd: int) -> bool:
    """Whether any process has a lock on the file. The kernel names only one of the holders."""
    kind: int = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _ANY_LOCK))[0]
    return kind != fcntl.F_UNLCK


def _inode(file: int | str | os.PathLike[str]) -> _Inode | None:
    status = unless_refused(os.stat, file)
    return status and (status.st_dev, status.st_ino)


def _inodes_open(besides: Collection[int]) -> set[_Inode | None]:
    return {_inode(fd) for fd in map(int, os.listdir("/proc/self/fd")) if fd not in besides}


def _is_marked(fd: int) -> bool:
    return unless_refused(os.lseek, fd, 0, os.SEEK_CUR) == _KEPT_POSITION


def _take(kept: _Kept) -> bool:
    return _kept.pop(kept, False) and _inode(kept.fd) == kept.inode and _is_marked(kept.fd)


def kept_close() -> None:
    """Closes the kept descriptors that guard no lock any more."""
    if not (all_kept := _kept.copy()):
        return
    # Only a file that the program has open can have a lock of this process.
    inodes = unless_refused(_inodes_open, {kept.fd for kept in all_kept if _is_marked(kept.fd)})
    for kept in all_kept:
        needed = (inodes is None or kept.inode in inodes) and unless_refused(has_lock, kept.fd)
        if not needed and _take(kept):
            os.close(kept.fd)


def descriptor_open(path: str | os.PathLike[str]) -> int:
    """The descriptor has no useful position, so read it with `pread`."""
    if _kept:
        inode = _inode(path)
        for kept in _kept.copy():
            if kept.inode == inode and _take(kept):
                return kept.fd
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a FIFO would hang here


def descriptor_close(fd: int) -> None:
    keep: object = True  # if a signal handler raises before we know
    try:
        keep = unless_refused(has_lock, fd)
        newly_kept = keep and not _is_marked(fd)
    finally:
        if keep and unless_refused(os.lseek, fd, _KEPT_POSITION, os.SEEK_SET):
            _kept[_Kept(fd, _inode(fd))] = True
        else:
            os.close(fd)
    if newly_kept:  # the lock may be another process's
        kept_close()


class OpenFile:
    """A descriptor that lasts until `close()`, or as long as any tensor could be read from it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.fd = descriptor_open(path)
        self.close = _lib.when_collected(self, descriptor_close, self.fd)
        os.set_blocking(self.fd, True)
