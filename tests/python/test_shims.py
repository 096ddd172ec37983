# SPDX-License-Identifier: MIT
"""The shims inside PyTorch, on the fake driver. Only copies move data: kernels do nothing."""

import ctypes
import functools
import gc
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pinned
import pinned.torch
import pytest
import samples
import stock_features
import torch
from stock_features import cap, holds, on_gpu, on_host
from support import RUNTIME, MiB, isolated


def installed(device):
    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            pinned.torch.install(device=device, strict=True)
            test(**arguments)

        return isolated(run, **RUNTIME)

    return decorate


def held_stream():
    stream = torch.cuda.Stream()
    ctypes.CDLL("libcuda.so.1").fake_cuda_hold(ctypes.c_void_p(stream.cuda_stream))
    return stream


def delayed_stream(ms):
    stream = torch.cuda.Stream()
    ctypes.CDLL("libcuda.so.1").fake_cuda_delay(ctypes.c_void_p(stream.cuda_stream), ms)
    return stream


def release():
    ctypes.CDLL("libcuda.so.1").fake_cuda_release_all()
    torch.cuda.synchronize()


def since(minor):
    return pytest.mark.skipif(torch.__version__ < f"2.{minor}", reason=f"needs PyTorch 2.{minor}")


def host_bytes():
    """What live pinned tensors take, and what the pool holds. PyTorch 2.10 renamed both."""
    names = ("active", "allocated") if torch.__version__ >= "2.10" else ("allocated", "reserved")
    return tuple(torch.cuda.host_memory_stats()[f"{name}_bytes.current"] for name in names)


@isolated(**RUNTIME)
def test_copies_in_flight_keep_their_pinned_memory():
    sources = [on_host(MiB, 1)]
    with pytest.raises(RuntimeError, match="too late"):
        pinned.torch.install(device=True)
    pinned.torch.install()
    torch.cuda.init()
    sources += [on_host(MiB, 1), on_host(MiB, 1)[1000:], torch.from_numpy(pinned.empty(MiB, "u1"))]
    sources[-1].fill_(1)
    assert all(source.is_pinned() for source in sources)
    assert host_bytes()[0] == 2 * MiB
    with torch.cuda.stream(held_stream()):
        copies = [source.cuda(non_blocking=True) for source in sources]
    del sources
    later = [on_host(MiB, 2) for _ in range(8)]
    assert pinned.stats().pending_bytes == 3 * MiB
    release()
    assert all(holds(copy, 1) for copy in copies)
    del later
    torch._C._host_emptyCache()
    assert host_bytes() == (0, 0)
    with pytest.raises(torch.OutOfMemoryError, match="libpinned"):
        on_host(1 << 45, 0)


@installed(device=False)
def test_a_tensor_copied_on_several_streams_waits_for_each_and_no_longer():
    pinned.reserve(64 * MiB)
    sources = [on_host(MiB, 1), on_host(MiB, 1)[1000:]]
    sources.append(torch.from_numpy(on_host(MiB, 1).numpy()[5:]))
    array = pinned.empty(MiB, "u1")
    sources.append(torch.from_numpy(array).fill_(1))
    streams, copies = [held_stream() for _ in range(3)], []
    for stream in streams:
        with torch.cuda.stream(stream):
            copies += [source.cuda(non_blocking=True) for source in sources]
    driver, middle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(streams[1].cuda_stream)
    driver.fake_cuda_hold(middle)  # a kernel that reads the tensors after their copies
    del sources, array
    assert pinned.stats().pending_bytes == 4 * MiB
    for stream in streams:
        driver.fake_cuda_advance(ctypes.c_void_p(stream.cuda_stream))
    assert pinned.stats().pending_bytes == 3 * MiB
    release()
    assert all(holds(copy, 1) for copy in copies)
    assert pinned.stats().pending_bytes == MiB, "only the array waits for the next batch of frees"


@installed(device=False)
def test_an_array_copied_beside_a_capture_waits_for_the_kernels_after_the_copy():
    source, target = torch.from_numpy(pinned.empty(MiB, "u1")), on_gpu(MiB)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"), torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    stream.synchronize()
    ctypes.CDLL("libcuda.so.1").fake_cuda_hold(ctypes.c_void_p(stream.cuda_stream))  # a kernel
    del source
    assert pinned.stats().pending_bytes == MiB
    release()


