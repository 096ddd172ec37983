# SPDX-License-Identifier: MIT
"""What we learn from inside `torch.serialization`. Where we cannot, PyTorch does the work.

Its public hooks do not reach far enough. `skip_data` also empties a save that some object's
`__reduce__` makes, and `map_location` is told neither which record a storage is, nor in time to
spare a read.
"""

import sys
import types
from typing import Any

import torch
from torch import serialization

from .._private import ARCHIVE, SAVED_LOCATION, SAVED_STORAGES

_CUDA_PRIORITY = 20


def is_running(frame: types.FrameType, function: str) -> bool:
    module = frame.f_globals.get("__name__")
    return frame.f_code.co_name == function and module == serialization.__name__


def _local(frame: types.FrameType, name: str) -> Any:
    """Gives None, and turns the feature off, if the function has no such variable."""
    variables = frame.f_locals
    if name not in variables and ARCHIVE.usable():
        ARCHIVE.turn_off(f"PyTorch's {frame.f_code.co_name} has no variable {name}")
    return variables.get(name)


def storages_listed(frame: types.FrameType) -> dict[str, torch.UntypedStorage]:
    """The very dict, by key, whose storages the function in `frame` has yet to write."""
    if getattr(ARCHIVE.thread_state, "skip_data", True):
        return {}
    return _local(frame, SAVED_STORAGES) or {}


def location_wanted(frame: types.FrameType) -> object:
    """Where the storage that the function in `frame` asks for was saved from, or None."""
    return _local(frame, SAVED_LOCATION)


def restores_as_usual() -> bool:
    """Whether no code of the program's comes between a storage and its move to a GPU."""
    early = [entry for entry in ARCHIVE.registry if entry[0] <= _CUDA_PRIORITY]
    restore = getattr(serialization.default_restore_location, "__module__", None)
    return len(early) == 2 and restore == serialization.__name__


def assumes_native_order() -> bool:
    """Whether an archive that does not state its byte order is read without swapping."""
    return serialization.get_default_load_endianness() is None and sys.byteorder == "little"
