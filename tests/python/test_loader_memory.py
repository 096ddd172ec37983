# SPDX-License-Identifier: MIT
"""When a batch's memory is reused, and that none of it leaks."""

import gc
import os
import resource
import threading
import time

import pytest
import samples
import torch
from pinned.torch import DataLoader
from samples import Mapped, in_slot
from support import MiB, environment, isolated, open_descriptors, python
from torch.utils import data

IMAGES = Mapped(samples.image, 400)


def is_intact(images, first):
    expected = torch.arange(first, first + len(images)).view(-1, *[1] * (images.dim() - 1))
    return bool((images == expected).all())


def collate_checked(collate):
    def check(batch):
        images, _ = collate(batch)
        return images, samples.mapping_of(images)

    return check


@pytest.mark.parametrize("collate", [data.default_collate, samples.collate_stack])
def test_workers_collate_straight_into_what_the_user_gets(collate):
    loader = DataLoader(IMAGES, 8, num_workers=2, collate_fn=collate_checked(collate))
    for index, (images, mapping) in enumerate(loader):
        assert is_intact(images, 8 * index)
        assert in_slot(images)
        assert "pinned" in mapping
    assert len(loader._pinned_store.made) <= 8


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[:, 1, 5], lambda x: x.numpy()[:, 2], torch.Tensor.detach]
)
def test_keeping_every_batch(keep):
    loader = DataLoader(IMAGES, 4, num_workers=2, pin_memory=True)
    kept = [[keep(images) for images, _ in loader] for _ in range(2)]
    assert len(loader._pinned_store.made) <= 20
    del loader
    gc.collect()
    for epoch in kept:
        assert all(is_intact(torch.as_tensor(x), 4 * index) for index, x in enumerate(epoch))


def test_keeping_labels_holds_no_slot():
    loader = DataLoader(IMAGES, 4, num_workers=2)
    kept = [(labels, in_slot(images)) for images, labels in loader]
    assert torch.cat([labels for labels, _ in kept]).tolist() == list(range(400))
    assert all(direct for _, direct in kept)


@pytest.mark.parametrize("persistent", [False, True])
def test_early_exits_reuse_the_slots(persistent):
    loader = DataLoader(IMAGES, 4, num_workers=2, persistent_workers=persistent)
    kept = next(iter(loader))[0]
    for _ in range(12):
        for index, (images, _) in zip(range(3), loader, strict=False):
            assert is_intact(images, 4 * index)
    assert is_intact(kept, 0)
    assert len(loader._pinned_store.made) <= 10


def test_two_iterators_at_once():
    loader = DataLoader(IMAGES, 4, num_workers=1)
    ahead = iter(loader)
    next(ahead)
    for index, (first, second) in enumerate(zip(ahead, loader, strict=False)):
        assert is_intact(first[0], 4 * index + 4)
        assert is_intact(second[0], 4 * index)


def test_growing_batches_retire_small_slots():
    dataset = Mapped(
        lambda index: torch.full(((index + 1) * MiB // 4,), index, dtype=torch.int32), 60
    )
    loader = DataLoader(dataset, num_workers=1)
    for index, batch in enumerate(loader):
        assert is_intact(batch, index)
    assert len(loader._pinned_store.made) <= 10


def test_failing_collate_fn_gives_its_slots_back():
    def collate(batch):
        data.default_collate(batch)
        raise ValueError("after stacking")

    loader = DataLoader(IMAGES, 8, num_workers=1, collate_fn=collate)
    batches = iter(loader)
    for _ in range(50):
        with pytest.raises(ValueError, match="after stacking"):
            next(batches)
    assert len(loader._pinned_store.made) <= 4


@isolated
def test_forked_process_gets_slots_of_its_own():
    loader = DataLoader(Mapped(samples.image, 40), 4, num_workers=1)
    kept = list(loader)[-1][0]
    if not (child := os.fork()):
        try:
            del kept
            loader.dataset.make = lambda index: samples.image(-1)
            os._exit(0 if len(list(loader)) == 10 else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert is_intact(kept, 36)


@isolated
def test_nothing_outlives_the_loader():
    list(DataLoader(IMAGES, 40, num_workers=1))
    gc.disable()
    time.sleep(0.5)
    before = open_descriptors(), threading.active_count()
    for stop in (None, 2):
        for index, _ in enumerate(DataLoader(IMAGES, 40, num_workers=2)):
            if index == stop:
                break
    del _
    deadline = time.monotonic() + 10
    while open_descriptors() > before[0] or threading.active_count() > before[1]:
        assert time.monotonic() < deadline, (open_descriptors(), threading.enumerate())
        time.sleep(0.05)


@isolated
def test_idle_loaders_cost_next_to_nothing():
    loaders = [DataLoader(IMAGES, 4, sampler=range(12), num_workers=1) for _ in range(200)]
    list(loaders[0])
    before = open_descriptors()
    for loader in loaders:
        assert all(in_slot(images) for images, _ in loader)
    assert open_descriptors() <= before + 16
    assert sum(slot.size for slot in samples.slots()) <= 8 * MiB


@isolated
def test_small_loader_neither_uses_nor_keeps_large_slots():
    large, small = (DataLoader(IMAGES, n, sampler=range(4 * n), num_workers=1) for n in (40, 2))
    for loader in (large, small, large, small):
        assert all(in_slot(images) for images, _ in loader)
    del large
    assert {slot.size for slot in samples.slots()} == {2 * MiB}


def test_tensors_that_come_late_are_noticed():
    dataset = Mapped(lambda index: "text" if index < 10 else samples.image(index)[0], 270)
    loader = DataLoader(dataset, None, num_workers=1)
    assert [x if isinstance(x, str) else in_slot(x) for x in loader][9::260] == ["text", True]


def test_small_batches_need_no_slot():
    with samples.deliveries() as slots:
        assert len(list(DataLoader(torch.zeros(64, 128), 8, num_workers=1))) == 8
    assert not slots


@isolated
def test_few_descriptors_are_enough():
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 120,) * 2)
    loader = DataLoader(IMAGES, 4, num_workers=2, collate_fn=samples.collate_list)
    assert [int(x[0, 0, 0]) for batch in list(loader) for x, _ in batch] == list(range(400))


@isolated
def test_dead_worker_is_an_error_and_harms_no_batch():
    loader = DataLoader(Mapped(samples.dying), 2, num_workers=2, prefetch_factor=1)
    kept = []
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        for images, _ in loader:
            kept.append(images)
    loader.dataset.make = samples.image
    assert len(list(loader)) == 11
    assert kept
    assert all(is_intact(images, 2 * index) for index, images in enumerate(kept))


@pytest.mark.parametrize("setting", ["host_max:8M", "backend:driver", "no such setting"])
def test_batches_arrive_when_no_slot_can_be_had(setting):
    code = "import test_loader_memory as tests; tests.load_without_slots()"
    python("-c", code, env=environment(PINNED_CONF=setting))


def load_without_slots():
    with pytest.warns(UserWarning, match="slower way: .*(host_max|driver|no)") as warned:
        for collate in (None, samples.collate_stack, samples.collate_arrays):
            options = {"batch_size": 40, "sampler": range(80), "collate_fn": collate}
            ours = list(DataLoader(IMAGES, num_workers=1, **options))
            samples.assert_same(ours, list(data.DataLoader(IMAGES, **options)))
    assert len(warned) == 1
