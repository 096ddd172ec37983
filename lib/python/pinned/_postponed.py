# SPDX-License-Identifier: MIT
"""Releases of dropped pools and regions, which have to wait while a CUDA graph uses them.

There is no lock here: a finalizer may interrupt any of this, and take the program's own locks.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

_OTHER_THREAD_SECONDS = 3  # bounded, since its finalizer may be waiting for this thread

# Each returns whether it succeeded.
_releases: list[Callable[[], bool]] = []
_released = 0
# One for each call of postponed_retry() that is running. It is set when that call ends.
_retries: set[threading.Event] = set()

os.register_at_fork(after_in_child=_retries.clear)


def release_or_postpone(release: Callable[[], bool]) -> bool:
    if not (released := release()):
        _releases.append(release)
    return released


def postponed_retry() -> None:
    global _released
    if not _releases:
        return
    ended = threading.Event()
    try:
        _retries.add(ended)
        with contextlib.suppress(IndexError):  # another thread is doing the same
            for _ in range(len(_releases)):
                if release_or_postpone(_releases.pop(0)):
                    _released += 1
    finally:
        _retries.discard(ended)
        ended.set()


def with_room(take: Callable[[], _Result]) -> _Result:
    """Calls `take`, and once more if it runs out of memory and a postponed release frees some."""
    before = _released
    try:
        return take()
    except MemoryError:
        postponed_retry()
        for ended in list(_retries):
            ended.wait(_OTHER_THREAD_SECONDS)
        if _released == before:
            raise
    return take()
