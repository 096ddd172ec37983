# SPDX-License-Identifier: MIT
"""Whatever the samples are or a collate function returns, the batch is the one PyTorch delivers."""

import collections
import importlib.util

import numpy as np
import pytest
import samples
import torch
from samples import Mapped, assert_same, in_slot, on_fake_gpu, our_loader, stock_loader
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils.collate import collate, default_collate_fn_map

IMAGES = Mapped(lambda index: samples.image(index)[0], 8)


def needs(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}")


def both(dataset=IMAGES, collate_fn=None, workers=1):
    """Our first batch. All must equal PyTorch's."""
    ours, stock = (
        list(make(dataset, 4, num_workers=workers, collate_fn=collate_fn))
        for make in (our_loader, stock_loader)
    )
    assert_same(ours, stock)
    return ours[0]


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


@on_fake_gpu
def test_layouts_are_kept():
    def collate_fn(_):
        return {
            "overlapping": ramp(1 << 18).unfold(0, 64, 1)[:100],
            "gaps": ramp(1024, 512)[3:, ::2],
            "mostly gaps": ramp(2048, 2048)[:, 5],
            "channels last": ramp(4, 4, 128, 128).contiguous(memory_format=torch.channels_last),
            "empty": ramp(512, 512)[:0].T,
            "bytes": ramp(9).view(torch.uint8)[3:],
            "conjugate": (ramp(4) * 1j).conj(),
            "leaf": ramp(4).requires_grad_(),
            "subclass": ramp(4).as_subclass(samples.Tagged),
        }

    ours = both(collate_fn=collate_fn)
    assert in_slot(ours["gaps"]) and not in_slot(ours["mostly gaps"])


@pytest.mark.parametrize("workers", [0, 1])
@on_fake_gpu
def test_samples_that_are_not_alike(workers):
    def sample(index):
        image = ramp(3, 160, 160) + index
        return {
            "permuted": image.permute(1, 2, 0),
            "mixed": image.double() if index % 2 else image,
            "array": image.numpy().astype(np.float16),
            "subclass": image.as_subclass(samples.Tagged),
            "some subclass": image.as_subclass(samples.Tagged) if index % 2 else image,
            "ordered": collections.OrderedDict(image=image),
            "point": samples.Point(image, "text"),
        }

    ours = both(Mapped(sample, 8), workers=workers)
    assert not workers or in_slot(ours["array"]) and in_slot(ours["ordered"]["image"])


@on_fake_gpu
def test_containers_keep_their_type():
    def collate_fn(images):
        mapping = {"x": torch.stack(images)}
        kinds = collections.OrderedDict, collections.UserDict
        return [*(kind(mapping) for kind in kinds), collections.defaultdict(list, mapping)]

    ours = next(iter(our_loader(IMAGES, 4, num_workers=1, collate_fn=collate_fn)))
    assert list(map(type, ours)) == list(map(type, collate_fn([IMAGES[0]])))
    assert all(
        in_slot(each["x"]) and each["x"][:, 0, 0, 0].tolist() == [0, 1, 2, 3] for each in ours
    )


@needs("transformers")
@on_fake_gpu
def test_batches_of_transformers_are_in_a_slot():
    from transformers import BatchEncoding, BatchFeature

    def collate_fn(images):
        return [kind({"x": torch.stack(images)}) for kind in (BatchEncoding, BatchFeature)]

    ours = next(iter(our_loader(IMAGES, 4, num_workers=1, collate_fn=collate_fn)))
    assert list(map(type, ours)) == [BatchEncoding, BatchFeature]
    assert all(in_slot(each.x) and each.x[:, 0, 0, 0].tolist() == [0, 1, 2, 3] for each in ours)


@on_fake_gpu
def test_a_collate_function_may_return_the_same_container_each_time():
    kept = {"x": ramp(100_000)}
    ours = list(our_loader(range(3), num_workers=1, collate_fn=lambda _: kept))
    assert all(torch.equal(batch["x"], kept["x"]) for batch in ours)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["Tensor", "ndarray", "dict"])
@on_fake_gpu
def test_the_programs_own_entries_in_the_collate_map(kind, workers):
    def doubled(batch, collate_fn_map):
        return collate([torch.ones(2) * len(batch)], collate_fn_map=stock_map)

    stock_map = dict(default_collate_fn_map)
    kinds = {"Tensor": torch.Tensor, "ndarray": np.ndarray, "dict": dict}
    default_collate_fn_map[kinds[kind]] = doubled
    torch.multiprocessing.set_start_method("fork", force=True)  # only such workers see the entry
    ours = both(Mapped(lambda i: [{"x": IMAGES[i]}, IMAGES[i].numpy()], 4), workers=workers)
    assert any(tensor.shape == (1, 2) for tensor in tree_leaves(ours))


@needs("torchvision")
@pytest.mark.parametrize("returns", ["Tensor", "TVTensor"])
@on_fake_gpu
def test_tv_tensors(returns):
    from torchvision import tv_tensors

    images = Mapped(lambda index: tv_tensors.Image(IMAGES[index]), 8)
    tv_tensors.set_return_type(returns)
    assert in_slot(both(images))
    assert in_slot(both(images, samples.collate_list)[3])
    if returns == "Tensor":  # otherwise torchvision cannot pickle them
        boxes = tv_tensors.BoundingBoxes([[0, 0, 5, 7]], format="XYWH", canvas_size=(9, 8))
        assert both([boxes] * 4, samples.collate_list)[3].tolist() == [[0, 0, 5, 7]]


@on_fake_gpu
def test_a_collate_function_sees_pytorch_unchanged():
    def collate_fn(images):
        stack = data.default_collate(images)
        return stack, stack.is_shared(), torch.stack is torch._C._VariableFunctions.stack

    assert both(collate_fn=collate_fn)[1:] in ([True, True], (True, True))


@on_fake_gpu
def test_storage_does_not_move_while_a_later_batch_is_read_from_it():
    """Sending the object moves the table to shared memory, which PyTorch does on another thread."""
    table = ramp(64, 1 << 18)
    dataset = Mapped(lambda row: (table[row], samples.Batch(table, {}), table.is_shared()), 4)
    batches = list(our_loader(dataset, None, num_workers=1, prefetch_factor=4))
    assert [shared for _, _, shared in batches] == [False, True, True, True]
    assert all(torch.equal(batch[0], table[row]) for row, batch in enumerate(batches))
