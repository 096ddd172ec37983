# SPDX-License-Identifier: MIT
"""Loops that do little but allocate, through PyTorch."""

import ctypes
import os
import shlex
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pinned
import torch
from job import (
    DEVICE,
    GIB,
    HOST,
    KIB,
    MIB,
    PROGRAMS,
    RATIO,
    RUN,
    STOCK,
    TUNED,
    Job,
    Metric,
    Turns,
    Variant,
    check,
    resident_bytes,
    size_text,
    sized,
)

from . import PEAK, cache_empty, gpu_need, now, peak_sample, seconds_of

BIG = int(4.1 * sized(GIB, 8 * MIB))
GROWING_STEPS, CAT_STEPS = sized((300, 150), (4, 3))
SMALL_COPIES = 500


def filled(size: int, value: int) -> torch.Tensor:
    return torch.full((size // 4,), value, dtype=torch.int32, device=RUN.device)


def from_empty_cache(loop: Callable[[int], None], steps: int) -> Turns:
    loop(2)  # loads the kernels
    cache_empty()
    yield {}
    for _ in range(sized(3, 1)):
        samples = {"time": seconds_of(lambda: loop(steps)), **peak_sample()}
        cache_empty()  # before the turn ends, since stock PyTorch may have filled the GPU
        yield samples


def growing(_: Variant) -> Turns:
    def loop(steps: int) -> None:
        tensors = {}
        for step in range(1, steps + 1):
            for index in range(4):
                tensors[index] = filled(step * 1_500_000, index)
        for index, tensor in tensors.items():
            check(all(int(end) == index for end in tensor.aminmax()), "a tensor was corrupted")

    return from_empty_cache(loop, GROWING_STEPS)


def concatenation(_: Variant) -> Turns:
    def loop(steps: int) -> None:
        tensor = filled(16 * MIB, 0)
        for step in range(1, steps + 1):
            tensor = torch.cat([tensor, filled(16 * MIB, step)])
        for end in tensor.view(steps + 1, -1).aminmax(dim=1):
            check(end.tolist() == list(range(steps + 1)), "the tensor was corrupted")

    return from_empty_cache(loop, CAT_STEPS)


def big_tensor(_: Variant) -> Turns:
    gpu_need()
    yield {}
    before, start = resident_bytes(), now()
    tensor = torch.empty(BIG, dtype=torch.uint8, pin_memory=True)
    yield {"time": now() - start, "held": (resident_bytes() - before) / BIG}
    check(tensor.is_pinned(), "the tensor is not pinned")


def timer_build() -> None:
    gpu_need()
    root = Path(torch.__file__).parent
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O2", "-fPIC", "-shared", "-pthread", f"-isystem{root}/include"),
        *(str(PROGRAMS / "pairs.cpp"), "-o", str(RUN.folder / "pairs.so")),
        *(f"-L{root}/lib", "-lc10", "-ltorch_cpu"),
    ]
    subprocess.run(command, check=True)


def pairs(_: Variant) -> Turns:
    """Timed from C++, through PyTorch's allocator interface."""
    pair_ns = ctypes.CDLL(str(RUN.folder / "pairs.so")).pair_ns
    pair_ns.argtypes, pair_ns.restype = (ctypes.c_bool, ctypes.c_int), ctypes.c_double
    yield {}
    for _turn in range(sized(15, 1)):
        yield {
            f"{kind}.{threads}": pair_ns(kind == "device", threads) / 1e9
            for kind in ("host", "device")
            for threads in (1, 8)
        }


def small_copies(variant: Variant) -> Turns:
    """After each copy, PyTorch tells the allocator which stream uses the memory."""
    gpu_need()
    target, tensor = filled(4 * KIB, 0), filled(4 * KIB, 1).cpu().pin_memory()
    array = pinned.empty(KIB, "i4") if variant.ours else tensor.numpy()
    array[:] = 1

    def loop(source: torch.Tensor) -> None:
        for _ in range(SMALL_COPIES):
            target.copy_(source, non_blocking=True)

    sources = {"tensor": tensor, "array": torch.from_numpy(array)}
    yield {}
    for _turn in range(sized(15, 1)):
        yield {kind: seconds_of(partial(loop, s)) / SMALL_COPIES for kind, s in sources.items()}
        check(bool((target == 1).all()), "the copy was corrupted")


PAIR = "Warm allocate + free of 1 MiB through PyTorch"
JOBS = [
    Job(
        pairs,
        [DEVICE, STOCK, TUNED],
        {
            "host.1": Metric(f"{PAIR}: pinned, 1 thread", leads={"stock": 2}),
            "host.8": Metric(f"{PAIR}: pinned, 8 threads", leads={"stock": 30}),
            "device.1": Metric(f"{PAIR}: device, on a created stream", leads={"stock": 2}),
            "device.8": Metric(f"{PAIR}: device, 8 threads and streams", leads={"stock": 10}),
        },
        prepare=timer_build,
    ),
    Job(
        small_copies,
        [HOST, STOCK],
        {
            kind: Metric(f"Queueing a copy of 4 KiB from a pinned {kind}")
            for kind in ("tensor", "array")
        },
    ),
    Job(
        growing,
        [DEVICE, STOCK, TUNED],
        {
            "time": Metric(
                f"Four device tensors that each grow by 1.5 MB, {GROWING_STEPS} steps",
                leads={"stock": 1},
            ),
            "peak": Metric(f"Four tensors that grow: {PEAK}", RATIO),
        },
    ),
    Job(
        concatenation,
        [DEVICE, STOCK, TUNED],
        {
            "time": Metric(f"A device tensor that torch.cat grows by 16 MiB, {CAT_STEPS} steps"),
            "peak": Metric(f"A tensor that torch.cat grows: {PEAK}", RATIO),
        },
    ),
    Job(
        big_tensor,
        [HOST, STOCK, TUNED],
        {
            "time": Metric(f"A pinned tensor of {size_text(BIG)}"),
            "held": Metric("A big pinned tensor: memory taken, over its size", RATIO),
        },
    ),
]