def frees_complete():
    """Completes the batch of frees that named no stream, and so waits for the GPU."""
    pinned.empty(32 * MiB, "u1")


@pytest.mark.parametrize("named_first", [True, False])
@installed(device=False)
def test_a_block_with_a_named_stream_also_waits_for_pytorchs_copy(named_first):
    pinned.reserve(64 * MiB)
    block, target, other = pinned.default_pool().alloc(MiB), on_gpu(MiB), torch.cuda.Stream()
    if named_first:
        block.record_work(other)
    with torch.cuda.stream(held_stream()):
        target.copy_(torch.from_dlpack(block).fill_(1), non_blocking=True)
    if not named_first:
        block.record_work(other)
    other.synchronize()
    del block
    assert pinned.stats().pending_bytes == MiB
    _later = [on_host(MiB, 9) for _ in range(8)]
    release()
    assert holds(target, 1) and pinned.stats().pending_bytes == 0


@installed(device=False)
def test_a_graph_that_pytorch_did_not_capture_keeps_an_array():
    pinned.reserve(64 * MiB)
    source, target = torch.from_numpy(pinned.empty(MiB, "u1")).fill_(1), on_gpu(MiB)
    driver, stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream()
    handle, graph, ready = (ctypes.c_void_p(value) for value in (stream.cuda_stream, 0, 0))
    assert driver.cuStreamBeginCapture_v2(handle, 2) == 0
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(ready), graph, ctypes.c_uint64(0)) == 0
    del source
    frees_complete()
    _later = [on_host(MiB, 9) for _ in range(64)]
    assert driver.cuGraphLaunch(ready, handle) == 0
    torch.cuda.synchronize()
    assert holds(target, 1)


@installed(device=False)
def test_an_array_of_a_pool_without_cuda_is_copied():
    source = torch.from_numpy(pinned.empty(4096, "u1", pool=pinned.Pool(cuda="off"))).fill_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert holds(source.cuda(non_blocking=True), 1)


@installed(device=False)
def test_a_pool_is_kept_for_a_graph_that_copies_its_array():
    destroyed, destroy = [], pinned._lib.pool_destroy
    pinned._lib.pool_destroy = lambda handle: destroyed.append(handle) or destroy(handle)
    pool, target, graph = pinned.Pool(), on_gpu(MiB), torch.cuda.CUDAGraph()
    source, handle = torch.from_numpy(pinned.empty(MiB, "u1", pool=pool)).fill_(1), pool._handle
    with torch.cuda.graph(graph):
        target.copy_(source, non_blocking=True)
    del source, pool
    pinned.trim()
    assert handle not in destroyed
    graph.replay()
    assert holds(target, 1)
    graph.reset()
    deadline = time.monotonic() + 20  # the driver tells of a graph's end on a thread of its own
    while handle not in destroyed and time.monotonic() < deadline:
        pinned.trim()
    assert handle in destroyed


@installed(device=False)
def test_a_tensor_copied_through_numpy_waits_for_the_kernels_after_the_copy():
    pinned.reserve(64 * MiB)
    source = torch.from_numpy(on_host(MiB, 1).numpy())
    copy = source.cuda(non_blocking=True)
    torch.cuda.synchronize()
    ctypes.CDLL("libcuda.so.1").fake_cuda_hold(None)  # a kernel that reads it
    del source
    assert pinned.stats().pending_bytes == MiB
    release()
    assert holds(copy, 1) and pinned.stats().pending_bytes == 0


@installed(device=False)
def test_a_block_of_the_c_library_waits_for_the_kernels_after_pytorchs_copy():
    pool, ptr, stream = pinned.default_pool()._handle, ctypes.c_void_p(), torch.cuda.Stream()
    pinned._lib.alloc(pool, MiB, ctypes.byref(ptr))
    source = torch.frombuffer((ctypes.c_char * MiB).from_address(ptr.value), dtype=torch.uint8)
    with torch.cuda.stream(stream):
        source.cuda(non_blocking=True)
    stream.synchronize()
    ctypes.CDLL("libcuda.so.1").fake_cuda_hold(ctypes.c_void_p(stream.cuda_stream))  # a kernel
    pinned._lib.free(pool, ptr)
    assert pinned.stats().pending_bytes == MiB
    release()


