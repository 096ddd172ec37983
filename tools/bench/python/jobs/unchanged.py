# SPDX-License-Identifier: MIT
"""Programs that know nothing of libpinned, with and without `pinned run`."""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from job import (
    GIB,
    MIB,
    PROGRAMS,
    RUN,
    STOCK,
    Job,
    Metric,
    Missing,
    Turns,
    Variant,
    size_text,
    sized,
)
from pinned._lib import NATIVE
from worker import Failed

from . import gpu_need

SIZE = sized(8 * GIB, 64 * MIB)
C_PROGRAM = str(RUN.folder / "unchanged")


def prefix(variant: Variant) -> list[str]:
    return [str(NATIVE / "bin/pinned"), "run", "--"] if variant.ours else []


def processes_time(variant: Variant, commands: list[list[str]], stock_rounds: int = 1) -> Turns:
    """Each sample has a process of its own. All start together, and then wait for their turns."""
    rounds = sized(max(stock_rounds, 2) if variant.ours else stock_rounds, 1)
    pipe = subprocess.PIPE
    processes = [
        subprocess.Popen([*prefix(variant), *command], stdin=pipe, stdout=pipe, text=True)
        for command in commands * rounds
    ]
    for process in processes:
        if "ready\n" not in (process.stdout or ()):
            raise Failed(f"the program ended with status {process.wait()} before it was ready")
    yield {}
    for process in processes:
        lines = process.communicate("\n")[0].splitlines()
        if process.returncode:
            raise Failed(f"the program ended with status {process.returncode}")
        figures = (line.split() for line in lines if line.startswith("seconds "))
        yield {name: float(seconds) for _, name, seconds in figures}


def c_build() -> None:
    gpu_need()
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")
    if not nvcc:
        raise Missing("nvcc is not installed")
    command = [nvcc, "-O2", "-arch=native", str(PROGRAMS / "unchanged.cu"), "-o", C_PROGRAM]
    subprocess.run(command, check=True)


def run_c(variant: Variant) -> Turns:
    return processes_time(variant, [[C_PROGRAM, "pin", str(SIZE)]])


def run_register(variant: Variant) -> Turns:
    return processes_time(variant, [[C_PROGRAM, kind, str(SIZE)] for kind in ("shm", "private")])


def run_small(variant: Variant) -> Turns:
    return processes_time(variant, [[C_PROGRAM, "small", "0"]], stock_rounds=3)


def framework(module: str) -> Callable[[Variant], Turns]:
    def turns(variant: Variant) -> Turns:
        gpu_need()
        if not importlib.util.find_spec(module):
            raise Missing(f"{module} is not installed")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several of JAX share the GPU
        command = [sys.executable, str(PROGRAMS / "unchanged.py"), module, str(SIZE)]
        return processes_time(variant, [command])

    turns.__name__ = f"run_{module}"
    return turns


def spawn_time(command: list[str], environment: Mapping[bytes, bytes]) -> float:
    samples = []
    for _ in range(sized(101, 3)):
        start = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(command[0], command, environment), 0)
        samples.append(time.perf_counter() - start)
        if status:
            raise Failed(f"{command[0]} failed")
    return statistics.median(samples)


def run_start(variant: Variant) -> Turns:
    """A job pays once for the `pinned` command, and each of its processes for the preload."""
    listing = subprocess.check_output([*prefix(variant), "env", "-0"]).split(b"\0")
    within_job = dict(entry.split(b"=", 1) for entry in listing if entry)
    yield {}
    for _ in range(sized(7, 1)):
        yield {
            "job": spawn_time([*prefix(variant), "/bin/true"], dict(os.environb)),
            "child": spawn_time(["/bin/true"], within_job),
        }


def job(turns: Callable[[Variant], Turns], metrics: dict[str, Metric], in_c: bool = False) -> Job:
    variants = [Variant("run", "libpinned, pinned run"), STOCK]
    return Job(turns, variants, metrics, prepare=c_build if in_c else None, starts_cuda=False)


def pinning(what: str, lead: float = 8) -> dict[str, Metric]:
    return {"pin": Metric(f"Pinning {size_text(SIZE)} in {what}", leads={"stock": lead})}


REGISTERING = f"cudaHostRegister of an untouched mapping of {size_text(SIZE)}"
JOBS = [
    job(run_c, pinning("C, with a static runtime"), in_c=True),
    job(framework("torch"), pinning("PyTorch")),
    job(framework("cupy"), pinning("CuPy")),
    job(framework("numba"), pinning("Numba")),
    job(framework("jax"), pinning("JAX, with its copy from the GPU", 5)),
    job(
        run_register,
        {
            "shm": Metric(f"{REGISTERING} in /dev/shm", leads={"stock": 4}),
            "private": Metric(f"{REGISTERING}, private", leads={"stock": 4}),
        },
        in_c=True,
    ),
    job(
        run_small,
        {
            "least": Metric("cudaHostAlloc + free of 16 MiB, the least that `pinned run` serves"),
            "small": Metric("cudaHostAlloc + free of 4 KiB", equal=None),
            "launch": Metric("A kernel launch", equal=None),
        },
        in_c=True,
    ),
    job(
        run_start,
        {
            "job": Metric("Starting /bin/true as the job", equal=None, extra_ms=1),
            "child": Metric("Starting /bin/true within a job", equal=None, extra_ms=1),
        },
    ),
]
