#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""Measures pinned.torch beside stock PyTorch on a GPU. Each variant has a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# In running order: training and big_tensor need allocators that nothing has used yet.
TITLES = {
    "training": "GPT-2 124M, batches of 4, lengths 64 to 1024",
    "growing": "Four device tensors that each grow by 1.5 MB, 300 steps",
    "concatenation": "A device tensor that torch.cat grows by 16 MiB, 150 steps",
    "generation": "Llama, 8 layers, batches of 32: 256 tokens after 256, with a growing KV cache",
    "big_tensor": "A pinned tensor of 4.1 GiB",
    "load_file": "A cached 4 GiB safetensors file to the GPU",
    "pinned_pairs": "Warm pinned allocate + free of 1 MiB, through PyTorch's allocator interface",
    "device_pairs": "The same on the device, each thread on a stream of its own",
}
VARIANTS = {
    "stock": list(TITLES),
    "tuned": list(TITLES),
    "host": ["training", "big_tensor", "load_file", "pinned_pairs"],
    "device": list(TITLES),
}
# The "tuned" variant is stock PyTorch with these settings.
TUNING = {
    "PYTORCH_ALLOC_CONF": "expandable_segments:True,pinned_reserve_segment_size_mb:1024,"
    "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
}

Results = dict[str, dict[str, dict[str, float]]]


def measure(chosen: list[str]) -> Results:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for variant, offered in VARIANTS.items():
            if names := [name for name in offered if name in chosen]:
                script = str(Path(__file__).with_name("workloads.py"))
                command = [sys.executable, script, variant, folder, *names]
                env = {**os.environ, **TUNING} if variant == "tuned" else None
                output = subprocess.check_output(command, env=env)
                results[variant] = json.loads(output.splitlines()[-1])
    return results


def report(results: Results) -> None:
    print(f"{'':32}{'stock':>10}{'tuned':>21}{'install()':>21}{'install(device=True)':>21}")
    for name, figures in results["stock"].items():
        print(TITLES[name])
        for label, stock in figures.items():
            row = f"  {label:30}{stock:10.5g}"
            for variant in ("tuned", "host", "device"):
                value = results.get(variant, {}).get(name, {}).get(label)
                row += " " * 21 if value is None else f"{value:12.5g} ({value / stock:5.2f}x)"
            print(row.rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TITLES), default=list(TITLES))
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    probe = "import torch; print(torch.cuda.get_device_name(), '/ PyTorch', torch.__version__)"
    gpu = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if gpu.returncode:
        sys.exit(f"bench.py needs PyTorch and a GPU: {gpu.stderr.strip().splitlines()[-1]}")
    results = measure(options.only)
    if options.json:
        print(json.dumps({"machine": gpu.stdout.strip(), **results}))
    else:
        print(gpu.stdout.strip())
        report(results)


if __name__ == "__main__":
    main()
