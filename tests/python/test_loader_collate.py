# SPDX-License-Identifier: MIT
"""Whatever a collate function does or returns, the batch is the one that PyTorch delivers."""

import pytest
import samples
import torch
from pinned.torch import DataLoader
from samples import Mapped, assert_same, in_slot
from support import MiB
from torch.utils import data

IMAGES = Mapped(lambda index: samples.image(index)[0], 12)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


def both(collate, dataset=IMAGES, workers=1):
    """Our batches and PyTorch's, which must be equal."""
    ours, stock = (
        list(kind(dataset, 4, num_workers=workers, collate_fn=collate))
        for kind in (DataLoader, data.DataLoader)
    )
    assert_same(ours, stock)
    return ours, stock


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ramp(1, 512, 512).expand(256, -1, -1),
        lambda: ramp(MiB // 4).unfold(0, 64, 1),
        lambda: ramp(512, 512).T[:, None].expand(-1, 9, -1),
        lambda: ramp(512, 512)[3:, ::2],
        lambda: ramp(4, 4, 128, 128).contiguous(memory_format=torch.channels_last),
        lambda: ramp(512, 512)[:0].T,
    ],
)
def test_strides_are_kept_and_nothing_grows(make):
    (ours,), (stock,) = both(lambda _: make(), range(1))
    assert ours.stride() == stock.stride()
    assert ours.untyped_storage().nbytes() <= MiB


def test_only_the_used_part_of_a_large_storage_is_sent():
    table = ramp(2048, 2048)
    (ours,), _ = both(lambda _: (table[7], table[-1], table[:, 5:6].expand(-1, 999)), range(1))
    assert [tensor.untyped_storage().nbytes() for tensor in ours] == [8192] * 3
    assert ours[2].stride() == (1, 0)


@pytest.mark.parametrize("width", [16, 65536])
def test_views_of_one_tensor_stay_so(width):
    def collate(_):
        text = torch.arange(4 * width).view(4, -1)
        return text[:, :-1], text[:, 1:], text.view(torch.uint8)[0, 3:], text[2]

    ours, stock = both(collate, range(1))
    for batch in (ours[0], stock[0]):
        batch[0].fill_(-1)
    assert_same(ours, stock)


def test_shared_tensor_stays_shared():
    counter = torch.zeros(1).share_memory_()
    (ours,), _ = both(lambda _: counter, range(1))
    ours += 1
    assert counter == 1


def test_transformer_keeps_its_fast_path():
    layer = torch.nn.TransformerEncoderLayer(160, 4, 32, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval()
    padding = (torch.arange(160) >= 100).expand(4, -1)

    @torch.no_grad()
    def collate(images):
        stack = torch.stack(images)
        return stack, encoder(stack[:, 0], src_key_padding_mask=padding)

    ours, _ = both(collate)
    assert not ours[0][1][:, 100:].any()  # only the fast path leaves the padding at zero


def grown(images):
    stack = torch.stack(images)
    stack.resize_(6, *stack.shape[1:])[4:] = 7
    return stack


def grown_as(images):
    stack = torch.stack(images)
    assert stack.resize_as_(torch.empty(5, 3, 160, 160)) is stack
    return stack[:4]


def emptied_and_refilled(images):
    return torch.cat(images * 2, out=torch.stack(images).resize_(0))


def shrunk_under_a_view(images):
    stack = torch.stack(images)
    first = stack[0]
    return stack.resize_(2, 3, 160, 160).add_(1), first


def scripted(images):
    return torch.stack(images), torch.jit.script(samples.stack_twice)(images[0])


def traced(images):
    return torch.jit.trace(samples.stack_twice, images[0], check_trace=False)(images[1])


def compiled(images):
    return torch.compile(samples.stack_twice, backend="eager", fullgraph=True)(images[0])


def with_gradients(images):
    weight = torch.ones((), requires_grad=True)
    torch.stack([images[0], images[1] * weight]).sum().backward()
    return weight.grad


def by_keyword(images):
    out = torch.empty(0)
    return torch.stack(tensors=images), torch.stack(images, axis=0), torch.stack(images, out=out)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.neg_() if func is torch.stack else result


def overriding_subclass(images):
    images = [image.as_subclass(Negating) for image in images]
    return torch.stack(images), data.default_collate(images)


def subclass_with_state(images):
    images = [image.as_subclass(samples.Tagged) for image in images]
    images[0].note = "kept"
    return torch.stack(images), data.default_collate(images), images[0], images[0].note


def function_as_key(images):
    return {torch.stack: 1}[torch._C._VariableFunctions.stack], torch.stack


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "collate",
    [
        grown,
        grown_as,
        emptied_and_refilled,
        shrunk_under_a_view,
        pytest.param(scripted, marks=needs_torchscript),
        pytest.param(traced, marks=needs_torchscript),
        compiled,
        with_gradients,
        by_keyword,
        overriding_subclass,
        subclass_with_state,
        function_as_key,
    ],
)
def test_uses_of_stack(collate):
    both(collate)


@pytest.mark.parametrize("returns", ["Tensor", "TVTensor"])
@pytest.mark.parametrize("collate", [data.default_collate, lambda images: torch.stack(images)])
def test_tv_tensors_are_stacked_in_the_slot(collate, returns):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")

    def checked(images):
        stack = collate(images)
        return stack, samples.mapping_of(stack)

    dataset = Mapped(lambda index: tv_tensors.Image(IMAGES[index]), 8)
    with tv_tensors.set_return_type(returns):
        loader = DataLoader(dataset, 4, num_workers=1, collate_fn=checked)
        stock = data.DataLoader(dataset, 4, num_workers=1, collate_fn=collate)
        for (ours, mapping), theirs in zip(loader, stock, strict=True):
            assert_same(ours, theirs)
            assert "pinned" in mapping and in_slot(ours)


def test_tv_tensors_keep_their_type_and_state():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")

    def sample(index):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 5, index]], format="XYWH", canvas_size=(9, 8))
        return tv_tensors.Image(IMAGES[index]), boxes

    ours, _ = both(samples.collate_list, Mapped(sample, 4))
    image, boxes = ours[0][3]
    assert in_slot(image)
    assert (boxes.format.name, boxes.canvas_size) == ("XYWH", (9, 8))
