# SPDX-License-Identifier: MIT
"""The calls that load a safetensors file, or a folder of shards."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..._transfers import read_flags
from .._empty import tensor_make
from .header import Entry, header_read
from .index import INDEX_SUFFIX, checkpoint_find, index_read
from .progress import progress_bar
from .reading import OpenFile, Stored, tensor_read, tensors_fill
from .tensors import is_reachable, tensor_check

Device = str | int | torch.device | None
FileName = str | os.PathLike[str]

FRAMEWORKS = ("pt", "torch", "pytorch")
_NAMES_SHOWN = 10


class Checkpoint:
    """The tensors of a file or of an index's files, in the order of their data."""

    def __init__(self, filename: FileName, direct: bool | None = None) -> None:
        path = Path(os.fsdecode(filename))
        self.path = checkpoint_find(path) if path.is_dir() else path
        self.entries: dict[str, Entry] = {}
        self._homes: dict[str, tuple[OpenFile, int]] = {}  # the file, and where its data begins
        self.metadata: dict[str, str] | None = None
        if self.path.name.endswith(INDEX_SUFFIX):
            self._shards_add()
        else:
            self._file_add(self.path, None)
        self.size = sum(entry.end - entry.start for entry in self.entries.values())
        self.flags = read_flags(direct, self.size)

    def _shards_add(self) -> None:
        shards: dict[str, set[str]] = {}
        for name, shard in index_read(self.path).items():
            shards.setdefault(shard, set()).add(name)
        for shard, names in sorted(shards.items()):
            self._file_add(self.path.parent / shard, names)
            if absent := [name for name in names if name not in self.entries]:
                raise ValueError(f"{self.path}: {shard} does not hold {_listed(absent)}")

    def _file_add(self, path: Path, names: set[str] | None) -> None:
        file = OpenFile(path)
        header = header_read(file.fd, str(path))
        if self.metadata is None:
            self.metadata = header.metadata
        entries = {e.name: e for e in header.entries if names is None or e.name in names}
        self.entries |= entries
        self._homes |= dict.fromkeys(entries, (file, header.data_offset))

    def stored(self, name: str, view: torch.Tensor | None = None) -> Stored:
        """Passing a new tensor of the entry's shape and dtype saves making the view."""
        entry, (file, data_offset) = self.entries[name], self._homes[name]
        # On other devices, a slice of a tensor may not report its offset.
        if view is None or not is_reachable(view):
            view = tensor_make(entry.shape, entry.dtype, "meta")
        return Stored(file, data_offset + entry.start, view)

    def load(
        self, device: torch.device, pin_memory: bool = False, progress: bool = False
    ) -> dict[str, torch.Tensor]:
        tensors = {
            name: tensor_make(e.shape, e.dtype, device, pin_memory)
            for name, e in self.entries.items()
        }
        with progress_bar(progress, "Loading", self.size) as advance:
            tensors_fill(
                ((t, self.stored(name, t)) for name, t in tensors.items()), self.flags, advance
            )
        return tensors


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, sorted(names)[:_NAMES_SHOWN])) + more


def device_parse(device: Device) -> torch.device:
    return (
        torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    )


def _backend_check(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise ValueError(f"backend must be 'mmap' or 'pread', not {backend!r}")


def stored_slice(stored: Stored, index: Any) -> Stored | None:
    """The part that `index` picks, or None if that is no view, as with a list or a mask."""
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) is bool or not isinstance(
            part, int | np.integer | slice | EllipsisType | NoneType
        ):
            return None
    return stored._replace(view=stored.view[index])


class Slice:
    """A stored tensor. Indexing it reads that part."""

    def __init__(self, checkpoint: Checkpoint, name: str, device: torch.device) -> None:
        self._entry = checkpoint.entries[name]
        self._stored = checkpoint.stored(name)
        self._flags = checkpoint.flags
        self._device = device

    def get_shape(self) -> list[int]:
        return self._entry.stored_shape

    def get_dtype(self) -> str:
        return self._entry.kind

    def __getitem__(self, index: Any) -> torch.Tensor:
        if part := stored_slice(self._stored, index):
            return tensor_read(part, self._flags, self._device)
        return tensor_read(self._stored, self._flags, self._device)[index]


