# SPDX-License-Identifier: MIT
"""No batch gets another's memory or bytes when the workers' sockets are disturbed."""

import errno
import multiprocessing
import os
import resource
import signal
import socket
import time
from unittest import mock

import pytest
import samples
import torch
from pinned.torch._loader import main_process, slots, transport
from samples import Mapped, assert_same, in_slot, on_fake_gpu, our_loader, small, stock_loader
from support import open_descriptors


def growing(index):
    return torch.full((400000 * (1 + 3 * index),), float(index))


def reopening_sockets(index):
    """With a default timeout, a worker that starts late makes the others' sockets non-blocking."""
    socket.setdefaulttimeout(30)
    for fd in range(3, 200):
        try:
            socket.socket(fileno=fd).detach()
        except OSError:
            continue
    return growing(index)


def slow_grants(seconds):
    take = slots.take

    def slowly(*arguments):
        time.sleep(seconds)
        return take(*arguments)

    return mock.patch.object(slots, "take", slowly)


@on_fake_gpu
def test_default_socket_timeout():
    socket.setdefaulttimeout(30)
    with slow_grants(0.05):
        for index, batch in enumerate(our_loader(Mapped(reopening_sockets, 4), 1, num_workers=1)):
            assert in_slot(batch)
            assert torch.equal(batch[0], growing(index))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@on_fake_gpu
def test_batches_arrive_where_only_unix_sockets_are_allowed(method):
    class Guarded(socket.socket):
        """A test suite may forbid the network like this, as with pytest-socket."""

        def __init__(self, family=-1, *arguments, **options):
            if family != socket.AF_UNIX:
                raise RuntimeError("the network is forbidden")
            super().__init__(family, *arguments, **options)

    with mock.patch("socket.socket", Guarded):
        ours = list(our_loader(Mapped(small), 4, num_workers=2, multiprocessing_context=method))
    assert_same(ours, list(stock_loader(Mapped(small), 4)))


@on_fake_gpu
def test_alarm_while_waiting_for_a_slot():
    def give_up(*_):
        raise LookupError("too slow")

    def interrupt_once(_):
        def interrupted(end):
            transport.receive = receive
            signal.signal(signal.SIGALRM, give_up)
            signal.raise_signal(signal.SIGALRM)

        receive, transport.receive = transport.receive, interrupted

    batches = iter(our_loader(Mapped(growing, 3), num_workers=1, worker_init_fn=interrupt_once))
    with pytest.raises(LookupError, match="too slow"):
        next(batches)
    for index, batch in enumerate(batches, 1):
        assert in_slot(batch) and torch.equal(batch[0], growing(index))
    assert index == 2


@on_fake_gpu
def test_small_batches_arrive_while_their_socket_is_full():
    all_made = multiprocessing.Event()
    receive, received = main_process.SlotServer.packet_receive, []

    def rows(index):
        if index == 19:
            all_made.set()
        return [torch.empty(0), *(torch.full((28,), index + row / 512) for row in range(500))]

    def late(server, label):
        assert all_made.wait(60)
        received.append(label)
        return receive(server, label)

    main_process.SlotServer.packet_receive = late
    main_process._PACKETS_BUFFER_BYTES = 128 << 10
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 60,) * 2)
    batches = list(our_loader(Mapped(rows, 20), None, num_workers=1, prefetch_factor=20))
    assert_same(batches, list(stock_loader(Mapped(rows, 20), None)))
    assert 0 < len(received) < 20
    assert not samples.slots()


@on_fake_gpu
def test_descriptors_do_not_grow_with_the_workers():
    def used(make, workers):
        before = open_descriptors()
        batches = iter(make(range(8), num_workers=workers))
        next(batches)
        return open_descriptors() - before, batches

    kept = [used(our_loader, 1) for _ in range(2)]  # some descriptors are opened only once
    kept += [used(make, 12) for make in (our_loader, stock_loader)]
    assert kept[-2][0] <= kept[-1][0] + 2


@on_fake_gpu
def test_many_workers_packets_reach_their_own_batches():
    options = {"num_workers": 6, "prefetch_factor": 3}
    ours = list(our_loader(Mapped(small, 600), 2, **options))
    assert_same(ours, list(stock_loader(Mapped(small, 600), 2)))


@on_fake_gpu
def test_loader_without_descriptors_for_us_runs_as_stock():
    with mock.patch.object(transport, "socket_pair", side_effect=OSError(errno.EMFILE, "none")):
        ours = list(our_loader(Mapped(small), 4, num_workers=2))
    assert_same(ours, list(stock_loader(Mapped(small), 4)))


@on_fake_gpu
def test_slots_leave_scarce_descriptors_alone_even_if_low_numbers_are_free():
    torch.ones(1).pin_memory()
    files = [os.dup(0) for _ in range(200)]
    for fd in files[:30]:
        os.close(fd)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files[-1] + 10,) * 2)
    with pytest.warns(UserWarning, match="slower way: .*ulimit -n"):
        batches = list(our_loader(Mapped(samples.image, 160), 4, num_workers=1, prefetch_factor=20))
    assert len(batches) == 40 and not samples.slots()