@installed(device=False)
def test_a_tensor_does_not_wait_for_a_stream_that_copied_a_block_of_the_c_library():
    pinned.reserve(64 * MiB)
    driver, handle, ptr = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    pool, device = pinned.default_pool()._handle, on_gpu(MiB)
    pinned._lib.alloc(pool, MiB, ctypes.byref(ptr))
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    source = torch.frombuffer((ctypes.c_char * MiB).from_address(ptr.value), dtype=torch.uint8)
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        device.copy_(source, non_blocking=True)
    torch.cuda.synchronize()
    pinned._lib.free_idle(pool, ptr)
    assert driver.cuStreamDestroy_v2(handle) == 0
    assert pinned.stats().pending_bytes == 0
    assert on_host(MiB, 2).data_ptr() == ptr.value
    assert pinned.stats().allocated_bytes == driver.fake_cuda_violations(0) == 0


@installed(device=False)
def test_a_tensor_does_not_wait_for_the_streams_of_its_memorys_last_owner():
    pinned.reserve(64 * MiB)
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    source, device = on_host(MiB, 1), on_gpu(MiB)
    streams, address = [torch.cuda.Stream(), torch.cuda.Stream()], source.data_ptr()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        device.copy_(torch.from_numpy(source.numpy()), non_blocking=True)
    torch.cuda.synchronize()
    del source
    assert driver.cuStreamDestroy_v2(handle) == 0
    assert pinned.stats().pending_bytes == 0
    source = on_host(MiB, 2)
    assert source.data_ptr() == address
    for stream in streams:
        with torch.cuda.stream(stream):
            device.copy_(source, non_blocking=True)
    del source
    assert pinned.stats().allocated_bytes == driver.fake_cuda_violations(0) == 0


@isolated(**RUNTIME, FAKE_RUNTIME_PEER="1")
def test_a_free_on_a_new_thread_waits_for_the_default_stream_of_the_right_gpu():
    with torch.cuda.device(1):
        pinned.torch.install(strict=True)
        sources = [on_host(MiB, 1)]
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            sources[0].cuda(non_blocking=True)
    ctypes.CDLL("libcuda.so.1").fake_cuda_hold(None)  # a kernel that reads it after its copy
    with ThreadPoolExecutor() as threads:
        threads.submit(sources.clear).result()
    assert pinned.stats().pending_bytes == MiB
    release()
    assert pinned.stats().pending_bytes == 0


@installed(device=False)
def test_a_stream_whose_queue_is_full_holds_up_no_other_threads_copy():
    driver, threads = ctypes.CDLL("libcuda.so.1"), ThreadPoolExecutor()
    source, other, finished = on_host(MiB, 1), on_host(MiB, 2), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def stall(_):
        driver.fake_cuda_hook(b"cuEventRecord", None, None)
        finished.extend(wait([threads.submit(other.cuda, non_blocking=True)], 20).done)

    source.cuda(non_blocking=True)
    driver.fake_cuda_hook(b"cuEventRecord", stall, None)
    with torch.cuda.stream(torch.cuda.Stream()):
        source.cuda(non_blocking=True)
    assert finished


@installed(device=False)
def test_graph_keeps_pinned_memory_and_batches():
    dataset = samples.Mapped(samples.image, 80)
    loader = samples.our_loader(dataset, 4, num_workers=1)
    batches, graph = iter(loader), torch.cuda.CUDAGraph()
    images, before = next(batches)[0], on_host(MiB, 1)
    array = torch.from_numpy(pinned.empty(MiB, "u1")).fill_(4)
    with torch.cuda.graph(graph):
        copies = [x.cuda(non_blocking=True) for x in (before, on_host(MiB, 2), images[3], array)]
    del before, images, array
    assert sum(1 for _ in batches) == 19
    del batches, loader
    torch._C._host_emptyCache()
    others = [on_host(MiB, 9) for _ in range(8)]
    graph.replay()
    assert all(holds(copy, value) for value, copy in enumerate(copies, 1))
    assert all(holds(other, 9) for other in others)


