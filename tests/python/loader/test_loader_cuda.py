# SPDX-License-Identifier: MIT
"""When the loader starts CUDA and pins its batches, on the fake driver."""

from unittest import mock

import pinned.torch
import pytest
import samples
import torch
from fake import held_torch_stream
from samples import Mapped, assert_same, in_slot, on_fake_gpu, our_loader, stock_loader
from stock_features import holds
from support import RUNTIME, isolated
from torch.utils import data

IMAGES = Mapped(samples.image, 80)


@on_fake_gpu
def test_without_pin_memory_the_loader_is_pytorchs_own():
    with mock.patch("torch.cuda.is_available") as asking:  # which starts the driver
        assert len(list(our_loader(IMAGES, 4, num_workers=2, pin_memory=False))) == 20
    asking.assert_not_called()
    assert not torch.cuda.is_initialized()

    pinned.torch.install(loader=True)
    torch.cuda.set_device(0)
    for workers in (0, 2):
        batches = iter(our_loader(IMAGES, 4, num_workers=workers, pin_memory=False))
        assert batches._collate_fn is data.default_collate
        assert not any(images.is_pinned() for images, _ in batches)


@isolated(CUDA_VISIBLE_DEVICES="")
def test_without_a_gpu_the_loader_is_pytorchs_own():
    batches = iter(our_loader(IMAGES, 4, num_workers=2))
    assert batches._collate_fn is data.default_collate
    assert len(list(batches)) == 20


@isolated(**RUNTIME, FAKE_RUNTIME_PEER="1")
def test_only_the_current_gpu_is_used():
    torch.cuda.set_device(1)
    assert all(in_slot(x) and x.is_pinned() for x, _ in our_loader(IMAGES, 4, num_workers=2))
    assert not torch._C._cuda_hasPrimaryContext(0)


@on_fake_gpu
def test_slots_wait_for_the_copies_that_pytorch_reports():
    copies, loader = [], our_loader(Mapped(samples.image, 200), 4, num_workers=2)
    batches = iter(loader)
    with held_torch_stream(3):
        for images, labels in batches:
            assert images.is_pinned() and labels.is_pinned()
            copies.append((images[1].cuda(non_blocking=True), labels.cuda(non_blocking=True)))
    torch.cuda.synchronize()
    assert len(samples.slots()) <= 20
    for index, (image, labels) in enumerate(copies):
        assert holds(image, 4 * index + 1)
        assert labels.tolist() == list(range(4 * index, 4 * index + 4))


@isolated(**RUNTIME, CXX="/missing", XDG_CACHE_HOME="/dev/null/missing")
def test_without_a_shim_the_loader_is_pytorchs_own():
    with pytest.warns(UserWarning, match="keeps its own"):
        batches = iter(our_loader(IMAGES, 4, num_workers=2))
    assert batches._collate_fn is data.default_collate
    assert all(images.is_pinned() for images, _ in batches)


@on_fake_gpu
def test_without_workers_only_large_samples_go_our_way():
    for make, large in ((samples.image, True), (samples.noisy, False)):
        dataset = list(map(make, range(40)))
        batches = iter(our_loader(dataset, 4))
        assert_same(list(batches), list(stock_loader(dataset, 4)))
        assert bool(batches._collate_fn._patience) == large
