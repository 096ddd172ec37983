# SPDX-License-Identifier: MIT
"""How a batch's small pieces travel: as one letter, on a socket that each worker has to itself.

That is quicker than asking for a slot. They must stay out of PyTorch's pipe, which they would fill.
A worker that is blocked there cannot exit, and if killed leaves half a message that hangs the
reader. A letter is sent whole or not at all, and nobody waits for one.
"""

import contextlib
import ctypes
import pickle
import socket

import torch

from ._channel import pair

LETTER_BYTES = 64 << 10
_MAILBOX_BYTES = 4 * LETTER_BYTES  # which Linux doubles, after capping it at net.core.wmem_max

# The worker, the letter's number and its size; a class would take longer to pickle than to send.
# Or, if the mailbox is full or missing, the letter itself in PyTorch's shared memory.
Letter = tuple[int, int, int] | torch.UntypedStorage


class Sender:
    def __init__(self, worker: int, fd: int | None) -> None:
        self._worker = worker
        self._number = 0
        # Without its family, the socket would be refused where a test suite forbids the network.
        self._end = None if fd is None else socket.socket(socket.AF_UNIX, fileno=fd)
        if self._end:
            self._end.setblocking(False)

    def post(self, pieces: dict[int, bytes]) -> Letter:
        self._number += 1
        message = pickle.dumps((self._number, pieces))
        if self._end:
            with contextlib.suppress(OSError):
                self._end.send(message, socket.MSG_NOSIGNAL)
                return self._worker, self._number, len(message)
        shared: torch.UntypedStorage = torch.UntypedStorage._new_shared(len(message))  # type: ignore[no-untyped-call]
        ctypes.memmove(shared.data_ptr(), message, len(message))
        return shared


class Mailboxes:
    """The main process's ends of the sockets."""

    def __init__(self) -> None:
        self._ends: dict[int, socket.socket] = {}

    def open(self, worker: int) -> socket.socket:
        """Returns the worker's end."""
        self._ends[worker], theirs = pair()
        self._ends[worker].setblocking(False)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAILBOX_BYTES)
        return theirs

    def collect(self, letter: Letter) -> dict[int, bytes]:
        """Drops the letters before it, whose batches were lost to an exception."""
        if not isinstance(letter, tuple):
            return _read(ctypes.string_at(letter.data_ptr(), letter.nbytes()))[1]
        worker, wanted, size = letter
        while message := self._ends[worker].recv(size + 1):
            if len(message) == size:
                number, pieces = _read(message)
                if number == wanted:
                    return pieces
        raise EOFError("a worker's mailbox lacks a part of this batch")

    def close(self) -> None:
        for end in self._ends.values():
            end.close()


def _read(message: bytes) -> tuple[int, dict[int, bytes]]:
    number, pieces = pickle.loads(message)
    return number, pieces
