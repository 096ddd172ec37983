# SPDX-License-Identifier: MIT
"""When a batch's memory is reused, and that none of it leaks."""

import gc
import os
import resource
import threading
import time

import pinned
import pytest
import samples
import torch
from samples import Mapped, in_slot, on_fake_gpu, our_loader
from support import RUNTIME, MiB, environment, isolated, open_descriptors, python

IMAGES = Mapped(samples.image, 400)


def is_intact(images, first):
    expected = torch.arange(first, first + len(images)).view(-1, *[1] * (images.dim() - 1))
    return bool((images == expected).all())


@on_fake_gpu
def test_keeping_labels_holds_no_slot():
    loader = our_loader(IMAGES, 4, num_workers=2)
    kept = [(labels, in_slot(images)) for images, labels in loader]
    assert torch.cat([labels for labels, _ in kept]).tolist() == list(range(400))
    assert all(direct for _, direct in kept)


@pytest.mark.parametrize("persistent", [False, True])
@on_fake_gpu
def test_early_exits_reuse_the_slots(persistent):
    loader = our_loader(IMAGES, 4, num_workers=2, persistent_workers=persistent)
    kept = next(iter(loader))[0]
    for _ in range(12):
        for index, (images, _) in zip(range(3), loader, strict=False):
            assert is_intact(images, 4 * index)
    assert is_intact(kept, 0)
    assert len(samples.slots()) <= 10


@on_fake_gpu
def test_two_iterators_at_once():
    loader = our_loader(IMAGES, 4, num_workers=1)
    ahead = iter(loader)
    next(ahead)
    for index, (first, second) in enumerate(zip(ahead, loader, strict=False)):
        assert is_intact(first[0], 4 * index + 4)
        assert is_intact(second[0], 4 * index)


@on_fake_gpu
def test_growing_batches_retire_small_slots():
    dataset = Mapped(
        lambda index: torch.full(((index + 1) * MiB // 4,), index, dtype=torch.int32), 60
    )
    loader = our_loader(dataset, num_workers=1)
    for index, batch in enumerate(loader):
        assert is_intact(batch, index)
    assert sum(slot.size for slot in samples.slots()) <= 10 * 60 * MiB


@on_fake_gpu
def test_idle_loaders_cost_next_to_nothing():
    loaders = [our_loader(IMAGES, 4, sampler=range(12), num_workers=1) for _ in range(40)]
    list(loaders[0])
    before = open_descriptors()
    for loader in loaders:
        assert all(in_slot(images) for images, _ in loader)
    assert open_descriptors() <= before + 16
    assert sum(slot.size for slot in samples.slots()) <= 16 * MiB


@on_fake_gpu
def test_small_batches_need_no_slot():
    with samples.deliveries() as slots:
        assert len(list(our_loader(torch.zeros(64, 128), 8, num_workers=1))) == 8
    assert not slots


@on_fake_gpu
def test_few_descriptors_are_enough():
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 120,) * 2)
    loader = our_loader(IMAGES, 4, num_workers=2, collate_fn=samples.collate_list)
    assert [int(x[0, 0, 0]) for batch in list(loader) for x, _ in batch] == list(range(400))


@on_fake_gpu
def test_dead_worker_is_an_error_and_harms_no_batch():
    loader = our_loader(Mapped(samples.dying), 2, num_workers=2, prefetch_factor=1)
    kept = []
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        for images, _ in loader:
            kept.append(images)
    loader.dataset.make = samples.image
    assert len(list(loader)) == 11
    assert kept
    assert all(is_intact(images, 2 * index) for index, images in enumerate(kept))


@pytest.mark.parametrize("collate", [None, "collate_stack"])
@on_fake_gpu
def test_the_user_gets_the_slot_that_the_worker_filled(collate):
    collate = collate and getattr(samples, collate)
    for index, (images, _) in enumerate(our_loader(IMAGES, 8, num_workers=2, collate_fn=collate)):
        assert is_intact(images, 8 * index)
        assert in_slot(images) and images.is_pinned()
    assert len(samples.slots()) <= 8


KEEP = {
    "tensor": lambda x: x,
    "view": lambda x: x[:, 1, 5],
    "array": lambda x: x.numpy()[:, 2],
    "detached": torch.Tensor.detach,
}


