# SPDX-License-Identifier: MIT
"""Workers end wherever PyTorch's own would, however the job ends."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import samples
import torch
from pinned.torch import DataLoader
from samples import Mapped
from support import environment, isolated, python


def announce():
    os.write(1, b"reading\n")


def image_once_orphaned(index):
    parent = multiprocessing.parent_process().pid
    if index % 4 == 0:
        announce()
    while os.getppid() == parent:
        time.sleep(0.01)
    return samples.image(index)


def small(index):
    """Four of these travel in PyTorch's pipe, and two such batches are more than it holds."""
    return torch.zeros(3000)


def small_announced(index):
    if index in (8, 12):  # each worker's second batch
        announce()
    return small(index)


def start_and_read_nothing(make, method):
    loader = DataLoader(Mapped(make, 400), 4, num_workers=2, multiprocessing_context=method)
    _batches = iter(loader)
    time.sleep(600)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("make", ["image_once_orphaned", "small_announced"])
def test_workers_end_with_a_killed_parent(make, method):
    code = f"import test_loader_ending as t; t.start_and_read_nothing(t.{make}, {method!r})"
    options = {"env": environment(), "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], **options) as parent:
        try:
            # PyTorch's workers watch their parent only once they have started. So wait for both.
            assert [parent.stdout.readline() for _ in range(2)] == [b"reading\n"] * 2
            parent.kill()
            parent.communicate(timeout=60)  # the workers hold the pipe open
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@isolated
def test_interrupted_workers_need_not_be_terminated():
    """After Ctrl-C, PyTorch waits five seconds for each worker and then terminates it."""
    interrupted = multiprocessing.Semaphore(0)

    def interrupting(index):
        if index >= 16:  # each worker's third batch
            interrupted.release()
            raise KeyboardInterrupt
        return small(index)

    batches = iter(DataLoader(Mapped(interrupting, 400), 4, num_workers=2, prefetch_factor=3))
    workers = batches._workers
    assert all(interrupted.acquire(timeout=60) for _ in workers)
    time.sleep(0.5)  # lets them leave their loop before they are told to
    del batches
    assert [worker.exitcode for worker in workers] == [0, 0]


@isolated
def test_interrupted_worker_still_sends_what_it_has_made():
    def interrupting(index):
        if index == 12:
            raise KeyboardInterrupt
        return small(index) + index

    batches = iter(DataLoader(Mapped(interrupting, 400), 4, num_workers=1, prefetch_factor=4))
    time.sleep(1)
    assert [int(next(batches)[0, 0]) for _ in range(3)] == [0, 4, 8]


def test_exit_in_mid_epoch():
    code = """
import samples, pinned.torch
batches = iter(pinned.torch.DataLoader(samples.Mapped(samples.image, 400), 4, num_workers=2))
kept = next(batches)
print(len(kept[0]))
"""
    assert python("-c", code, timeout=60) == "4\n"
