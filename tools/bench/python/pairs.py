# SPDX-License-Identifier: MIT
"""Warm allocations through PyTorch's allocator interface, timed from C++."""

import ctypes
import os
import shlex
import statistics
import subprocess
from pathlib import Path

import torch

SAMPLES = 15


def timer_load(folder: Path) -> ctypes.CDLL:
    """The variants share `folder`, so only the first of them compiles."""
    library, root = folder / "pairs.so", Path(torch.__file__).parent
    if not library.exists():
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++20", "-O2", "-fPIC", "-shared", "-pthread", f"-isystem{root}/include"),
            *(str(Path(__file__).with_suffix(".cpp")), "-o", str(library)),
            *(f"-L{root}/lib", "-lc10", "-ltorch_cpu"),
        ]
        subprocess.run(command, check=True)
    timer = ctypes.CDLL(str(library))
    timer.pair_ns.argtypes = ctypes.c_bool, ctypes.c_int
    timer.pair_ns.restype = ctypes.c_double
    return timer


def measure(device: bool, folder: Path) -> dict[str, float]:
    timer = timer_load(folder)
    torch.cuda.synchronize()  # starts CUDA
    return {
        label: statistics.median(timer.pair_ns(device, threads) for _ in range(SAMPLES))
        for label, threads in (("ns, 1 thread", 1), ("ns, 8 threads", 8))
    }


def pinned_pairs(_ours: bool, folder: Path) -> dict[str, float]:
    return measure(False, folder)


def device_pairs(_ours: bool, folder: Path) -> dict[str, float]:
    return measure(True, folder)
