# SPDX-License-Identifier: MIT
import multiprocessing
import os

import numpy as np
import pinned
import pytest
from support import MiB, open_descriptors


@pytest.fixture
def pool():
    return pinned.Pool(cuda="off")


def fill(argument, queue):
    argument.array(10, np.int32)[:] = 1
    queue.get().array(10, np.int32, offset=40)[:] = 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_other_processes_write_to_it(pool, method):
    region = pinned.SharedRegion(MiB, pool=pool)
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    queue.put(region)
    child = context.Process(target=fill, args=(region, queue))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert region.array(21, np.int32).tolist() == [1] * 10 + [2] * 10 + [0]


def test_last_holder_closes_it(pool):
    pinned.SharedRegion(1, pool=pool)
    before = open_descriptors()
    region = pinned.SharedRegion(100, pool=pool)
    region.array(3)[:] = 5
    fd = region.export()
    view = pinned.SharedRegion.from_fd(fd).array(3)[1:]
    os.close(fd)
    del region
    assert view.tolist() == [5, 5]
    del view
    assert open_descriptors() == before


def test_bad_input_is_named(pool):
    region = pinned.SharedRegion(100, pool=pool)
    with pytest.raises(ValueError, match="would end at byte"):
        region.array(1, offset=region.size - 7)
    with open(__file__) as file, pytest.raises((ValueError, OSError), match=r"\w+ \w+"):
        pinned.SharedRegion.from_fd(file.fileno())
