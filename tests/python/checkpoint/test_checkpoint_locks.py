# SPDX-License-Identifier: MIT
"""Reading a checkpoint keeps the program's `fcntl` locks on it, as safetensors does."""

import contextlib
import fcntl
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pinned.torch
import pytest
import safetensors
import torch
from checkpoints import assert_same
from disk import counted
from pinned.torch import load_file, safe_open
from safetensors.torch import save_file
from support import RUNTIME, MiB, isolated, open_descriptors

TENSORS = {"small": torch.arange(4.0), "large": torch.arange(float(MiB))}

RIVAL = """
import fcntl, sys
fcntl.lockf(file := open(sys.argv[1]), fcntl.LOCK_SH)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "file")
    return tmp_path / "file"


@contextlib.contextmanager
def locked(path):
    with open(path, "rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        yield file


@contextlib.contextmanager
def locked_by_another_process(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RIVAL, path], **pipes) as rival:
        assert rival.stdout.readline()
        yield


def has_lock(file):
    return "POSIX" in Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()


def read_all(handle):
    assert_same({name: handle.get_tensor(name) for name in TENSORS}, TENSORS)
    assert_same(handle.get_tensors(), TENSORS)
    assert torch.equal(handle.get_slice("large")[5::7], TENSORS["large"][5::7])


@pytest.mark.parametrize("kind", [safe_open, safetensors.safe_open])
@pytest.mark.parametrize("rival", [contextlib.nullcontext, locked_by_another_process])
def test_a_lock_outlasts_the_reads_and_the_handle(path, kind, rival):
    with rival(path):
        handle = kind(path, "pt")
        with locked(path) as file:
            with handle:
                read_all(handle)
            assert has_lock(file)


@isolated(**({} if torch.cuda.is_available() else RUNTIME))
def test_so_it_does_in_an_unchanged_program(tmp_path):
    save_file({"w": torch.ones(4 * MiB)}, path := tmp_path / "file")
    pinned.torch.install(checkpoints=True)
    with locked(path) as file:
        handle = safetensors.safe_open(path, "pt", "cuda", backend="pread")
        assert counted("rchar", lambda: handle.get_tensor("w")) >= 4 * MiB
        assert has_lock(file)


@isolated
def test_a_lock_costs_one_descriptor_until_the_handle_ends(path):
    load_file(path)
    before = open_descriptors()
    with safe_open(path) as handle, locked(path):
        for _ in range(3):
            read_all(handle)
            assert open_descriptors() == before + 2
    assert open_descriptors() == before


@isolated
def test_if_it_outlasts_the_handle_the_next_load_closes_it(path):
    save_file(TENSORS, other := path.with_name("other"))
    load_file(path)
    before = open_descriptors()
    with locked(path) as file:
        assert_same(load_file(path), TENSORS)
        assert has_lock(file)
    load_file(other)
    assert open_descriptors() == before


@isolated
def test_the_lock_of_another_process_costs_none(path):
    load_file(path)
    with locked_by_another_process(path):
        before = open_descriptors()
        read_all(handle := safe_open(path))
        assert open_descriptors() == before and handle.keys()


@pytest.mark.parametrize("same_file", [False, True])
@isolated
def test_a_number_that_the_program_has_reused_is_left_alone(path, same_file):
    with safe_open(path) as handle:
        with locked(path):
            os.close(number := os.open("/dev/zero", os.O_RDONLY))
            handle.get_tensor("small")
            assert os.path.samestat(os.fstat(number), path.stat())
            os.close(number)
            assert os.open(path if same_file else "/dev/zero", os.O_RDONLY) == number
        read_all(handle)
    assert os.read(number, 1) == (path.read_bytes()[:1] if same_file else b"\0")


@isolated
def test_a_reused_number_can_hold_the_lock_of_another_file(path):
    save_file(TENSORS, other := path.with_name("other"))
    first, second = safe_open(path), safe_open(other)
    with locked(path):
        os.close(number := os.open("/dev/zero", os.O_RDONLY))
        first.get_tensor("small")
        os.close(number)
        with locked(other) as file:
            assert file.fileno() == number
            second.get_tensor("small")
            assert has_lock(file)


def test_reads_under_a_lock_look_through_the_descriptors_once(path):
    with safe_open(path) as handle, locked(path):
        with mock.patch.object(os, "listdir", wraps=os.listdir) as listdir:
            read_all(handle)
        assert listdir.call_count == 1
