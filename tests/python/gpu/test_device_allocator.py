# SPDX-License-Identifier: MIT
import functools
import gc
import os
import re
import threading

import pinned
import pinned.torch
import pytest
import stock_features
import torch
from stock_features import cap
from streams import delayed, warm_up
from support import GiB, MiB, isolated
from torch import nn


def on_our_allocator(test):
    @functools.wraps(test)
    def installed(**arguments):
        pinned.torch.install(device=True, strict=True)
        test(**arguments)

    return isolated(installed)


def block(size, value=None):
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    return tensor if value is None else tensor.fill_(value)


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
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 4 * MiB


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
    # Only the MemPool's idle block has room for this.
    if lend:
        assert block(28 * MiB).data_ptr() == address
    with pytest.raises(torch.OutOfMemoryError):
        block(60 * MiB if lend else 28 * MiB)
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


def nccl_start(folder):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="REG", NCCL_DEBUG_FILE=f"{folder}/log")
    torch.distributed.init_process_group(
        "nccl", f"file://{folder}/store", rank=0, world_size=1, device_id=torch.device("cuda", 0)
    )
    return torch.distributed.group.WORLD._get_backend(torch.device("cuda"))


def nccl_has_registered(folder, address):
    log = (folder / "log").read_text()
    found = re.findall(r"register comm \S+ buffer (0x\w+) size (\d+)", log)
    return any(0 <= address - int(start, 16) < int(size) for start, size in found)


@pytest.mark.parametrize("register_all", ["0", "1"])
@isolated
def test_nccl(tmp_path, register_all):
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = register_all
    pinned.torch.install(device=True, strict=True)
    tensors = [block(30 * MiB, 1)]
    nccl_start(tmp_path)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
    model(torch.ones(4, 8, device="cuda")).sum().backward()
    assert (model.module.weight.grad == 4).all()
    tensors.append(block(200 * MiB, 1))
    for tensor in tensors:
        torch.distributed.all_reduce(tensor)
        assert (tensor == 1).all()
    addresses = [tensor.data_ptr() for tensor in tensors]
    del tensor, tensors
    torch.cuda.empty_cache()
    torch.distributed.destroy_process_group()
    if register_all == "1":
        assert all(nccl_has_registered(tmp_path, address) for address in addresses)


@on_our_allocator
def test_nccl_registers_a_mem_pool(tmp_path):
    backend = nccl_start(tmp_path)
    # PyTorch offers NCCL's own allocator only on GPUs that can multicast.
    has_allocator = backend.supports_tensor_alloc(torch.device("cuda", 0))
    pool = torch.cuda.MemPool(backend.mem_allocator if has_allocator else None)
    with torch.cuda.use_mem_pool(pool):
        tensor = block(4 * MiB, 1)
    backend.register_mem_pool(pool)
    torch.distributed.all_reduce(tensor)
    assert (tensor == 1).all()
    backend.deregister_mem_pool(pool)
    address = tensor.data_ptr()
    del tensor, pool
    torch.distributed.destroy_process_group()
    assert nccl_has_registered(tmp_path, address)


@pytest.mark.parametrize("feature", stock_features.FEATURES)
@on_our_allocator
def test_nothing_is_taken_away(feature):
    getattr(stock_features, feature)()


@isolated(PINNED_CONF="device_backend:malloc")
def test_plain_memory_travels_by_pytorchs_own_handles():
    pinned.torch.install(device=True, strict=True)
    assert type(block(10).untyped_storage()._share_cuda_()[1]) is bytes
    stock_features.tensors_between_processes()


@on_our_allocator
def test_freed_memory_stays_with_its_stream():
    warm_up()
    owner, third = torch.cuda.Stream(), torch.cuda.Stream()
    copy = block(64 * MiB)
    with torch.cuda.stream(owner):
        tensor = block(64 * MiB, 1)
    owner.synchronize()
    with delayed() as reader:
        copy.copy_(tensor)
    del tensor
    with torch.cuda.stream(third):
        others = [block(64 * MiB, 9) for _ in range(4)]
    third.synchronize()
    assert not reader.query()
    torch.cuda.synchronize()
    assert (copy == 1).all() and (others[0] == 9).all()
