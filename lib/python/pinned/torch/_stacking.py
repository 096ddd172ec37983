# SPDX-License-Identifier: MIT
"""Stacks samples in memory of our choosing, where that gives what PyTorch would give."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from .._gather import gather
from ._empty import tensor_make

# Returns None to leave the choice of memory to PyTorch.
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor | None]

stock_stack = torch.stack
stock_tensor_collate = collate.collate_tensor_fn

# Looking for large stacks takes time, so it ends after this many batches in a row without one.
FRUITLESS_BATCHES = 4
# For a smaller stack, copying it again later is quicker than putting it in the right place now.
LARGE_STACK_BYTES = 256 << 10
# For samples of this size or more, `gather` saves more time than checking each sample costs.
_GATHER_BYTES = 64 << 10


def is_plain(tensor: object) -> bool:
    """Whether this is a CPU tensor that is no more than its bytes, dtype, shape and strides."""
    return type(tensor) is torch.Tensor and _has_plain_data(tensor)


def _has_plain_data(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and not (hasattr(tensor, "has_names") and tensor.has_names())  # gone from later PyTorch
    )


def _only_wraps_results(kind: Any) -> bool:
    """Whether a subclass of Tensor computes as Tensor does, and only chooses the result's type."""
    handler = getattr(kind.__torch_function__, "__func__", None)
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and (
        handler is torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
        or getattr(handler, "__qualname__", "") == "TVTensor.__torch_function__"
    )


def _are_alike(samples: Sequence[torch.Tensor]) -> bool:
    if not all(_has_plain_data(sample) and sample.is_contiguous() for sample in samples):
        return False
    return len({(sample.dtype, sample.shape) for sample in samples}) == 1


def stack_bytes(samples: Sequence[Any]) -> int:
    """Estimates the size of the stack from the first sample. Returns 0 if PyTorch must make it."""
    first = samples[0]
    if type(first) is torch.Tensor:
        return len(samples) * first.nbytes if _has_plain_data(first) else 0
    if not (isinstance(first, torch.Tensor) and _only_wraps_results(type(first))):
        return 0
    with torch._C.DisableTorchFunction():
        return len(samples) * first.nbytes if _has_plain_data(first) else 0


def stack_into(allocate: Allocate, samples: Sequence[Any], *, convert: bool) -> Any:
    """Stacks samples whose `stack_bytes` is not 0. Returns None if PyTorch has to do it.

    In a worker, PyTorch converts the samples to the first one's dtype and to contiguous order, and
    `convert` asks for the same. Elsewhere it promotes dtypes and keeps memory formats. So without
    `convert`, we stack only contiguous samples of one dtype and shape.
    """
    kind = type(samples[0])
    if any(type(sample) is not kind for sample in samples):
        return None
    with torch._C.DisableTorchFunction():
        first = samples[0]
        gathers = first.nbytes >= _GATHER_BYTES and torch.get_num_threads() == 1
        alike = (gathers or not convert) and _are_alike(samples)
        out = allocate((len(samples), *first.shape), first.dtype) if alike or convert else None
        if out is None:
            return None
        if gathers and alike:
            gather(out.data_ptr(), [sample.data_ptr() for sample in samples], first.nbytes)
        else:
            stock_stack(tuple(samples), out=out)
    if kind is torch.Tensor:
        return out
    return kind.__torch_function__(lambda _: out, (kind,), (samples,), {})


def _pinned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return tensor_make(shape, dtype, "cpu", pin_memory=True)


class PinningCollate:
    """`default_collate` for a loader without workers, which stacks straight in pinned memory."""

    def __init__(self) -> None:
        self._patience = FRUITLESS_BATCHES

    def __call__(self, samples: Any) -> Any:
        table = collate.default_collate_fn_map
        if self._patience and table.get(torch.Tensor) is stock_tensor_collate:
            self._patience -= 1
            table = {**table, torch.Tensor: self._tensor_collate}  # other threads use the original
        return collate.collate(samples, collate_fn_map=table)

    def _tensor_collate(self, samples: Sequence[Any], **options: Any) -> Any:
        # PyTorch copies on several threads here, so checking each sample pays only if it is large.
        if stack_bytes(samples) >= max(LARGE_STACK_BYTES, len(samples) * _GATHER_BYTES):
            out = stack_into(_pinned_empty, samples, convert=False)
            if out is not None:
                self._patience = FRUITLESS_BATCHES
                return out
        return stock_tensor_collate(samples, **options)
