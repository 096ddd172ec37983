# SPDX-License-Identifier: MIT
import contextlib
import errno
import gc
import itertools
import os
import queue
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import fake
import pinned
import pytest
import safetensors.torch
import torch
from checkpoints import DEVICES, assert_same, every_dtype, every_layout, shrink, state, to
from pinned.torch import load_file, save_async, save_file
from pinned.torch._checkpoint import saving
from saves import INDEX, as_file, as_shards, assert_tidy, both_ways, stock_load, writes_held
from support import RUNTIME, MiB, isolated, open_descriptors, python
from torch.multiprocessing.reductions import StorageWeakRef
from tqdm.auto import tqdm

CALLS = ("open", "close", "ftruncate", "fsync", "replace", "unlink")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    shrink(monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("metadata", [None, {"größe": 'a "b"\n'}])
def test_the_file_is_the_one_that_safetensors_writes(tmp_path, device, metadata):
    tensors = every_dtype()
    save_file(to(tensors, device), tmp_path / "file", metadata)
    assert (tmp_path / "file").read_bytes() == safetensors.torch.save(tensors, metadata)


@both_ways
@pytest.mark.parametrize("device", DEVICES)
def test_every_dtype_and_layout(tmp_path, save, device):
    tensors = every_layout(device) | to(every_dtype(), device) | {"on the CPU": torch.randn(9)}
    save(tensors, tmp_path)
    assert_same(stock_load(tmp_path), tensors)
    assert_tidy(tmp_path)


def test_no_tensors(tmp_path):
    as_file({}, tmp_path)
    assert stock_load(tmp_path) == {}
    with pytest.raises(ValueError, match="no tensors"):
        save_async({}, tmp_path)


@both_ways
@pytest.mark.parametrize(
    "tensors, metadata, words",
    [
        ([torch.ones(1)], None, "expected a dict"),
        ({"a": 1}, None, "not a tensor"),
        ({1: torch.ones(1)}, None, "cannot be the name"),
        ({"__metadata__": torch.ones(1)}, None, "cannot be the name"),
        ({"a": torch.eye(2).to_sparse()}, None, "sparse"),
        ({"a": torch.ones(1, device="meta")}, None, "meta device"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, None, "cannot hold"),
        ({"a": torch.ones(1)}, {"step": 3}, "strings to strings"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, save, tensors, metadata, words):
    with pytest.raises((ValueError, TypeError), match=words):
        save(tensors, tmp_path, metadata=metadata)
    assert not os.listdir(tmp_path)


def test_what_save_file_replaces(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match="not a regular file"):
        save_file(state(1), tmp_path / "fifo")
    with pytest.raises(IsADirectoryError):
        save_file(state(1), tmp_path)
    private = tmp_path / ("é" * 127)
    private.touch(0o600)
    save_file(state(1), private)
    assert private.stat().st_mode & 0o777 == 0o600
    mapped = safetensors.torch.load_file(private)
    save_file(mapped, private)
    assert_same(mapped, state(1))
    assert_same(load_file(private), state(1))


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_may_change_once_save_async_returns(tmp_path, device, monkeypatch):
    tensors = to(state(1), device)
    monkeypatch.chdir(tmp_path)
    with writes_held():
        future = save_async(tensors, "new/folder")
        monkeypatch.chdir("/")
        for tensor in tensors.values():
            tensor.zero_()
        assert not future.done() and not future.cancel()
    future.result()
    assert_same(stock_load(tmp_path / "new/folder"), state(1))
    assert len(list(tmp_path.glob("new/folder/model-*-of-00003.safetensors"))) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_larger_than_the_cap(tmp_path, device):
    tensors = every_layout(device) | to(state(1, count=3, size=MiB - 1), device)
    as_shards(tensors, tmp_path, staging_max=2 * MiB)
    assert_same(stock_load(tmp_path), tensors)
    with pytest.raises(ValueError, match="at least"):
        save_async(tensors, tmp_path, staging_max=4096)


def test_the_tensors_are_let_go_before_they_are_written(tmp_path):
    tensors = {"a": torch.arange(1000)}
    storage = StorageWeakRef(tensors["a"].untyped_storage())
    with writes_held():
        future = save_async(tensors, tmp_path)
        del tensors
        assert storage.expired()
    future.result()


def test_saves_that_wait_keep_their_order(tmp_path, monkeypatch):
    seen, waiting, go = [], queue.Queue(), threading.Event()

    def check(save):
        if save not in seen:
            seen.append(save)
            waiting.put(save)
        if save is seen[0]:
            go.wait()

    with ThreadPoolExecutor() as threads:
        with writes_held():
            first = save_async(state(1), tmp_path)
            monkeypatch.setattr(saving.Save, "check", check)
            calls = []
            for seed in (2, 3):
                calls.append(threads.submit(save_async, state(seed), tmp_path))
                waiting.get()
        first.result()
        wait(calls, timeout=0.5)  # the third's chance to overtake the second
        go.set()
    assert [call.result().result() for call in calls] == [None, None]
    assert_same(stock_load(tmp_path), state(3))


def test_saves_land_in_order(tmp_path):
    futures = [save_async(state(seed), tmp_path) for seed in range(5)]
    assert [future.result() for future in futures] == [None] * 5
    assert_same(stock_load(tmp_path), state(4))
    assert_tidy(tmp_path)


def test_saves_to_one_file_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: as_file(state(1, size=1000 * n), tmp_path), range(1, 21)))
    saved = stock_load(tmp_path)
    assert_same(saved, state(1, size=len(saved["layer.0"])))
    assert_tidy(tmp_path)


@both_ways
@pytest.mark.parametrize("size", [1000, MiB])
def test_no_room_leaves_the_previous_checkpoint(tmp_path, save, size):
    save(state(1), tmp_path)
    options = {"staging_max": 2 * MiB} if save is as_shards else {}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save(state(2, size=size), tmp_path, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(stock_load(tmp_path), state(1))
    assert_tidy(tmp_path)


@pytest.mark.parametrize("way", ["save_file", "refusal", "result"])
@isolated
def test_a_failed_save_lets_go_of_the_tensors(tmp_path, way):
    save_async({"old": torch.ones(1)}, tmp_path).result()
    (tmp_path / "file").touch()

    def fail(tensors):
        if way == "save_file":
            save_file(tensors, tmp_path / "absent" / "file")
        elif way == "refusal":
            save_async(tensors, tmp_path)
        else:
            save_async(tensors, tmp_path / "file").result()

    tensors = {"a": torch.arange(1000)}
    storage = StorageWeakRef(tensors["a"].untyped_storage())
    gc.disable()
    with contextlib.suppress(OSError, ValueError):
        fail(tensors)
        pytest.fail("the save succeeded")
    del tensors
    for thread in threading.enumerate():
        if thread.name == "pinned-save":
            thread.join()
    assert storage.expired()


def test_an_error_reaches_the_future(tmp_path):
    (tmp_path / "file").touch()
    assert isinstance(save_async(state(1), tmp_path / "file").exception(), FileExistsError)


def fault_plant(monkeypatch, number, fault):
    """Makes the file call with that number meet the fault. Returns the calls made."""
    calls = []

    def faulty(name, call):
        def run(*arguments, **options):
            calls.append(name)
            if len(calls) == number:
                fault(name, call, arguments)
            return call(*arguments, **options)

        return run

    for name in CALLS:
        monkeypatch.setattr(os, name, faulty(name, getattr(os, name)))
    return calls


def killed_at(number, save, folder):
    if not (child := os.fork()):
        try:
            fault_plant(pytest.MonkeyPatch(), number, lambda *_: signal.raise_signal(9))
            save(state(2), folder, durable=True)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def failed_at(number, save, folder):
    def fail(name, call, arguments):
        if name == "close":  # which frees the descriptor even when it fails
            call(*arguments)
        raise OSError(errno.EIO, "planted")

    before = open_descriptors()
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = fault_plant(monkeypatch, number, fail)
        try:
            save(state(2), folder, durable=True)
        except OSError as error:
            assert error.errno == errno.EIO
        else:
            assert_same(stock_load(folder), state(2))
    assert open_descriptors() <= before
    return len(calls) >= number


@pytest.mark.parametrize("interrupted", [killed_at, failed_at])
@pytest.mark.parametrize(
    "first, second", [(as_file, as_file), (as_shards, as_shards), (as_file, as_shards)]
)
def test_a_fault_at_any_step_leaves_a_whole_checkpoint(tmp_path, interrupted, first, second):
    seen = []
    for number in itertools.count(1):
        (folder := tmp_path / str(number)).mkdir()
        first(state(1), folder)
        if not interrupted(number, second, folder):
            break
        seen.append(1 if torch.equal(load_file(folder)["layer.0"], state(1)["layer.0"]) else 2)
        assert_same(stock_load(folder), state(seen[-1]))
        second(state(3), folder)
        assert_same(stock_load(folder), state(3))
        assert_tidy(folder)
    assert set(seen) == {1, 2}


def test_exit_waits_for_a_save(tmp_path):
    code = """
import sys, threading, torch, pinned.torch
from pinned.torch._checkpoint import saving
write = saving.files_write
saving.files_write = lambda *a: threading.main_thread().join() or write(*a)
pinned.torch.save_async({"a": torch.arange(5)}, sys.argv[1])
"""
    python("-c", code, tmp_path)
    assert stock_load(tmp_path)["a"].tolist() == [0, 1, 2, 3, 4]


def test_a_save_from_an_exit_handler(tmp_path):
    code = """
import atexit, sys, time, torch, pinned.torch
from pinned.torch._checkpoint import saving
write = saving.files_write
saving.files_write = lambda *a: time.sleep(0.5) or write(*a)
atexit.register(pinned.torch.save_async, {"a": torch.arange(5)}, sys.argv[1])
"""
    python("-c", code, tmp_path)
    assert stock_load(tmp_path)["a"].tolist() == [0, 1, 2, 3, 4]


SIGNAL_DURING_SAVE = """
import faulthandler, os, signal, sys, threading, time, torch, pinned.torch
from pinned.torch._checkpoint import saving
faulthandler.dump_traceback_later(60, exit=True)
folder, handled = sys.argv[1], threading.Event()

def save(value):
    tensors = {"a": torch.full([1 << 20], value)}
    if sys.argv[2] == "as_file":
        pinned.torch.save_file(tensors, folder + "/model.safetensors")
    else:
        pinned.torch.save_async(tensors, folder, staging_max=2 << 20).result()

def signal_then_write(*arguments, write=saving.files_write):
    if not handled.is_set():
        os.kill(os.getpid(), signal.SIGTERM)
        handled.wait()
        time.sleep(1)
    write(*arguments)
"""


@both_ways
def test_a_signal_handler_may_save_during_a_save(tmp_path, save):
    code = """
signal.signal(signal.SIGTERM, lambda *_: (handled.set(), save(2), sys.exit(0)))
saving.files_write = signal_then_write
save(1)
"""
    python("-c", SIGNAL_DURING_SAVE + code, tmp_path, save.__name__)
    assert stock_load(tmp_path)["a"].unique().tolist() == [2]
    assert_tidy(tmp_path)


@both_ways
@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="Python 3.12 starts no thread at exit")
def test_a_signal_handler_may_save_during_a_save_at_exit(tmp_path, save):
    code = """
import atexit
faulthandler.dump_traceback_later(30, exit=True)
signal.signal(signal.SIGTERM, lambda *_: (handled.set(), save(2)))
saving.files_write = signal_then_write
atexit.register(save, 1)
"""
    python("-c", SIGNAL_DURING_SAVE + code, tmp_path, save.__name__)
    assert stock_load(tmp_path)["a"].unique().tolist() == [2]
    assert_tidy(tmp_path)


@pytest.fixture
def no_threads():
    threading.stack_size(1 << 60)
    yield
    threading.stack_size(0)


@both_ways
def test_with_no_thread_to_be_had_the_caller_saves(tmp_path, save, no_threads):
    save(state(1), tmp_path)
    assert_same(stock_load(tmp_path), state(1))
    assert_tidy(tmp_path)


@both_ways
def test_with_no_thread_a_save_inside_a_save_is_refused(tmp_path, save, no_threads, monkeypatch):
    def save_then_write(*arguments, write=saving.files_write):
        with pytest.raises(RuntimeError, match="in the middle of another save"):
            save(state(2), tmp_path)
        write(*arguments)

    monkeypatch.setattr(saving, "files_write", save_then_write)
    save(state(1), tmp_path)
    assert_same(stock_load(tmp_path), state(1))


def test_with_no_thread_ctrl_c_reaches_the_caller(tmp_path, no_threads, monkeypatch):
    monkeypatch.setattr(saving, "files_write", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        save_async(state(1), tmp_path)


@both_ways
def test_an_interrupted_save_leaves_the_previous_checkpoint(tmp_path, save):
    code = """
save(1)
signal.signal(signal.SIGTERM, lambda *_: (handled.set(), sys.exit(0)))
saving.files_write = signal_then_write
save(2)
"""
    python("-c", SIGNAL_DURING_SAVE + code, tmp_path, save.__name__)
    assert stock_load(tmp_path)["a"].unique().tolist() == [1]
    assert_tidy(tmp_path)


def test_a_save_that_waits_for_another_process_can_be_interrupted(tmp_path):
    code = """
import fcntl
from pathlib import Path
from pinned.torch._checkpoint.lock import PathLock
faulthandler.dump_traceback_later(15, exit=True)
lock, (ready, locked), (ended, alive) = Path(folder, "model.safetensors"), os.pipe(), os.pipe()
if not os.fork():
    PathLock(lock).__enter__()
    os.close(alive), os.write(locked, b"x"), os.read(ended, 1), os._exit(0)
os.read(ready, 1)
lockf = fcntl.lockf
fcntl.lockf = lambda *a: (handled.is_set() or signal.alarm(1), handled.set(), lockf(*a))
signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
save(1)
"""
    python("-c", SIGNAL_DURING_SAVE + code, tmp_path, "as_file")
    assert not (tmp_path / "model.safetensors").exists()


@both_ways
def test_a_save_does_not_wait_for_the_lock_of_another_bar(tmp_path, save):
    """A signal handler may have interrupted the code that holds it."""
    with tqdm.get_lock():
        save(state(1), tmp_path, progress=True)
    assert_same(stock_load(tmp_path), state(1))
    for thread in threading.enumerate():
        if thread.name == "pinned-progress":
            thread.join()


@both_ways
def test_progress(tmp_path, save, capsys):
    save(state(1), tmp_path, progress=True)
    assert "Saving: 100%" in capsys.readouterr().err


@isolated(**RUNTIME)
def test_on_a_fake_gpu(tmp_path):
    expected = state(1, count=9, size=2 * MiB + 1)
    tensors, size = to(expected, 0), 72 * MiB

    as_shards(tensors, tmp_path, staging_max=9 * MiB)
    assert pinned.stats().peak_reserved_bytes <= 9 * MiB
    assert_same(stock_load(tmp_path), expected)

    pinned.trim()
    as_shards(tensors, tmp_path)
    first = pinned.stats()
    assert size <= first.peak_reserved_bytes <= 1.05 * size
    failure = save_async(tensors, tmp_path / INDEX).exception()
    assert failure and pinned.stats().allocated_bytes == 0
    as_shards(tensors, tmp_path)
    assert pinned.stats().peak_reserved_bytes == first.peak_reserved_bytes
    assert pinned.stats().fault_ns == first.fault_ns

    pinned.trim()
    pinned.configure(host_max="32M")
    as_shards(tensors, tmp_path)
    assert_same(stock_load(tmp_path), expected)

    for seed, save in enumerate([as_shards, as_file]):
        new = state(seed, count=1, size=2 * MiB + 1)
        source = new["layer.0"].pin_memory()
        (folder := tmp_path / save.__name__).mkdir()
        with fake.held_torch_stream():
            tensors["layer.0"].copy_(source, non_blocking=True)
            save({"layer.0": tensors["layer.0"]}, folder)
        assert_same(stock_load(folder), new)


@isolated(**RUNTIME)
def test_a_conjugate_behind_queued_work(tmp_path):
    values = torch.randn(1000, dtype=torch.complex64)
    tensor = values.cuda().conj()
    with fake.held_torch_stream():
        as_shards({"a": tensor}, tmp_path)
    assert_same(stock_load(tmp_path), {"a": values.conj()})
