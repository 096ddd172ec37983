# SPDX-License-Identifier: MIT
"""DLPack for a range of bytes. NumPy makes the capsule, which keeps the owner alive."""

import ctypes
from typing import Any

import numpy as np

_CPU, _CUDA = 1, 2
# Where each kind of capsule has its DLTensor's device.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def bytes_interface(address: int, size: int) -> dict[str, Any]:
    return {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


def device_pair(gpu: int | None) -> tuple[int, int]:
    return (_CPU, 0) if gpu is None else (_CUDA, gpu)


def host_capsule(owner: object, **options: Any) -> Any:
    """Exports `owner`, which has an `__array_interface__`.

    Only the caller's options are passed on, since older NumPy refuses those that it does not know.
    """
    return np.asarray(owner).__dlpack__(**options)


class _DeviceBytes:
    """Shows device addresses to NumPy, which describes them without reading them."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.__array_interface__ = bytes_interface(address, size)


def device_capsule(
    owner: object,
    address: int,
    size: int,
    gpu: int,
    *,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if copy or (dl_device is not None and tuple(dl_device) != device_pair(gpu)):
        raise BufferError(f"a device block is exported only in place, on GPU {gpu}")
    options = {} if max_version is None else {"max_version": max_version}
    capsule = host_capsule(_DeviceBytes(owner, address, size), **options)
    name = _capsule_name(capsule)
    device = _capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name]
    (ctypes.c_int32 * 2).from_address(device)[:] = [_CUDA, gpu]
    return capsule
