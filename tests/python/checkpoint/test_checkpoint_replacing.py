# SPDX-License-Identifier: MIT
"""A save never destroys the only good copy, and never fails unheard."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from concurrent.futures import wait
from pathlib import Path

import pytest
import safetensors.torch
from checkpoints import assert_same, shrink, state
from pinned.torch import load_file, save_async, save_file
from pinned.torch._checkpoint import lock, saving
from saves import INDEX, as_file, as_shards, assert_tidy, both_ways, stock_load, writes_held
from support import environment

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    shrink(monkeypatch)


def as_transformers(tensors, folder):
    name = "model-00001-of-00001.safetensors"
    safetensors.torch.save_file(tensors, folder / name)
    weight_map = ", ".join(f'"{tensor}": "{name}"' for tensor in tensors)
    (folder / INDEX).write_text(f'{{"weight_map": {{{weight_map}}}}}')


each_succession = pytest.mark.parametrize(
    "first, second",
    [
        (as_file, as_file),
        (as_file, as_shards),
        (as_shards, as_shards),
        (as_transformers, as_shards),
    ],
)


class Disk:
    """What a power cut could leave of a folder.

    A file's data is lost unless it was flushed. Of the names that changed since the folder was
    flushed, any one may have reached the disk without the others, or all of them.
    """

    def __init__(self, folder):
        self.folder = folder
        self.names = self.listing()
        self.data = {key: (folder / name).read_bytes() for name, key in self.names.items()}
        self.outcomes = []

    def listing(self):
        found = {path.name: path.stat() for path in self.folder.iterdir()}
        return {name: (status.st_ino, status.st_mtime_ns) for name, status in found.items()}

    def fsync(self, fd):
        status = os.fstat(fd)
        if os.path.samestat(status, self.folder.stat()):
            self.names = self.listing()
        else:
            self.data[status.st_ino, status.st_mtime_ns] = os.pread(fd, status.st_size, 0)

    def cut(self):
        now = self.listing()
        singly = [self.names | {name: now.get(name)} for name in self.names | now]
        for names in (self.names, now, *singly):
            self.outcomes.append({n: self.data.get(key, b"") for n, key in names.items() if key})

    def watch(self, monkeypatch):
        for name, call in {"fsync": self.fsync, "replace": os.replace, "unlink": os.unlink}.items():
            monkeypatch.setattr(os, name, lambda *a, call=call: (call(*a), self.cut())[0])


@each_succession
def test_a_power_cut_at_any_step_leaves_a_whole_checkpoint(tmp_path, first, second):
    (folder := tmp_path / "live").mkdir()
    first(state(1), folder)
    disk = Disk(folder)
    with pytest.MonkeyPatch.context() as monkeypatch:
        disk.watch(monkeypatch)
        second(state(2), folder)
    during = len(disk.outcomes)
    disk.cut()
    for number, files in enumerate(disk.outcomes):
        (after := tmp_path / str(number)).mkdir()
        for name, data in files.items():
            (after / name).write_bytes(data)
        loaded = stock_load(after)
        old = number < during and loaded["layer.0"].equal(state(1)["layer.0"])
        assert_same(loaded, state(1 if old else 2))


def test_a_power_cut_after_a_save_was_killed_at_its_rename(tmp_path, monkeypatch):
    def killed():
        os.replace = lambda *a, call=os.replace: (call(*a), os._exit(7))
        as_shards(state(2), tmp_path)

    as_shards(state(1), tmp_path)
    disk = Disk(tmp_path)
    assert in_a_child(killed) == 7
    left = Disk(tmp_path)  # it had flushed everything but the rename
    disk.data, disk.names = left.data | disk.data, left.names | disk.names
    disk.watch(monkeypatch)
    as_shards(state(3), tmp_path)
    for files in disk.outcomes:
        assert all(files.get(name) for name in json.loads(files[INDEX])["weight_map"].values())


def test_what_is_not_flushed(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fsync")
    as_file(state(1), tmp_path)  # it replaces nothing
    as_file(state(2), tmp_path, durable=False)
    as_shards(state(3), tmp_path, durable=False)
    assert_same(stock_load(tmp_path), state(3))


FAILING = """
import atexit, multiprocessing, sys, torch, pinned.torch
from concurrent.futures import wait
def fail():
    return pinned.torch.save_async({"a": torch.ones(1)}, sys.argv[1])
def fail_and_exit():
    fail()
    sys.exit(3)
def forked(target):
    (child := multiprocessing.get_context("fork").Process(target=target)).start()
    child.join()
    sys.exit(child.exitcode)
