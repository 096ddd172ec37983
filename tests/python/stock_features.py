# SPDX-License-Identifier: MIT
"""What PyTorch's own CUDA allocator offers, and device=True must not take away.

These use no kernels, so they run both on the fake driver and on a GPU. Each expects a fresh process
that has called install(device=True).
"""

import gc
import os
import pickle
import re
import threading

import pinned
import pinned.torch
import pytest
import torch
from support import GiB, MiB
from torch.cuda import _memory_viz, memory


def on_host(size, value):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(value)


def on_gpu(size, value=None):
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    return tensor if value is None else tensor.copy_(on_host(size, value))


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def cap(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


def live_blocks(segments):
    blocks = (block for segment in segments for block in segment["blocks"])
    return {block["address"]: block for block in blocks if block["state"] == "active_allocated"}


def snapshot_and_segment_statistics():
    tensors, pool = [on_gpu(size) for size in (1000, 30 * MiB, 3 * MiB)], torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors.append(on_gpu(12 * MiB))
    del tensors[1]
    segments, stats = torch.cuda.memory_snapshot(), torch.cuda.memory_stats()
    sizes = {address: block["requested_size"] for address, block in live_blocks(segments).items()}
    assert sizes == {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
    assert list(live_blocks(pool.snapshot())) == [tensors[-1].data_ptr()]
    for segment in segments:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
    assert sum(segment["total_size"] for segment in segments) == stats["reserved_bytes.all.current"]
    assert sum(segment["allocated_size"] for segment in segments) == 1024 + 15 * MiB
    assert stats["allocated_bytes.all.current"] == 1024 + 15 * MiB
    assert stats["allocated_bytes.all.peak"] == 1024 + 45 * MiB
    assert stats["segment.all.current"] == len(segments) <= stats["num_device_alloc"]
    del tensors, pool
    gc.collect()
    torch.cuda.empty_cache()
    stats = torch.cuda.memory_stats()
    assert torch.cuda.memory_snapshot() == []
    assert stats["segment.all.current"] == 0 < stats["segment.all.freed"]
    assert stats["reserved_bytes.all.current"] == 0 < stats["num_device_free"]


def history_undo(snapshot):
    """Walks back from the snapshot as PyTorch's viewer does; it needs each block in a segment."""
    page = 2 * MiB

    def pages(start, size):
        return set(range(start // page, (start + size - 1) // page + 1))

    mapped = set().union(*(pages(s["address"], s["total_size"]) for s in snapshot["segments"]))
    live = set(live_blocks(snapshot["segments"]))
    for event in reversed(snapshot["device_traces"][0]):
        action = event["action"]
        where = pages(event.get("addr", 0), event["size"]) if action != "oom" else None
        if action == "alloc":
            assert where <= mapped
            live.remove(event["addr"])
        elif action == "free_completed":
            assert where <= mapped and event["addr"] not in live
            live.add(event["addr"])
        elif action in ("segment_alloc", "segment_map"):
            assert where <= mapped
            mapped -= where
        elif action in ("segment_free", "segment_unmap"):
            assert not where & mapped
            mapped |= where
    return live, mapped


def history():
    memory._record_memory_history(stacks="python")
    tensors, pool = [on_gpu(8 * MiB) for _ in range(8)], torch.cuda.MemPool()
    del tensors[::2]
    with torch.cuda.use_mem_pool(pool):
        tensors.append(on_gpu(12 * MiB))
    tensors.append(on_gpu(30 * MiB))  # too large for the gaps, so the pool may remap them
    del tensors[0]
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(1024 * GiB)

    snapshot = pickle.loads(pickle.dumps(memory._snapshot()))
    trace, blocks = snapshot["device_traces"][0], live_blocks(snapshot["segments"])
    allocs = [event for event in trace if event["action"] == "alloc"]
    assert [event["size"] // MiB for event in allocs] == [8] * 8 + [12, 30]
    assert [event["size"] for event in trace if event["action"] == "oom"] == [1024 * GiB]
    assert len(blocks) == len(tensors)
    for record in (*allocs, *blocks.values()):
        assert record["frames"][0]["name"] == "on_gpu"
    assert history_undo(snapshot) == (set(), set())
    assert "total_allocated: 66.0MiB" in _memory_viz.segsum(snapshot)
    assert "raise OutOfMemoryError" in _memory_viz.trace(snapshot)

    memory._record_memory_history(stacks="python", max_entries=3)
    for size in range(1, 10):
        on_gpu(size)
    trace = memory._snapshot()["device_traces"][0]
    assert len(trace) == 3 and 9 in [event["size"] for event in trace]
    memory._record_memory_history(None)
    on_gpu(MiB)
    assert memory._snapshot()["device_traces"][0] == []


def out_of_memory_wording():
    size = r"[\d.]+ (?:bytes|[KMG]iB)"
    wording = (
        rf"CUDA out of memory\. Tried to allocate 80\.00 MiB\. GPU 0 has a total capacity of {size}"
        rf" of which {size} is free\. 100\.00 MiB allowed; Of the allocated memory 42\.00 MiB is"
        rf" allocated by PyTorch, and {size} is reserved by PyTorch but unallocated\."
    )
    cap(100 * MiB + 1000)
    pool, kept = torch.cuda.MemPool(), [on_gpu(30 * MiB)]
    with torch.cuda.use_mem_pool(pool):
        kept.append(on_gpu(12 * MiB))
        with pytest.raises(torch.OutOfMemoryError) as in_pool:
            on_gpu(80 * MiB)
    with pytest.raises(torch.OutOfMemoryError) as outside:
        on_gpu(80 * MiB)
    for error in (in_pool, outside):
        assert re.match(wording, str(error.value)), error.value
    assert torch.cuda.memory_stats()["num_ooms"] == 2
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
        on_gpu(1 << 61)


def limit_below_what_is_cached():
    """Here the pool gives memory back from inside the call that sets the limit."""
    on_gpu(200 * MiB)
    cap(100 * MiB)
    kept = on_gpu(60 * MiB, 1)
    assert torch.cuda.memory_reserved() <= 100 * MiB and holds(kept, 1)
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(60 * MiB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert holds(on_gpu(200 * MiB, 2), 2)


def peaks_across_threads():
    """As in training, one thread allocates what another frees."""

    def in_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    tensors = []
    for count in (5, 3, 8, 2):
        tensors.extend(on_gpu(2 * MiB) for _ in range(count))
        in_thread(lambda: tensors.append(on_gpu(100)))
        in_thread(tensors.clear)
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.all.peak"] == 16 * MiB + 512
    assert stats["requested_bytes.small_pool.peak"] == 100
    assert stats["allocation.all.peak"] == 9
    assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] == 22
    torch.cuda.reset_peak_memory_stats()
    in_thread(lambda: on_gpu(3 * MiB))
    assert torch.cuda.max_memory_allocated() == 3 * MiB


def mem_pool_with_an_allocator_of_its_own():
    """NCCL's registered buffers are such a pool. Here the allocator is libpinned's own hook."""
    hooks = memory.CUDAPluggableAllocator(
        str(pinned._lib.LIBRARY), "pinned_torch_alloc", "pinned_torch_free"
    )
    torch.cuda.init()
    pool = torch.cuda.MemPool(hooks.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = on_gpu(3 * MiB, 7)
    (segment,) = pool.snapshot()
    assert pinned.default_pool(0).stats().requested_bytes == segment["total_size"] == 20 * MiB
    assert segment["address"] == tensor.data_ptr() and holds(tensor, 7)
    del tensor, pool
    gc.collect()
    assert pinned.default_pool(0).stats().requested_bytes == 0


def cache_turned_off():
    before = on_gpu(MiB, 1)
    memory.caching_allocator_enable(False)
    during = on_gpu(MiB, 2)
    assert pinned.default_pool(0).stats().requested_bytes == MiB and holds(before, 1)
    del before
    memory.caching_allocator_enable(True)
    after = on_gpu(3 * MiB)
    assert holds(during, 2)
    del during
    assert pinned.default_pool(0).stats().requested_bytes == after.nbytes


def receive_and_add_one(pipe, ours):
    if ours:
        pinned.torch.install(device=True, strict=True)
    descriptors = set()
    while (tensor := pipe.recv()) is not None:
        tensor.copy_(tensor.cpu() + 1)
        torch.cuda.synchronize()
        del tensor
        descriptors.add(len(os.listdir("/proc/self/fd")))
        pipe.send((torch.cuda.get_allocator_backend(), len(descriptors)))


def tensors_between_processes(ours=False):
    context = torch.multiprocessing.get_context("spawn")
    pipe, childs_end = context.Pipe()
    child = context.Process(target=receive_and_add_one, args=(childs_end, ours), daemon=True)
    child.start()
    childs_end.close()
    neighbours = [on_gpu(size, 9) for size in (1000, 5 * MiB, 6 * MiB, 7 * MiB)]
    del neighbours[1:3]  # a block that takes their place lies in several pieces
    for size in (100, 10 * MiB, 100, 70 * MiB):
        tensor = on_gpu(size, 1)
        pipe.send(tensor[10:])
        backend, descriptor_counts = pipe.recv()
        assert backend == ("pinned" if ours else "native") and descriptor_counts <= 2
        assert holds(tensor[:10], 1) and holds(tensor[10:], 2)
    pipe.send(None)
    child.join()
    assert child.exitcode == 0 and all(holds(neighbour, 9) for neighbour in neighbours)


def tensors_between_processes_that_both_have_the_shim():
    tensors_between_processes(ours=True)


FEATURES = [
    function.__name__
    for function in (
        snapshot_and_segment_statistics,
        history,
        out_of_memory_wording,
        limit_below_what_is_cached,
        peaks_across_threads,
        mem_pool_with_an_allocator_of_its_own,
        cache_turned_off,
        tensors_between_processes,
        tensors_between_processes_that_both_have_the_shim,
    )
]
