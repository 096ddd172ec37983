# SPDX-License-Identifier: MIT
import multiprocessing
import os
import signal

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


def fill_and_die():
    region = pinned.SharedRegion.open("kv", 6 * MiB, record=3 * MiB, background=True)
    assert region.created and region.label is None
    region.array(4, np.int32, offset=3 * MiB)[:] = 7
    region.label = "modèle-x"
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_named_region_survives_its_holder(region_dir):
    child = multiprocessing.get_context("spawn").Process(target=fill_and_die)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL

    pool = pinned.Pool(cuda="off")
    region = pinned.SharedRegion.open("kv", pool=pool)
    assert (region.name, region.created, region.label) == ("kv", False, "modèle-x")
    assert (region.size, region.ready_bytes, region.record) == (6 * MiB, 6 * MiB, 3 * MiB)
    with pytest.raises(FileExistsError, match="6 MiB"):
        pinned.SharedRegion.open("kv", MiB, pool=pool)
    pinned.SharedRegion.unlink("kv", pool=pool)
    with pytest.raises(FileNotFoundError, match="kv"):
        pinned.SharedRegion.open("kv", pool=pool)
    assert region.array(5, np.int32, offset=3 * MiB).tolist() == [7, 7, 7, 7, 0]
    region.label = None
    assert region.label is None


def test_waiting_for_a_region_with_no_name(pool):
    region = pinned.SharedRegion(130 * MiB, record=MiB, background=True, pool=pool)
    while not region.wait(129 * MiB, timeout=0):
        pass
    assert region.ready_bytes >= 2 * MiB
    assert region.wait() and region.ready_bytes == region.size == 130 * MiB
    with pytest.raises(ValueError, match="pass the end"):
        region.wait(region.size + 1)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("kv\0x", {}, ValueError, "NUL"),
        ("../kv", {}, ValueError, "letters"),
        (None, {}, TypeError, "str"),
        ("kv", {"size": 0}, ValueError, "size"),
        ("kv", {"record": -1}, ValueError, "record"),
        ("kv", {"mode": 660}, ValueError, "0660"),
        ("kv", {"size": 1 << 45}, MemoryError, "available"),
    ],
)
def test_bad_requests_for_a_named_region(region_dir, name, options, error, message):
    with pytest.raises(error, match=message):
        pinned.SharedRegion.open(name, **{"size": MiB} | options, pool=pinned.Pool(cuda="off"))
    assert os.listdir(region_dir) == []
