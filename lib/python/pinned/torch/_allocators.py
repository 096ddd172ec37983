# SPDX-License-Identifier: MIT
"""Switches PyTorch's allocators over, or says once why it cannot."""

import ctypes
import os
import threading
import warnings
import zlib

import torch

from ._build import shim_build
from ._ipc import handles_mark
from ._private import CUDA_SHARING
from ._switch import copies_switch, device_switch, host_switch, shim_load

_TOO_LATE = (
    "pinned.torch.install(device=True) was called too late: PyTorch has already started its own "
    "CUDA allocator. Call it before anything uses torch.cuda or makes a CUDA or pinned tensor."
)
_KEPT = {
    "host": "allocators, its own way to pass batches from DataLoader workers and, except under "
    "`pinned run`, its own copies",
    "device": "CUDA allocator",
}
_WARNED = "PINNED_WARNED"

_lock = threading.Lock()
_installed: dict[str, ctypes.PyDLL] = {}
_given_up: set[str] = set()


def _lock_renew() -> None:
    """The thread that held the lock when another forked does not exist in the child."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_lock_renew)


def _job_warn(message: str) -> None:
    """Ranks and workers inherit a mark in the environment, and do not repeat the warning."""
    marks, mark = os.environ.get(_WARNED, "").split(), f"{zlib.crc32(os.fsencode(message)):x}"
    if mark not in marks:
        os.environ[_WARNED] = " ".join([*marks, mark])
        warnings.warn(message, stacklevel=5)


def _shim_get(name: str, strict: bool) -> ctypes.PyDLL | None:
    if name in _given_up and not strict:
        return None
    try:
        if torch.version.cuda is None:
            raise RuntimeError(f"PyTorch {torch.__version__} is not built for CUDA.")
        if name == "device" and (chosen := torch.cuda.get_allocator_backend()) != "native":
            raise RuntimeError(f"the program has chosen the {chosen} allocator.")
        if name == "device":
            CUDA_SHARING.require()
        return shim_load(shim_build(name))
    except (RuntimeError, OSError) as error:
        if strict:
            raise
        _given_up.add(name)
        _job_warn(f"PyTorch keeps its own {_KEPT[name]}: {error}")
        return None


def allocators_install(device: bool, strict: bool) -> None:
    with _lock:
        device = device and "device" not in _installed
        if device and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            raise RuntimeError(_TOO_LATE)
        if "host" in _installed and not device:
            return
        # Both shims are loaded before either is used, so that an error changes nothing.
        host = _shim_get("host", strict)
        if host is None:
            return
        if device and (shim := _shim_get("device", strict)):
            if not device_switch(shim):
                raise RuntimeError(_TOO_LATE)
            handles_mark()
            _installed["device"] = shim
        if "host" not in _installed:
            host_switch(host)
            _installed["host"] = host
            copies_switch(host)


def host_shim() -> ctypes.PyDLL | None:
    """Tries `install()`. Gives the shim, if PyTorch now reports its copies to it."""
    allocators_install(device=False, strict=False)
    return _installed.get("host")
