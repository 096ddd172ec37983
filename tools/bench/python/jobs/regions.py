# SPDX-License-Identifier: MIT
"""A serving engine's cache in a named region, beside the ways to pin one without libpinned.

These call the driver themselves, so that no framework's locks are in the times.
"""

import contextlib
import ctypes
import mmap
import os
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p
from typing import Any

import numpy as np
import pinned
from job import GIB, MIB, RATE, RUN, Job, Metric, Samples, Turns, Variant, check, size_text, sized
from worker import in_new_process

from . import ON_GPU, gpu_need

SIZE, RECORD, COPIES = sized((32 * GIB, 3 * MIB, 256), (192 * MIB, 3 * MIB, 8))
RECORDS = SIZE // RECORD
KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry idle() { ret; }\n"
PORTABLE_AND_MAPPED = 3
FILE = RUN.shm / "by-hand"


class Gpu:
    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.call("cuCtxPushCurrent_v2", self.context.value)
        self.stream = self.make("cuStreamCreate", 1)
        self.buffer = self.make("cuMemAlloc_v2", RECORD)
        self.kernel = self.make(
            "cuModuleGetFunction", self.make("cuModuleLoadData", KERNEL), b"idle"
        )
        self.launch()

    def call(self, name: str, *arguments: Any) -> None:
        words = (c_void_p(a) if isinstance(a, int) else a for a in arguments)
        if result := getattr(self.driver, name)(*words):
            raise RuntimeError(f"{name} failed with CUDA error {result}")

    def make(self, name: str, *arguments: Any) -> int:
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def launch(self) -> None:
        self.call("cuLaunchKernel", self.kernel, 1, 1, 1, 1, 1, 1, 0, self.stream, 0, 0)
        self.call("cuStreamSynchronize", self.stream)

    @contextlib.contextmanager
    def launching(self, samples: Samples) -> Iterator[None]:
        """Has another thread launch kernels meanwhile, and notes the longest that one took."""
        done = threading.Event()

        def longest() -> float:
            self.call("cuCtxPushCurrent_v2", self.context.value)
            waits: list[float] = []
            while not waits or not done.wait(0.0005):
                start = time.perf_counter()
                self.launch()
                waits.append(time.perf_counter() - start)
            return max(waits)

        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(longest)
            try:
                yield
            finally:
                done.set()
        samples["stall"] = result.result()

    def copy_rate(self, addresses: list[int], upload: bool) -> float:
        start = time.perf_counter()
        for address in addresses:
            if upload:
                self.call("cuMemcpyHtoDAsync_v2", self.buffer, address, RECORD, self.stream)
            else:
                self.call("cuMemcpyDtoHAsync_v2", address, self.buffer, RECORD, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return len(addresses) * RECORD / (time.perf_counter() - start)


def pool_start() -> None:
    """Regions go to the run's own folder, so that a job that is killed leaves none behind."""
    os.environ["PINNED_CONF"] = f"{os.environ.get('PINNED_CONF', '')},region_dir:{RUN.shm}"
    pinned.empty(1)


def engine_start(variant: Variant, again: bool) -> Turns:
    """One life of a process, which pins the whole cache and is then killed."""
    gpu, samples = Gpu() if ON_GPU else None, Samples()
    if variant.ours:
        pool_start()
    with gpu.launching(samples) if gpu else contextlib.nullcontext():
        start = time.perf_counter()
        if variant.ours or not gpu:
            region = pinned.SharedRegion.open("restart", SIZE, record=RECORD)
            address = region.ptr
        elif variant == BY_HAND:
            with open(FILE, "a+b") as file:
                file.truncate(SIZE)
                memory = mmap.mmap(file.fileno(), SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            address = np.frombuffer(memory, np.uint8).ctypes.data
            gpu.call("cuMemHostRegister_v2", address, SIZE, PORTABLE_AND_MAPPED)
        else:
            address = gpu.make("cuMemHostAlloc", SIZE, 0)
        samples["again" if again else "new"] = time.perf_counter() - start
    for index in range(RECORDS):
        stamp = ctypes.c_uint64.from_address(address + index * RECORD)
        check(not again or stamp.value == index + 1, "the cache did not outlive its process")
        stamp.value = index + 1
    yield samples


def restart(variant: Variant) -> Turns:
    """Each turn ends by removing its cache, so that the machine holds one at a time."""
    if not variant.ours:
        gpu_need()
    yield {}
    for _ in range(sized(2, 1) if variant.ours else 1):
        first = in_new_process(lambda: engine_start(variant, again=False))
        if variant == ANEW:
            yield {**first, "again": first["new"], "recovery": first["new"]}
            return
        second = in_new_process(lambda: engine_start(variant, again=True))
        if variant.ours:
            in_new_process(region_remove)
        else:
            FILE.unlink()
        stall = {"stall": max(first["stall"], second["stall"])} if ON_GPU else {}
        recovery = second["again"] if variant.ours else first["new"]
        yield {**first, **second, **stall, "recovery": recovery}


def region_remove() -> Turns:
    pool_start()
    pinned.SharedRegion.unlink("restart")
    yield {}


def records(_: Variant) -> Turns:
    """Asks for records that the background has not reached, and closes a quarter of the way."""
    if ON_GPU:
        Gpu()
    pool_start()
    yield {}
    for _turn in range(sized(3, 1)):
        waits, start = [], time.perf_counter()
        region = pinned.SharedRegion.open("records", SIZE, record=RECORD, background=True)
        region.wait(random.randrange(RECORDS) * RECORD, RECORD)
        samples = {"first": time.perf_counter() - start}
        while region.ready_bytes < SIZE // 4:
            offset = random.randrange(RECORDS) * RECORD
            if not region.wait(offset, RECORD, timeout=0):
                start = time.perf_counter()
                region.wait(offset, RECORD)
                waits.append(time.perf_counter() - start)
        start = time.perf_counter()
        del region
        samples["close"] = time.perf_counter() - start
        pinned.SharedRegion.unlink("records")
        yield samples
        yield from ({"later": wait} for wait in waits[:100])


def record_copies(variant: Variant) -> Turns:
    gpu_need()
    gpu = Gpu()
    if variant.ours:
        pool_start()
        region = pinned.SharedRegion.open("copies", SIZE, record=RECORD)
        pinned.SharedRegion.unlink("copies")
        start, count = region.ptr, RECORDS
    else:
        start, count = gpu.make("cuMemHostAlloc", COPIES * RECORD, 0), COPIES
    yield {}
    for _ in range(sized(9, 1)):
        samples = {}
        for name in ("to_device", "to_host"):
            addresses = [start + index * RECORD for index in random.sample(range(count), COPIES)]
            samples[name] = gpu.copy_rate(addresses, upload=name == "to_device")
        yield samples


REGION = Variant("region", "libpinned, a named region")
ANEW = Variant("stock", "stock, cudaHostAlloc")
# The best that a program can do alone: it populates a file in /dev/shm, and registers it whole.
BY_HAND = Variant("tuned", "tuned stock, a file by hand")
CACHE = f"A cache of {size_text(SIZE)} in records of {size_text(RECORD)}"
JOBS = [
    Job(
        restart,
        [REGION, ANEW, BY_HAND],
        {
            "new": Metric(f"{CACHE}: pinning all of it, new", leads={"tuned": 12}),
            "again": Metric("The same in the next process; stock has lost the contents"),
            "recovery": Metric(
                "The same in the next process, where only libpinned kept its memory",
                leads={"tuned": 20},
            ),
            "stall": Metric("Longest wait of another thread's launches meanwhile", bound=20),
        },
        starts_cuda=False,
    ),
    Job(
        records,
        [REGION],
        {
            "first": Metric(f"{CACHE}: opening it new, and pinning one record", bound=30),
            "later": Metric("Pinning a later record", bound=30),
            "close": Metric("Closing the region when a quarter is pinned"),
        },
        starts_cuda=False,
    ),
    Job(
        record_copies,
        [REGION, ANEW],
        {
            "to_device": Metric("Records in random order to the GPU", RATE, {"stock": 0.98}),
            "to_host": Metric("Records in random order from the GPU", RATE, {"stock": 0.98}),
        },
        starts_cuda=False,
    ),
]
