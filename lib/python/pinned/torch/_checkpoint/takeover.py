# SPDX-License-Identifier: MIT
"""Sends safetensors' own calls through the loader, where that is faster and the result the same.

Every other call goes to the original safetensors function. So does one that fails here: PyTorch may
lack the dtype or give no plain memory, or descriptors or pinned memory may have run out. The
original also opens every file first, so a program sees the errors that it would see without us.
"""

import contextlib
import functools
import importlib
import itertools
import math
import os
import stat
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, Self

import torch

from .._fallback import stock_on_error
from .._private import SAFETENSORS
from .._uncompiled import uncompiled
from . import saving
from .access import Access, access_shared
from .header import BITS, header_size
from .loading import FRAMEWORKS, Checkpoint, Device, device_parse, view_slice
from .tensors import is_plain

# To read or save fewer bytes than this, starting costs more than it saves.
_MIN_BYTES = 16 << 20
# The original gathers shorter rows of a slice faster than the loader, with a call for each, does.
_MIN_ROW_BYTES = 16 << 10
# Parsing a byte of the header takes about as long as the loader saves on this many bytes of data.
_HEADER_COST = 1000

_originals: dict[str, Any] = {}


def _stamp(status: os.stat_result) -> object:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _rows_are_long(view: torch.Tensor) -> bool:
    length = 1
    for size, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
        if size > 1 and stride != length:
            break
        length *= size
    return length * view.element_size() >= _MIN_ROW_BYTES


def _handed_over(tensor: torch.Tensor) -> torch.Tensor:
    """The original's last step, which copies nothing here, but lets a function mode see it."""
    return tensor.to(tensor.device)


class _Wrapper:
    _original: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


@uncompiled
class PySafeSlice(_Wrapper):
    """Has the name of the original's class, by which some programs recognise it."""

    def __init__(self, original: Any, checkpoint: Checkpoint, name: str, device: Device) -> None:
        self._original = original
        self._checkpoint = checkpoint
        self._name = name
        self._device = device_parse(device)

    def __getitem__(self, index: Any) -> Any:
        try:
            view = view_slice(self._checkpoint.view(self._name), index)
        except (IndexError, TypeError, ValueError):
            view = None
        if view is not None and view.nbytes >= _MIN_BYTES and _rows_are_long(view):
            with stock_on_error():
                return _handed_over(self._checkpoint.read(self._name, self._device, view))
        return self._original[index]


@uncompiled
class _GpuFile(_Wrapper):
    """A file that was opened for a GPU. Its header is parsed once enough data has been wanted."""

    def __init__(self, original: Any, path: str, device: Device, status: os.stat_result) -> None:
        self._original = original
        self._path = path
        self._device = device
        self._status = status
        self._wanted = 0

    def __enter__(self) -> Self:
        self._original.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._checkpoint = None
        self._original.__exit__(*details)

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        """None unless we can read the very file that the original has open."""
        with stock_on_error():
            checkpoint = Checkpoint(self._path)
            if _stamp(os.stat(self._path)) == _stamp(self._status):
                return checkpoint
        return None

    @functools.cached_property
    def _cost(self) -> float:
        """How many bytes of data it takes to pay for parsing the header."""
        with stock_on_error():
            return _HEADER_COST * header_size(self._path)
        return math.inf

    def _source(self, part: Any) -> Checkpoint | None:
        """Returns the checkpoint if the loader should read the tensor of this original slice."""
        count = math.prod(part.get_shape())
        if count < _MIN_BYTES // 8:  # too small in any dtype
            return None
        bits = BITS.get(part.get_dtype(), 0)
        size = count * bits // 8
        if size < _MIN_BYTES or bits < 8:  # the original has its own ways with packed values
            return None
        self._wanted += size
        return self._checkpoint if self._wanted >= self._cost else None

    def get_slice(self, name: str) -> Any:
        part = self._original.get_slice(name)
        checkpoint = self._source(part)
        return PySafeSlice(part, checkpoint, name, self._device) if checkpoint else part

    def get_tensor(self, name: str) -> Any:
        if checkpoint := self._source(self._original.get_slice(name)):
            with stock_on_error():
                return _handed_over(checkpoint.read(name, device_parse(self._device)))
        return self._original.get_tensor(name)

    @property
    def get_tensors(self) -> Any:
        """Exists only if the original has it, which is from safetensors 0.8 on."""
        return functools.partial(self._tensors_get, self._original.get_tensors)

    def _tensors_get(self, original: Any) -> Any:
        if self._status.st_size >= self._cost and self._checkpoint:
            with stock_on_error():
                tensors = self._checkpoint.load(device_parse(self._device))
                return {name: _handed_over(tensor) for name, tensor in tensors.items()}
        return original()


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


