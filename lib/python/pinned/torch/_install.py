# SPDX-License-Identifier: MIT
"""Switches PyTorch's allocators over."""

import ctypes
import threading
import warnings

import torch

from ._build import shim_build

_TOO_LATE = (
    "pinned.torch.install(device=True) was called too late: PyTorch has already started its own "
    "CUDA allocator. Call it before anything uses torch.cuda or makes a CUDA or pinned tensor."
)

_lock = threading.Lock()
_installed: set[str] = set()


def _shim_load(name: str) -> ctypes.PyDLL:
    # PyTorch's registries have no lock, so the switch is made with the GIL held.
    return ctypes.PyDLL(str(shim_build(name)))


def install(*, device: bool = False) -> None:
    """Makes libpinned PyTorch's pinned allocator, and with `device` its CUDA allocator too.

    The first use on a machine compiles a small C++ shim. Repeating the call does nothing, and
    there is no way back. `device=True` must come before PyTorch initialises CUDA.
    """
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
            _shim_load("host").pinned_torch_install_host()
            _installed.add("host")
