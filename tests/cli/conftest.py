# SPDX-License-Identifier: MIT
"""Runs the built `pinned` command, on the fake driver unless a test asks for no GPU."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BUILD", "build")


class Command:
    root = ROOT
    path = BUILD / "bin" / "pinned"

    def environment(self, gpu=True, **extra):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PINNED_", "FAKE_CUDA_"))}
        env["LD_LIBRARY_PATH"] = str(BUILD / "fake-cuda")
        if not gpu:
            env["FAKE_CUDA_DEVICES"] = "0"
        return env | extra

    def run(self, *args, status=0, text=b"", gpu=True, env=None, **options):
        """Checks the exit status, and returns the result with its output decoded."""
        result = subprocess.run(
            [self.path, *args],
            input=text.encode() if isinstance(text, str) else text,
            env=self.environment(gpu, **(env or {})),
            capture_output=True,
            timeout=300,
            **options,
        )
        result.stdout = result.stdout.decode(errors="replace")
        result.stderr = result.stderr.decode(errors="replace")
        assert result.returncode == status, result.stdout + result.stderr
        # A sanitizer's exit status is 1 as well.
        assert "Sanitizer" not in result.stderr and "runtime error" not in result.stderr
        return result

    def json(self, *args, **options):
        return json.loads(self.run("--json", *args, **options).stdout)

    def error(self, *args, status=1, **options):
        """The message of a run that fails without printing a result."""
        result = self.run(*args, status=status, **options)
        assert result.stdout == ""
        return result.stderr


@pytest.fixture(scope="session")
def pinned():
    return Command()
