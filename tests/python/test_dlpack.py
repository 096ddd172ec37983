# SPDX-License-Identifier: MIT
import ctypes
import threading

import numpy as np
import pinned
import pytest
import torch
from fake import Stream
from support import MiB, with_fake_driver

HOST_OBJECTS = {
    "block": lambda pool: pool.alloc(64),
    "array": lambda pool: pinned.empty((4, 16), np.uint8, pool=pool),
    "region": lambda pool: pinned.SharedRegion(64, record=8, pool=pool),
    "region's array": lambda pool: pinned.SharedRegion(64, pool=pool).array(8, offset=256),
}


@pytest.mark.parametrize("kind", HOST_OBJECTS)
@pytest.mark.parametrize("consumer", [np.from_dlpack, torch.from_dlpack])
def test_host_memory_is_shared_and_kept_alive(kind, consumer):
    pool = pinned.Pool(cuda="off")
    ours = HOST_OBJECTS[kind](pool)
    theirs = consumer(ours)
    assert np.asarray(theirs).ctypes.data == np.asarray(ours).ctypes.data
    assert theirs.shape == np.asarray(ours).shape
    del ours
    assert pool.stats().requested_bytes > 0
    del theirs
    assert pool.stats().requested_bytes == 0


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    ]


def tensor_in(capsule, name, offset):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    tensor = Tensor.from_address(pointer + offset)
    return tensor.data, tuple(tensor.device), tensor.shape[: tensor.ndim]


@with_fake_driver
def test_a_device_block():
    producer, consumer, pool = Stream(), Stream(), pinned.Pool(device=1)
    block = pool.alloc(MiB, producer)
    expected = (block.ptr, (2, 1), [MiB])
    assert block.__dlpack_device__() == (2, 1)
    assert tensor_in(block.__dlpack__(stream=-1), b"dltensor", 0) == expected
    for options in ({"copy": True}, {"dl_device": (1, 0)}):
        with pytest.raises(BufferError, match="in place"):
            block.__dlpack__(**options)
    assert pool.alloc(0).__dlpack__()

    # The consumer starts after the producer, and the memory waits for the consumer.
    released = threading.Event()
    producer.hold()
    threading.Timer(0.2, lambda: (released.set(), producer.release())).start()
    capsule = block.__dlpack__(stream=consumer.ptr, max_version=(1, 0), dl_device=(2, 1))
    assert released.is_set()
    assert tensor_in(capsule, b"dltensor_versioned", 32) == expected
    consumer.hold()
    del block
    assert pool.stats().requested_bytes == MiB
    del capsule
    assert pool.alloc(MiB, producer).ptr != expected[0]
    consumer.release()
