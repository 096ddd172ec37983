# SPDX-License-Identifier: MIT
"""In a worker: keeps batches that nobody will read from holding up its exit.

A worker that was interrupted, or has lost its parent, waits until its queue has written everything
to the pipe. PyTorch writes only tensors' descriptions there, which always fit. We write small
batches whole, and those fill the pipe.
"""

import multiprocessing.util
import socket
import weakref
from typing import Any

from . import _channel

# After a queue is closed (10), and just before multiprocessing waits for its thread (-5).
_EXIT_PRIORITY = -4
_CHECK_SECONDS = 0.05


class ResultQueue:
    """An iterator's queue of batches, and the event that says that it wants no more of them.

    PyTorch makes both after our collate function, so they are looked up late: by a forked worker in
    its copy of the iterator, and for a spawned worker when that function is pickled.
    """

    def __init__(self, iterator: object) -> None:
        self._iterator: weakref.ref[object] | None = weakref.ref(iterator)
        self._queue: Any = None
        self._done: Any = None

    def __getstate__(self) -> dict[str, Any]:
        queue, done = self._find()
        return {"_iterator": None, "_queue": queue, "_done": done}

    def flush_at_exit(self, end: socket.socket) -> None:
        queue, done = self._find()
        if queue and done:
            multiprocessing.util.Finalize(None, _flush, (queue, done, end), None, _EXIT_PRIORITY)

    def _find(self) -> tuple[Any, Any]:
        if self._iterator is None:
            return self._queue, self._done
        iterator = self._iterator()
        return (
            getattr(iterator, "_worker_result_queue", None),
            getattr(iterator, "_workers_done_event", None),
        )


def _flush(queue: Any, done: Any, end: socket.socket) -> None:
    """Waits for the queue's writer for only as long as the main process may read.

    To leave sooner would lose batches, and could leave the lock that all workers write under held.
    """
    writer = getattr(queue, "_thread", None)
    while writer and writer.is_alive() and not done.is_set():
        writer.join(_CHECK_SECONDS)
        if _channel.is_hung_up(end):
            break
    if writer:
        queue.cancel_join_thread()
