# SPDX-License-Identifier: MIT
"""What the kernel says that a test has read, and from where."""

import os
import re
from pathlib import Path

import pytest


def counted(counter, action):
    """How far `action` moves a counter of /proc/self/io."""

    def value():
        return int(re.search(rf"^{counter}: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])

    before = value()
    action()
    return value() - before


def from_disk(action):
    return counted("read_bytes", action)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def need_disk(folder):
    probe = folder / "probe"
    probe.write_bytes(bytes(1 << 16))
    evict(probe)
    seen = from_disk(probe.read_bytes)
    probe.unlink()
    if not seen:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
