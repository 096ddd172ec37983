# SPDX-License-Identifier: MIT
"""Sends safetensors' own calls through the loader, where the tensors go to or come from a GPU.

Every other call goes to the original safetensors function. The original also opens every file
first, so a program sees the errors that it would see without us.
"""

import contextlib
import functools
import importlib
import itertools
import os
import sys
import types
from typing import Any, Self

import torch

from . import saving
from .loading import FRAMEWORKS, Checkpoint, Device, device_parse, stored_slice
from .reading import Stored, tensor_read

# For fewer bytes than this, starting a batch costs more than it saves.
_MIN_BYTES = 1 << 20

_originals: dict[str, Any] = {}


class _Untouched(torch.Tensor):
    """A slice that safetensors has mapped for the CPU, and that nothing has used yet.

    transformers opens files for the CPU, and moves each slice to its GPU. If that move is the
    slice's first use, the loader reads from the file to the GPU instead. After any use, the object
    becomes a plain tensor.
    """

    _source: tuple[Stored, int]

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        source = vars(args[0]).get("_source") if args and type(args[0]) is cls else None
        _touch([args, kwargs])
        if source and (move := _gpu_move(function, args[1:], kwargs)):
            (stored, flags), (device, dtype) = source, move
            return tensor_read(stored, flags, device, dtype)
        return function(*args, **kwargs)


def _touch(value: Any) -> None:
    if type(value) is _Untouched:
        vars(value).pop("_source", None)
        value.__class__ = torch.Tensor  # type: ignore[assignment]
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _touch(item)


def _gpu_move(function: Any, args: Any, kwargs: Any) -> tuple[torch.device, Any] | None:
    """The device and dtype, if the call is `to` or `cuda` and asks for no more than those."""
    if function is torch.Tensor.cuda and len(args) <= 1 and set(kwargs) <= {"non_blocking"}:
        args = args if args and args[0] is not None else ("cuda",)
    elif function is not torch.Tensor.to or not set(kwargs) <= {"device", "dtype", "non_blocking"}:
        return None
    if len(args) > 2:
        return None
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)  # as Module.to does
    return (device, dtype) if device is not None and device.type == "cuda" else None


class PySafeSlice:
    """Has the name of the original's class, by which some programs recognise it."""

    def __init__(self, original: Any, stored: Stored, flags: int, device: torch.device) -> None:
        self._original = original
        self._stored = stored
        self._flags = flags
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __getitem__(self, index: Any) -> Any:
        try:
            part = stored_slice(self._stored, index)
        except (IndexError, TypeError, ValueError):
            part = None
        if part is None or part.view.nbytes < _MIN_BYTES:
            return self._original[index]
        if self._device.type == "cuda":
            return tensor_read(part, self._flags, self._device)
        tensor = self._original[index]
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.shape == part.view.shape:
            tensor._source = part, self._flags  # type: ignore[attr-defined]
            tensor.__class__ = _Untouched
        return tensor


class safe_open:
    """Stands in for `safetensors.safe_open`."""

    def __init__(
        self, filename: Any, framework: str, device: Device = "cpu", **options: Any
    ) -> None:
        self._filename = filename
        self._identity = _identity(filename)
        self._original = _originals["safe_open"](filename, framework, device, **options)
        self._device = device_parse(device) if framework in FRAMEWORKS else torch.device("meta")
        self._wanted = self._device.type in ("cpu", "cuda") and set(options) <= {"backend"}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __enter__(self) -> Self:
        self._original.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._checkpoint = None
        self._original.__exit__(*details)

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        """None unless we can read the very file that the original has open."""
        try:
            checkpoint = Checkpoint(self._filename) if self._wanted else None
        except (OSError, ValueError):
            return None
        return checkpoint if _identity(self._filename) == self._identity else None

    def _stored(self, name: str) -> tuple[Stored, int] | None:
        checkpoint = self._checkpoint
        entry = checkpoint.entries.get(name) if checkpoint else None
        if checkpoint and entry and entry.end - entry.start >= _MIN_BYTES:
            return checkpoint.stored(name), checkpoint.flags
        return None

    def get_slice(self, name: str) -> Any:
        original = self._original.get_slice(name)
        uses_gpu = self._device.type == "cuda" or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        source = self._stored(name) if uses_gpu else None
        if source and original.get_dtype() != "F4":  # which the original slices in its own way
            return PySafeSlice(original, *source, self._device)
        return original

    def get_tensor(self, name: str) -> Any:
        if self._device.type == "cuda" and (source := self._stored(name)):
            return tensor_read(*source, self._device)
        return self._original.get_tensor(name)

    def get_tensors(self) -> Any:
        if self._device.type == "cuda" and self._checkpoint:
            return self._checkpoint.load(self._device)
        return self._original.get_tensors()


def _identity(filename: Any) -> object:
    try:
        status = os.stat(filename)
    except (OSError, TypeError, ValueError):
        return object()
    return status.st_dev, status.st_ino


def _is_ours_to_save(tensors: Any) -> bool:
    """Whether a GPU is involved, and the original would have nothing to object to."""
    values = list(tensors.values()) if isinstance(tensors, dict) else []
    if not all(type(value) in (torch.Tensor, torch.nn.Parameter) for value in values):
        return False
    if not all(value.layout == torch.strided and value.is_contiguous() for value in values):
        return False
    if sum(value.nbytes for value in values if value.is_cuda) < _MIN_BYTES:
        return False
    spans = sorted((value.data_ptr(), value.nbytes) for value in values if value.nbytes)
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


def save_file(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
    """Stands in for `safetensors.torch.save_file`."""
    if not options and _is_ours_to_save(tensors):
        # A failure changes nothing, and leaves the original to meet it and raise its own error.
        with contextlib.suppress(OSError, TypeError, ValueError):
            return saving.save_file(tensors, filename, metadata)
    _originals["save_file"](tensors, filename, metadata, **options)


def safetensors_take_over() -> None:
    """Replaces the originals in every module, since many import them by name."""
    if _originals or torch.version.cuda is None:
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
