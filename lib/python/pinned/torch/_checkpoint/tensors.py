# SPDX-License-Identifier: MIT
"""What the loader can do with a tensor's memory, and when."""

from collections.abc import Collection

import torch

from ..._pool import Pool, default_pool, unregistered_pool

# The most that is converted, gathered or reordered at once.
BUFFER_BYTES = 64 << 20


def tensor_check(name: str, tensor: object) -> None:
    """Refuses all but a dense tensor that holds its own values."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"tensor {name!r} is sparse, nested or quantized; make it dense first")
    if tensor.is_meta:
        raise ValueError(f"tensor {name!r} is on the meta device, and so has no memory")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ValueError(
            f"tensor {name!r} is a {type(tensor).__name__}, which has no memory of its own; "
            "use torch.distributed.checkpoint with pinned.torch.dcp"
        )


def is_reachable(tensor: torch.Tensor) -> bool:
    """Whether the loader can reach the tensor's device. Others are served through the host."""
    return tensor.is_cuda or tensor.is_cpu


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the loader can reach the tensor's memory, and that is its values in C order."""
    return (
        is_reachable(tensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() != 0
    )


def values_copy(to: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """`copy_`, also for the one-byte dtypes that PyTorch can only store."""
    if not is_reachable(source):
        source = source.cpu()  # a lazy device refuses to copy into an existing tensor
    if to.dtype == source.dtype and to.element_size() == 1:
        to, source = to.view(torch.uint8), source.view(torch.uint8)
    to.copy_(source, non_blocking=non_blocking)


def halves(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Two views that follow each other in C order. The tensor has at least two elements."""
    return tensor.chunk(2, next(dim for dim, size in enumerate(tensor.shape) if size > 1))


def streams_wait(tensors: Collection[torch.Tensor]) -> None:
    """Waits for the current stream of every GPU that may have work queued on these tensors."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    devices: set[int | None] = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
    if any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
        devices.add(None)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()


def pool_for(tensors: Collection[torch.Tensor]) -> Pool:
    return default_pool() if any(tensor.is_cuda for tensor in tensors) else unregistered_pool()
