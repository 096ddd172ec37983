# SPDX-License-Identifier: MIT
"""When a batch's memory is reused, and that none of it leaks."""

import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import fake
import numpy as np
import pinned
import pytest
import samples
import torch
from pinned.torch import DataLoader
from pinned.torch._slots import SlotStore
from samples import Mapped
from support import MiB, environment, isolated, open_descriptors, python, with_fake_driver
from torch.utils import data

IMAGES = Mapped(samples.image, 400)


def is_intact(images, first):
    expected = torch.arange(first, first + len(images)).view(-1, *[1] * (images.dim() - 1))
    return bool((images == expected).all())


def in_slot(loader, tensor):
    return any(0 <= tensor.data_ptr() - s.ptr < s.size for s in loader._store.slots.values())


def collate_checked(collate):
    def check(batch):
        images, _ = collate(batch)
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, end = (int(part, 16) for part in line.split()[0].split("-"))
                if start <= images.data_ptr() < end:
                    return images, line
        raise AssertionError("not mapped")

    return check


@pytest.mark.parametrize("collate", [data.default_collate, samples.collate_stack])
def test_workers_collate_straight_into_what_the_user_gets(collate):
    loader = DataLoader(IMAGES, 8, num_workers=2, collate_fn=collate_checked(collate))
    for index, (images, mapping) in enumerate(loader):
        assert is_intact(images, 8 * index)
        assert in_slot(loader, images)
        assert "pinned" in mapping
    assert len(loader._store.slots) <= 8


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[:, 1, 5], lambda x: x.numpy()[:, 2], torch.Tensor.detach]
)
def test_keeping_every_batch(keep):
    loader = DataLoader(IMAGES, 4, num_workers=2, pin_memory=True)
    kept = [[keep(images) for images, _ in loader] for _ in range(2)]
    assert len(loader._store.slots) <= 20
    del loader
    gc.collect()
    for epoch in kept:
        assert all(is_intact(torch.as_tensor(x), 4 * index) for index, x in enumerate(epoch))


def test_keeping_labels_holds_no_slot():
    loader = DataLoader(IMAGES, 4, num_workers=2)
    kept = [(labels, in_slot(loader, images)) for images, labels in loader]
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
    assert len(loader._store.slots) <= 10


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
    assert len(loader._store.slots) <= 10


def test_failing_collate_fn_gives_its_slots_back():
    def collate(batch):
        data.default_collate(batch)
        raise ValueError("after stacking")

    loader = DataLoader(IMAGES, 8, num_workers=1, collate_fn=collate)
    batches = iter(loader)
    for _ in range(50):
        with pytest.raises(ValueError, match="after stacking"):
            next(batches)
    assert len(loader._store.slots) <= 4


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
    while (open_descriptors(), threading.active_count()) > before and time.monotonic() < deadline:
        time.sleep(0.05)
    assert open_descriptors() <= before[0]
    assert threading.active_count() <= before[1]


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


@isolated(PINNED_CONF="host_max:8M")
def test_cap_is_a_memory_error():
    with pytest.raises(MemoryError, match="host_max"):
        list(DataLoader(IMAGES, 40, num_workers=1))


MID_EPOCH = """
import samples, pinned.torch
loader = pinned.torch.DataLoader(samples.Mapped(samples.image, 400), 4, num_workers=2)
batches = iter(loader)
kept = next(batches)
print(*(worker.pid for worker in batches._workers), flush=True)
"""


def test_exit_in_mid_epoch():
    assert len(python("-c", MID_EPOCH, timeout=60).split()) == 2


def test_workers_end_with_a_killed_parent():
    code = MID_EPOCH + "import time; time.sleep(100)"
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as parent:
        assert len(parent.stdout.readline().split()) == 2
        os.kill(parent.pid, signal.SIGKILL)
        parent.communicate(timeout=30)  # the workers hold the pipe open


@with_fake_driver
def test_slot_waits_for_its_copies():
    torch.cuda.is_available = lambda: False  # PyTorch itself cannot run on the fake driver
    stream, pool = fake.Stream(), pinned.default_pool()
    loader = DataLoader(IMAGES, 4, num_workers=2)
    loader._store = SlotStore(pool)
    size, uploads = 4 * samples.image(0)[0].nbytes, {}
    stream.hold()
    for index, (images, _) in enumerate(loader):
        if in_slot(loader, images):
            uploads[index] = pinned.default_pool(0).alloc(size)
            stream.upload(uploads[index].ptr, images.data_ptr(), size)
            pinned._lib.record_work(pool._handle, images.data_ptr(), stream.ptr)
    assert 8 <= len(uploads) <= len(loader._store.slots) <= 20
    stream.release()
    result = pinned.empty((4, size // 16), np.float32)
    for index, block in uploads.items():
        stream.download(result.ctypes.data, block.ptr, size)
        assert is_intact(torch.from_numpy(result), 4 * index)
    assert all(in_slot(loader, images) for images, _ in loader)
