# SPDX-License-Identifier: MIT
"""A dropped pool gives its memory up once its graph is gone. These run on the fake driver."""

import threading
import time

import pinned
import pytest
import torch
from support import RUNTIME, MiB, isolated


def graph_of_a_dropped_pool(size=160 * MiB):
    block, graph = pinned.Pool(device=0).alloc(size), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block.record_work(torch.cuda.current_stream())
    return graph, block.pool._handle


def graph_end(graph, handle):
    graph.reset()
    while pinned._pool._is_in_graph(handle):  # the driver tells of it on a thread of its own
        time.sleep(0.001)


@pytest.mark.parametrize("call", ["alloc", "reserve"])
@isolated(**RUNTIME, FAKE_CUDA_MEMORY="256M")
def test_a_pool_that_outlasted_its_graph_gives_way_when_memory_runs_out(call):
    graph, handle = graph_of_a_dropped_pool()
    pool = pinned.Pool(device=0)
    with pytest.raises(MemoryError):
        getattr(pool, call)(160 * MiB)
    graph_end(graph, handle)
    getattr(pool, call)(160 * MiB)
    assert pool.stats().reserved_bytes >= 160 * MiB
    failures = pool.stats().failures
    with pytest.raises(MemoryError):
        pool.alloc(512 * MiB)
    assert pool.stats().failures == failures + 1


@isolated(**RUNTIME, FAKE_CUDA_MEMORY="256M")
def test_an_allocation_waits_for_such_a_pool_that_another_thread_is_releasing():
    graph_end(*graph_of_a_dropped_pool())
    pool, began, destroy = pinned.default_pool(0), threading.Event(), pinned._lib.pool_destroy

    def destroy_late(handle):
        began.set()
        while not pool.stats().failures:
            time.sleep(0.001)
        time.sleep(0.1)
        destroy(handle)

    pinned._lib.pool_destroy = destroy_late
    threading.Thread(target=pinned.trim, daemon=True).start()
    began.wait()
    assert pool.alloc(160 * MiB).ptr


@isolated(**RUNTIME, FAKE_CUDA_MEMORY="256M")
def test_a_thread_that_is_stuck_in_such_a_release_stops_no_other():
    graph, handle = graph_of_a_dropped_pool()
    graph_end(*graph_of_a_dropped_pool(8 * MiB))
    began, destroy, destroyed = threading.Event(), pinned._lib.pool_destroy, []

    def destroy_or_hang(pool):
        if pool != handle:
            began.set()
            threading.Event().wait()  # as a finalizer does that needs the other thread's lock
        destroyed.append(destroy(pool))

    pinned._lib.pool_destroy = destroy_or_hang
    threading.Thread(target=pinned.trim, daemon=True).start()
    began.wait()
    graph_end(graph, handle)
    pinned.trim()
    assert destroyed
    with pytest.raises(MemoryError):
        pinned.default_pool(0).alloc(512 * MiB)
