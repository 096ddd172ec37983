# SPDX-License-Identifier: MIT
"""Memory that is dropped while a stream which the pool was not told about still uses it."""

import importlib.util
from pathlib import Path

import numpy as np
import pinned
import pinned.torch
import pytest
import torch
from streams import delayed, warm_up
from support import MiB, isolated

needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


@pytest.mark.parametrize("installed", [False, True])
@isolated
def test_arrays_dropped_in_a_loop(installed):
    if installed:
        pinned.torch.install(strict=True)
    warm_up()
    copies = torch.zeros((50, MiB), dtype=torch.uint8, device="cuda")
    with delayed():
        for index, copy in enumerate(copies):
            array = pinned.empty(MiB, np.uint8)
            array[:] = index
            copy.copy_(torch.from_numpy(array), non_blocking=True)
    torch.cuda.synchronize()
    assert (copies.cpu().numpy() == np.arange(50)[:, None]).all()


@isolated
def test_a_block_with_a_named_stream_also_waits_for_pytorchs_copy():
    pinned.torch.install(strict=True)
    pinned.reserve(64 * MiB)
    warm_up()
    block = pinned.default_pool().alloc(MiB)
    block.record_work(other := torch.cuda.Stream())
    with delayed():
        copy = torch.from_dlpack(block).fill_(1).cuda(non_blocking=True)
    other.synchronize()
    del block
    assert pinned.stats().pending_bytes == MiB
    _later = [torch.full((MiB,), 9, dtype=torch.uint8, pin_memory=True) for _ in range(8)]
    torch.cuda.synchronize()
    assert (copy == 1).all()


@needs_cupy
@pytest.mark.parametrize("own_pool", [False, True])
@isolated
def test_cupys_graph_keeps_an_array_that_pytorch_copies(own_pool):
    import cupy

    pinned.torch.install(strict=True)
    warm_up()
    source = torch.from_numpy(pinned.empty(MiB, "u1", pool=pinned.Pool() if own_pool else None))
    copy, stream = torch.zeros_like(source.fill_(1), device="cuda"), cupy.cuda.Stream()
    torch.cuda.synchronize()
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stream.begin_capture()
        copy.copy_(source, non_blocking=True)
        graph = stream.end_capture()
    del source
    pinned.trim()
    _later = [torch.full((MiB,), 9, dtype=torch.uint8, pin_memory=True) for _ in range(8)]
    graph.launch(stream)
    stream.synchronize()
    assert (copy == 1).all()


@isolated
def test_pluggable_allocator_with_record_stream():
    maps = Path("/proc/self/maps").read_text().split()
    library = next(word for word in maps if "/libpinned.so" in word)
    hooks = torch.cuda.memory.CUDAPluggableAllocator(
        library, "pinned_torch_alloc", "pinned_torch_free"
    )
    torch.cuda.memory.change_current_allocator(hooks)
    warm_up()
    source = torch.ones(MiB, dtype=torch.uint8, device="cuda")
    copy = torch.zeros_like(source)
    torch.cuda.synchronize()
    with delayed() as stream:
        copy.copy_(source)
    source.record_stream(stream)
    del source
    others = [torch.full_like(copy, 2) for _ in range(8)]
    torch.cuda.synchronize()
    assert (copy == 1).all()
    assert all((other == 2).all() for other in others)


@needs_cupy
@pytest.mark.parametrize("installed", [False, True])
@isolated
def test_cupy_memory_stays_with_its_stream(installed):
    import cupy
    import pinned.cupy

    if installed:
        pinned.cupy.install(device=True)
    seen = [set(), set()]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in seen]
    for _ in range(4):
        for stream, addresses in zip(streams, seen, strict=True):
            with stream:
                addresses.add(cupy.zeros(64 * MiB, np.uint8).data.ptr)
            stream.synchronize()
    assert not seen[0] & seen[1]
