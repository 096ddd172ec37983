# SPDX-License-Identifier: MIT
"""When the loader starts CUDA and pins its batches, on the fake driver."""

from unittest import mock

import overrides
import pytest
import samples
import torch
from pinned.torch import DataLoader
from samples import Mapped, assert_same, in_slot
from support import RUNTIME, isolated
from test_shims import held_stream, holds, release
from torch.utils import data

IMAGES = Mapped(samples.image, 80)


@isolated(**RUNTIME, FAKE_RUNTIME_PEER="1")
def test_cuda_is_untouched_until_the_process_uses_a_gpu():
    loader = DataLoader(IMAGES, 4, num_workers=2, persistent_workers=True)
    with mock.patch("torch.cuda.is_available") as asking:  # which starts the driver
        assert all(in_slot(images) for images, _ in loader)
        assert len(list(DataLoader(IMAGES, 4))) == 20
    asking.assert_not_called()
    assert not torch.cuda.is_initialized()

    torch.cuda.init()  # as asking for a GPU's name does
    assert all(in_slot(images) for images, _ in loader)
    assert not any(slot.pinned for slot in samples.slots())
    assert not any(map(torch._C._cuda_hasPrimaryContext, range(2)))

    for index, (images, labels) in enumerate(loader):
        if index == 3:
            torch.cuda.set_device(1)
        assert holds(images[1], 4 * index + 1)
        assert index < 8 or (images.is_pinned() and labels.is_pinned())
    assert in_slot(images)
    assert all(slot.pinned for slot in samples.slots())
    assert not torch._C._cuda_hasPrimaryContext(0)


@isolated(**RUNTIME, CXX="/missing", XDG_CACHE_HOME="/dev/null/missing")
def test_without_a_shim_no_copy_reads_a_slot_late():
    with pytest.warns(UserWarning), torch.cuda.stream(held_stream()):
        copies = []
        for images, _ in DataLoader(IMAGES, 4, num_workers=2, pin_memory=True):
            assert images.is_pinned() and not in_slot(images)
            copies.append(images[1].cuda(non_blocking=True))
    release()
    assert all(holds(copy, 4 * index + 1) for index, copy in enumerate(copies))
    for images, _ in DataLoader(IMAGES, 4, num_workers=2):
        assert in_slot(images) and not images.is_pinned()


@isolated(**RUNTIME)
def test_without_workers_only_large_samples_go_our_way():
    for make, large in ((samples.image, True), (samples.noisy, False)):
        dataset = list(map(make, range(40)))
        batches = iter(DataLoader(dataset, 4, pin_memory=True))
        ours = list(batches)
        assert all(tensor.is_pinned() for batch in ours for tensor in batch)
        assert_same(ours, list(data.DataLoader(dataset, 4)))
        assert bool(batches._collate_fn._patience) == large
    assert iter(DataLoader(IMAGES, 4))._collate_fn is data.default_collate


@isolated(**RUNTIME)
def test_pinned_stacks_where_empty_is_replaced():
    with overrides.replaced():
        ours = list(DataLoader(IMAGES, 4, sampler=range(8), pin_memory=True))
    assert_same(ours, list(data.DataLoader(IMAGES, 4, sampler=range(8))))


@isolated(**RUNTIME, PINNED_CONF="host_max:4M")
def test_batches_too_large_to_pin_still_arrive():
    torch.cuda.set_device(0)
    with pytest.warns(UserWarning, match="host_max"):
        ours = list(DataLoader(IMAGES, 20, num_workers=1))
    assert_same(ours, list(data.DataLoader(IMAGES, 20)))
