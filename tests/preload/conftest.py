# SPDX-License-Identifier: MIT

import os

import pytest

pytest.register_assert_rewrite("jobs")


@pytest.fixture(autouse=True)
def _gpu_is_there():
    if os.environ.get("ON_GPU") and not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"])):
        pytest.skip("there is no NVIDIA GPU")
