# SPDX-License-Identifier: MIT
"""Our DataLoader against PyTorch's, batch for batch."""

import copy
import inspect
import itertools
import multiprocessing
import pickle

import numpy as np
import overrides
import pytest
import samples
import torch
from pinned.torch import DataLoader
from samples import Mapped, assert_same, on_fake_gpu, our_loader, stock_loader
from torch.utils import data

NESTED = Mapped(samples.nested)
IMAGES = Mapped(samples.image)
RAGGED = Mapped(samples.ragged, 60)

CASES = {
    "nested": (NESTED, {}),
    "not pinned": (NESTED, {"pin_memory": False}),
    "no workers": (NESTED, {"num_workers": 0}),
    "no workers, large": (IMAGES, {"num_workers": 0}),
    "no batching": (NESTED, {"batch_size": None}),
    "drop_last": (IMAGES, {"drop_last": True, "prefetch_factor": 1}),
    "seeds": (Mapped(samples.noisy), {"shuffle": True}),
    "seeds, persistent": (Mapped(samples.noisy), {"shuffle": True, "persistent_workers": True}),
    "sampler": (IMAGES, {"sampler": data.WeightedRandomSampler(range(1, 23), 30)}),
    "distributed": (IMAGES, {"sampler": data.DistributedSampler(IMAGES, 2, 1)}),
    "batch_sampler": (IMAGES, {"batch_size": 1, "batch_sampler": [[3], [0, 1, 2, 9], [5, 5]]}),
    "padded": (RAGGED, {"collate_fn": samples.collate_padded}),
    "list": (RAGGED, {"collate_fn": samples.collate_list}),
    "arrays": (IMAGES, {"collate_fn": samples.collate_arrays}),
    "stack": (IMAGES, {"collate_fn": samples.collate_stack}),
    "short alias": (IMAGES, {"collate_fn": samples.collate_first_row_too}),
    "vmap": (IMAGES, {"collate_fn": samples.collate_vmap}),
    "oddities": (IMAGES, {"collate_fn": samples.collate_oddities}),
    "iterable": (samples.Streamed(), {}),
    "iterable, persistent": (samples.Streamed(), {"persistent_workers": True, "drop_last": True}),
    "tensors": (data.TensorDataset(torch.arange(1e6).view(10, -1), torch.arange(10)), {}),
    "empty": (Mapped(samples.image, 0), {}),
    "spawn": (NESTED, {"multiprocessing_context": "spawn", "persistent_workers": True}),
}


def epochs(kind, dataset, options, stop=None):
    torch.manual_seed(5)
    loader = kind(dataset, **{"batch_size": 4, "num_workers": 2, **options})
    batches = [list(itertools.islice(loader, stop)), list(loader)]
    return batches, torch.rand(1)


@pytest.mark.parametrize("case", CASES)
@on_fake_gpu
def test_same_batches(case):
    assert_same(epochs(our_loader, *CASES[case]), epochs(stock_loader, *CASES[case]))


@pytest.mark.parametrize("persistent", [False, True])
@on_fake_gpu
def test_same_after_early_exit(persistent):
    arguments = IMAGES, {"shuffle": True, "persistent_workers": persistent}, 1
    assert_same(epochs(our_loader, *arguments), epochs(stock_loader, *arguments))


@on_fake_gpu
def test_out_of_order_loses_nothing():
    batches = list(our_loader(IMAGES, 2, num_workers=3, in_order=False))
    batches.sort(key=lambda batch: batch[1][0])
    assert_same(batches, list(stock_loader(IMAGES, 2)))


@on_fake_gpu
def test_collate_fn_may_keep_and_change_its_results():
    dataset = Mapped(samples.image, 80)
    collate, expected = samples.CollateWithMemory(), []
    for first in range(0, 80, 2):
        expected.append(copy.deepcopy(collate([dataset[first], dataset[first + 1]])))
    loader = our_loader(dataset, 2, num_workers=1, collate_fn=samples.CollateWithMemory())
    for (images, sums), (wanted_images, wanted_sums) in zip(loader, expected, strict=True):
        assert torch.equal(images, wanted_images)
        torch.testing.assert_close(sums, wanted_sums)
        assert len(samples.slots()) <= 8


@on_fake_gpu
def test_same_arguments_and_attributes():
    assert inspect.signature(DataLoader) == inspect.signature(data.DataLoader)
    loader = DataLoader(IMAGES, 4, num_workers=1, pin_memory=True)
    first = list(loader)
    assert isinstance(loader, data.DataLoader)
    assert loader.collate_fn is data.default_collate
    assert len(loader) == len(iter(loader)) == 6
    assert_same(list(pickle.loads(pickle.dumps(loader))), first)


@on_fake_gpu
def test_worker_exception_arrives_and_iteration_goes_on():
    batches = iter(our_loader(Mapped(samples.failing), 4, num_workers=2))
    assert [next(batches)[1][0] for _ in range(2)] == [0, 4]
    with pytest.raises(KeyError, match="sample nine"):
        next(batches)
    assert [labels[0] for _, labels in batches] == [12, 16, 20]


@on_fake_gpu
def test_same_batches_from_a_fork_server():
    multiprocessing.set_forkserver_preload(["samples"])
    for dataset, options in CASES.values():
        if "num_workers" not in options and "multiprocessing_context" not in options:
            case = dataset, {**options, "multiprocessing_context": "forkserver"}
            assert_same(epochs(our_loader, *case), epochs(stock_loader, dataset, options))


@pytest.mark.parametrize("override", ["replaced", "Carving"])
@on_fake_gpu
def test_same_where_empty_is_overridden(override):
    large_samples_small_stack = [torch.full((20000,), index + 1.0) for index in range(4)], {}
    names = "drop_last", "stack", "padded", "no workers, large"
    for source, options in (*(CASES[name] for name in names), large_samples_small_stack):
        dataset = [source[index] for index in range(len(source))]  # making one may call `empty`
        with getattr(overrides, override)():
            ours = epochs(our_loader, dataset, options)
        assert_same(ours, epochs(stock_loader, dataset, options))


@on_fake_gpu
def test_errors_reach_the_user():
    for dataset, options, words in [
        (RAGGED, {}, "stack expects each tensor to be equal size"),
        ([(1, 2), (3,)], {}, "each element in list of batch should be of equal size"),
        ([{"a": 1}, {"b": 1}], {}, "'a'"),
        ([np.array(["text"])], {}, "batch must contain tensors"),
        ([torch.ones(2).to_sparse()], {}, "sparse tensors are not currently supported"),
        (Mapped(samples.sleepy, 1), {"timeout": 0.2}, "timed out"),
    ]:
        batches = iter(our_loader(dataset, 4, num_workers=1, **options))
        with pytest.raises(Exception, match=words):
            next(batches)
        batches._shutdown_workers()  # left to the cycle collector, PyTorch takes seconds over it
