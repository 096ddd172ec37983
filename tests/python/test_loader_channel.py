# SPDX-License-Identifier: MIT
"""No batch gets another's memory or bytes when the workers' sockets are disturbed."""

import errno
import multiprocessing
import resource
import signal
import socket
import time
from unittest import mock

import pytest
import samples
import torch
from pinned.torch import DataLoader, _channel, _mailbox, _slots, _unpacking
from samples import Mapped, assert_same, in_slot, small
from support import isolated, open_descriptors
from torch.utils import data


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
    take = _slots.SlotStore.take

    def slowly(*arguments):
        time.sleep(seconds)
        return take(*arguments)

    return mock.patch.object(_slots.SlotStore, "take", slowly)


@isolated
def test_default_socket_timeout():
    socket.setdefaulttimeout(30)
    with slow_grants(0.05):
        for index, batch in enumerate(DataLoader(Mapped(reopening_sockets, 4), 1, num_workers=1)):
            assert in_slot(batch)
            assert_same(batch[0], growing(index))


@isolated
def test_alarm_while_waiting_for_a_slot():
    def give_up(*_):
        raise LookupError("too slow")

    def interrupted_once(end):
        _channel.wait = wait
        signal.signal(signal.SIGALRM, give_up)
        signal.raise_signal(signal.SIGALRM)

    wait, _channel.wait = _channel.wait, interrupted_once
    with pytest.warns(UserWarning, match="slower way: .*unanswered"):
        batches = iter(DataLoader(Mapped(growing, 3), 1, num_workers=1))
        with pytest.raises(LookupError, match="too slow"):
            next(batches)
        assert_same([batch[0] for batch in batches], [growing(1), growing(2)])


@isolated
def test_full_mailbox_takes_no_slot_and_few_descriptors():
    all_made = multiprocessing.Event()

    def rows(index):
        if index == 19:
            all_made.set()
        return [torch.empty(0), *(torch.full((30,), index + row / 512) for row in range(500))]

    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 60,) * 2)
    with samples.deliveries() as slots:
        batches = iter(DataLoader(Mapped(rows, 20), None, num_workers=1, prefetch_factor=20))
        assert all_made.wait(60)
        for index, batch in enumerate(batches):
            assert_same(torch.cat(batch), torch.cat(rows(index)))
    assert index == 19
    assert not slots


@isolated
def test_many_workers_start_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 7 * 8 + 4,) * 2)
    batches = DataLoader(Mapped(small, 64), 4, num_workers=8)
    assert [int(batch[0, 0]) for batch in batches] == list(range(0, 64, 4))


@isolated
def test_small_batches_arrive_without_a_mailbox():
    with mock.patch.object(_mailbox, "pair", side_effect=OSError(errno.EMFILE, "none left")):
        ours = list(DataLoader(Mapped(small), 4, num_workers=2))
    assert_same(ours, list(data.DataLoader(Mapped(small), 4)))


@isolated
def test_forked_child_reads_small_batches_from_persistent_workers():
    loader = DataLoader(Mapped(small), 4, num_workers=2, persistent_workers=True)
    expected = list(data.DataLoader(Mapped(small), 4))
    assert_same(list(loader), expected)
    child = multiprocessing.Process(target=lambda: assert_same(list(loader), expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


@isolated
def test_forked_child_is_told_why_large_batches_do_not_reach_it():
    def read():
        with pytest.raises(Exception, match="make a new DataLoader"):
            list(loader)
        assert_same(list(DataLoader(images, 4, num_workers=2)), expected)

    images = Mapped(samples.image, 16)
    loader = DataLoader(images, 4, num_workers=2, persistent_workers=True)
    expected = list(loader)
    child = multiprocessing.Process(target=read)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_same(list(loader), expected)


@isolated
def test_batches_arrive_where_only_unix_sockets_are_allowed():
    class Guarded(socket.socket):
        """A test suite may forbid the network like this, as with pytest-socket."""

        def __init__(self, family=-1, *arguments, **options):
            if family != socket.AF_UNIX:
                raise RuntimeError("the network is forbidden")
            super().__init__(family, *arguments, **options)

    with mock.patch("socket.socket", Guarded):
        ours = list(DataLoader(Mapped(small), 4, num_workers=2))
    assert_same(ours, list(data.DataLoader(Mapped(small), 4)))


def test_lost_batch_does_not_shift_the_others():
    batches = iter(DataLoader(Mapped(small, 16), 4, num_workers=1, in_order=False))
    with (
        mock.patch.object(_unpacking, "server_find", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        next(batches)
    assert [int(next(batches)[0, 0]) for _ in range(3)] == [4, 8, 12]
