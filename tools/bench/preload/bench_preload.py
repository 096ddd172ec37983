#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""Measures the same commands with and without `pinned run`, in turns, on a GPU."""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FRAMEWORKS = {"torch": "PyTorch", "cupy": "CuPy", "numba": "Numba", "jax": "JAX"}

# Name: title, first argument of jobs.cu, size.
C_JOBS = {
    "c": ("8 GiB, static runtime", "pin", 8 * GIB),
    "shm": ("Registering 8 GiB of /dev/shm", "shm", 8 * GIB),
    "private": ("Registering 8 GiB, private", "private", 8 * GIB),
    "small": ("Allocate + free 4 KiB", "pair", 4 * KIB),
    "least": ("Allocate + free 16 MiB", "pair", 16 * MIB),
    "launch": ("A kernel launch", "launch", 0),
}

# Takes the words to put before a command, and returns seconds.
Job = Callable[[list[str]], float]


def figure_of(command: list[str], prefix: list[str]) -> float:
    return float(subprocess.check_output([*prefix, *command]).split()[-1])


def spawn_time(command: list[str], environment: Mapping[bytes, bytes]) -> float:
    samples = []
    for _ in range(301):
        start = time.perf_counter()
        os.waitpid(os.posix_spawn(command[0], command, environment), 0)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def job_start_time(prefix: list[str]) -> float:
    """What a job pays once, for the `pinned` command and the preload."""
    return spawn_time([*prefix, "/bin/true"], os.environb)


def child_start_time(prefix: list[str]) -> float:
    """What every further process of the job pays, for the preload alone."""
    listing = subprocess.check_output([*prefix, "env", "-0"]).split(b"\0")
    return spawn_time(["/bin/true"], dict(entry.split(b"=", 1) for entry in listing if entry))


def jobs_find(chosen: list[str], folder: str) -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    program = f"{folder}/jobs"
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")
    if nvcc and C_JOBS.keys() & chosen:
        subprocess.run([nvcc, "-O2", "-arch=native", HERE / "jobs.cu", "-o", program], check=True)
    for name in chosen:
        if name == "start":
            jobs["Starting /bin/true as the job"] = job_start_time
            jobs["Starting /bin/true in a job"] = child_start_time
        elif name in C_JOBS and nvcc:
            title, job, size = C_JOBS[name]
            jobs[title] = partial(figure_of, [program, job, str(size)])
        elif name in FRAMEWORKS and importlib.util.find_spec(name):
            command = [sys.executable, str(HERE / "frameworks.py"), name, str(8 * GIB)]
            jobs[f"8 GiB, {FRAMEWORKS[name]}"] = partial(figure_of, command)
        else:
            print(f"skipped: {name}: {'nvcc' if name in C_JOBS else name} is not installed")
    return jobs


def cell(seconds: list[float]) -> str:
    middle, least, most = (1000 * pick(seconds) for pick in (statistics.median, min, max))
    return f"{middle:.4g} ({least:.4g}-{most:.4g})"


def main() -> None:
    names = [*C_JOBS, *FRAMEWORKS, "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pinned", help="the pinned command")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeat", type=int, default=3, help="rounds of each job")
    options = parser.parse_args()
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        jobs = jobs_find(options.only, folder)
        print(f"{'ms':32}{'without':>32}{'pinned run':>32}")
        for title, job in jobs.items():
            stock, ours = [], []
            for _ in range(options.repeat):
                stock.append(job([]))
                ours.append(job([options.pinned, "run", "--"]))
            gain = statistics.median(stock) / statistics.median(ours)
            print(f"{title:32}{cell(stock):>32}{cell(ours):>32}{gain:8.2f}x", flush=True)


if __name__ == "__main__":
    main()
