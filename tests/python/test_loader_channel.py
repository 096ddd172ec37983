# SPDX-License-Identifier: MIT
"""No batch gets another's memory or bytes when the workers' sockets are disturbed."""

import signal
import socket
import time
from unittest import mock

import pytest
import samples
import torch
from pinned.torch import DataLoader, _slots, _unpacking
from samples import Mapped, assert_same, in_slot, small
from support import isolated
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

    def impatient(batch):
        if batch[0][0] == 0:
            signal.signal(signal.SIGALRM, give_up)
            signal.setitimer(signal.ITIMER_REAL, 1)
        return data.default_collate(batch)

    with slow_grants(3), pytest.warns(UserWarning, match="slower way: .*unanswered"):
        batches = iter(DataLoader(Mapped(growing, 3), 1, num_workers=1, collate_fn=impatient))
        with pytest.raises(LookupError, match="too slow"):
            next(batches)
        assert_same([batch[0] for batch in batches], [growing(1), growing(2)])


def test_full_mailbox_sends_batches_in_slots():
    dataset = Mapped(lambda index: (small(index), torch.empty(0)), 160)
    with samples.deliveries() as slots:
        batches = iter(DataLoader(dataset, None, num_workers=1, prefetch_factor=160))
        deadline = time.monotonic() + 60
        while not batches._pinned_server._granted:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert_same(list(batches), list(data.DataLoader(dataset, None)))
    assert 0 < len(slots) < 160


def test_lost_batch_does_not_shift_the_others():
    batches = iter(DataLoader(Mapped(small, 16), 4, num_workers=1, in_order=False))
    with (
        mock.patch.object(_unpacking, "server_find", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        next(batches)
    assert [int(next(batches)[0, 0]) for _ in range(3)] == [4, 8, 12]