class safe_open:
    """Like `safetensors.safe_open` for PyTorch. It also opens a folder, or an index."""

    def __init__(
        self,
        filename: FileName,
        framework: str = "pt",
        device: Device = "cpu",
        *,
        backend: str = "mmap",
        direct: bool | None = None,
    ) -> None:
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be 'pt', not {framework!r}")
        _backend_check(backend)
        self._device = device_parse(device)
        self._checkpoint: Checkpoint | None = Checkpoint(filename, direct)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint = None

    def _opened(self) -> Checkpoint:
        if self._checkpoint is None:
            raise ValueError("the file is closed")
        return self._checkpoint

    def keys(self) -> list[str]:
        return sorted(self._opened().entries)

    def offset_keys(self) -> list[str]:
        return list(self._opened().entries)

    def metadata(self) -> dict[str, str] | None:
        metadata = self._opened().metadata
        return None if metadata is None else dict(metadata)

    def get_slice(self, name: str) -> Slice:
        checkpoint = self._opened()
        if name not in checkpoint.entries:
            raise KeyError(f"{checkpoint.path} does not hold tensor {name!r}")
        return Slice(checkpoint, name, self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return self._opened().load(self._device)


def load_file(
    filename: FileName,
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    pin_memory: bool = False,
    direct: bool | None = None,
    progress: bool = False,
) -> dict[str, torch.Tensor]:
    """Like `safetensors.torch.load_file`, and for folders. A malformed file raises ValueError.

    The tensors are complete on return, and each has memory of its own.
    """
    _backend_check(backend)
    target = device_parse(device)
    if pin_memory and target.type != "cpu":
        raise ValueError(f"pin_memory=True is for loading to the CPU, not to {target}")
    return Checkpoint(filename, direct).load(target, pin_memory, progress)


class Unmatched(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _module_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's state. Copies are refused: filling one would not change the module."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    tensors = module.state_dict(keep_vars=True)
    if foreign := [name for name, tensor in tensors.items() if id(tensor) not in own]:
        raise ValueError(
            f"{_listed(foreign)} in the module's state cannot be filled in place, being no "
            "parameter or buffer; use load_state_dict(load_file(...))"
        )
    return tensors


def _identity(tensor: torch.Tensor) -> object:
    """Returns a key that is equal for tensors that are tied to each other."""
    if not tensor.numel() or not is_reachable(tensor):  # such tensors may all have the address 0
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _destination_check(name: str, tensor: torch.Tensor) -> None:
    tensor_check(name, tensor)
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and not stride for size, stride in strides):
        raise ValueError(f"tensor {name!r} is expanded, so its elements share memory")


def load_into(
    target: torch.nn.Module | Mapping[str, torch.Tensor],
    path: FileName,
    *,
    strict: bool = True,
    direct: bool | None = None,
    progress: bool = False,
) -> Unmatched:
    """Fills a module's or a state dict's tensors in place, converting dtypes as `copy_` does.

    Wrong shapes, and with `strict` missing or unexpected keys, raise ValueError before anything
    is changed. Of tied tensors, the checkpoint needs to hold only one.
    """
    tensors = _module_tensors(target) if isinstance(target, torch.nn.Module) else target
    for name, tensor in tensors.items():
        _destination_check(name, tensor)
    checkpoint = Checkpoint(path, direct)
    stored = {name: checkpoint.stored(name) for name in checkpoint.entries if name in tensors}
    pairs = {_identity(tensors[name]): (tensors[name].detach(), stored[name]) for name in stored}
    missing = [name for name, tensor in tensors.items() if _identity(tensor) not in pairs]
    unexpected = [name for name in checkpoint.entries if name not in tensors]
    problems = [
        f"{name!r} has shape {list(stored[name].view.shape)}, not {list(tensors[name].shape)}"
        for name in stored
        if stored[name].view.shape != tensors[name].shape
    ]
    if len(problems) > _NAMES_SHOWN:
        problems[_NAMES_SHOWN:] = [f"{len(problems) - _NAMES_SHOWN} more shapes differ"]
    if strict and missing:
        problems.append(f"missing keys: {_listed(missing)}")
    if strict and unexpected:
        problems.append(f"unexpected keys: {_listed(unexpected)}")
    if problems:
        raise ValueError(f"{checkpoint.path}: {'; '.join(problems)}")
    size = sum(source.view.nbytes for _, source in pairs.values())
    with progress_bar(progress, "Loading", size) as advance, torch.inference_mode():
        torch.autograd.graph.increment_version([tensor for tensor, _ in pairs.values()])
        tensors_fill(pairs.values(), checkpoint.flags, advance)
    return Unmatched(missing, unexpected)
