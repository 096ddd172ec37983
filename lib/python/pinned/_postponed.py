# SPDX-License-Identifier: MIT
"""Releases of dropped pools and regions, which have to wait while a CUDA graph uses them.

There is no lock here: a finalizer may interrupt any of this, and take the program's own locks.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

_OTHER_THREAD_SECONDS = 3  # bounded, since its finalizer may be waiting for this thread
_POLL_SECONDS = 0.001

# Each returns whether it succeeded.
_releases: list[Callable[[], bool]] = []
_released = 0
# One for each call of postponed_retry() that is running.
_retries: set[object] = set()

os.register_at_fork(after_in_child=_retries.clear)


def release_or_postpone(release: Callable[[], bool]) -> bool:
    if not (released := release()):
        _releases.append(release)
    return released


def postponed_retry() -> None:
    global _released
    if not _releases:
        return
    retry = object()
    try:
        _retries.add(retry)
        with contextlib.suppress(IndexError):  # another thread is doing the same
            for _ in range(len(_releases)):
                if release_or_postpone(_releases.pop(0)):
                    _released += 1
    finally:
        _retries.discard(retry)


def with_room(take: Callable[[], _Result]) -> _Result:
    """Calls `take`, and once more if it runs out of memory and a postponed release frees some."""
    before = _released
    try:
        return take()
    except MemoryError:
        postponed_retry()
        others, deadline = _retries.copy(), time.monotonic() + _OTHER_THREAD_SECONDS
        while others & _retries and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if _released == before:
            raise
    return take()
