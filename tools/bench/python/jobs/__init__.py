# SPDX-License-Identifier: MIT
"""Each file lists its jobs in JOBS. This one has what they share."""

import gc
import time
from collections.abc import Callable

import torch
from job import RUN, Missing, Samples

ON_GPU = RUN.device == "cuda"


def gpu_need() -> None:
    if not ON_GPU:
        raise Missing("no GPU")


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def first_or_later(turn: int) -> str:
    return "later" if turn else "first"


def cache_empty() -> None:
    """So that what comes next pays for its device memory, and has the peaks to itself."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_sample() -> Samples:
    if not ON_GPU:
        return {}
    return {"peak": torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()}
