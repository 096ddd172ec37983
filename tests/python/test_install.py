# SPDX-License-Identifier: MIT
"""Building and loading the shims. What they do is tested on a GPU."""

import shutil
import subprocess
import sys

import pinned.torch
import pytest
import torch
from pinned.torch import _build
from support import environment, isolated, python

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs PyTorch built for CUDA")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_eight_ranks_compile_once_and_later_runs_need_no_compiler(cache):
    compiler = cache / "counting-c++"
    compiler.write_text('#!/bin/sh\necho >>"$0.count"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    code = "import pinned.torch; print(flush=True); input(); pinned.torch.install()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = environment(CXX=str(compiler))
    ranks = [subprocess.Popen([sys.executable, "-c", code], env=env, **options) for _ in range(8)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.write(b"\n")
        rank.stdin.flush()
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert (cache / "counting-c++.count").read_text() == "\n"
    python("-c", "import pinned.torch; pinned.torch.install()", env=environment(CXX="/missing"))


@isolated(CUDA_HOME="/missing")
def test_device_shim_builds_without_the_toolkit():
    pinned.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"
    pinned.torch.install(device=True)
    pinned.torch.install(device=True)
    assert torch.cuda.get_allocator_backend() == "pinned"
    assert not torch.cuda.is_initialized()


def test_missing_compiler(cache, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(cache))
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*Install g\+\+"):
        _build.shim_build("host")


def test_failing_compiler_leaves_no_shim(cache, monkeypatch):
    monkeypatch.setenv("CXX", "c++ --no-such-option")
    with pytest.raises(RuntimeError, match="(?s)could not compile.*no-such-option"):
        _build.shim_build("host")
    assert not list(cache.rglob("*.so"))


def test_unwritable_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    with pytest.raises(OSError, match="XDG_CACHE_HOME"):
        _build.shim_build("host")


@pytest.mark.parametrize("version", ["2.1.2", "2.10.0+cu128", "2.110.0"])
def test_unsupported_version(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(RuntimeError, match="supports PyTorch 2.11, and this is 2.1"):
        _build.shim_build("host")


def test_too_late(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(RuntimeError, match="too late"):
        pinned.torch.install(device=True)


def test_pytorch_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.warns(UserWarning, match="not built for CUDA"):
        pinned.torch.install(device=True)


def test_second_copy_of_the_library_is_refused(tmp_path):
    """The shim would look for the DataLoader's memory in the wrong one, and miss its copies."""
    other = shutil.copy(pinned._lib.LIBRARY, tmp_path)
    code = f"""
import ctypes, pytest
ctypes.CDLL({other!r})
import pinned.torch, torch
for device in (False, True):
    with pytest.raises(RuntimeError, match="another copy of libpinned"):
        pinned.torch.install(device=device)
assert torch.cuda.get_allocator_backend() == "native"
"""
    python("-c", code)
