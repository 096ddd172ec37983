# SPDX-License-Identifier: MIT
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import forker

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
TIMEOUT = int(os.environ.get("PYTEST_TIMEOUT", 580))
FAKE_DRIVER = {"LD_LIBRARY_PATH": str(ROOT / os.environ.get("BUILD", "build") / "fake-cuda")}
# With the fake runtime as well, PyTorch can start CUDA.
RUNTIME = {**FAKE_DRIVER, "LD_PRELOAD": FAKE_DRIVER["LD_LIBRARY_PATH"] + "/runtime.so"}


def environment(*folders, **changes):
    paths = [*map(str, folders), str(HERE), *os.environ.get("PYTHONPATH", "").split(":")]
    return {**os.environ, "PYTHONPATH": ":".join(filter(None, paths)), **changes}


def python(*arguments, env=None, timeout=TIMEOUT):
    """Runs a fresh interpreter, which must succeed, and returns its output."""
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", *map(str, arguments)],
        env=env or environment(),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def run(*command, **options):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.run(
        command, env=env, check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def isolated(test=None, **variables):
    """Runs the test in a process of its own, since allocators and drivers are there to stay."""
    if test is None:
        return functools.partial(isolated, **variables)

    @functools.wraps(test)
    def run(**arguments):
        module = sys.modules[test.__module__]
        file = Path(module.__file__)
        call = f"{file.stem}.{test.__name__}.__wrapped__(**{arguments!r})"
        on_hang = (
            f"import faulthandler; faulthandler.dump_traceback_later({TIMEOUT - 5}, exit=True)"
        )
        code = f"{on_hang}; from pathlib import PosixPath; import {file.stem}; {call}"
        env = environment(file.parent, **variables)
        if hasattr(module, "torch"):
            status, output = forker.run(code, env)
            assert status == 0, output[-6000:]
        else:
            python("-c", code, env=env)

    return run


def with_fake_driver(test):
    return isolated(test, **FAKE_DRIVER)


def code_blocks(markdown: str, language: str) -> list[str]:
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", markdown)


def file_name(code: str) -> str | None:
    """A block that opens with the comment `# name.py` is a file, which a recipe's commands run."""
    match = re.match(r"# (\w+\.py)\n", code)
    return match[1] if match else None


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