@installed(device=True)
def test_stats_streams_and_empty_cache():
    small, large = on_gpu(1000), on_gpu(8 * MiB, 1)
    for api in (torch.cuda, torch.accelerator if torch.__version__ >= "2.9" else torch.cuda):
        assert api.memory_allocated() == 1024 + 8 * MiB
        assert api.memory_reserved() == 10 * MiB
    with torch.cuda.stream(stream := held_stream()):
        copy = large.clone()
    large[5:].record_stream(stream)
    del large
    later = on_gpu(8 * MiB, 2)
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 1024 + 24 * MiB
    release()
    assert holds(copy, 1)
    del small, copy, later
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert {key for key, value in torch.cuda.memory_stats().items() if value} == {"max_split_size"}


@pytest.mark.parametrize("feature", stock_features.FEATURES)
@installed(device=True)
def test_nothing_is_taken_away(feature):
    getattr(stock_features, feature)()


@installed(device=True)
def test_freed_memory_stays_with_its_stream():
    """Much code leaves out record_stream, and makes the owner wait before it allocates again."""
    owner, third = torch.cuda.Stream(), torch.cuda.Stream()
    for size in (1000, 8 * MiB, 64 * MiB):
        copy = on_gpu(size)
        with torch.cuda.stream(owner):
            tensor = on_gpu(size, 1)
        with torch.cuda.stream(reader := held_stream()):
            copy.copy_(tensor)
        address = tensor.data_ptr()
        del tensor
        on_gpu(100).record_stream(owner)  # lets the pool see that the owner has finished
        owner.synchronize()
        with torch.cuda.stream(third):
            others = [on_gpu(size, 9) for _ in range(4)]
        owner.wait_stream(reader)
        with torch.cuda.stream(owner):
            assert on_gpu(size).data_ptr() == address
        release()
        assert holds(copy, 1) and holds(others[0], 9)


@installed(device=True)
def test_memory_changes_streams_only_after_a_wait_for_the_whole_gpu():
    cap(100 * MiB)
    copy = on_gpu(40 * MiB)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = on_gpu(40 * MiB, 1)
    with torch.cuda.stream(delayed_stream(1000)):
        copy.copy_(tensor)
    del tensor
    assert holds(on_gpu(40 * MiB, 9), 9)
    release()
    assert holds(copy, 1)


@installed(device=True)
def test_tensor_of_one_mem_pool_is_freed_while_another_is_in_use():
    first, second = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(first):
        tensor = on_gpu(12 * MiB)
    address = tensor.data_ptr()
    with torch.cuda.use_mem_pool(second):
        del tensor
        assert on_gpu(12 * MiB).data_ptr() != address
    with torch.cuda.use_mem_pool(first):
        assert on_gpu(12 * MiB).data_ptr() == address
    del first, second
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@installed(device=True)
def test_mem_pool_takes_only_its_own_threads_tensors():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()), ThreadPoolExecutor() as executor:
        outside = executor.submit(on_gpu, MiB).result()
    assert pool.snapshot() == []
    assert pinned.default_pool(0).stats().requested_bytes == outside.nbytes


@installed(device=True)
def test_forked_child_may_drop_tensors():
    tensors = [on_gpu(MiB, 1), on_host(MiB, 1)]
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        tensors.append(on_gpu(MiB, 1))
    child = multiprocessing.get_context("fork").Process(target=tensors.clear)
    child.start()
    child.join()
    assert child.exitcode == 0 and all(holds(tensor, 1) for tensor in tensors) and pool.snapshot()