@pytest.mark.parametrize("what", KEEP)
@on_fake_gpu
def test_keeping_every_batch(what):
    loader = our_loader(IMAGES, 4, num_workers=2)
    kept = [[KEEP[what](images) for images, _ in loader] for _ in range(2)]
    assert len(samples.slots()) <= 2 * 16
    del loader
    gc.collect()
    for epoch in kept:
        assert all(is_intact(torch.as_tensor(x), 4 * index) for index, x in enumerate(epoch))


@on_fake_gpu
def test_failing_stacks_give_their_slots_back():
    dataset = Mapped(lambda index: torch.zeros(100_000 + index), 100)
    batches = iter(our_loader(dataset, 2, num_workers=1))
    for _ in range(50):
        with pytest.raises(RuntimeError, match="equal size"):
            next(batches)
    assert 1 <= len(samples.slots()) <= 2


@on_fake_gpu
def test_only_slots_outlive_the_loader():
    def in_use():
        return open_descriptors() - len(samples.slots()), threading.active_count()

    for _ in range(2):  # the library opens a descriptor at the first fork that follows its use
        list(our_loader(IMAGES, 40, num_workers=1))
    gc.disable()
    time.sleep(0.5)
    before = in_use()
    for stop in (None, 2):
        for index, _ in enumerate(our_loader(IMAGES, 40, num_workers=2)):
            if index == stop:
                break
    del _
    deadline = time.monotonic() + 10
    while in_use() != before or not all(slot.returned for slot in samples.slots()):
        assert time.monotonic() < deadline, (before, in_use(), threading.enumerate())
        time.sleep(0.05)


@on_fake_gpu
def test_a_loader_for_each_epoch_reuses_the_slots():
    for _ in range(10):
        assert all(in_slot(x) for x, _ in our_loader(IMAGES, 4, sampler=range(40), num_workers=1))
    assert len(samples.slots()) <= 6


@on_fake_gpu
def test_small_batches_keep_out_of_large_slots():
    for size in (40, 2, 40, 2):
        for images, _ in our_loader(IMAGES, size, sampler=range(4 * size), num_workers=1):
            (slot,) = (slot for slot in samples.slots() if slot.ptr == images.data_ptr())
            assert slot.size <= 4 * images.nbytes


@pytest.mark.parametrize("setting", ["host_max:32M", "backend:driver"])
def test_batches_arrive_when_no_slot_can_be_had(setting):
    code = "import test_loader_memory as tests; tests.load_without_slots()"
    python("-c", code, env=environment(os.path.dirname(__file__), **RUNTIME, PINNED_CONF=setting))


def load_without_slots():
    options = {"batch_size": 4, "sampler": range(160), "num_workers": 2, "prefetch_factor": 5}
    torch.cuda.init()
    with pytest.warns(UserWarning, match="slower way: .*(host_max|driver)") as warned:
        for collate in (None, samples.collate_stack):
            loader = our_loader(IMAGES, collate_fn=collate, **options)
            for index, (images, _) in enumerate(loader):
                time.sleep(0.02)  # so that the workers get ahead
                assert is_intact(images, 4 * index) and images.is_pinned()
    assert sum("slower" in str(each.message) for each in warned) == 1


@on_fake_gpu
def test_tensors_that_come_late_are_noticed():
    dataset = Mapped(lambda index: "text" if index < 10 else samples.image(index)[0], 270)
    loader = our_loader(dataset, None, num_workers=1)
    assert [x if isinstance(x, str) else in_slot(x) for x in loader][9::260] == ["text", True]


@on_fake_gpu
def test_emptying_pytorchs_cache_closes_the_idle_slots():
    kept = list(our_loader(IMAGES, 4, sampler=range(24), num_workers=2))[-1][0]
    assert len(samples.slots()) == 6
    torch._C._host_emptyCache()
    assert len(samples.slots()) == 1 and is_intact(kept, 20)
    del kept
    torch._C._host_emptyCache()
    assert not samples.slots() and pinned.stats().reserved_bytes == 0


@isolated(**RUNTIME, PINNED_CONF="host_max:64M")
def test_idle_slots_make_way_for_a_pinned_tensor():
    list(our_loader(IMAGES, 4, sampler=range(40), num_workers=2))
    assert len(samples.slots()) == 10
    assert torch.empty(56 * MiB, dtype=torch.uint8, pin_memory=True).is_pinned()
