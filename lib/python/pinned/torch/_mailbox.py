# SPDX-License-Identifier: MIT
"""How a batch's small pieces travel: as one letter, on a socket that each worker has to itself.

That is quicker than asking for a slot. They must stay out of PyTorch's pipe, which they would fill.
A worker that is blocked there cannot exit, and if killed leaves half a message that hangs the
reader. A letter is sent whole or not at all, and nobody waits for one.
"""

import pickle
import socket

LETTER_BYTES = 64 << 10

# The worker, the letter's number and its size. A class would take longer to pickle than to send.
Letter = tuple[int, int, int]


class Sender:
    def __init__(self, worker: int, end: socket.socket) -> None:
        self._worker = worker
        self._end = end
        self._end.setblocking(False)
        self._number = 0

    def post(self, pieces: dict[int, bytes]) -> Letter | None:
        """Returns None if the mailbox is full or closed."""
        self._number += 1
        message = pickle.dumps((self._number, pieces))
        try:
            self._end.send(message, socket.MSG_NOSIGNAL)
        except OSError:
            return None
        return self._worker, self._number, len(message)


class Mailboxes:
    """The main process's ends of the sockets."""

    def __init__(self, ends: list[socket.socket]) -> None:
        self._ends = ends
        for end in ends:
            end.setblocking(False)

    def collect(self, letter: Letter) -> dict[int, bytes]:
        """Drops the letters before it, whose batches were lost to an exception."""
        worker, number, size = letter
        while message := self._ends[worker].recv(size + 1):
            if len(message) == size:
                found: tuple[int, dict[int, bytes]] = pickle.loads(message)
                if found[0] == number:
                    return found[1]
        raise EOFError("a worker's mailbox lacks a part of this batch")

    def close(self) -> None:
        for end in self._ends:
            end.close()
