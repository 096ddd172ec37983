# SPDX-License-Identifier: MIT
"""Loads a compiled shim, and puts it in the place of PyTorch's allocators or its copies."""

import ctypes
from pathlib import Path

from .._lib import LIBRARY
from .._pool import host_pools_watch
from ._private import COPIES, COPY_KERNELS

_TWO_LIBRARIES = (
    "pinned.torch cannot track PyTorch's copies, because another copy of libpinned was loaded "
    "first. Import pinned before whatever loads that one, and leave it out of LD_PRELOAD."
)


def shim_load(path: Path) -> ctypes.PyDLL:
    # PyTorch's registries have no lock, so the switch is made with the GIL held.
    shim = ctypes.PyDLL(str(path))
    ours, bound = ctypes.PyDLL(str(LIBRARY)).pinned_version, shim.pinned_torch_library
    ours.restype = bound.restype = ctypes.c_void_p
    if ours() != bound():
        raise RuntimeError(_TWO_LIBRARIES)
    return shim


def host_switch(shim: ctypes.PyDLL) -> None:
    shim.pinned_torch_install_host()
    shim.pinned_torch_watch_pool.argtypes = ctypes.c_void_p, ctypes.c_bool
    host_pools_watch(shim.pinned_torch_watch_pool)


def copies_switch(shim: ctypes.PyDLL) -> None:
    """Warns, with nothing changed, if PyTorch keeps its copy kernels elsewhere."""
    kernels = getattr(shim, COPY_KERNELS, None)  # also searches the libraries that the shim uses
    if kernels is None or not shim.pinned_torch_install_copies(kernels):
        COPIES.turn_off(f"it has no CUDA kernel in {COPY_KERNELS}")


def device_switch(shim: ctypes.PyDLL) -> bool:
    """Returns False, with nothing changed, if PyTorch has already started its own allocator."""
    return bool(shim.pinned_torch_install_device())
