# SPDX-License-Identifier: MIT
"""Tries a shim with a PyTorch that it was not tested with. Runs as a process of its own."""

import ctypes
import sys
from pathlib import Path

import torch

from .._pool import default_pool
from ._switch import copies_switch, device_switch, host_switch, shim_load

_SIZE = 4 << 20


def _expect(holds: object, what: str) -> None:
    if not holds:
        sys.exit(f"It expected that {what}.")


def _filled(value: int) -> torch.Tensor:
    return torch.empty(_SIZE, dtype=torch.uint8, pin_memory=True).fill_(value)


def _host_check(shim: ctypes.PyDLL) -> None:
    pool, source = default_pool(), _filled(1)
    _expect(pool.stats().requested_bytes == _SIZE, "pinned tensors come from libpinned")
    _expect(source.is_pinned(), "PyTorch takes that memory for pinned")

    copy = source.cuda(non_blocking=True)
    _expect(shim.pinned_torch_copy_reported(), "PyTorch reports its non-blocking copies")
    del source
    _expect(pool.stats().requested_bytes == 0, "pinned tensors are given back")
    _expect((copy.cpu() == 1).all(), "a copy to the GPU arrives")


def _device_check() -> None:
    source = _filled(1).cuda()
    pool = default_pool(torch.cuda.current_device())
    _expect(pool.stats().requested_bytes == _SIZE, "CUDA tensors come from libpinned")
    _expect(torch.cuda.memory_allocated() == _SIZE, "PyTorch's statistics count them")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone().clone()
    other = _filled(2).cuda()
    graph.replay()
    _expect((result.cpu() == 1).all(), "a CUDA graph gives its result")
    _expect((other.cpu() == 2).all(), "a CUDA graph leaves other tensors alone")

    other.record_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    reserved = pool.stats().reserved_bytes
    del source, other
    torch.cuda.empty_cache()
    _expect(pool.stats().reserved_bytes < reserved, "empty_cache() releases the pool's memory")


def main(name: str, path: str) -> None:
    shim = shim_load(Path(path))
    if name == "host":
        host_switch(shim)
        copies_switch(shim)
    else:
        _expect(device_switch(shim), "PyTorch starts its CUDA allocator only when it is used")
    if not torch.cuda.is_available():
        return
    if name == "host":
        _host_check(shim)
    else:
        _device_check()
    print("passed")
