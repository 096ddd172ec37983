#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""A named region beside a populated /dev/shm mapping and one cuMemHostRegister.

It calls the driver itself, so that no framework's locks are in the times.
"""

import argparse
import contextlib
import ctypes
import mmap
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import Any

import numpy as np
import pinned

MiB, GiB = 1 << 20, 1 << 30
NAME = f"bench-{os.getpid()}"
KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry idle() { ret; }\n"
PORTABLE_AND_MAPPED = 3
COPIES = 256


class Gpu:
    def __init__(self, record: int) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.call("cuCtxPushCurrent_v2", self.context.value)
        self.stream = self.make("cuStreamCreate", 1)
        self.buffer = self.make("cuMemAlloc_v2", record)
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
    def launching(self, waits_ms: list[float]) -> Iterator[None]:
        """Has another thread launch kernels meanwhile, and notes the longest that one took."""
        done = threading.Event()

        def run() -> None:
            self.call("cuCtxPushCurrent_v2", self.context.value)
            times: list[float] = []
            while not times or not done.wait(0.0005):
                with timed(times):
                    self.launch()
            waits_ms.append(max(times))

        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def copy_rate(self, addresses: list[int], size: int, upload: bool) -> float:
        """In GB/s."""
        start = time.perf_counter()
        for address in addresses:
            if upload:
                self.call("cuMemcpyHtoDAsync_v2", self.buffer, address, size, self.stream)
            else:
                self.call("cuMemcpyDtoHAsync_v2", address, self.buffer, size, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return len(addresses) * size / (time.perf_counter() - start) / 1e9


@contextlib.contextmanager
def timed(times_ms: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times_ms.append((time.perf_counter() - start) * 1000)


def report(what: str, values: list[float]) -> None:
    middle, least, most = statistics.median(values), min(values), max(values)
    print(f"{what:44} {middle:9.1f}  ({least:.1f} to {most:.1f}, {len(values)} runs)", flush=True)


def whole_region(gpu: Gpu, size: int, record: int, repeat: int) -> None:
    times: dict[str, list[float]] = {"new": [], "opened again": []}
    waits: list[float] = []
    for _ in range(repeat):
        for results in times.values():
            with gpu.launching(waits), timed(results):
                region = pinned.SharedRegion.open(NAME, size, record=record)
            del region
        pinned.SharedRegion.unlink(NAME)
    for what, results in times.items():
        report(f"libpinned: whole region, {what}, ms", results)
    report("libpinned: longest launch, ms", waits)


def single_records(size: int, record: int, repeat: int) -> None:
    """Asks for records that the background has not reached, and closes a quarter of the way."""
    first: list[float] = []
    later: list[float] = []
    closes: list[float] = []
    for _ in range(repeat):
        with timed(first):
            region = pinned.SharedRegion.open(NAME, size, record=record, background=True)
            region.wait(random.randrange(size // record) * record, record)
        while region.ready_bytes < size // 4:
            offset = random.randrange(size // record) * record
            if not region.wait(offset, record, timeout=0):
                with timed(later):
                    region.wait(offset, record)
        with timed(closes):
            del region
        pinned.SharedRegion.unlink(NAME)
    report("libpinned: open and one record, ms", first)
    report("libpinned: a later record, ms", later or [float("nan")])
    report("libpinned: close at a quarter, ms", closes)


def copies(gpu: Gpu, size: int, record: int) -> None:
    region = pinned.SharedRegion.open(NAME, size, record=record)
    pinned.SharedRegion.unlink(NAME)
    count = min(COPIES, size // record)
    theirs = gpu.make("cuMemHostAlloc", count * record, 0)
    memories = {"libpinned": (region.ptr, size // record), "cuMemHostAlloc": (theirs, count)}
    for upload in (True, False):
        rates: dict[str, list[float]] = {name: [] for name in memories}
        for _ in range(9):
            for name, (start, records) in memories.items():
                addresses = [start + i * record for i in random.sample(range(records), count)]
                rates[name].append(gpu.copy_rate(addresses, record, upload))
        for name, results in rates.items():
            report(f"{name}: records {'to' if upload else 'from'} the GPU, GB/s", results)
    gpu.call("cuMemFreeHost", theirs)


def by_hand(gpu: Gpu, size: int) -> None:
    """Once only, as it takes far longer than all the rest."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(size)
        for what in ("new", "opened again"):
            times: list[float] = []
            waits: list[float] = []
            with gpu.launching(waits), timed(times):
                memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                address = np.frombuffer(memory, np.uint8).ctypes.data
                gpu.call("cuMemHostRegister_v2", address, size, PORTABLE_AND_MAPPED)
            report(f"by hand: whole region, {what}, ms", times)
            report("by hand: longest launch, ms", waits)
            gpu.call("cuMemHostUnregister", address)
            memory.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=32, help="the region's size")
    parser.add_argument("--record", type=int, default=3 * MiB, help="in bytes")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    size, record = int(options.gib * GiB), options.record
    gpu = Gpu(record)
    print(f"{options.gib:g} GiB in records of {record} bytes; medians and ranges")
    try:
        whole_region(gpu, size, record, options.repeat)
        single_records(size, record, options.repeat)
        copies(gpu, size, record)
    finally:
        with contextlib.suppress(FileNotFoundError):
            pinned.SharedRegion.unlink(NAME)
    by_hand(gpu, size)


if __name__ == "__main__":
    main()
