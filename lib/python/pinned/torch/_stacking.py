# SPDX-License-Identifier: MIT
"""Makes collate functions stack their samples in memory of our choosing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils import collate

from .._gather import gather

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

_stock_tensor_collate = collate.collate_tensor_fn

# From this size, our copy saves more than it costs to look at each sample.
_GATHER_BYTES = 64 << 10
# Stacks are not freed before their batch is, so a function that makes many gets only a few.
_STACKS_PER_BATCH = 32


def is_plain(tensor: object) -> bool:
    """Whether this is a CPU tensor that is no more than its bytes, dtype, shape and strides."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.has_names())
    )


def _are_alike(samples: Sequence[Any]) -> bool:
    if not all(is_plain(sample) and sample.is_contiguous() for sample in samples):
        return False
    return len({(sample.dtype, sample.shape) for sample in samples}) == 1


def _stack(allocate: Allocate, samples: Sequence[torch.Tensor]) -> torch.Tensor:
    size = samples[0].nbytes
    out = allocate((len(samples), *samples[0].shape), samples[0].dtype)
    if size >= _GATHER_BYTES and torch.get_num_threads() == 1 and _are_alike(samples):
        gather(out.data_ptr(), [sample.data_ptr() for sample in samples], size)
        return out
    return torch.stack(tuple(samples), out=out)


def _tensor_collate(allocate: Allocate | None, samples: Sequence[Any], **options: Any) -> Any:
    with torch._C.DisableTorchFunction():
        suits = is_plain(samples[0]) and all(type(sample) is torch.Tensor for sample in samples)
        if allocate and suits and samples[0].numel():
            return _stack(allocate, samples)
    return _stock_tensor_collate(samples, **options)


def collate_into(allocate: Allocate, samples: Sequence[Any]) -> Any:
    """`default_collate`, for the main process, whose shared table must stay as it is."""
    table = dict(collate.default_collate_fn_map)

    def tensor_collate(tensors: Sequence[Any], **options: Any) -> Any:
        # Outside workers, PyTorch promotes dtypes, tracks gradients and keeps memory formats.
        if _are_alike(tensors):
            return _tensor_collate(allocate, tensors, **options)
        return _stock_tensor_collate(tensors, **options)

    if table.get(torch.Tensor) is _stock_tensor_collate:
        table[torch.Tensor] = tensor_collate
    return collate.collate(samples, collate_fn_map=table)


def default_collate_redirect(current: Callable[[], Allocate | None]) -> None:
    """In a worker, has `default_collate` use `current()` from now on, whoever calls it."""

    @functools.wraps(_stock_tensor_collate)
    def tensor_collate(samples: Sequence[Any], **options: Any) -> Any:
        return _tensor_collate(current(), samples, **options)

    if collate.default_collate_fn_map.get(torch.Tensor) is _stock_tensor_collate:
        collate.default_collate_fn_map[torch.Tensor] = tensor_collate


class StackRedirect(TorchFunctionMode):
    """While active, a plain `torch.stack` of like samples gets its memory from `allocate`."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self.addresses: list[int] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and self._suits(*args, **kwargs):
            out = _stack(self._allocate, args[0])
            self.addresses.append(out.data_ptr())
            return out
        return func(*args, **kwargs)

    def _suits(self, samples: Any = (), dim: Any = 0, /, **options: Any) -> bool:
        return (
            len(self.addresses) < _STACKS_PER_BATCH
            and not torch._C._are_functorch_transforms_active()
            and dim == 0
            and options in ({}, {"dim": 0})
            and len(samples) > 0
            and _are_alike(samples)
            and samples[0].numel() > 0
        )
