# SPDX-License-Identifier: MIT
import tempfile

import pytest


@pytest.fixture
def region_dir(monkeypatch):
    """An empty folder for the named regions of new pools and processes."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="libpinned-test-") as folder:
        monkeypatch.setenv("PINNED_CONF", f"region_dir:{folder}")
        yield folder