print("buffered")
"""


@pytest.mark.parametrize(
    "program, status",
    [
        ("fail()", 1),
        ("atexit.register(fail)", 1),
        ("forked(fail)", 1),
        ("fail().exception()", 0),
        ("fail_and_exit()", 3),
        ("forked(fail_and_exit)", 3),
    ],
)
def test_a_failure_that_nobody_asks_for_fails_the_process(tmp_path, program, status):
    (path := tmp_path / "file").touch()
    command = [sys.executable, "-c", FAILING + program, path]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "buffered\n"), result.stderr
    assert not status or f"the save to {path} failed: FileExistsError" in result.stderr


def test_a_failure_is_logged_at_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    wait([future := save_async(state(1), tmp_path / "file")])
    assert "File exists" in caplog.text
    with pytest.raises(FileExistsError):
        future.result()


@pytest.mark.parametrize("first", [as_file, as_shards, as_transformers])
def test_an_adapter_does_not_replace_its_base_model(tmp_path, first, caplog):
    first(state(1), tmp_path)
    adapter = {"lora": state(2)["layer.0"]}
    with pytest.raises(ValueError, match="lacks: 'layer.0'.*overwrite=True"):
        save_async(adapter, tmp_path)
    assert not caplog.text
    assert_same(stock_load(tmp_path), state(1))
    as_shards(state(1) | adapter, tmp_path)
    as_shards(adapter, tmp_path, overwrite=True)
    assert_same(stock_load(tmp_path), adapter)
    assert_tidy(tmp_path)


def test_a_checkpoint_that_cannot_be_read_is_not_replaced_unasked(tmp_path):
    (tmp_path / INDEX).write_text('{"weight_map": {"a": "b",}}')
    with pytest.raises(ValueError, match="not valid JSON.*overwrite=True"):
        save_async(state(1), tmp_path)
    as_shards(state(1), tmp_path, overwrite=True)
    assert_same(stock_load(tmp_path), state(1))


@pytest.mark.parametrize("first", [as_shards, as_transformers])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
@pytest.mark.parametrize("name", ["best.safetensors.index.json", f"{INDEX}.bak", "BEST.JSON"])
def test_shards_that_another_index_names_are_kept(tmp_path, first, keep, name):
    first(state(1), tmp_path)
    keep(tmp_path / INDEX, tmp_path / name)
    for seed in (2, 3):
        as_shards(state(seed), tmp_path)
    assert_same(load_file(tmp_path), state(3))
    os.rename(tmp_path / name, tmp_path / INDEX)
    assert_same(load_file(tmp_path), state(1))


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / INDEX).write_text('{"weight_map": {"layer.0": "optimizer.safetensors"}}')
    others = {"config.json", "optimizer.safetensors", "model-00001-of-00002.safetensors"}
    for name in others:
        (tmp_path / name).touch()
    as_shards(state(1, count=1), tmp_path)
    assert others < set(os.listdir(tmp_path)) and len(os.listdir(tmp_path)) == 5


def in_a_child(action):
    """Returns the child's exit code."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_while_writing(save, folder, first=lambda: None):
    def job():
        saving.files_write = lambda *_: (first(), signal.raise_signal(signal.SIGKILL))
        save(state(2), folder)

    assert in_a_child(job) == -signal.SIGKILL


@both_ways
def test_a_helper_that_outlives_a_killed_save_holds_up_no_other(tmp_path, save):
    ended, alive = os.pipe()

    def helper_fork():
        if not os.fork():
            os.close(alive), os.read(ended, 1), os._exit(0)

    try:
        killed_while_writing(save, tmp_path, helper_fork)
        assert in_a_child(lambda: save(state(3), tmp_path)) == 0
    finally:
        os.close(alive), os.close(ended)
    assert_same(stock_load(tmp_path), state(3))
    assert_tidy(tmp_path)


@pytest.fixture
def public():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def as_a_stranger(action):
    assert in_a_child(lambda: (os.setgroups([]), os.setgid(65534), os.setuid(65534), action())) == 0


@as_root
@both_ways
@pytest.mark.parametrize("sticky", [False, True])
def test_another_user_saves_after_a_kill(public, save, sticky):
    public.chmod(0o1777 if sticky else 0o777)
    killed_while_writing(save, public, lambda: os.umask(0o077))
    as_a_stranger(lambda: save(state(3), public))
    assert_same(stock_load(public), state(3))
    if not sticky:
        assert_tidy(public)


@both_ways
def test_saves_do_not_mix_where_there_are_no_locks(tmp_path, save, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "planted")

    def overtaken(*arguments, write=saving.files_write):
        write(*arguments)
        monkeypatch.setattr(saving, "files_write", write)
        assert in_a_child(lambda: save(state(2), tmp_path)) == 0

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    monkeypatch.setattr(saving, "files_write", overtaken)
    save(state(1), tmp_path)
    assert_same(stock_load(tmp_path), state(1))
    assert_tidy(tmp_path)


def test_a_running_save_holds_the_lock_against_other_processes(tmp_path, monkeypatch):
    (tmp_path / "model-00000000-00001-of-00001.safetensors").touch()  # makes it search the folder
    reached, enter = threading.Event(), saving.FolderDraft.__enter__
    monkeypatch.setattr(saving.FolderDraft, "__enter__", lambda d: (enter(d), reached.set())[0])
    with writes_held():
        future = save_async(state(1), tmp_path)
        reached.wait()
        assert in_a_child(lock.PathLock(tmp_path / INDEX, lambda: os._exit(7)).__enter__) == 7
    future.result()


@each_succession
@pytest.mark.parametrize("mode", [0o600, 0o440, 0o664])
def test_new_files_have_the_mode_of_those_they_replace(tmp_path, first, second, mode):
    first(state(1), tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(mode)
    second(state(2), tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {mode}


@as_root
@both_ways
def test_no_other_group_gains_access(public, save):
    def owners():
        return {(s.st_uid, s.st_gid, s.st_mode & 0o777) for s in map(os.stat, public.iterdir())}

    save(state(1), public)
    for path in public.iterdir():
        os.chown(path, 65534, 1234), path.chmod(0o640)
    save(state(2), public)
    assert owners() == {(65534, 1234, 0o640)}
    as_a_stranger(lambda: save(state(3), public))
    assert owners() == {(65534, 65534, 0o600)}


@pytest.mark.parametrize("save", [save_file, safetensors.torch.save_file])
def test_a_link_is_replaced_and_its_target_is_not(tmp_path, save):
    save(state(1), tmp_path / "blob")
    (tmp_path / "link").symlink_to("blob")
    save(state(2), tmp_path / "link")
    assert_same(load_file(tmp_path / "blob"), state(1))
    assert_same(load_file(tmp_path / "link"), state(2))
