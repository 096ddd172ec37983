# SPDX-License-Identifier: MIT
"""Runs the commands of Documentation/recipes.md on its programs, on a GPU where there is one."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pinned._lib import NATIVE
from support import ROOT, TIMEOUT, code_blocks, environment, file_name

PAGE = (ROOT / "Documentation/recipes.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", PAGE))
PROGRAMS = {file_name(code): code for code in code_blocks(PAGE, "python")}

# Wraps a training program. With a GPU, it checks that all 12 batches came through our slots,
# since the model would learn just as well without them.
WATCHED = """
import samples, torch
torch.manual_seed(0)
watch = samples.deliveries()
slots = watch.__enter__()
{program}
assert len(slots) == 12 * torch.cuda.is_available(), slots
with torch.no_grad():
    labels = torch.arange(16) % 2
    scores = ({classify})(torch.randn(16, 3, 64, 64) + labels.view(-1, 1, 1, 1) - 0.5)
print("right:", int((scores.argmax(1) == labels).sum()), "of 16")
"""

# A thread of Gloo aborts the process if it drops its last tensor while Python is shutting down.
# That is rare, so this checks that the group of the last save, with its threads, is gone by then.
GROUP_WATCH = """
import atexit, weakref, torch.distributed

def new_group(real=torch.distributed.new_group, **options):
    watched = weakref.ref(group := real(**options))
    atexit.register(lambda: print(f"group at exit: {watched()}"))
    return group

torch.distributed.new_group = new_group
"""

FILLED, FOUND = "filled the cache\n", "block 7 holds [7.0]\n"


@pytest.fixture(autouse=True)
def workplace(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Enters a folder with the page's programs, and puts the commands that they need on PATH."""
    monkeypatch.chdir(tmp_path)
    for name, code in PROGRAMS.items():
        Path(name).write_text(code)
    for name, arguments in {"python": "", "torchrun": "-m torch.distributed.run"}.items():
        Path(name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{NATIVE / 'bin'}", prepend=":")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")  # the host's own name may not resolve
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def shell(script: str, *launcher: str, **variables: str) -> str:
    command = [*launcher, "sh", "-ec", script]
    env = environment(**variables)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def commands(heading: str) -> str:
    (script,) = code_blocks(SECTIONS[heading], "sh")
    return script


TRAINING = {
    "`Trainer`": "lambda x: ResNetForImageClassification.from_pretrained('model').train()(x)[0]",
    "`accelerate`": "model.cpu()",
    "Lightning": "model.layers.cpu()",
}


def test_every_recipe_has_a_test() -> None:
    others = ["FSDP with checkpoints", "A serving engine's cache", "Containers"]
    assert list(SECTIONS) == [*TRAINING, *others]


@pytest.mark.parametrize("heading", TRAINING, ids=lambda heading: heading.strip("`"))
def test_model_learns_from_our_batches(heading: str) -> None:
    (program,) = code_blocks(SECTIONS[heading], "python")
    Path(file_name(program)).write_text(WATCHED.format(program=program, classify=TRAINING[heading]))
    assert "right: 16 of 16" in shell(commands(heading))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_resharded_job_ends_where_an_unbroken_one_does() -> None:
    Path("sharded.py").write_text(GROUP_WATCH + PROGRAMS["sharded.py"])
    assert shell(commands("FSDP with checkpoints")).count("group at exit: None") == 3
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    for step in range(1, 21):
        torch.manual_seed(step)
        batch = torch.randn(32, 64)
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    saved = {"model": torch.nn.Linear(64, 64).state_dict(), "step": 0}
    dcp.load(saved, checkpoint_id="checkpoint")
    torch.testing.assert_close(saved, {"model": model.state_dict(), "step": 20})


def test_cache_outlives_its_engine(region_dir: str) -> None:
    assert shell(commands("A serving engine's cache")).startswith(FILLED + FOUND + FOUND)
    assert os.listdir(region_dir) == []


NAMESPACES = ["unshare", "--map-root-user", "--mount-proc", "--pid", "--fork", "--ipc"]

# Needs both shims. On a GPU, a worker sends batches that are larger than the container's /dev/shm.
LOADER = """
import pinned.torch, torch
pinned.torch.install(device=True, loader=True, strict=True)
options = dict(num_workers=1, timeout=60, pin_memory=True) if torch.cuda.is_available() else {}
batches = torch.utils.data.DataLoader(torch.ones(4, 1 << 20), 2, **options)
print([int(batch.sum()) >> 20 for batch in batches])
"""


def test_cache_outlives_its_container(region_dir: str) -> None:
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    (dockerfile,) = code_blocks(SECTIONS["Containers"], "dockerfile")
    shell(re.findall(r"(?m)^RUN (.*)", dockerfile)[-1], CUDA_VISIBLE_DEVICES="")

    docker = argparse.ArgumentParser()
    for option in ("--gpus", "-v", "-e"):
        docker.add_argument(option)
    docker.add_argument("words", nargs="*")
    run = docker.parse_intermixed_args(shlex.split(commands("Containers")))
    assert run.words[:3] == ["docker", "run", "IMAGE"]
    # Without an image, we cannot add the mount point to the root folder.
    volume = run.v.split(":")[1]
    mount_point = Path(f".{volume}").absolute()
    mount_point.mkdir()

    def in_container(*command: str) -> str:
        script = f"""
            mount --bind {region_dir} {mount_point}
            mount -t tmpfs -o size=4M tmpfs /dev/shm
            ulimit -l 64
            env {run.e.replace(volume, str(mount_point))} {shlex.join(command)}
        """
        return shell(script, *NAMESPACES, CXX="/missing")

    assert in_container(*run.words[3:]) == FILLED + FOUND
    Path("engine.py").write_text(LOADER + PROGRAMS["engine.py"])
    assert in_container(*run.words[3:]) == "[2, 2]\n" + FOUND
