# SPDX-License-Identifier: MIT
"""A generator that runs in a forked process, a step at a time."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from job import Missing, Wrong

T = TypeVar("T")

PR_SET_PDEATHSIG = 1


class Failed(Exception):
    """The process raised an error, died or took too long."""


class Worker(Generic[T]):
    """Starts the first step at once. What the process prints goes to standard error."""

    def __init__(self, steps: Callable[[], Iterable[T]]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_steps_run, args=(steps, theirs)
        )
        self._process.start()
        self._running = True
        theirs.close()

    def step(self, deadline: float | None = None) -> T | None:
        """What the next step yields, or None at the end. Raises Missing, Wrong or Failed."""
        try:
            if not self._running:
                self._pipe.send(None)
            self._running = False
            if deadline is not None and not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                raise Failed("it ran out of time")
            answer: T | Exception | None = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            raise Failed(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """Kills the process and those that it started, and returns once its memory is free."""
        if self._pipe.closed:
            return
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has yet to make its group
        self._process.join()
        self._pipe.close()


def _steps_run(steps: Callable[[], Iterable[object]], pipe: Connection) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)
    try:
        for value in steps():
            pipe.send(value)
            pipe.recv()
        pipe.send(None)
    except (Missing, Wrong, Failed) as error:
        pipe.send(error)
    except ModuleNotFoundError as error:
        pipe.send(Missing(f"{error.name} is not installed"))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed(f"{type(error).__name__}: {error}".splitlines()[0]))
    pipe.poll(None)  # until close()


def in_new_process(steps: Callable[[], Iterable[T]], deadline: float | None = None) -> T:
    """Returns what `steps` first yields, and kills its process there."""
    with contextlib.closing(Worker(steps)) as worker:
        value = worker.step(deadline)
    assert value is not None
    return value
