# SPDX-License-Identifier: MIT
"""`pinned region`, and the regions in `pinned status`. Other users are tested in the guests."""

import os
import pty
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

MiB = 1 << 20


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="libpinned-test-") as path:
        yield Path(path)


@pytest.fixture
def env(folder):
    return {"PINNED_CONF": f"region_dir:{folder}"}


def label_plant(file, label):
    with file.open("r+b") as region:
        region.seek(64)
        region.write(label + b"\0")


def test_create_list_and_remove(pinned, folder, env):
    assert pinned.run("region", "list", env=env).stdout == "No regions.\n"
    made = pinned.json("region", "create", "kv", "9 MiB", "--record=3m", "--mode", "0660", env=env)
    assert made["created"] is True
    assert (
        made["regions"][0].items()
        >= {
            "name": "kv",
            "home": "tmpfs",
            "uid": os.geteuid(),
            "mode": "0660",
            "size_bytes": 9 * MiB,
            "resident_bytes": 9 * MiB,
            "record_bytes": 3 * MiB,
            "interleaved": False,
            "label": None,
        }.items()
    )

    label_plant(folder / "pinned.kv", 'a "modèle" \\'.encode())
    again = pinned.json("region", "create", "kv", "9M", env=env)
    assert (again["created"], again["regions"][0]["label"]) == (False, 'a "modèle" \\')
    assert "exists with a size" in pinned.error("region", "create", "kv", "8M", env=env)
    pinned.run("region", "create", "a", "4k", "--interleave", env=env)
    _, first, second = pinned.run("region", "list", env=env).stdout.splitlines()
    assert re.fullmatch(r"a +\S+ +0600 +4 KiB +4 KiB +all tmpfs +-", first)
    assert re.fullmatch(r'kv .* 9 MiB .* a "modèle" \\', second)

    assert pinned.json("region", "remove", "kv", env=env) == {"removed": "kv"}
    assert "no region" in pinned.error("region", "remove", "kv", env=env)
    assert os.listdir(folder) == ["pinned.a"]


def test_status_shows_regions(pinned, env):
    pinned.run("region", "create", "kv", "4M", env=env)
    assert re.search(r"^kv .* 4 MiB", pinned.run("status", env=env).stdout, re.M)
    assert pinned.json("status", env=env)["regions"][0]["name"] == "kv"
    metrics = pinned.run("status", "--prometheus", env=env).stdout
    for gauge in ("size", "resident"):
        assert re.search(rf'^pinned_region_{gauge}_bytes{{name="kv",.*}} 4194304$', metrics, re.M)


def test_status_does_without_a_folder(pinned):
    assert "/absent" in pinned.run("status", env={"PINNED_CONF": "region_dir:/absent"}).stderr


def test_planted_text_is_not_passed_on(pinned, folder, env):
    pinned.run("region", "create", "kv", "4M", env=env)
    label_plant(folder / "pinned.kv", b"\x1b[2J")
    (folder / 'pinned.x"} 1\n\x1b').touch()
    (folder / "pinned.junk").write_text("junk")
    listed = pinned.json("region", "list", env=env)["regions"]
    assert [(row["name"], row["label"]) for row in listed] == [("junk", None), ("kv", None)]
    pinned.run("region", "remove", "junk", env=env)


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("", 2, "region takes"),
        ("create kv", 2, "region takes"),
        ("remove kv --node 0", 2, "region takes"),
        ("create kv 200", 2, "add a unit"),
        ("create kv 4M --mode 666", 2, "neither"),
        ("create kv 4M --node 0 --interleave", 2, "choose one"),
        ("create kv 4M --node 1000", 1, "no memory on such a node"),
        ("create ../kv 4M", 1, "letters"),
        ("create kv 32T", 1, "available"),
    ],
)
def test_bad_input_leaves_nothing(pinned, folder, env, args, status, message):
    assert message in pinned.error("region", *args.split(), status=status, env=env)
    assert os.listdir(folder) == []


def test_the_unit_creates_a_region_and_a_terminal_shows_progress(pinned, folder, env):
    unit = (pinned.root / "tools/cli/pinned-region@.service.in").read_text()
    example = shlex.split(re.search(r"Environment=(.*)", unit)[1])
    command = re.search(r"^ExecStart=(.*)", unit, re.M)[1]
    command = command.replace("@BINDIR@", str(pinned.path.parent)).replace("%i", "kv")
    variables = dict(pair.split("=") for pair in example) | {"SIZE": "6M"}
    ours, theirs = pty.openpty()
    environment = pinned.environment(**env, **variables)
    subprocess.run(command, shell=True, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"% creating" in shown
    assert pinned.json("region", "list", env=env)["regions"][0]["record_bytes"] == 3 * MiB
