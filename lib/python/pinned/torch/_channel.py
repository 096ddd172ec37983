# SPDX-License-Identifier: MIT
"""How a worker asks the main process for a slot: one message each way on a socket of its own."""

import os
import pickle
import select
import socket
from typing import NamedTuple

_MESSAGE_BYTES = 64 << 10


class Greeting:
    """Tells a worker that its requests will be answered. Comes with its end of its mailbox."""


class Request(NamedTuple):
    size: int
    mapped: set[int]  # slots that the worker has mapped
    unused: list[int]  # slots that the worker was granted and gives back


class Grant(NamedTuple):
    slot: int  # comes with its descriptor, unless the worker has it mapped
    retired: list[int]  # slots that the worker should unmap


class Refusal(NamedTuple):
    reason: str


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(
    end: socket.socket, message: Greeting | Request | Grant | Refusal, fd: int | None = None
) -> None:
    data = pickle.dumps(message)
    if fd is None:
        end.send(data, socket.MSG_NOSIGNAL)
    else:
        socket.send_fds(end, [data], [fd])


def wait(end: socket.socket) -> None:
    """Waits for a message. A blocking socket would not do: all its holders can change that mode."""
    poll = select.poll()
    poll.register(end, select.POLLIN)
    poll.poll()


def receive(end: socket.socket) -> tuple[object, int | None]:
    data, fds, _, _ = socket.recv_fds(end, _MESSAGE_BYTES, 1)
    for fd in fds:
        os.set_inheritable(fd, False)
    if not data:
        raise EOFError("the DataLoader has shut down")
    return pickle.loads(data), fds[0] if fds else None
