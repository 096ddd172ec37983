# SPDX-License-Identifier: MIT
"""Workers end wherever PyTorch's own would, however the job ends."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import samples
import torch
from samples import Mapped, on_fake_gpu, our_loader, small
from support import RUNTIME, environment, python


def announce():
    os.write(1, b"reading\n")


def image_once_orphaned(index):
    parent = multiprocessing.parent_process().pid
    if index % 4 == 0:
        announce()
    while os.getppid() == parent:
        time.sleep(0.01)
    return samples.image(index)


def small_announced(index):
    if index in (8, 12):  # each worker's second batch
        announce()
    return small(index)


def start_and_read_nothing(make, method):
    loader = our_loader(Mapped(make, 400), 4, num_workers=2, multiprocessing_context=method)
    _batches = iter(loader)
    time.sleep(600)


def assert_workers_end_once_killed(code):
    """PyTorch's workers watch their parent only once started, so `code` announces both."""
    env = environment(os.path.dirname(__file__), **RUNTIME)
    options = {"env": env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], **options) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(2)] == [b"reading\n"] * 2
            parent.kill()
            parent.communicate(timeout=30)  # the workers hold the pipe open
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("make", ["image_once_orphaned", "small_announced"])
def test_workers_end_with_a_killed_parent(make, method):
    code = f"import test_loader_ending as t; t.start_and_read_nothing(t.{make}, {method!r})"
    assert_workers_end_once_killed(code)


def interrupting(index):
    if index >= 16:  # each worker's third batch
        raise KeyboardInterrupt
    return small(index)


@on_fake_gpu
def test_interrupted_workers_end_and_their_batches_still_arrive():
    batches = iter(our_loader(Mapped(interrupting, 400), 4, num_workers=2, prefetch_factor=3))
    for worker in batches._workers:
        worker.join(60)
    assert [worker.exitcode for worker in batches._workers] == [0, 0]
    for index in range(4):
        assert torch.equal(next(batches), torch.stack([small(4 * index + i) for i in range(4)]))


@on_fake_gpu
def test_killed_worker_leaves_no_half_batch_to_wait_for():
    reached = multiprocessing.Event()

    def stalling(index):
        if index == 12:
            time.sleep(0.5)  # lets the earlier batches go out
            reached.set()
            time.sleep(600)
        return small(index)

    def read():
        batches = iter(our_loader(Mapped(stalling, 400), 4, num_workers=1, prefetch_factor=4))
        assert reached.wait(60)
        batches._workers[0].kill()
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            list(batches)
        noticed.set()

    # In the main thread, PyTorch's handler of SIGCHLD would raise before any read.
    noticed = threading.Event()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=read, daemon=True).start()
    assert noticed.wait(60)


def finish_writing_at_exit(_):
    """PyTorch lets a worker exit in mid-write, which at times strands a thread in any loader.

    This spares a writer that is merely slow, but not one that a full pipe blocks.
    """

    def wait():
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":
                thread.join(3)

    multiprocessing.util.Finalize(None, wait, exitpriority=0)


@on_fake_gpu
def test_early_exits_leave_no_thread():
    options = {"prefetch_factor": 4, "worker_init_fn": finish_writing_at_exit}
    loader = our_loader(Mapped(small, 400), 4, num_workers=2, **options)
    for _ in range(20):
        next(iter(loader))
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    deadline = time.monotonic() + 30
    for thread in others:
        thread.join(max(0, deadline - time.monotonic()))
    assert not any(thread.is_alive() for thread in others)


MID_EPOCH = """
import samples
loader = samples.our_loader(samples.Mapped(samples.image, 400), 4, num_workers=2)
batches = iter(loader)
kept = next(batches)
"""


def test_exit_in_mid_epoch():
    code = MID_EPOCH + "print(*(worker.pid for worker in batches._workers))"
    assert len(python("-c", code, env=environment(**RUNTIME), timeout=120).split()) == 2


def test_workers_end_with_a_parent_killed_in_mid_epoch():
    """Under a fork server, PyTorch's workers do not notice either."""
    assert_workers_end_once_killed(
        "import multiprocessing; multiprocessing.set_start_method('fork')"
        + MID_EPOCH
        + """
next(batches)  # from the second worker
print("reading", "reading", sep="\\n", flush=True)
import time; time.sleep(100)
"""
    )
