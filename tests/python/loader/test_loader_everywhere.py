# SPDX-License-Identifier: MIT
"""Loaders that others construct or subclass, with install(loader=True) and with our own class."""

import copy
import gc
import importlib.util
import multiprocessing.dummy
import pickle
from unittest import mock

import pinned.torch
import pytest
import samples
from samples import Mapped, assert_same, in_slot, on_fake_gpu, our_loader, stock_loader
from support import RUNTIME, environment, python
from torch.utils import data
from torch.utils.data import dataloader

IMAGES = Mapped(samples.image)


def expected():
    return list(stock_loader(IMAGES, 4))


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def assert_ours(loader):
    for batch, wanted in zip(loader, expected(), strict=True):
        assert in_slot(batch[0])
        assert_same(batch, wanted)


@needs("accelerate", "transformers", "lightning")
@on_fake_gpu
def test_frameworks_reach_the_same_loss():
    import frameworks

    frameworks.compare_with_stock(cpu=True)


class OwnIterator(data.DataLoader):
    def __iter__(self):
        class Iterator(dataloader._MultiProcessingDataLoaderIter):
            pass

        return Iterator(self)


class Repeating(data.DataLoader):
    """Starts its workers as it is constructed, as YOLO's and timm's loaders do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from self.iterator


@on_fake_gpu
def test_iterator_that_never_resets_runs_as_stock():
    """Older iterators were written before `_reset`, which is where the server of slots starts."""

    class Iterator(dataloader._MultiProcessingDataLoaderIter):
        def _reset(self, loader, first_iter):
            with mock.patch.object(dataloader._BaseDataLoaderIter, "_reset"):
                super()._reset(loader, first_iter)

    loader = our_loader(IMAGES, 4, num_workers=1, timeout=20)
    assert_same(list(Iterator(loader)), expected())


@needs("torchdata")
@on_fake_gpu
def test_stateful_loader_resumes():
    from torchdata.stateful_dataloader import StatefulDataLoader

    pinned.torch.install(loader=True)
    first, second = (
        stock_loader(IMAGES, 4, kind=StatefulDataLoader, num_workers=2) for _ in range(2)
    )
    assert_ours(first)
    next(batches := iter(first))
    second.load_state_dict(batches.state_dict())
    assert_same(list(second), expected()[1:])


@pytest.mark.parametrize("workers", [0, 1])
@on_fake_gpu
def test_finaliser_runs_once_and_last(workers):
    events = []

    class Closing(pinned.torch.DataLoader):
        def __del__(self):
            events.append("closed")

    loader = Closing(IMAGES, 4, num_workers=workers, pin_memory=True)
    assert_same(list(loader), expected())
    gc.collect()
    assert not events
    del loader
    assert events == ["closed"]


@on_fake_gpu
def test_subclass_may_forward_attributes_and_refuse_copies():
    class Forwarding(pinned.torch.DataLoader):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __reduce_ex__(self, protocol):
            raise TypeError("not to be copied")

        def __eq__(self, other):  # which also makes it unhashable
            return False

    loader = Forwarding(IMAGES, 4, num_workers=1, pin_memory=True)
    assert loader.length == 22
    assert_ours(loader)


@on_fake_gpu
def test_own_class_stays_ours_and_leaves_others_alone():
    loader = pinned.torch.DataLoader(IMAGES, 4, num_workers=1, pin_memory=True)
    loader.timeout = 100
    assert_ours(loader)
    assert_ours(copy.copy(loader))
    assert_ours(copy.deepcopy(loader))
    assert not in_slot(next(iter(stock_loader(IMAGES, 4, num_workers=1)))[0])
    code = f"""
import pickle
loader = pickle.loads({pickle.dumps(loader)!r})
import samples
assert all(samples.in_slot(images) for images, _ in loader)
"""
    python("-c", code, env=environment(**RUNTIME))


@on_fake_gpu
def test_workers_that_are_threads():
    """MONAI's ThreadDataLoader has them."""

    class Worker(multiprocessing.dummy.Process):
        pid = 0

        def terminate(self):
            pass

    class Queue(multiprocessing.dummy.Queue):
        close = cancel_join_thread = lambda self: None

    class Threads(multiprocessing.context.BaseContext):
        pass

    Threads.Process, Threads.Queue, Threads.Event = Worker, Queue, multiprocessing.dummy.Event
    options = {"num_workers": 2, "multiprocessing_context": Threads()}
    data._utils.signal_handling._set_worker_pids = lambda *_: None
    data._utils.signal_handling._remove_worker_pids = lambda *_: None
    assert_same(list(our_loader(IMAGES, 4, **options)), expected())


@on_fake_gpu
def test_every_loader():
    earlier = data.DataLoader(IMAGES, 4, num_workers=1, pin_memory=True)
    assert not in_slot(next(iter(earlier))[0])
    for _ in range(2):
        pinned.torch.install(loader=True)
    assert_ours(earlier)
    for kind in (data.DataLoader, pinned.torch.DataLoader, OwnIterator, Repeating):
        assert_ours(stock_loader(IMAGES, 4, kind=kind, num_workers=2))
    assert b"pinned." not in pickle.dumps(earlier)


@pytest.mark.parametrize("lacking", ["name", "attribute"])
@on_fake_gpu
def test_unfamiliar_pytorch_runs_as_stock(lacking):
    wanted = expected()
    if lacking == "name":
        del data._utils.collate.collate_numpy_array_fn
    else:
        pinned.torch._loader.hooks.ITERATOR_PINS = "_renamed"
    with pytest.warns(UserWarning, match="leaves the DataLoader.*(numpy_array|renamed)") as warned:
        for _ in range(2):
            assert_same(list(our_loader(IMAGES, 4, num_workers=1)), wanted)
    assert sum("leaves" in str(each.message) for each in warned) == 1
    assert not samples.slots()
