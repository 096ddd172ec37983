# SPDX-License-Identifier: MIT
import pytest
from tree import make


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("prefix")
    make("install", f"PREFIX={path}")
    return path