@isolated(**RUNTIME, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1")
def test_segments_that_nccl_registers_never_change():
    pinned.torch.install(device=True, strict=True)
    torch.cuda.memory._record_memory_history(context=None)
    tensors = [on_gpu(size * MiB) for size in (30, 40, 50)]
    del tensors[1]
    torch.cuda.empty_cache()
    snapshot = torch.cuda.memory._snapshot()
    segments = set()
    for event in snapshot["device_traces"][0]:
        if event["action"].startswith("segment"):
            change = {"segment_alloc": segments.add, "segment_free": segments.remove}
            change[event["action"]]((event["addr"], event["size"]))
    assert segments == {(s["address"], s["total_size"]) for s in snapshot["segments"]} != set()


@installed(device=True)
def test_tensor_from_a_process_that_has_gone_is_refused():
    rebuild, arguments = torch.multiprocessing.reductions.reduce_tensor(on_gpu(MiB, 1))
    handle = arguments[7]
    name_at = 8 + 24 + 8 + 3  # past the tag, the request, the name's size and its first bytes
    gone = handle[:name_at] + b"_" + handle[name_at + 1 :]
    for bad, reason in ((gone, "must stay alive"), (handle[:20], "cut short")):
        with pytest.raises(RuntimeError, match=reason):
            rebuild(*arguments[:7], bad, *arguments[8:])
    assert holds(rebuild(*arguments), 1)
    torch.cuda.ipc_collect()


@since(14)
@installed(device=True)
def test_history_of_pinned_memory_and_annotations():
    memory = torch.cuda.memory
    memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    host, tensor = on_host(MiB, 1), on_gpu(MiB)
    memory._annotate_tensor(tensor, "weights")
    snapshot = memory._snapshot()
    assert host.data_ptr() in [event["addr"] for event in snapshot["host_traces"]]
    notes = [event for event in snapshot["device_traces"][0] if event["action"] == "annotate"]
    assert [(e["addr"], e["user_metadata"]) for e in notes] == [(tensor.data_ptr(), "weights")]


@since(16)
@installed(device=False)
def test_host_mem_pool():
    with torch.cuda.use_mem_pool(pool := torch.cuda.HostMemPool()):
        assert pool.use_count() == 2
        inside = on_host(MiB, 1)
    outside = on_host(2 * MiB, 1)
    assert inside.is_pinned() and pinned.stats().requested_bytes == outside.nbytes


@pytest.mark.parametrize("lend", [False, True])
@installed(device=True)
def test_mem_pool_under_a_cap(lend):
    cap(100 * MiB)
    pool = torch.cuda.MemPool(use_on_oom=lend)
    with torch.cuda.use_mem_pool(pool):
        survivor = on_gpu(20 * MiB, 1)
        address = on_gpu(40 * MiB).data_ptr()
    outside = on_gpu(30 * MiB)
    # Only the MemPool's idle block has room for this.
    if lend:
        assert on_gpu(28 * MiB).data_ptr() == address
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory.*libpinned"):
        on_gpu(60 * MiB if lend else 28 * MiB)
    del pool
    gc.collect()
    assert holds(survivor, 1)
    del survivor, outside
    on_gpu(98 * MiB)


@installed(device=True)
def test_graph_memory_is_reused_within_and_kept_outside():
    source, graph, side = on_gpu(4 * MiB, 1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        last = source
        for _ in range(20):
            last = last.clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = last.clone()
        last.record_stream(side)
        del last
        torch.cuda.current_stream().wait_stream(side)
    assert torch.cuda.max_memory_allocated() <= 17 * MiB
    assert torch.cuda.memory_reserved() <= 50 * MiB  # a segment for each stream, and the source
    torch.cuda.empty_cache()
    others = [on_gpu(4 * MiB, 9) for _ in range(6)]
    graph.replay()
    assert holds(result, 1)
    assert all(holds(other, 9) for other in others)
    del graph, source, result, others
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MiB


@installed(device=True)
def test_graph_that_only_frees_keeps_its_pool():
    pool, stream, graph = torch.cuda.MemPool(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    source, result = on_gpu(8 * MiB, 3), on_gpu(8 * MiB, 0)
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        scratch = on_gpu(8 * MiB)
    with torch.cuda.graph(graph, pool=pool.id, stream=stream):
        result.copy_(scratch.copy_(source))
        del scratch
    torch.cuda.empty_cache()
    other = on_gpu(16 * MiB, 9)
    graph.replay()
    assert holds(result, 3) and holds(other, 9)
    del graph  # PyTorch 2.8 aborts if a MemPool goes before its graphs


@installed(device=True)
def test_graph_trees_restore_checkpoints():
    """What torch.compile(mode="reduce-overhead") does when a replay takes a new branch."""
    from torch._inductor import cudagraph_trees

    def graphed(copies):
        def function(inputs):
            tensor = inputs.pop()
            for _ in range(copies):
                tensor = tensor.clone()
            return [tensor]

        options = {"device_index": 0, "is_backward": False, "is_inference": True}
        return cudagraph_trees.cudagraphify_impl(
            function, [on_gpu(MiB)], (), stack_traces=[None], **options
        )

    torch._foreach_copy_ = lambda targets, sources: list(map(torch.Tensor.copy_, targets, sources))
    stem, left, right = graphed(2), graphed(3), graphed(4)
    for value, branch in enumerate([left] * 4 + [right] * 4 + [left, right]):
        torch.compiler.cudagraph_mark_step_begin()
        (middle,) = stem([on_gpu(MiB, value)])
        (result,) = branch([middle])
        torch.cuda.empty_cache()
        other = on_gpu(8 * MiB, 99)
        assert holds(middle, value) and holds(result, value) and holds(other, 99)
    assert cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter


@pytest.mark.parametrize("routing", [False, True])
@installed(device=True)
def test_nothing_is_unmapped_under_running_work(routing):
    """PyTorch releases through cudaFree, which waits even for streams that it was not told of."""
    source, copy, pool = on_gpu(8 * MiB, 1), on_gpu(8 * MiB), torch.cuda.MemPool()
    with torch.cuda.stream(delayed_stream(1000)):
        copy.copy_(source)
    del source
    if routing:
        with torch.cuda.use_mem_pool(pool):
            torch.cuda.empty_cache()
    del pool
    release()
    assert holds(copy, 1)


@pytest.mark.parametrize("graphed", [False, True])
@installed(device=True)
def test_private_memory_waits_for_the_stream_that_drops_it(graphed):
    """Nobody calls record_stream on a graph's output: PyTorch's cudaFree would wait for it."""
    source, copy = on_gpu(8 * MiB, 1), on_gpu(8 * MiB)
    owner = torch.cuda.CUDAGraph() if graphed else torch.cuda.MemPool()
    with torch.cuda.graph(owner) if graphed else torch.cuda.use_mem_pool(owner):
        output = source.clone()
    if graphed:
        owner.replay()
    with torch.cuda.stream(delayed_stream(1500)):
        copy.copy_(output)
        del output, owner
    time.sleep(0.2)  # the driver reports a graph's end from a thread of its own
    others = [on_gpu(8 * MiB, 9) for _ in range(3)]
    release()
    assert holds(copy, 1) and holds(others[0], 9)


@pytest.mark.parametrize("on_side_stream", [False, True])
@isolated(**RUNTIME, FAKE_RUNTIME_PEER="1")
def test_record_stream_tells_the_default_streams_of_gpus_apart(on_side_stream):
    pinned.torch.install(device=True)
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        tensor = on_gpu(8 * MiB)
        address = tensor.data_ptr()
        with torch.cuda.device(1):
            ctypes.CDLL("libcuda.so.1").fake_cuda_hold(None)
        tensor.record_stream(torch.cuda.default_stream(1))
        del tensor
        later = on_gpu(8 * MiB)
        assert later.data_ptr() != address
        release()
        assert on_gpu(8 * MiB).data_ptr() == address


@isolated(**RUNTIME)
def test_the_cache_empties_while_other_processes_keep_the_driver_busy():
    pinned.torch.install(device=True, strict=True)
    driver = ctypes.CDLL("libcuda.so.1")
    delays = iter([0.2])  # only the first small block needs the kernel's driver
    await_turn = ctypes.CFUNCTYPE(None)(lambda: time.sleep(next(delays, 0)))
    on_gpu(30 * MiB)
    driver.fake_cuda_hook(b"cuMemHostAlloc", await_turn, None)
    torch.cuda.empty_cache()
    driver.fake_cuda_hook(b"cuMemHostAlloc", None, None)
    assert torch.cuda.memory_reserved() == 0


@isolated(**RUNTIME)
def test_copies_from_any_host_pool_are_tracked():
    pools = [pinned.Pool()]
    pinned.torch.install()
    pools.append(pinned.Pool())
    pinned.Pool()  # gone at once
    torch.cuda.init()
    with torch.cuda.stream(held_stream()):
        copies = [
            torch.from_numpy(pinned.empty(MiB, "u1", pool=pool)).fill_(1).cuda(non_blocking=True)
            for pool in pools
        ]
    for pool in pools:
        pinned.empty(MiB, "u1", pool=pool).fill(2)
    release()
    assert all(holds(copy, 1) for copy in copies)
    del pool, pools
    assert holds(torch.ones(100).cuda(non_blocking=True), 1)
