# SPDX-License-Identifier: MIT
"""Runs workloads on one variant and prints their figures as JSON. Started by bench.py."""

import gc
import importlib
import json
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pinned.torch
import safetensors.torch
import torch
from gpt2 import GPT2
from pairs import device_pairs, pinned_pairs
from torch.nn.attention import SDPBackend, sdpa_kernel

Figures = dict[str, float]

MIB, GIB = 1 << 20, 1 << 30


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def load_file(ours: bool, folder: Path) -> Figures:
    path = folder / "model.safetensors"
    if not path.exists():
        weights = {str(i): torch.full((4096, 4096), i, dtype=torch.bfloat16) for i in range(128)}
        safetensors.torch.save_file(weights, path)
        del weights
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    load: Any = pinned.torch.load_file if ours else safetensors.torch.load_file
    rates = []
    for _ in range(5 if ours else 3):
        torch.cuda.empty_cache()  # every load pays for its device memory
        start = now()
        tensors = load(path, device="cuda")
        rates.append(path.stat().st_size / (now() - start) / 1e9)
        if any((tensor != int(name)).any() for name, tensor in tensors.items()):
            sys.exit("a tensor reached the GPU corrupted")
        del tensors
    return {"GB/s": statistics.median(rates), "GB/s, first call": rates[0]}


def resident_bytes() -> int:
    found = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def big_tensor(_ours: bool, _folder: Path) -> Figures:
    size = int(4.1 * GIB)
    torch.empty(1, pin_memory=True).cuda()
    before, start = resident_bytes(), now()
    tensor = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    seconds = now() - start
    held = resident_bytes() - before
    del tensor
    torch._C._host_emptyCache()  # type: ignore[attr-defined,unused-ignore]
    return {"resident / requested": held / size, "seconds": seconds}


def training(_ours: bool, _folder: Path) -> Figures:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT2()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    lengths = random.Random(0)

    def steps(count: int) -> float:
        start = now()
        for _ in range(count):
            text = torch.randint(50257, (4, lengths.randint(64, 1024) + 1), device="cuda")
            torch.autograd.backward(model(text))
            optimizer.step()
            optimizer.zero_grad()
        return (now() - start) / count * 1000

    torch.set_float32_matmul_precision("high")
    first, later = steps(12), steps(100)
    reserved, live = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    return {
        "peak reserved / peak live": reserved / live,
        "peak reserved, MiB": reserved >> 20,
        "ms a step, first 12": first,
        "ms a step, next 100": later,
    }


def from_empty_cache(job: Callable[[], object], rounds: int) -> tuple[float, Figures]:
    """Returns the job's median time in seconds, and the memory that its last round took."""
    times = []
    for _ in range(rounds):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = now()
        job()
        times.append(now() - start)
    reserved, live = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    return statistics.median(times), {"peak reserved / peak live": reserved / live}


def filled(size: int, value: int) -> torch.Tensor:
    return torch.full((size // 4,), value, dtype=torch.int32, device="cuda")


def growing(_ours: bool, _folder: Path) -> Figures:
    def job(steps: int = 300) -> None:
        tensors = {}
        for step in range(1, steps + 1):
            for index in range(4):
                tensors[index] = filled(step * 1_500_000, index)
        if any(int(end) != index for index, tensor in tensors.items() for end in tensor.aminmax()):
            sys.exit("a growing tensor was corrupted")

    job(2)  # loads the kernels
    seconds, memory = from_empty_cache(job, 3)
    return {"seconds": seconds, **memory}


def concatenation(_ours: bool, _folder: Path) -> Figures:
    def job(steps: int = 150) -> None:
        tensor = filled(16 * MIB, 0)
        for step in range(1, steps + 1):
            tensor = torch.cat([tensor, filled(16 * MIB, step)])
        ends = tensor.view(steps + 1, -1).aminmax(dim=1)
        if any(end.tolist() != list(range(steps + 1)) for end in ends):
            sys.exit("a concatenated tensor was corrupted")

    job(2)  # loads the kernels
    seconds, memory = from_empty_cache(job, 3)
    return {"ms a step": seconds / 150 * 1000, **memory}


def generation(_ours: bool, _folder: Path) -> Figures:
    transformers = importlib.import_module("transformers")  # takes seconds, so only when needed
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, num_attention_heads=16
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(3, config.vocab_size, (32, 256))

    def job(tokens: int = 256) -> float:
        start = now()
        # cuDNN's attention makes a new plan for every length, which would hide the allocator.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                do_sample=False,
                pad_token_id=0,
            )
        return (now() - start) / tokens * 1000

    job(4)  # loads the kernels
    seconds, memory = from_empty_cache(job, 1)
    return {
        "ms a token, first call": seconds / 256 * 1000,
        "ms a token, later calls": statistics.median(job() for _ in range(3)),
        **memory,
    }


WORKLOADS: dict[str, Callable[[bool, Path], Figures]] = {
    function.__name__: function
    for function in (
        training,
        growing,
        concatenation,
        generation,
        big_tensor,
        load_file,
        pinned_pairs,
        device_pairs,
    )
}


def main(variant: str, folder: str, *names: str) -> None:
    ours = variant not in ("stock", "tuned")
    if ours:
        pinned.torch.install(device=variant == "device", strict=True)
    results = {}
    for name in names:
        results[name] = WORKLOADS[name](ours, Path(folder))
        gc.collect()
        torch.cuda.empty_cache()  # stock PyTorch may have filled the GPU
        print(f"{variant} {name}: {results[name]}", file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
