# SPDX-License-Identifier: MIT
import functools
import gc
import os
import threading

import pinned
import pinned.torch
import pytest
import torch
from streams import delayed, warm_up
from support import GiB, MiB, isolated
from torch import nn


def on_our_allocator(test):
    @functools.wraps(test)
    def installed(**arguments):
        pinned.torch.install(device=True)
        test(**arguments)

    return isolated(installed)


def block(size, value=None):
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    return tensor if value is None else tensor.fill_(value)


def cap(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


@isolated
def test_too_late():
    tensor = block(10, 1)
    with pytest.raises(RuntimeError, match="too late"):
        pinned.torch.install(device=True)
    assert torch.cuda.get_allocator_backend() == "native"
    assert tensor.sum() == 10


@on_our_allocator
def test_stats_and_empty_cache():
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 0
    tensors = [block(1000), block(100 * MiB)]
    size = 1024 + 100 * MiB
    assert pinned.default_pool(0).stats().allocated_bytes == size
    for api in (torch.cuda, torch.accelerator):
        assert api.memory_allocated() == api.max_memory_allocated() == size
        assert size <= api.memory_reserved() <= size + 4 * MiB
        assert api.memory_stats()["allocation.small_pool.current"] == 1
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert torch.accelerator.get_memory_info()[1] == torch.cuda.mem_get_info()[1]
    with torch.cuda.stream(torch.cuda.Stream()):
        block(200 * MiB, 1)
    tensors.pop()
    torch.accelerator.empty_cache()
    assert torch.cuda.memory_reserved() == 2 * MiB
    assert torch.cuda.max_memory_reserved() >= 300 * MiB
    tensors.pop()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert not any(v for k, v in torch.cuda.memory_stats().items() if k != "max_split_size")
    address = torch.cuda.caching_allocator_alloc(MiB)
    torch.cuda.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        tensors.append(block(MiB))
    assert any(event.device_memory_usage == MiB for event in profile.events())


@on_our_allocator
def test_streams():
    warm_up()
    source = block(8 * MiB, 1)
    torch.cuda.synchronize()
    with delayed() as stream:
        copies = [source.clone(), block(8 * MiB, 1).clone()]
    source[5:].record_stream(stream)
    address = source.data_ptr()
    del source
    later = [block(8 * MiB, 2) for _ in range(8)]
    assert not stream.query()
    assert address not in [tensor.data_ptr() for tensor in later]
    torch.cuda.synchronize()
    assert all((copy == 1).all() for copy in copies)
    assert all((tensor == 2).all() for tensor in later)


@on_our_allocator
def test_threads_with_their_own_streams():
    wrong = []

    def churn(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            errors, live = torch.zeros((), device="cuda"), []
            for step in range(300):
                live.append(block(1 + (step * 7919 * value) % (8 * MiB), value))
                if len(live) > 5:
                    errors += (live.pop(step % 5) != value).any()
            wrong.append(errors.item())

    threads = [threading.Thread(target=churn, args=(value,)) for value in range(1, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [0] * 6


@on_our_allocator
def test_out_of_memory():
    observed = []
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda *report: observed.append(report[1]))
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory.*libpinned"):
        block(1024 * GiB)
    cap(GiB)
    fraction = torch.cuda.get_per_process_memory_fraction()
    assert fraction * torch.cuda.mem_get_info()[1] == pytest.approx(GiB, rel=0.01)
    kept = block(600 * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        block(600 * MiB)
    assert observed == [1024 * GiB, 600 * MiB]
    assert torch.cuda.memory_stats()["num_ooms"] == 2
    del kept
    assert block(900 * MiB, 1)[-1] == 1


@on_our_allocator
def test_cudnn_benchmark_under_a_cap():
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    cap(256 * MiB)
    layer, images = nn.Conv2d(32, 32, 5), torch.randn(8, 32, 64, 64)
    expected = layer(images)
    result = layer.cuda()(images.cuda())
    result.sum().backward()
    torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-3)


@on_our_allocator
def test_graph_replays_after_churn():
    x, side = torch.ones(4 * MiB, device="cuda"), torch.cuda.Stream()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        y = x
        for _ in range(50):
            y = y + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            doubled = y * 2
        y.record_stream(side)
        del y
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(second, pool=first.pool()):
        result = doubled + 1 + 1
    assert torch.cuda.memory_reserved() <= 8 * x.nbytes, "temporaries are reused within a capture"
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        block(1024 * GiB)
    others = [block(16 * MiB, 9) for _ in range(20)]
    x.fill_(2)
    first.replay()
    second.replay()
    assert (result == 106).all()
    assert all((other == 9).all() for other in others)
    del first, second, x, doubled, result, others
    torch.cuda.synchronize()
    for _ in range(100):  # the driver reports a graph's end from a thread of its own
        torch.cuda.empty_cache()
        if torch.cuda.memory_reserved() <= 4 * MiB:
            return
        threading.Event().wait(0.02)
    raise AssertionError(f"the graphs' memory was not released: {pinned.default_pool(0).stats()}")


@on_our_allocator
def test_graph_that_only_frees_keeps_its_pool():
    pool, stream, graph = torch.cuda.MemPool(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    result = block(32 * MiB, 0)
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        scratch = block(32 * MiB)
    with torch.cuda.graph(graph, pool=pool.id, stream=stream):
        result.copy_(scratch.fill_(3))
        del scratch
    torch.cuda.empty_cache()
    other = block(64 * MiB, 9)
    graph.replay()
    assert (result == 3).all() and (other == 9).all()


@on_our_allocator
def test_graphed_training():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)).cuda()
    x = torch.randn(32, 64, device="cuda")
    with torch.no_grad():
        expected = model(x)
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn_like(x),))
    result = graphed(x)
    result.sum().backward()
    torch.testing.assert_close(result, expected)
    assert model[2].bias.grad == 32


