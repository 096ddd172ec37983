# SPDX-License-Identifier: MIT
"""Files that take a checkpoint's place in one step, so that a failed save loses nothing.

These are classes rather than generators, which a forked child could finalise.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from .index import INDEX, SINGLE, index_read

_NAME_BYTES = 240  # leaves room for the draft's marks
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_OUR_SHARD = re.compile(r"model-[0-9a-f]{8}-\d{5}-of-\d{5}\.safetensors")
_TRANSFORMERS_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def folder_sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def folder_make(folder: Path, durable: bool) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new if durable else ():
        folder_sync(path.parent)


def file_settle(fd: int, durable: bool) -> None:
    """Raises the errors that writes have put off. NFS reports them when a descriptor is closed."""
    if durable:
        os.fsync(fd)
    os.close(os.dup(fd))


def files_remove(paths: Iterable[Path]) -> None:
    """What cannot be removed fails no save; the next one tries again."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def _lock(fd: int, check: Callable[[], None]) -> None:
    """Polls, since nothing could interrupt a wait in flock() on the save's own thread."""
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            check()
            time.sleep(0.01)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return


def _locked_open(path: Path, check: Callable[[], None]) -> int:
    """Waits for any save that has the file, which may rename or remove it meanwhile."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        try:
            _lock(fd, check)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(status := os.fstat(fd), os.lstat(path)):
                    os.set_blocking(fd, True)
                    # Even if it was empty, ext4 writes a truncated file out when it is closed.
                    if status.st_size:
                        os.ftruncate(fd, 0)
                    return fd
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)


class FileDraft:
    """A hidden file that becomes `path` at `commit()`, and is removed otherwise.

    Its name is fixed, so saves to one path take turns, and each reuses what a killed one left.
    `check` is called during the wait for a turn, and may raise to end it.
    """

    def __init__(self, path: Path, durable: bool, check: Callable[[], None] = lambda: None) -> None:
        self._check = check
        self._path = path
        self._durable = durable
        self.committed = False
        self._mode = None
        with contextlib.suppress(FileNotFoundError):
            self._mode = os.stat(path).st_mode
            if stat.S_ISDIR(self._mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
            if not stat.S_ISREG(self._mode):
                raise ValueError(f"{path} is not a regular file, so it will not be replaced")
        self._draft = path.with_name(f".{os.fsdecode(os.fsencode(path.name)[:_NAME_BYTES])}.draft")

    def __enter__(self) -> Self:
        self.fd = _locked_open(self._draft, self._check)
        if self._mode is not None:
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                os.fchmod(self.fd, stat.S_IMODE(self._mode) | 0o600)
        return self

    def commit(self) -> None:
        file_settle(self.fd, self._durable)
        os.replace(self._draft, self._path)
        self.committed = True
        if self._durable:
            folder_sync(self._path.parent)

    def __exit__(self, *_: object) -> None:
        if not self.committed:
            files_remove([self._draft])
        with contextlib.suppress(OSError):
            fcntl.flock(self.fd, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(self.fd)


def shard_names(count: int) -> list[str]:
    """Names that no earlier save has used, so that its shards stay whole beside these."""
    token = secrets.token_hex(4)
    return [f"model-{token}-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]


def _strays_remove(folder: Path) -> None:
    """Removes our shards that the index does not name. An unreadable index spares them all."""
    try:
        named = {folder / name for name in index_read(folder / INDEX).values()}
    except FileNotFoundError:
        named = set()
    except (OSError, ValueError):
        return
    files_remove({path for path in folder.iterdir() if _OUR_SHARD.fullmatch(path.name)} - named)


class FolderDraft:
    """New shards, which `commit()` makes the folder's checkpoint by replacing its index."""

    def __init__(
        self, folder: Path, names: list[str], durable: bool, check: Callable[[], None]
    ) -> None:
        self._check = check
        self._folder = folder
        self._paths = [folder / name for name in names]
        self._durable = durable
        self.fds: list[int] = []

    def __enter__(self) -> Self:
        folder_make(self._folder, self._durable)
        with contextlib.ExitStack() as stack:
            self._index = FileDraft(self._folder / INDEX, self._durable, self._check)
            stack.enter_context(self._index)
            _strays_remove(self._folder)
            # Listed now, because the next save may begin as soon as the index is replaced.
            self._replaced = [
                path
                for path in self._folder.iterdir()
                if _OUR_SHARD.fullmatch(path.name) or _TRANSFORMERS_SHARD.fullmatch(path.name)
            ]
            stack.callback(self._discard)
            for path in self._paths:
                self.fds.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
                stack.callback(os.close, self.fds[-1])
            self._cleanup = stack.pop_all()
        return self

    def _discard(self) -> None:
        if not self._index.committed:
            files_remove(self._paths[: len(self.fds)])

    def commit(self, index: bytes) -> None:
        with open(self._index.fd, "wb", closefd=False) as file:
            file.write(index)
        for fd in self.fds:
            file_settle(fd, self._durable)
        if self._durable:
            folder_sync(self._folder)
        self._index.commit()
        # Readers prefer a single file, so while there is one, it is still the checkpoint.
        with contextlib.suppress(FileNotFoundError):
            (self._folder / SINGLE).unlink()
            if self._durable:
                folder_sync(self._folder)
        files_remove(self._replaced)

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