class _StandIn(type):
    """Makes a class pass for the original `safe_open`, from which none can be derived."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _GpuFile | _originals["safe_open"])

    def __getattr__(cls, name: str) -> Any:
        return getattr(_originals.get("safe_open", object), name)


class safe_open(metaclass=_StandIn):
    """Stands in for `safetensors.safe_open`."""

    @uncompiled
    def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        status = None
        if _is_gpu(device) and framework in FRAMEWORKS and options.keys() <= {"backend"}:
            with contextlib.suppress(OSError, TypeError, ValueError):
                status = os.stat(filename)
        original = _originals["safe_open"](filename, framework, device, **options)
        if status is None or status.st_size < _MIN_BYTES:
            return original
        file = _GpuFile(original, os.fsdecode(filename), device, status)
        return file if status.st_size >= file._cost else original


def _is_ours_to_save(tensors: Any) -> bool:
    """Whether a GPU is involved, and the original would have nothing to object to."""
    values = list(tensors.values()) if isinstance(tensors, dict) else []
    if not all(type(value) in (torch.Tensor, torch.nn.Parameter) for value in values):
        return False
    if not all(v.layout == torch.strided and (is_plain(v) or not v.numel()) for v in values):
        return False
    if sum(value.nbytes for value in values if value.is_cuda) < _MIN_BYTES:
        return False
    spans = sorted((value.data_ptr(), value.nbytes) for value in values if value.nbytes)
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


def _original_access(path: Path) -> Access | None:
    """What the original would leave at `path`, or None if no new file can be the same.

    Its releases differ, so it is tried on an empty file. Some write in place, and others rename a
    private file.
    """
    old = access_shared([path])
    with tempfile.TemporaryDirectory(prefix="libpinned-") as folder:
        trial, link = Path(folder, "trial"), Path(folder, "link")
        if old:
            trial.touch()
            trial.chmod(old.mode)
        link.symlink_to(trial)
        _originals["save_file"]({}, link)
        mode, in_place = stat.S_IMODE(link.stat().st_mode), link.is_symlink()
    if not in_place:
        return Access(mode & old.mode if old else mode)
    if path.is_symlink() or (old and (old.user != os.geteuid() or path.stat().st_nlink > 1)):
        return None
    return old or Access(mode)


@uncompiled
def save_file(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
    """Stands in for `safetensors.torch.save_file`."""
    if not options and _is_ours_to_save(tensors):
        # A failure changes nothing, and leaves the original to meet it and raise its own error.
        with stock_on_error():
            if access := _original_access(path := Path(filename)):
                return saving.file_save(tensors, path, metadata, access=access)
    _originals["save_file"](tensors, filename, metadata, **options)


def safetensors_take_over() -> None:
    """Replaces the originals in every module, since many import them by name."""
    if _originals or torch.version.cuda is None or not SAFETENSORS.usable():
        return
    try:
        theirs = importlib.import_module("safetensors.torch")
    except ModuleNotFoundError as error:
        if error.name != "safetensors":
            raise
        return
    _originals.update(safe_open=theirs.safe_open, save_file=theirs.save_file)
    ours: dict[int, object] = {
        id(_originals["safe_open"]): safe_open,
        id(_originals["save_file"]): save_file,
    }
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            # So that lazy modules stay unloaded.
            names = object.__getattribute__(module, "__dict__")
            for name, value in list(names.items()):
                if id(value) in ours:
                    names[name] = ours[id(value)]
