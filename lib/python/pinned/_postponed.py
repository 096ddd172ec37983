# SPDX-License-Identifier: MIT
"""Releases of dropped pools and regions, which have to wait while a CUDA graph uses them."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

# Each returns whether it succeeded.
_releases: list[Callable[[], bool]] = []
_ever_postponed = False
# Held while releases run. A finalizer that interrupts one may run the others.
_running = threading.RLock()


def _lock_renew() -> None:
    global _running
    _running = threading.RLock()


os.register_at_fork(after_in_child=_lock_renew)


def release_or_postpone(release: Callable[[], bool]) -> None:
    global _ever_postponed
    if not release():
        _ever_postponed = True
        _releases.append(release)


def postponed_retry(wait: bool = False) -> None:
    """If another thread is at it, this leaves the work to that one, unless told to `wait`."""
    running = _running
    if not running.acquire(blocking=wait):
        return
    try:
        for _ in range(len(_releases)):
            if _releases:
                release_or_postpone(_releases.pop(0))
    finally:
        running.release()


def with_room(take: Callable[[], _Result]) -> _Result:
    """Calls `take`, and once more if it runs out of memory that a postponed release may free."""
    try:
        return take()
    except MemoryError:
        if not _ever_postponed:  # an empty list may mean that another thread has just run them
            raise
    postponed_retry(wait=True)
    return take()
