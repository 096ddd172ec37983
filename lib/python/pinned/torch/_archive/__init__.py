# SPDX-License-Identifier: MIT
"""`torch.save` and `torch.load`, with the storages' bytes moved by the library's loader.

PyTorch's own two functions run, with their arguments, pickling and errors. Only the zip writer and
the zip reader that they open are ours. From the bottom up:

stock     what we learn from inside torch.serialization
layout    the zip format, both ways
places    where the bytes of a path, an open file or a buffer lie
saving    the writer
loading   the reader
"""

import functools
import sys
import types
from typing import Any, TypeVar, cast

import torch

from .._private import ARCHIVE, ARCHIVE_READER, ARCHIVE_WRITER
from .._uncompiled import uncompiled
from . import stock
from .loading import Reader
from .saving import Writer

_Function = TypeVar("_Function")


@uncompiled
def _writer_open(file: Any) -> Any:
    ours = ARCHIVE.usable() and stock.is_running(sys._getframe(1), "save")
    return Writer(file) if ours else ARCHIVE.writer_open(file)


@uncompiled
def _reader_open(file: Any) -> Any:
    caller = sys._getframe(1)
    if ARCHIVE.usable() and stock.is_running(caller, "load"):
        arguments = caller.f_locals
        return Reader(file, arguments["map_location"], bool(arguments.get("weights_only")))
    return ARCHIVE.reader_open(file)


_GLOBALS = vars(torch.serialization)
_OPENERS = {ARCHIVE_WRITER: _writer_open, ARCHIVE_READER: _reader_open} if ARCHIVE.usable() else {}


def _with_our_openers(function: _Function) -> _Function:
    """A twin of one of PyTorch's functions, which finds our openers among its globals."""
    if not isinstance(function, types.FunctionType) or function.__globals__ is not _GLOBALS:
        return function  # the program has replaced it
    twin = types.FunctionType(function.__code__, _GLOBALS | _OPENERS)
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(twin, function).__module__ = "pinned.torch"
    return cast(_Function, twin)


save = _with_our_openers(torch.serialization.save)
load = _with_our_openers(torch.serialization.load)


def serialization_take_over() -> None:
    """`torch.save` and `torch.load` stay the same objects, wherever they have been imported."""
    _GLOBALS.update(_OPENERS)
