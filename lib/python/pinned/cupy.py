# SPDX-License-Identifier: MIT
"""CuPy's allocator hooks, on the default pools."""

from typing import Any

from cupy import cuda

from ._pool import default_pool

__all__ = ["device_allocator", "install", "pinned_allocator"]


def pinned_allocator(size: int) -> Any:
    """For `cupy.cuda.set_pinned_memory_allocator`."""
    # CuPy itself keeps the pointer alive until its copies are done.
    return cuda.PinnedMemoryPointer(default_pool().alloc(size), 0)


def device_allocator(size: int) -> Any:
    """For `cupy.cuda.set_allocator`."""
    device = cuda.runtime.getDevice()
    block = default_pool(device).alloc(size, cuda.get_current_stream())
    return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, block, device), 0)


def install(*, device: bool = False) -> None:
    """Makes CuPy take its pinned memory from libpinned, and with `device` its GPU memory too."""
    cuda.set_pinned_memory_allocator(pinned_allocator)
    if device:
        cuda.set_allocator(device_allocator)
