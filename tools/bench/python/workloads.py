# SPDX-License-Identifier: MIT
"""Runs workloads on one variant and prints their figures as JSON. Started by bench.py."""

import io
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

import numpy as np
import pinned.torch
import safetensors.torch
import torch
from gpt2 import GPT2
from PIL import Image
from torch.utils import data

Figures = dict[str, float]
Sample = tuple[torch.Tensor, int]

GIB = 1 << 30
WORKERS = 8
BATCH = 256
PRIMED_BATCHES = 2 * WORKERS


class InMemory(data.Dataset[Sample]):
    """1.2 GB of decoded images: far more than the processor's caches hold."""

    def __init__(self) -> None:
        self.images = torch.empty(2048, 3, 224, 224)
        self.images[:] = torch.arange(2048.0).view(-1, 1, 1, 1)

    def __getitem__(self, index: int) -> Sample:
        return self.images[index % 2048], index % 2048


class Jpegs(data.Dataset[Sample]):
    """Decodes and scales a 500 by 375 picture, the usual size in ImageNet."""

    def __init__(self) -> None:
        noise = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def __getitem__(self, index: int) -> Sample:
        picture = Image.open(io.BytesIO(self.jpeg)).resize((224, 224), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous() / 255, index


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def loader_run(ours: bool, dataset: data.Dataset[Sample], batches: int, verify: bool) -> Figures:
    kind = pinned.torch.DataLoader if ours else data.DataLoader
    order = random.Random(0).sample(range(batches * BATCH), batches * BATCH)
    loader = kind(dataset, BATCH, sampler=order, num_workers=WORKERS, pin_memory=True)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    marks = {0: now()}
    for count, (images, labels) in enumerate(loader, 1):
        images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        if verify:
            wrong += (images != labels.view(-1, 1, 1, 1)).any()
        if count in (1, PRIMED_BATCHES, batches):
            marks[count] = now()
    if wrong:
        sys.exit("a batch reached the GPU corrupted")
    rate = (batches - PRIMED_BATCHES) / (marks[batches] - marks[PRIMED_BATCHES])
    return {
        "GB/s": rate * images.nbytes / 1e9,
        "images/s": rate * BATCH,
        "seconds to the first batch": marks[1] - marks[0],
    }


def loader(ours: bool, _: Path) -> Figures:
    return loader_run(ours, InMemory(), 400 if ours else 64, verify=True)


def jpeg(ours: bool, _: Path) -> Figures:
    return loader_run(ours, Jpegs(), 48, verify=False)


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


WORKLOADS: dict[str, Callable[[bool, Path], Figures]] = {
    function.__name__: function for function in (training, big_tensor, load_file, loader, jpeg)
}


def main(variant: str, folder: str, *names: str) -> None:
    if variant != "stock":
        pinned.torch.install(device=variant == "device")
    results = {}
    for name in names:
        results[name] = WORKLOADS[name](variant != "stock", Path(folder))
        print(f"{variant} {name}: {results[name]}", file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
