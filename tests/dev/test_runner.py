# SPDX-License-Identifier: MIT
"""The test runner must never lose a failure, whether items run in turn or side by side."""

import os
import subprocess
from pathlib import Path

import pytest

TOP = Path(__file__).resolve().parents[2]
GOOD = "echo 'good: 2 passed, 0 failed, 1 skipped'"

# What a bad item does, the reason that the runner must give, and the totals with two good items.
FAULTS = {
    "counted": ("echo '3 passed, 2 failed, 0 skipped'", "2 failed", "7 passed, 2 failed"),
    "exit": ("echo '3 passed, 0 failed, 0 skipped'; exit 3", "exit status 3", "7 passed, 1 failed"),
    "silent": ("true", "reported no tests", "4 passed, 1 failed"),
    "killed": ("kill -KILL $$", "exit status 137", "4 passed, 1 failed"),
}


@pytest.fixture
def run(tmp_path):
    """Runs each script as an item, with a `make` that takes a script for a target."""

    def run(jobs, mode, *scripts, **variables):
        items = [tmp_path / f"item{index}" for index in range(len(scripts))]
        for item, script in zip(items, scripts, strict=True):
            item.write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
            item.chmod(0o755)
        make = tmp_path / "make"
        make.write_text('#!/bin/sh\nexec "$2"\n')
        make.chmod(0o755)
        result = subprocess.run(
            ["tests/run.sh", jobs, mode, "all", *items],
            cwd=TOP,
            env={**os.environ, "MAKE": str(make), **variables},
            stdout=subprocess.PIPE,
            text=True,
            timeout=120,
        )
        return result.returncode, result.stdout.replace(f"{tmp_path}/", "").splitlines()

    return run


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
@pytest.mark.parametrize("mode", ["programs", "suites"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_item_fails_the_run_and_the_others_still_count(run, jobs, mode, fault):
    script, reason, totals = FAULTS[fault]
    status, lines = run(jobs, mode, GOOD, script, GOOD)
    assert status == 1
    assert lines[-2:] == [f"FAILED: item1 ({reason})", f"all: {totals}, 2 skipped"]


def test_a_hang_is_stopped(run):
    status, lines = run("-j2", "programs", "exec sleep 600", TEST_TIMEOUT="1")
    assert status == 1
    assert lines[-2:] == ["FAILED: item0 (timed out)", "all: 0 passed, 1 failed, 0 skipped"]


def test_a_check_counts_as_one_test(run):
    status, lines = run("-j2", "checks", GOOD, "false", "true")
    assert (status, lines[-1]) == (1, "all: 2 passed, 1 failed, 0 skipped")


def test_suites_run_side_by_side_and_their_output_is_not_mixed(run):
    def meeting(own, other):
        wait = f"until [ -e {other} ]; do sleep 0.01; done"
        return f"echo {own} came; touch {own}; {wait}; echo {own} left; {GOOD}"

    status, lines = run("-j2", "suites", meeting("a", "b"), meeting("b", "a"), SUITE_TIMEOUT="60")
    assert (status, lines[-1]) == (0, "all: 4 passed, 0 failed, 2 skipped")
    for name in "ab":
        assert lines[lines.index(f"{name} came") + 1] == f"{name} left"
