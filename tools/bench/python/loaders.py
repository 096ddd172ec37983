#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""Measures install(loader=True) beside stock and tuned PyTorch on a GPU.

Each variant has a process of its own, and they take turns. All pass pin_memory=True unless the job
says otherwise. Tuned adds persistent workers, a reserved pinned segment and non-blocking copies.
"""

import argparse
import contextlib
import gc
import importlib
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

VARIANTS = "stock", "tuned", "ours"
# A function of loader_jobs, how often it runs, and what it returns: always a rate.
JOBS = {
    "images": (1, "256x3x224x224 floats from memory, 8 workers, GB/s"),
    "accelerate_images": (1, "The same through accelerate, GB/s"),
    "trainer": (1, "The same into ResNet-18 under Trainer, steps/s"),
    "tokens": (75, "8x128 tokens, no workers, batches/s"),
    "tokens_unpinned": (75, "The same without pin_memory, batches/s"),
    "jpeg": (3, "64 decoded JPEGs, 8 workers, images/s"),
    "tv_images": (1, "256 tv_tensors.Image from memory, 8 workers, GB/s"),
    "tokens_workers": (1, "8x128 tokens, 2 workers, batches/s"),
    "texts": (15, "8 strings, 2 workers, batches/s"),
    "images_no_workers": (3, "64 images from memory, no workers, GB/s"),
    "short_epochs": (1, "3 epochs of 32 batches of 32 images, start included, batches/s"),
    "lightning_fit": (1, "ResNet-18 under Lightning, steps/s"),
}


def variant_start(variant: str) -> str:
    if variant == "tuned":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "pinned_reserve_segment_size_mb:4096"
    multiprocessing.set_start_method("fork", force=True)  # as in a process started by hand
    import torch

    if variant == "ours":
        import pinned.torch

        pinned.torch.install(loader=True)
    importlib.import_module("loader_jobs").pictures()
    torch.empty(1, pin_memory=True).cuda()
    return f"{torch.cuda.get_device_name()} / PyTorch {torch.__version__}"


def job_run(name: str, variant: str) -> float:
    rate: float = getattr(importlib.import_module("loader_jobs"), name)(variant)
    if JOBS[name][0] == 1:
        gc.collect()  # frameworks hold their loaders, and so the workers, in cycles
    return rate


def job_report(name: str, processes: dict[str, ProcessPoolExecutor]) -> None:
    rounds, title = JOBS[name]
    rates: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for _ in range(rounds):
        for variant, process in processes.items():
            rates[variant].append(process.submit(job_run, name, variant).result())
    stock, tuned, ours = (statistics.median(rates[variant]) for variant in VARIANTS)
    figures = f"{stock:9.5g}{tuned:9.5g}{ours:9.5g}{ours / stock:8.2f}x{ours / tuned:8.2f}x"
    print(f"{title:64}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS))
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in VARIANTS}
        starting = [process.submit(variant_start, name) for name, process in processes.items()]
        print(*{start.result() for start in starting})
        print(f"{'':64}{'stock':>9}{'tuned':>9}{'ours':>9}{'/ stock':>9}{'/ tuned':>9}", flush=True)
        for name in options.only:
            job_report(name, processes)


if __name__ == "__main__":
    main()
