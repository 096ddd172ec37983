#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""Saves and loads a Llama between a GPU and the page cache, beside the peers.

Each job has a process of its own, so that its first call is one. They start together, and then
measure one at a time.
"""

import argparse
import gc
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pinned.torch
import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
Timings = Iterator[tuple[str, float]]

WIDTH, INNER, WORDS = 4096, 11008, 32000
MODULES = {
    "save": ["pinned.torch.dcp"],
    "safetensors": [],
    "instanttensor, URING_BUFFERED": ["instanttensor"],
    "instanttensor, MMAP": ["instanttensor"],
    "fastsafetensors": ["fastsafetensors"],
    "load_file": [],
    "load_file, device=True": [],
    "from_pretrained": ["transformers.models.llama.modeling_llama", "accelerate"],
    "from_pretrained, checkpoints=True": ["transformers.models.llama.modeling_llama", "accelerate"],
}
# What each figure is compared with.
BASELINES = {
    "save_file": "safetensors save_file",
    "save_async, until written": "safetensors save_file",
    "save_async, blocked": "stock async_save, blocked",
    "dcp.Writer, blocked": "stock async_save, blocked",
    "from_pretrained, checkpoints=True": "from_pretrained",
}


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{p}_proj": (WIDTH, WIDTH) for p in "qkvo"}
    layer |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH)}
    layer |= {"mlp.down_proj": (WIDTH, INNER)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    every = {f"model.layers.{n}.{name}": s for n in range(layers) for name, s in layer.items()}
    every |= {"model.embed_tokens": (WORDS, WIDTH), "lm_head": (WORDS, WIDTH)}
    return {f"{name}.weight": shape for name, shape in (every | {"model.norm": (WIDTH,)}).items()}


def weights(layers: int) -> Iterator[tuple[str, torch.Tensor]]:
    torch.manual_seed(0)
    for name, shape in shapes(layers).items():
        yield name, torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def verify(tensors: Tensors, layers: int) -> None:
    if not all(torch.equal(tensors[name], expected) for name, expected in weights(layers)):
        sys.exit("a tensor was corrupted")


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def background_time(label: str, start_save: Callable[[], Any]) -> Timings:
    start = now()
    future = start_save()
    yield f"{label}, blocked", now() - start
    future.result()
    yield f"{label}, until written", now() - start


def saves(folder: Path, layers: int) -> Timings:
    """Each save makes new files. The last leaves the file that the other jobs load."""
    import torch.distributed.checkpoint as stock
    from pinned.torch import dcp

    state, scratch, path = dict(weights(layers)), folder / "scratch", folder / "model.safetensors"
    async_save: Any = stock.async_save  # type: ignore[attr-defined]
    for run in range(3):
        yield from background_time("save_async", lambda: pinned.torch.save_async(state, scratch))
        if not run:
            verify(pinned.torch.load_file(scratch, "cuda"), layers)
        shutil.rmtree(scratch)
    pinned.trim()
    ours = dcp.Writer(scratch, durable=False)
    for _ in range(3):
        yield from background_time("dcp.Writer", lambda: async_save(state, storage_writer=ours))
        shutil.rmtree(scratch)
    theirs = stock.filesystem.FileSystemWriter(scratch, sync_files=False, thread_count=16)
    yield from background_time("stock async_save", lambda: async_save(state, storage_writer=theirs))
    shutil.rmtree(scratch)
    for label, module in (
        ("safetensors save_file", safetensors.torch),
        ("save_file", pinned.torch),
    ):
        path.unlink(missing_ok=True)
        start = now()
        module.save_file(state, path, {"format": "pt"})
        yield label, now() - start


def loader_for(job: str, folder: Path) -> Callable[[], Tensors]:
    path = str(folder / "model.safetensors")

    def instanttensor() -> Tensors:
        """Its default reads past the page cache."""
        module = sys.modules["instanttensor"]
        backend = getattr(module.Backend, job.split()[1])
        with module.safe_open(path, framework="pt", device=0, backend=backend) as file:
            return dict(file.tensors())

    def fastsafetensors() -> Tensors:
        with sys.modules[job].fastsafe_open([path], nogds=True, device="cuda:0") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def from_pretrained() -> Tensors:
        kind = sys.modules[MODULES[job][0]].LlamaForCausalLM
        return dict(kind.from_pretrained(folder, device_map="cuda", dtype="auto").state_dict())

    return {
        "safetensors": lambda: safetensors.torch.load_file(path, "cuda"),
        "instanttensor": instanttensor,
        "fastsafetensors": fastsafetensors,
        "load_file": lambda: pinned.torch.load_file(path, "cuda"),
        "from_pretrained": from_pretrained,
    }[job.split(",")[0]]


def loads(job: str, folder: Path, layers: int) -> Timings:
    load = loader_for(job, folder)
    for run in range(2 if job == "safetensors" else 4):
        start = now()
        tensors = load()
        yield job, now() - start
        if not run:
            verify(tensors, layers)
        del tensors
        gc.collect()
        torch.cuda.empty_cache()  # every load pays for its device memory


def job_run(job: str, folder: Path, layers: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the peers print
    warnings.simplefilter("ignore")
    for module in MODULES[job]:
        importlib.import_module(module)
    if "=True" in job:
        pinned.torch.install(device="device" in job, checkpoints="checkpoints" in job, strict=True)
    torch.ones(1).cuda().cpu()
    print("ready", file=answers)
    sys.stdin.readline()
    for timing in saves(folder, layers) if job == "save" else loads(job, folder, layers):
        print(json.dumps(timing), file=answers)
    answers.close()


def measure(folder: Path, layers: int) -> dict[str, list[float]]:
    config = {"model_type": "llama", "num_hidden_layers": layers, "dtype": "bfloat16"}
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": WORDS}
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, __file__, str(folder), f"--layers={layers}", "--job"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs: dict[str, Any] = {job: subprocess.Popen([*command, job], **pipes) for job in MODULES}
    for process in jobs.values():
        process.stdout.readline()
    seconds: dict[str, list[float]] = {}
    for job, process in jobs.items():
        process.stdin.close()
        for label, value in map(json.loads, process.stdout):
            print(f"{label}: {value:.3f} s", file=sys.stderr)
            seconds.setdefault(label, []).append(value)
        if process.wait():
            print(f"{job} failed")
    return seconds


def report(seconds: dict[str, list[float]], size: int) -> None:
    def first_and_later(label: str) -> tuple[float, float]:
        first, *later = seconds[label]
        return first, statistics.median(later or [first])

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {size / 2**30:.2f} GiB")
    print(f"{'':36}{'first call':>20}{'':9}{'later calls':>20}")
    for label, values in seconds.items():
        row = f"{label:36}"
        for column, value in enumerate(first_and_later(label)[: len(values)]):
            row += f"{value * 1000:7.0f} ms{size / value / 1e9:5.1f} GB/s"
            baseline = BASELINES.get(label, "")
            ratio = first_and_later(baseline)[column] / value if baseline in seconds else None
            row += f"{ratio:8.1f}x" if ratio else " " * 9
        print(row.rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go; it needs room for one copy")
    parser.add_argument("--layers", type=int, default=20, help="386 MiB each, after 500 MiB")
    parser.add_argument("--job", choices=list(MODULES), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job_run(options.job, options.folder, options.layers)
        return
    if not torch.cuda.is_available():
        sys.exit("checkpoint_bench.py needs a GPU")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        seconds = measure(Path(folder), options.layers)
    report(seconds, 2 * sum(torch.Size(shape).numel() for shape in shapes(options.layers).values()))


if __name__ == "__main__":
    main()
