# SPDX-License-Identifier: MIT
"""Building and loading the shims. test_shims.py tests what they do."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import warnings

import pinned.torch
import pytest
import torch
from pinned.torch import _allocators, _build
from support import ROOT, RUNTIME, code_blocks, environment, isolated, python

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs PyTorch built for CUDA")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_eight_ranks_compile_once_and_later_runs_need_no_compiler(cache):
    compiler = cache / "counting-c++"
    compiler.write_text('#!/bin/sh\necho >>"$0.count"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    code = "import pinned.torch; print(flush=True); input(); pinned.torch.install(strict=True)"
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
    code = "import pinned.torch; pinned.torch.install(strict=True)"
    python("-c", code, env=environment(CXX="/missing"))


@isolated(CUDA_HOME="/missing")
def test_device_shim_builds_without_the_toolkit():
    pinned.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"
    pinned.torch.install(device=True)
    pinned.torch.install(device=True)
    assert torch.cuda.get_allocator_backend() == "pinned"
    assert not torch.cuda.is_initialized()


@isolated(**RUNTIME)
def test_lines_of_the_readme_switch_the_allocator():
    (code,) = code_blocks((ROOT / "README.md").read_text(), "python")
    warnings.filterwarnings("error", "PyTorch keeps")
    exec(code, {})
    tensor = torch.empty(1 << 20, dtype=torch.uint8, pin_memory=True)
    assert pinned.stats().requested_bytes == tensor.nbytes


@isolated(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
def test_allocator_that_the_program_has_chosen_stays():
    with pytest.warns(UserWarning, match="has chosen the cudaMallocAsync allocator"):
        pinned.torch.install(device=True)
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"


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


@pytest.mark.parametrize("version", ["1.13.1", "2.7.1+cu128"])
def test_version_that_is_too_old(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(
        RuntimeError, match=f"needs PyTorch 2.8 or later, and this is {version[:3]}"
    ):
        _build.shim_build("host")


@pytest.mark.parametrize("device", [False, True])
@isolated(**RUNTIME, CXX="/missing")
def test_job_runs_on_stock_allocators_after_one_warning(device, tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    with pytest.warns(UserWarning, match="own allocators.*copies.*CXX=/missing") as caught:
        for _ in range(3):
            pinned.torch.install(device=device)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(RuntimeError, match="CXX=/missing"):
        pinned.torch.install(device=device, strict=True)
    tensor = torch.ones(10).pin_memory()
    assert tensor.cuda(non_blocking=True).tolist() == [1] * 10
    assert torch.cuda.get_allocator_backend() == "native" and not pinned.stats().allocs


def pretend_untested(folder):
    """Reuses the shims that other tests have compiled, so that only the self-check is new."""
    for name in ("host", "device"):
        shutil.copy(_build.shim_build(name), folder)
    _build._cache_folder = lambda: folder
    torch.__version__ = "2.99.0"


@isolated(**RUNTIME)
def test_untested_version_is_checked_once(tmp_path):
    pretend_untested(tmp_path)
    pinned.torch.install(device=True, strict=True)
    assert torch.cuda.get_allocator_backend() == "pinned" and not torch.cuda.is_initialized()
    sys.executable = "/missing"
    assert _build.shim_build("host").exists() and _build.shim_build("device").exists()


@isolated(**RUNTIME)
def test_shim_that_fails_the_self_check_is_not_used(tmp_path):
    pretend_untested(tmp_path)
    (tmp_path / "host.passed").touch()
    os.environ["FAKE_CUDA_FAIL"] = "cuGraphLaunch:1"
    with pytest.warns(UserWarning, match="(?s)own CUDA allocator.*self-check.*replay"):
        pinned.torch.install(device=True)
    assert torch.cuda.get_allocator_backend() == "native"
    assert not (tmp_path / "device.passed").exists()
    assert torch.ones(10).pin_memory().is_pinned() and pinned.stats().allocs == 1


@pytest.mark.parametrize(
    ("version", "tested"),
    [("2.8.0", True), ("2.11.0+cu130", True), ("2.9.0a0+git12", False), ("2.12.0.dev2026", False)],
)
def test_only_releases_count_as_tested(monkeypatch, version, tested):
    monkeypatch.setattr(torch, "__version__", version)
    assert _build._is_tested() == tested


@isolated
def test_child_can_install_while_another_thread_of_its_parent_does():
    entered, forked = threading.Event(), threading.Event()

    def slow_build(name):
        _allocators.shim_build = _build.shim_build
        entered.set()
        forked.wait()
        return _build.shim_build(name)

    _build.shim_build("host")
    _allocators.shim_build = slow_build
    threading.Thread(target=pinned.torch.install, daemon=True).start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(
        target=pinned.torch.install, kwargs={"strict": True}, daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_too_late(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(RuntimeError, match="too late"):
        pinned.torch.install(device=True)


@isolated
def test_pytorch_without_cuda():
    torch.version.cuda = None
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
        pinned.torch.install(device=device, strict=True)
assert torch.cuda.get_allocator_backend() == "native"
"""
    python("-c", code)
