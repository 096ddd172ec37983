# SPDX-License-Identifier: MIT
"""Our DataLoader against PyTorch's, batch for batch."""

import copy
import inspect
import itertools
import pickle

import pytest
import samples
import torch
from overrides import each_override
from pinned.torch import DataLoader
from samples import Mapped, assert_same
from torch.utils import data

NESTED = Mapped(samples.nested)
IMAGES = Mapped(samples.image)
RAGGED = Mapped(samples.ragged, 60)

CASES = {
    "nested": (NESTED, {}),
    "pin_memory": (NESTED, {"pin_memory": True}),
    "no workers": (NESTED, {"num_workers": 0}),
    "no workers, pin_memory": (NESTED, {"num_workers": 0, "pin_memory": True}),
    "no batching": (NESTED, {"batch_size": None}),
    "drop_last": (IMAGES, {"drop_last": True, "prefetch_factor": 1}),
    "seeds": (Mapped(samples.noisy), {"shuffle": True}),
    "seeds, persistent": (Mapped(samples.noisy), {"shuffle": True, "persistent_workers": True}),
    "sampler": (IMAGES, {"sampler": data.WeightedRandomSampler(range(1, 23), 30)}),
    "distributed": (IMAGES, {"sampler": data.DistributedSampler(IMAGES, 2, 1)}),
    "batch_sampler": (IMAGES, {"batch_size": 1, "batch_sampler": [[3], [0, 1, 2, 9], [5, 5]]}),
    "padded": (RAGGED, {"collate_fn": samples.collate_padded}),
    "list": (RAGGED, {"collate_fn": samples.collate_list, "pin_memory": True}),
    "arrays": (IMAGES, {"collate_fn": samples.collate_arrays}),
    "stack": (IMAGES, {"collate_fn": samples.collate_stack}),
    "short alias": (IMAGES, {"collate_fn": samples.collate_first_row_too}),
    "vmap": (IMAGES, {"collate_fn": samples.collate_vmap}),
    "oddities": (IMAGES, {"collate_fn": samples.collate_oddities}),
    "oddities, pin_memory": (IMAGES, {"collate_fn": samples.collate_oddities, "pin_memory": True}),
    "iterable": (samples.Streamed(), {}),
    "iterable, persistent": (samples.Streamed(), {"persistent_workers": True, "drop_last": True}),
    "tensors": (data.TensorDataset(torch.arange(1e6).view(10, -1), torch.arange(10)), {}),
    "empty": (Mapped(samples.image, 0), {}),
    "spawn": (NESTED, {"multiprocessing_context": "spawn", "persistent_workers": True}),
    "forkserver": (IMAGES, {"multiprocessing_context": "forkserver", "persistent_workers": True}),
}


def epochs(kind, dataset, options, stop=None):
    torch.manual_seed(5)
    loader = kind(dataset, **{"batch_size": 4, "num_workers": 2, **options})
    batches = [list(itertools.islice(loader, stop)), list(loader)]
    return batches, torch.rand(1)


@pytest.mark.parametrize("case", CASES)
def test_same_batches(case):
    assert_same(epochs(DataLoader, *CASES[case]), epochs(data.DataLoader, *CASES[case]))


@each_override
@pytest.mark.parametrize("case", ["drop_last", "stack", "no batching"])
def test_same_where_empty_is_overridden(override, case):
    source, options = CASES[case]
    dataset = [source[index] for index in range(len(source))]  # making a sample may call `empty`
    with override():
        ours = epochs(DataLoader, dataset, options)
    assert_same(ours, epochs(data.DataLoader, dataset, options))


@each_override
def test_large_samples_in_a_small_stack_where_empty_is_overridden(override):
    dataset = [torch.full((20000,), index + 1.0) for index in range(4)]
    with override():
        ours = list(DataLoader(dataset, 2, num_workers=1))
    assert_same(ours, list(data.DataLoader(dataset, 2)))


@pytest.mark.parametrize("persistent", [False, True])
def test_same_after_early_exit(persistent):
    arguments = IMAGES, {"shuffle": True, "persistent_workers": persistent}, 1
    assert_same(epochs(DataLoader, *arguments), epochs(data.DataLoader, *arguments))


def test_out_of_order_loses_nothing():
    batches = list(DataLoader(IMAGES, 2, num_workers=3, in_order=False))
    batches.sort(key=lambda batch: batch[1][0])
    assert_same(batches, list(data.DataLoader(IMAGES, 2)))


def test_collate_fn_may_keep_and_change_its_results():
    dataset = Mapped(samples.image, 80)
    collate, expected = samples.CollateWithMemory(), []
    for first in range(0, 80, 2):
        expected.append(copy.deepcopy(collate([dataset[first], dataset[first + 1]])))
    loader = DataLoader(dataset, 2, num_workers=1, collate_fn=samples.CollateWithMemory())
    for (images, sums), (wanted_images, wanted_sums) in zip(loader, expected, strict=True):
        assert_same(images, wanted_images)
        torch.testing.assert_close(sums, wanted_sums)
        assert len(loader._pinned_store.made) <= 8


def test_same_arguments_and_attributes():
    assert inspect.signature(DataLoader) == inspect.signature(data.DataLoader)
    loader = DataLoader(IMAGES, 4, num_workers=1)
    first = list(loader)
    assert isinstance(loader, data.DataLoader)
    assert loader.collate_fn is data.default_collate
    assert len(loader) == len(iter(loader)) == 6
    assert_same(list(pickle.loads(pickle.dumps(loader))), first)


def test_worker_exception_arrives_and_iteration_goes_on():
    batches = iter(DataLoader(Mapped(samples.failing), 4, num_workers=2))
    assert [next(batches)[1][0] for _ in range(2)] == [0, 4]
    with pytest.raises(KeyError, match="sample nine"):
        next(batches)
    assert [labels[0] for _, labels in batches] == [12, 16, 20]


@pytest.mark.parametrize(
    "dataset, options, words",
    [
        (RAGGED, {}, "stack expects each tensor to be equal size"),
        (IMAGES, {"collate_fn": lambda _: lambda: None}, "pickle|local object"),
        (Mapped(samples.sleepy, 1), {"timeout": 0.2}, "timed out"),
    ],
)
def test_errors_reach_the_user(dataset, options, words):
    batches = iter(DataLoader(dataset, 4, num_workers=1, **options))
    with pytest.raises(Exception, match=words):
        next(batches)
    batches._shutdown_workers()  # left to the cycle collector, PyTorch takes seconds over it