@pytest.mark.parametrize("lend", [False, True])
@on_our_allocator
def test_mem_pool(lend):
    cap(100 * MiB)
    pool = torch.cuda.MemPool(use_on_oom=lend)
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        survivor = block(20 * MiB, 1)
        address = block(40 * MiB).data_ptr()
    assert pool.use_count() == 1
    outside = block(30 * MiB)
    assert not 0 <= outside.data_ptr() - address < 40 * MiB
    # Only the MemPool's idle block makes room for this: it is borrowed, or else taken away.
    borrowed = block(18 * MiB).data_ptr()
    with torch.cuda.use_mem_pool(pool):
        assert not lend or block(40 * MiB).data_ptr() == borrowed == address
    del pool
    gc.collect()
    assert survivor[-1] == 1
    del survivor, outside
    block(100 * MiB - 2 * MiB)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@on_our_allocator
def test_compile(mode):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

    def stem(x):
        return (x * 2).sin()

    def left(x):
        return x.cos() + 1

    def right(x):
        return x.exp()

    compiled = {f: torch.compile(f, mode=mode) for f in (stem, left, right)}
    # Taking a new branch after a replay makes the graph tree restore a checkpoint.
    for branch in [left] * 4 + [right] * 4 + [left, right]:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(1 << 20, device="cuda", requires_grad=True)
        middle = compiled[stem](x)
        result = compiled[branch](middle)
        torch.cuda.empty_cache()
        other = block(16 * MiB, 9)
        (gradient,) = torch.autograd.grad(result.sum(), x)
        torch.testing.assert_close(gradient, torch.autograd.grad(branch(stem(x)).sum(), x)[0])
        torch.testing.assert_close((middle, result), (stem(x), branch(stem(x))))
        assert (other == 9).all()
    if mode == "reduce-overhead":
        from torch._inductor import cudagraph_trees

        assert cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter


@on_our_allocator
def test_nccl(tmp_path):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("nccl", init_method=store, rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
    model(torch.ones(4, 8, device="cuda")).sum().backward()
    assert (model.module.weight.grad == 4).all()
    torch.distributed.destroy_process_group()


@on_our_allocator
def test_what_is_unsupported_says_so():
    tensor = block(10)
    hooks = torch.cuda.memory.CUDAPluggableAllocator(
        str(pinned._lib.LIBRARY), "pinned_torch_alloc", "pinned_torch_free"
    )
    for call in (
        torch.cuda.memory_snapshot,
        torch.cuda.memory._record_memory_history,
        lambda: torch.cuda.MemPool().snapshot(),
        lambda: torch.cuda.MemPool(no_split=True),
        lambda: torch.cuda.MemPool(hooks.allocator()),
        lambda: torch.cuda.memory.caching_allocator_enable(False),
        lambda: torch.multiprocessing.reductions.reduce_tensor(tensor),
    ):
        with pytest.raises(NotImplementedError, match=r"not supported with pinned\.torch"):
            call()
