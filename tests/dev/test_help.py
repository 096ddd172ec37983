# SPDX-License-Identifier: MIT
"""`make help` prints a table of the manual, which must not fall behind the makefiles."""

import re
import subprocess
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]


def make(*arguments):
    return subprocess.check_output(["make", "-s", *arguments], cwd=TOP, text=True)


def test_help_names_only_targets_that_exist():
    named = set(re.findall(r"(?m)(?:^|, )make ([\w.-]+)", make("help")))
    (phony,) = re.findall(r"(?m)^\.PHONY: (.*)", make("--print-data-base", "help"))
    assert {"check", "test", "man"} <= named <= set(phony.split())
