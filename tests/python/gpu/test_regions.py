# SPDX-License-Identifier: MIT
import importlib.util
import random

import numpy as np
import pinned
import pytest
from support import MiB, isolated

RECORD = 3 * MiB


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.mark.parametrize("record", [RECORD, 1_000_000])
def test_copies_both_ways_while_it_is_pinned(region_dir, record):
    import torch

    count, words = 4096 * MiB // record, record // 4
    ramp = torch.arange(words, dtype=torch.int32, device="cuda")
    assert torch.equal((ramp + 1).cpu().cuda(), ramp + 1)
    pool, written = pinned.Pool(), set()
    for _ in ("new", "opened again"):
        region = pinned.SharedRegion.open(
            "kv", count * record, record=record, background=True, pool=pool
        )
        records = torch.from_dlpack(region.array((count, words), np.int32))
        earlier = len(written)
        while region.ready_bytes < region.size:
            # Half of the copies are at the front of the pinning, which is the hardest place.
            front = region.ready_bytes // record + random.randrange(100)
            index = random.choice([front % count, random.randrange(count)])
            records[index].copy_(ramp + index, non_blocking=True)
            assert torch.equal(records[index].to("cuda", non_blocking=True), ramp + index)
            written.add(index)
        assert len(written) > earlier and records[-1].is_pinned()
        for index in written:
            assert torch.equal(records[index].cuda(), ramp + index)
            assert records[index, 0] == index
        del region, records


def test_torch_takes_a_device_block():
    import torch

    pool, stream = pinned.Pool(device=0), torch.cuda.Stream()
    for block in (pool.alloc(MiB), pool.alloc(MiB, stream)):
        tensor = torch.from_dlpack(block).fill_(1)
        assert (tensor.data_ptr(), tensor.device.index, tensor.sum()) == (block.ptr, 0, MiB)


@needs("cupy")
@isolated
def test_cupy_takes_both_kinds():
    import cupy
    import pinned.cupy

    block = pinned.default_pool(0).alloc(MiB)
    assert cupy.from_dlpack(block).data.ptr == block.ptr
    host = pinned.SharedRegion(130 * MiB, record=MiB).array((130, MiB), np.uint8)
    pinned.cupy.view(host)[:] = 3
    cupy.cuda.runtime.deviceSynchronize()
    assert (host == 3).all()
    with pytest.raises(ValueError, match="not pinned"):
        pinned.cupy.view(np.zeros(8))


@needs("jax")
@isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_takes_both_kinds():
    import jax.numpy as jnp

    region = pinned.SharedRegion(MiB)
    for ours in (pinned.default_pool(0).alloc(MiB), pinned.default_pool().alloc(MiB), region):
        assert jnp.from_dlpack(ours).unsafe_buffer_pointer() == ours.ptr
    assert jnp.from_dlpack(region.array(8, np.float32)).unsafe_buffer_pointer() == region.ptr
