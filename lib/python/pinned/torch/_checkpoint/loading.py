# SPDX-License-Identifier: MIT
"""The calls that load a safetensors file, or a folder of shards."""

import os
from pathlib import Path
from types import EllipsisType, NoneType
from typing import Any, Self

import numpy as np
import torch

from ..._transfers import read_flags
from .._empty import tensor_make
from .._private import EMPTY
from .._uncompiled import uncompiled
from .descriptors import OpenFile
from .header import Entry, header_read
from .held import HeldFile
from .index import checkpoint_find, index_read, is_index, names_list
from .progress import progress_bar
from .reading import Stored, tensor_read, tensors_fill
from .tensors import is_reachable

Device = str | int | torch.device | None
FileName = str | os.PathLike[str]

FRAMEWORKS = ("pt", "torch", "pytorch")
_SMALL_BYTES = 256 << 10  # reading this much takes less time than starting a batch of the loader


class Checkpoint:
    """The tensors of a file or of an index's files, in the order of their data."""

    def __init__(self, filename: FileName, direct: bool | None = None) -> None:
        path = Path(os.fsdecode(filename))
        self.path = checkpoint_find(path) if path.is_dir() else path
        self.entries: dict[str, Entry] = {}
        self._homes: dict[str, tuple[HeldFile, int]] = {}  # the file, and where its data begins
        self.metadata: dict[str, str] | None = None
        if is_index(self.path):
            self._shards_add()
        else:
            self._file_add(self.path, None)
        self.size = sum(entry.size for entry in self.entries.values())
        self.flags = read_flags(direct, self.size)

    def _shards_add(self) -> None:
        shards: dict[str, set[str]] = {}
        for name, shard in index_read(self.path).items():
            shards.setdefault(shard, set()).add(name)
        for shard, names in sorted(shards.items()):
            self._file_add(self.path.parent / shard, names)
            if absent := [name for name in names if name not in self.entries]:
                raise ValueError(f"{self.path}: {shard} does not hold {names_list(absent)}")

    def _file_add(self, path: Path, names: set[str] | None) -> None:
        file = OpenFile(path)
        header = header_read(file.fd, str(path))
        if self.metadata is None:
            self.metadata = header.metadata
        entries = {e.name: e for e in header.entries if names is None or e.name in names}
        self.entries |= entries
        self._homes |= dict.fromkeys(entries, (HeldFile(path, file), header.data_offset))

    def layout(self, name: str) -> tuple[list[int], torch.dtype]:
        try:
            return self.entries[name].layout()
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def view(self, name: str) -> torch.Tensor:
        return tensor_make(*self.layout(name), "meta")

    def stored(self, name: str, view: torch.Tensor | None = None) -> Stored:
        """The tensor, or a `view` of it. The result holds a descriptor, so keep few at a time."""
        entry, (file, data_offset) = self.entries[name], self._homes[name]
        view = self.view(name) if view is None else view
        return Stored(*file.open(data_offset + entry.start, entry.size), view)

    def read(
        self, name: str, device: torch.device, view: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Reads the tensor, or a `view` of it, into new memory."""
        if device.type in ("cpu", "cuda") and (small := self._small_read(name, view)) is not None:
            return small.to(device) if device.type == "cuda" else small
        entry, (held, data_offset) = self.entries[name], self._homes[name]
        view = self.view(name) if view is None else view
        with held.open_alone(data_offset + entry.start, entry.size) as (file, offset):
            return tensor_read(Stored(file, offset, view), self.flags, device)

    def _small_read(self, name: str, view: torch.Tensor | None) -> torch.Tensor | None:
        """Reads a small, contiguous tensor to the CPU. None for others, or on any failure."""
        entry, (held, data_offset) = self.entries[name], self._homes[name]
        size = entry.size if view is None else view.nbytes
        if not 0 < size <= _SMALL_BYTES or not (view is None or view.is_contiguous()):
            return None
        offset = data_offset + entry.start
        if view is None:
            tensor = tensor_make(*self.layout(name), "cpu")
        else:
            tensor = tensor_make(view.shape, view.dtype, "cpu")
            offset += int(view.storage_offset()) * view.element_size()
        return tensor if held.try_read(offset, size, tensor.data_ptr()) else None

    def load(
        self, device: torch.device, pin_memory: bool = False, progress: bool = False
    ) -> dict[str, torch.Tensor]:
        layouts = {name: self.layout(name) for name in self.entries}
        tensors = {name: tensor_make(*both, device, pin_memory) for name, both in layouts.items()}
        # A new tensor serves as its own view, except where a slice may not report its offset.
        pairs = (
            (t, self.stored(name, t if is_reachable(t) else None)) for name, t in tensors.items()
        )
        with progress_bar(progress, "Loading", self.size) as advance:
            tensors_fill(pairs, self.flags, advance)
        return tensors


def device_parse(device: Device) -> torch.device:
    return (
        torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    )


def _backend_check(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise ValueError(f"backend must be 'mmap' or 'pread', not {backend!r}")


def view_slice(view: torch.Tensor, index: Any) -> torch.Tensor | None:
    """The part that `index` picks, or None if that is no view, as with a list or a mask."""
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) is bool or not isinstance(
            part, int | np.integer | slice | EllipsisType | NoneType
        ):
            return None
    with EMPTY.DisableTorchFunction():  # a mode that converted it would change what is read
        return view[index]


def _pairs_slice(pairs: torch.Tensor, entry: Entry, index: Any) -> torch.Tensor:
    """The part of an F4 tensor that `index` picks, counting values as `get_shape()` does."""
    part = view_slice(tensor_make(entry.shape, torch.uint8, "meta"), index)
    if part is None or part.stride()[-1:] != (1,) or part.size(-1) % 2 or part.storage_offset() % 2:
        raise ValueError(
            f"F4 tensor {entry.name!r} has two values in each byte, so index it with integers and "
            "slices only, and its last dimension from an even start to an even end"
        )
    shape = (*part.shape[:-1], part.size(-1) // 2)
    strides = (*(stride // 2 for stride in part.stride()[:-1]), 1)
    return pairs.as_strided(shape, strides, int(part.storage_offset()) // 2)


@uncompiled
class Slice:
    """A stored tensor. Indexing it reads that part."""

    def __init__(self, checkpoint: Checkpoint, name: str, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._entry = checkpoint.entries[name]
        self._device = device

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.kind

    def __getitem__(self, index: Any) -> torch.Tensor:
        checkpoint, entry = self._checkpoint, self._entry
        whole = checkpoint.view(entry.name)
        part = _pairs_slice(whole, entry, index) if entry.kind == "F4" else view_slice(whole, index)
        tensor = checkpoint.read(entry.name, self._device, part)
        return tensor[index] if part is None else tensor


@uncompiled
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

    def _holding(self, name: str) -> Checkpoint:
        checkpoint = self._opened()
        if name not in checkpoint.entries:
            raise KeyError(f"{checkpoint.path} does not hold tensor {name!r}")
        return checkpoint

    def get_slice(self, name: str) -> Slice:
        return Slice(self._holding(name), name, self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._holding(name).read(name, self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return self._opened().load(self._device)


@uncompiled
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
