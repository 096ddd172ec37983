# SPDX-License-Identifier: MIT
"""The checkout and its build, as the packaging tests see them."""

import os
import re
import subprocess
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
HERE = TOP / "tests/packaging"
BUILD = TOP / os.environ.get("BUILD", "build")
HEADER = (TOP / "lib/include/pinned.h").read_text()
VERSION = re.search(r'PINNED_VERSION "(.*)"', HEADER)[1]
FAKE_CUDA = BUILD / "fake-cuda"


def without_comments(source):
    return re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)


def prototypes(source):
    """Maps each function's name to its declaration."""
    found = re.finditer(r"^\w[\w ]*[ *](pinned_\w+)\([^;]*\)", without_comments(source), re.M)
    return {match[1]: match[0] for match in found}


FUNCTIONS = prototypes(HEADER)


def attempt(*command, cwd=TOP, **env):
    """Runs a command as from a user's shell, with stderr merged into stdout."""
    hidden = ("MAKE", "MFLAGS", "PINNED_", "LD_LIBRARY_PATH")
    base = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=base | {name: str(value) for name, value in env.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
        check=False,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{' '.join(result.args)}\n{result.stdout[-6000:]}"
    return result.stdout


def make(*arguments):
    return run("make", "-s", f"BUILD={os.environ.get('BUILD', 'build')}", *arguments)
