# SPDX-License-Identifier: MIT
"""Makes sure that somebody hears of a background save that has failed."""

import atexit
import ctypes
import functools
import logging
import os
from concurrent.futures import Future
from pathlib import Path

from ..._lib import WHEELS_OWN

_log = logging.getLogger("pinned")


class Outcome(Future[None]):
    """Logs a failure at once. Unless the program then asks for it, the process fails too."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._waiting: list[None] = []  # an item for each thread that is asking

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._waiting.append(None)
        try:
            error = super().exception(timeout)
        finally:
            self._waiting.pop()
        _unheard.failures.discard(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        try:
            super().result()
        finally:
            del self  # or the error would keep itself, and its caller's tensors, through this frame

    def set_exception(self, exception: BaseException | None) -> None:
        if not self._waiting:
            _log.error("libpinned: the save to %s failed: %r", self.folder, exception)
        _unheard.add(self)
        super().set_exception(exception)


class _Unheard:
    """The failures that nobody has asked for, which turn an exit status of 0 into 1."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)
        atexit.register(self._at_exit)

    def _renew(self) -> None:
        self.failures: set[Outcome] = set()
        self._exiting = False

    def add(self, failure: Outcome) -> None:
        self.failures.add(failure)
        _exit_wrap()
        if self._exiting:
            self._at_exit()

    def report(self) -> bool:
        folders = sorted({str(failure.folder) for failure in self.failures.copy()})
        if folders:
            _log.error("libpinned: the process fails, as a save to %s failed", ", ".join(folders))
        return bool(folders)

    def _at_exit(self) -> None:
        self._exiting = True
        if self.report():
            ctypes.CDLL(str(WHEELS_OWN)).pinned_success_forbid()


@functools.cache
def _exit_wrap() -> None:
    """multiprocessing ends a forked process with `os._exit`, which runs no exit handler."""
    original = os._exit
    vars(os)["_exit"] = lambda status: original(status or int(_unheard.report()))


_unheard = _Unheard()
