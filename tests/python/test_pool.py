# SPDX-License-Identifier: MIT
import copy
import gc
import os
import pickle
import threading
import time

import fake
import numpy as np
import pinned
import pytest
from support import GiB, MiB, isolated, open_descriptors, python, with_fake_driver


@pytest.fixture
def pool():
    return pinned.Pool(cuda="off")


@pytest.mark.parametrize("shape", [7, np.int64(7), (3, 5), [2, 0, 4], (), np.array([2, 3])])
@pytest.mark.parametrize(
    "dtype", [float, "u1", ">i4", "c16", "M8[s]", "U3", "U", "i2,f8", "(2,)f4"]
)
@pytest.mark.parametrize("order", "CF")
def test_empty_is_like_numpy(pool, shape, dtype, order):
    ours, theirs = pinned.empty(shape, dtype, order, pool=pool), np.empty(shape, dtype, order)
    assert (ours.shape, ours.dtype, ours.strides) == (theirs.shape, theirs.dtype, theirs.strides)
    assert ours.flags.writeable
    assert pool.stats().requested_bytes == theirs.nbytes


def test_block_lives_as_long_as_any_view(pool):
    array = pinned.empty((4, 1000), np.int32, pool=pool)
    array[:] = 7
    view = memoryview(array[1:].T[::2].T)
    del array
    pinned.empty((4, 1000), np.int32, pool=pool)[:] = 9
    assert (np.asarray(view) == 7).all()
    assert pool.stats().requested_bytes == 16000
    del view
    assert pool.stats().requested_bytes == 0


def test_pool_lives_as_long_as_its_blocks():
    gc.collect()
    before = open_descriptors()
    array = pinned.empty(MiB, pool=pinned.Pool(cuda="off"))
    gc.collect()
    array[:] = 1
    assert array.sum() == MiB
    del array
    assert open_descriptors() == before


def test_arrays_outlive_exit_handlers():
    code = """
import atexit
atexit.register(lambda: print(int(array.sum())))
import pinned
array = pinned.empty(1000, pool=pinned.Pool(cuda="off"))
array[:] = 1
"""
    assert python("-c", code) == "1000\n"


def test_reserve_trim_and_peaks(pool):
    pool.reserve(32 * MiB)
    assert pool.stats().reserved_bytes >= 32 * MiB
    assert pool.stats().backend in ("kmod", "hugetlb", "thp", "pages")
    pool.alloc(MiB)
    assert pool.stats().peak_requested_bytes == MiB
    pool.trim()
    pool.reset_peaks()
    assert pool.stats().reserved_bytes == pool.stats().peak_requested_bytes == 0
    pool.reserve(16 * MiB, background=True)
    pool.reserve(16 * MiB)
    assert pool.stats().reserved_bytes >= 16 * MiB


def test_settings_as_text_and_keywords():
    typed = pinned.Pool(" HOST_MAX = 0.5 GiB; Cuda:Off ;", threads=2)
    clean = pinned.Pool(host_max=512 * MiB, cuda="off")
    assert typed.setting("host_max") == clean.setting("host_max")
    assert typed.setting("threads") == "2"
    assert typed.memory()[1] == 512 * MiB
    typed.configure(host_max=None)
    assert typed.setting("host_max") == "none"


@isolated(PINNED_CONF="cuda:off,host_max:64M")
def test_module_functions_use_the_default_pool():
    pinned.reserve(8 * MiB)
    array = pinned.empty(100, np.uint8)
    assert pinned.stats().requested_bytes == pinned.default_pool().stats().requested_bytes == 100
    with pytest.raises(MemoryError, match="host_max"):
        pinned.empty(65 * MiB, np.uint8)
    pinned.configure("host_max:1G")
    pinned.empty(65 * MiB, np.uint8)
    del array
    pinned.trim()
    assert pinned.stats().reserved_bytes == 0


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda pool: pinned.empty((2, -1), pool=pool), ValueError, "negative"),
        (lambda pool: pinned.empty(2, object, pool=pool), ValueError, "Python objects"),
        (lambda pool: pinned.empty((2**40, 2**40), pool=pool), (MemoryError, ValueError), "size"),
        (lambda pool: pinned.empty(2**50, pool=pool), MemoryError, r"\w+ \w+"),
        (lambda pool: pool.alloc(2**64 + 1), ValueError, "size"),
        (lambda pool: pool.trim(-1), ValueError, "keep"),
        (lambda pool: pool.configure(hots_max=1), ValueError, "hots_max"),
        (lambda pool: pool.configure("node:1\0,x"), ValueError, "NUL"),
        (lambda pool: pool.setting("colour"), ValueError, "colour"),
        (lambda pool: pinned.Pool(backend="tape"), ValueError, "tape"),
        (lambda pool: pinned.default_pool(-1), ValueError, "device"),
        (lambda pool: copy.copy(pool.alloc(1)), TypeError, "copied"),
        (pickle.dumps, TypeError, "pickled"),
    ],
)
def test_bad_input_is_named(pool, call, error, words):
    with pytest.raises(error, match=words):
        call(pool)
    assert pool.stats().requested_bytes == 0


@isolated(CUDA_VISIBLE_DEVICES="")
def test_no_gpu_is_reported():
    with pytest.raises(OSError, match="CUDA|driver"):
        pinned.Pool(cuda="require")
    pinned.empty(1)
    assert not pinned.stats().registered
    assert any("regist" in reason for reason in pinned.stats().fallbacks)


def test_slow_calls_release_the_gil(pool):
    thread = threading.Thread(target=pool.reserve, args=(GiB,))
    thread.start()
    seen = False
    while thread.is_alive() and not seen:
        seen = pool.stats().reserving_bytes > 0
        time.sleep(0.001)
    thread.join()
    assert seen


def test_forked_child_reads_and_drops_but_cannot_allocate(pool):
    array = pinned.empty(100, pool=pool)
    array[:] = 3
    if not (child := os.fork()):
        try:
            assert array.sum() == 300
            del array
            with pytest.raises(PermissionError):
                pool.alloc(1)
            pinned.empty(1, pool=pinned.Pool(cuda="off"))[:] = 0
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert array.sum() == 300


@with_fake_driver
def test_recorded_work_delays_reuse():
    stream = fake.Stream()
    block, on_gpu = pinned.default_pool().alloc(MiB), pinned.default_pool(0).alloc(MiB, stream)
    assert pinned.stats().registered
    np.asarray(block)[:] = 1
    stream.hold()
    stream.upload(on_gpu.ptr, block.ptr, MiB)
    block.record_work(stream)
    del block
    result = pinned.empty(MiB, np.uint8)
    result[:] = 2
    assert pinned.stats().pending_bytes == MiB
    stream.release()
    stream.download(result.ctypes.data, on_gpu.ptr, MiB)
    assert (result == 1).all()


@with_fake_driver
def test_device_pools(tmp_path):
    pool = pinned.Pool(device=1, device_max="64M")
    block = pool.alloc(3 * MiB)
    assert pool.stats().device == 1
    assert not hasattr(block, "__array_interface__")
    data = np.random.default_rng(0).bytes(block.size)
    (tmp_path / "in").write_bytes(data)
    pinned.write(tmp_path / "out", pinned.read(tmp_path / "in", block))
    assert (tmp_path / "out").read_bytes() == data
    with pytest.raises(MemoryError):
        pool.alloc(65 * MiB)
    with pytest.raises(ValueError, match="host pool"):
        pinned.empty(1, pool=pool)
