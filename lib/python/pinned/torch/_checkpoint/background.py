# SPDX-License-Identifier: MIT
"""Runs a save on a thread of its own, while its caller only waits.

Python runs signal handlers in the middle of the main thread's code. A handler that saves, as on
preemption, must wait for the save that it interrupted, which therefore has to go on without it.
"""

import os
import threading
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, Future

import torch

from .tensors import streams_wait

# Its `saving` is set while this thread does a save's work itself, for want of another thread.
_this_thread = threading.local()


def _current_streams(tensors: Collection[torch.Tensor]) -> list[torch.cuda.Stream]:
    """Setting these in order also selects a GPU that is already in use."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    devices = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
    return [torch.cuda.current_stream(device) for device in (None, *devices)]


def thread_start(thread: threading.Thread) -> bool:
    """Returns False at the limit on threads, and at exit, where Python 3.12 allows no new one."""
    try:
        thread.start()
    except RuntimeError:
        if thread in threading.enumerate() or thread.ident:
            raise  # it did start, so the error is a signal handler's
        return False
    return True


class Save:
    """One save. Its work calls `check()` now and then, and may `release()` the caller early.

    An error's frames hold the tensors and this object. So this keeps neither an error nor the
    future, or the tensors would stay until the next garbage collection.
    """

    def __init__(self) -> None:
        self._refusals: list[Exception] = []
        self._abandoned = False
        self._released = False
        # An Event's own lock could be held by the code that a handler interrupts.
        self._caller = threading.Lock()
        self._caller.acquire()

    def check(self) -> None:
        """Raises if the caller was interrupted, and so may have changed the tensors."""
        if self._abandoned:
            raise CancelledError("the save was abandoned")

    def release(self) -> None:
        """Lets the caller go on, as the tensors are no longer needed."""
        if not self._released:
            self._released = True
            self._caller.release()

    def refuse(self, error: Exception) -> None:
        """Has `run` raise the error, which the future never gets. The work must then return."""
        self._refusals.append(error)

    def run(
        self, work: Callable[[], None], tensors: Collection[torch.Tensor], future: Future[None]
    ) -> Future[None]:
        """Does `work` on the caller's CUDA streams. Returns once it has released or ended."""
        if getattr(_this_thread, "saving", False):
            raise RuntimeError(
                "cannot save in the middle of another save, for which no thread could be started"
            )
        streams_wait([tensor for tensor in tensors if tensor.is_cpu])
        future.set_running_or_notify_cancel()
        # Not a daemon, so the interpreter waits for it at exit.
        thread = threading.Thread(
            target=self._run,
            args=(work, future, _current_streams(tensors)),
            name="pinned-save",
            daemon=False,
        )
        try:
            started = thread_start(thread)
            if started:
                self._caller.acquire()
        except BaseException:
            self._abandoned = True
            if thread.ident and not self._released:
                self._caller.acquire()
            raise
        if not started:
            self._run_here(work, future)
        elif not threading.main_thread().is_alive():  # exit may be past waiting for threads
            thread.join()
        if self._refusals:
            raise self._refusals.pop()
        return future

    def _run_here(self, work: Callable[[], None], future: Future[None]) -> None:
        try:
            _this_thread.saving = True
            self._run(work, future, [])
        finally:
            _this_thread.saving = False

    def _run(
        self, work: Callable[[], None], future: Future[None], streams: list[torch.cuda.Stream]
    ) -> None:
        try:
            for stream in streams:
                torch.cuda.set_stream(stream)
            work()
        except BaseException as error:
            # Whoever keeps the error must not keep the staging with it.
            traceback.clear_frames(error.__traceback__)
            if not isinstance(error, Exception) and getattr(_this_thread, "saving", False):
                raise  # such as Ctrl-C, in the caller's own thread
            if not self._abandoned:  # or the caller has an error already
                future.set_exception(error)
        else:
            future.set_result(None)
        finally:
            del work, future  # this frame is one of the error's
            self.release()


class _Turns:
    """One save at a time, in the order of arrival. That bounds the staging, too."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._line: list[Save] = []
        self._moved = threading.Condition()

    def _is_first(self, save: Save) -> bool:
        with self._moved:
            return self._moved.wait_for(lambda: self._line[0] is save, timeout=0.1)

    def run(self, save: Save, work: Callable[[], None]) -> None:
        self._line.append(save)
        try:
            while not self._is_first(save):
                save.check()
            work()
        finally:
            with self._moved:
                self._line.remove(save)
                self._moved.notify_all()


turns = _Turns()
