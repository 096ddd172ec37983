#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""Measures whole jobs with libpinned, beside stock and tuned PyTorch, on a GPU.

`pinned bench` makes the table, the JSON and the chart. A missed target does not change the exit
status, but a job that fails does.
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import importlib
import multiprocessing.util
import os
import platform
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from job import GIB, MIB, RUN, Job, Missing, sized
from results import Record, charted_pick, metrics_make, report, results_merge, results_save
from runner import job_run, jobs_run, preparations_run
from worker import Failed, in_new_process

GROUPS = (
    "copies",
    "models",
    "checkpoints",
    "tensors",
    "archives",
    "regions",
    "loaders",
    "allocators",
    "unchanged",
    "hosts",
)
QUICK_JOBS_AT_ONCE = 6
BUILT_PACKAGE = Path(__file__).resolve().parents[3] / "build/python"  # by `make python-site`


def note(message: str) -> None:
    print(f"bench.py: {message}", file=sys.stderr, flush=True)


def machine_probe() -> Iterator[Record]:
    import pinned
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if gpu and not RUN.quick and hasattr(ctypes.CDLL("libcuda.so.1"), "fake_cuda_reset"):
        raise Failed("this is the tests' fake CUDA driver, whose times mean nothing")
    if not gpu and not RUN.quick:
        raise Missing("there is no GPU; --quick tries the jobs without one")
    pinned.empty(2 * MIB)
    stats = pinned.stats()
    yield {
        "version": pinned.__version__,
        "gpu": gpu,
        "cpus": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "torch": str(torch.__version__),
        "backend": stats.backend,
        "page_size": stats.page_size,
        "size_bytes": sized(8 * GIB, 32 * MIB),
    }


class StartedCuda(Exception):
    """Importing this module started CUDA, which no process that is forked afterwards can use."""


def cuda_has_started() -> bool:
    """As PyTorch sees it in a forked process, or as the driver does."""
    if in_new_process(lambda: [sys.modules["torch"].cuda._is_in_bad_fork()]):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def modules_import(names: list[str], late: list[str]) -> None:
    """Every measuring process is forked from this one, and so is spared these imports."""
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for name in (name for name in dict.fromkeys(names) if name not in late):
            with contextlib.suppress(Exception):  # the job that needs it will say what is wrong
                importlib.import_module(name)
            if cuda_has_started():
                raise StartedCuda(name)
    gc.freeze()  # or each process would copy all their objects when it first collects garbage


def words(values: list[str]) -> list[str]:
    return " ".join(values).replace(",", " ").lower().split()


def jobs_choose(names: list[str], skipped: list[str], keys: list[str]) -> list[Job]:
    """In the order in which they are named."""
    jobs: list[Job] = [j for group in GROUPS for j in importlib.import_module(f"jobs.{group}").JOBS]
    for kind, given, known in (
        ("job", names + skipped, [*GROUPS, *(job.name for job in jobs)]),
        ("variant", keys, [variant.key for job in jobs for variant in job.variants]),
    ):
        if unknown := next((name for name in given if name not in known), None):
            raise ValueError(f"unknown {kind} '{unknown}'; --list names them")
    chosen = {j.name: j for name in names or GROUPS for j in jobs if name in (j.name, j.group)}
    return [job for job in chosen.values() if job.name not in skipped and job.group not in skipped]


def measure(options: argparse.Namespace) -> tuple[Record, bool]:
    """Returns the results, and whether a job failed."""
    start, failed = time.monotonic(), False
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)  # stock is to be stock
    multiprocessing.set_start_method("fork")
    importlib.import_module("pinned.torch")
    results = {**in_new_process(machine_probe), "repeat": options.repeat, "metrics": []}
    RUN.device = "cuda" if results["gpu"] else "cpu"
    if RUN.quick:
        results["gpu"] = f"{results['gpu'] or 'no GPU'} (a quick run: the figures mean nothing)"
    keys = words(options.variants)
    jobs = jobs_choose(words(options.only), words(options.skip), keys)
    table = report(results)
    imports = [name for job in jobs for name in job.imports]
    errors = preparations_run(jobs, options.limit, lambda: modules_import(imports, options.late))
    multiprocessing.util.get_temp_dir()  # made here, it is also removed: workers end by SIGKILL
    note(f"importing and preparing took {time.monotonic() - start:.0f} s")
    if not options.json:
        print(table, end="", flush=True)
    at_once = QUICK_JOBS_AT_ONCE if RUN.quick and RUN.device == "cuda" else 1
    run = functools.partial(job_run, keys=keys, repeat=options.repeat, limit=options.limit)
    for job, outcomes, seconds in jobs_run(jobs, errors, run, at_once):
        results["metrics"] += metrics_make(job, outcomes)
        if options.out:
            results_save(results, options.out)
        if not options.json:
            printed, table = table, report(results)
            print(table.removeprefix(printed), end="", flush=True)
        for key, outcome in outcomes.items():
            if outcome.failed:
                note(f"{job.name} FAILED as {key}: {outcome.error}")
                failed = True
        note(f"{job.name} took {seconds:.0f} s; {time.monotonic() - start:.0f} s so far")
    return results, failed


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def options_read() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="NAME", help="these jobs or groups, in this order")
    add("--skip", nargs="+", default=[], metavar="NAME", help="not these jobs or groups")
    add("--variants", nargs="+", default=[], metavar="NAME", help="only these variants")
    add("--list", action="store_true", help="name the groups, jobs and variants")
    add("--quick", action="store_true", help="try everything at tiny sizes, with or without a GPU")
    add("--fragment", action="store_true", help="allow the job that fills and fragments memory")
    add("--repeat", type=positive, default=1, metavar="N", help="run each job N times (default 1)")
    add("--limit", type=positive, default=150, metavar="SECONDS", help="for a job (default 150)")
    add("--dir", type=Path, help="for 17 GiB of files (default: the temporary folder)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--out", type=Path, metavar="FILE", help="keep the JSON here, updated after each job")
    add("--svg", type=Path, metavar="FILE", help="draw the whole jobs")
    add("--show", nargs="+", type=Path, metavar="FILE", help="merge saved results; measure nothing")
    add("--late", action="append", default=[], help=argparse.SUPPRESS)  # see StartedCuda
    options = parser.parse_args()
    for path in filter(None, (options.out, options.svg)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}")
    if options.svg and options.svg in [options.out, *(options.show or ())]:
        parser.error("--svg would overwrite results")
    return options


def main(options: argparse.Namespace) -> bool:
    """Returns whether a job failed."""
    failed = False
    if options.list:
        for job in jobs_choose([], [], []):
            print(f"{job.group:12} {job.name:16}", *(variant.key for variant in job.variants))
        return failed
    if options.show:
        results = results_merge(options.show)
        if options.out:
            results_save(results, options.out)
        if not options.json:
            print(report(results), end="")
    else:
        with (
            tempfile.TemporaryDirectory(prefix="bench-", dir=options.dir) as folder,
            tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as shm,
        ):
            RUN.quick, RUN.folder, RUN.shm = options.quick, Path(folder).resolve(), Path(shm)
            RUN.fragment = options.fragment
            results, failed = measure(options)
    if options.json:
        print(report(results, "--json"), end="")
    if options.svg:
        report(charted_pick(results), "--svg", options.svg)
    return failed


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to remove the files
    sys.path.append(str(BUILT_PACKAGE))
    try:
        sys.exit(main(options_read()))
    except StartedCuda as module:
        note(f"importing {module} starts CUDA; starting again, and leaving that to its jobs")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], f"--late={module}"])
    except (Failed, Missing, ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit(f"bench.py: {error}")
