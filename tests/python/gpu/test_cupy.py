# SPDX-License-Identifier: MIT
import importlib.util

import numpy as np
import pytest
from support import GiB, MiB, isolated


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
@isolated
def test_both_hooks(tmp_path):
    import cupy
    import cupyx
    import pinned.cupy

    pinned.cupy.install(device=True)
    host = cupyx.empty_pinned(MiB, np.uint8)
    assert pinned.stats().requested_bytes == MiB
    host[:] = np.arange(MiB) % 251
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(host)
        assert pinned.default_pool(0).stats().requested_bytes == MiB
        assert (cupy.asnumpy(array + 1) == host + 1).all()
    pinned.write(tmp_path / "file", array)
    assert (pinned.read(tmp_path / "file", cupy.empty_like(array)).get() == host).all()
    assert cupy.empty(0).size == 0
    del array
    assert pinned.default_pool(0).stats().requested_bytes == 0
    with pytest.raises(MemoryError):
        cupy.empty(1024 * GiB, np.uint8)
