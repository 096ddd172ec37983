# SPDX-License-Identifier: MIT
"""Switches PyTorch's allocators over."""

import ctypes
import functools
import threading
import warnings

import torch

from .._lib import LIBRARY
from .._pool import host_pools_watch
from ._build import shim_build

_TOO_LATE = (
    "pinned.torch.install(device=True) was called too late: PyTorch has already started its own "
    "CUDA allocator. Call it before anything uses torch.cuda or makes a CUDA or pinned tensor."
)
_TWO_LIBRARIES = (
    "pinned.torch cannot track PyTorch's copies, because another copy of libpinned was loaded "
    "first. Import pinned before whatever loads that one, and leave it out of LD_PRELOAD."
)

_lock = threading.Lock()
_installed: set[str] = set()


def _shim_load(name: str) -> ctypes.PyDLL:
    # PyTorch's registries have no lock, so the switch is made with the GIL held.
    shim = ctypes.PyDLL(str(shim_build(name)))
    ours, bound = ctypes.PyDLL(str(LIBRARY)).pinned_version, shim.pinned_torch_library
    ours.restype = bound.restype = ctypes.c_void_p
    if ours() != bound():
        raise RuntimeError(_TWO_LIBRARIES)
    return shim


def install(*, device: bool = False, loader: bool = False) -> None:
    """Makes libpinned PyTorch's pinned allocator, and with `device` its CUDA allocator too.

    The first use on a machine compiles a small C++ shim. Repeating the call does nothing, and
    there is no way back. `device=True` must come before PyTorch initialises CUDA.
    With `loader`, every DataLoader in the process behaves as `pinned.torch.DataLoader` does.
    """
    if loader:
        from ._loader import every_loader_take_over  # not at the top, since it imports this file

        every_loader_take_over()
    if torch.version.cuda is None:
        warnings.warn(
            f"PyTorch {torch.__version__} is not built for CUDA: it has no allocator to replace",
            stacklevel=2,
        )
        return
    with _lock:
        if device and "device" not in _installed:
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                raise RuntimeError(_TOO_LATE)
            shim_build("host")  # so that a failure leaves both allocators as they were
            if not _shim_load("device").pinned_torch_install_device():
                raise RuntimeError(_TOO_LATE)
            _installed.add("device")
        if "host" not in _installed:
            shim = _shim_load("host")
            shim.pinned_torch_install_host()
            shim.pinned_torch_watch_pool.argtypes = ctypes.c_void_p, ctypes.c_bool
            host_pools_watch(shim.pinned_torch_watch_pool)
            _installed.add("host")


@functools.cache
def host_installed() -> bool:
    """Whether PyTorch reports its copies to us. Tries once, warns once and never raises."""
    try:
        install()
    except (RuntimeError, OSError) as error:
        warnings.warn(str(error), stacklevel=2)
    return "host" in _installed
