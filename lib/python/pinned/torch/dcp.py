# SPDX-License-Identifier: MIT
"""A stager, a storage writer and a storage reader for `torch.distributed.checkpoint`.

Checkpoints have PyTorch's own format, in which each tensor is what `torch.save` makes of it: a
zip archive around its bytes. So PyTorch writes the archive, and the loader moves the bytes.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import os
import re
import secrets
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.distributed.checkpoint import filesystem, staging, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from .._transfers import read_flags
from ._checkpoint.access import access_shared, file_create
from ._checkpoint.descriptors import OpenFile
from ._checkpoint.draft import file_settle, files_remove, folder_make, folder_sync
from ._checkpoint.lock import PathLock
from ._checkpoint.overlap import overlapping
from ._checkpoint.reading import Stored, tensors_fill
from ._checkpoint.tensors import BUFFER_BYTES, is_plain, streams_wait, tensor_check
from ._checkpoint.writing import Part, bytes_part, files_divide, files_write, tensors_stage
from ._empty import tensor_make
from ._private import DCP

__all__ = ["Reader", "Stager", "Writer"]

_METADATA = ".metadata"
_FOR_ONE_SAVE = "_pinned_for_one_save"  # marks a copy that a Writer has staged for async_save
_NEWS = "_pinned_committed"  # the attribute of the metadata that holds a _Committed
_DATA_FILE = re.compile(r"__\d+_(?:(?P<token>[0-9a-f]{16})_)?(?:\d+\.distcp|begun)")

_DESCRIPTOR_SIGNATURE_BYTES, _CHECKSUM_TO_NAME_BYTES = 4, 30  # in the zip format

_pinned_copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
# Its `files` are the data files that this thread's save found in the folder before it wrote any.
_found = threading.local()


class _ArchiveEnds:
    """A file for `torch.save` under `skip_data()`. It keeps the bytes before and after the gap."""

    def __init__(self) -> None:
        self.ends = [bytearray()]

    def write(self, data: bytes) -> int:
        self.ends[-1] += data
        return len(data)

    def seek(self, *_: int) -> None:
        self.ends.append(bytearray())

    def flush(self) -> None:
        pass


@functools.lru_cache(4096)
def _archive_ends(shape: torch.Size, dtype: torch.dtype) -> tuple[bytes, bytes]:
    """What `torch.save` puts around the bytes of such a tensor, less their checksum."""
    file: Any = _ArchiveEnds()
    with torch.serialization.skip_data():
        torch.save(tensor_make(shape, dtype, "cpu"), file)
    head, tail = file.ends
    return bytes(head), bytes(tail)


def _is_dense(value: object) -> bool:
    """Whether the value is a tensor that its dtype, shape and bytes describe."""
    try:
        tensor_check("", value)
    except ValueError:
        return False
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def _leaves_map(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _leaves_map(item, convert) for key, item in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(_leaves_map(item, convert) for item in value)
    return convert(value)


def _local(value: Any) -> Any:
    return DCP.local_tensor(value) if type(value) is DTensor else value


class Stager(staging.AsyncStager):
    """Copies a state dict into the default pool for `async_save`, with any storage writer.

    The memory returns to the pool when the save lets go of it, and serves the next one.
    """

    def _copies_make(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # PyTorch's planner leaves the last save's copies in a reference cycle.
        if any(tensor.numel() for tensor in list(_pinned_copies.values())):
            gc.collect()
        copies = tensors_stage(tensors)
        _pinned_copies.update((id(c), c) for c, t in zip(copies, tensors, strict=True) if t.is_cuda)
        return copies

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        found: dict[int, torch.Tensor] = {}
        _leaves_map(state_dict, lambda leaf: found.setdefault(id(_local(leaf)), _local(leaf)))
        dense = list(filter(_is_dense, found.values()))
        copies = dict(zip(map(id, dense), self._copies_make(dense), strict=True))

        def leaf_stage(leaf: Any) -> Any:
            staged = copies.get(id(_local(leaf)))
            if staged is None and isinstance(leaf, torch.Tensor):
                return staging.BlockingAsyncStager().stage({"leaf": leaf})["leaf"]
            if staged is None:
                return copy.deepcopy(leaf)
            if type(leaf) is DTensor:  # from_local() would move it back to the mesh's device
                return DTensor(staged, DCP.spec(leaf), requires_grad=False)
            return staged

        return dict(_leaves_map(state_dict, leaf_stage))

    def synchronize_staging(self) -> None:
        """The copy is complete when `stage` returns."""

    def close(self) -> None:
        """A stager holds nothing."""


class _Committing(filesystem.FileSystem):
    """Keeps PyTorch from removing the old metadata, so that one atomic rename replaces it."""

    def rm_file(self, path: str | os.PathLike[str]) -> None:
        pass


def _item_parts(offset: int, data: torch.Tensor | io.BytesIO) -> list[Part]:
    """One part that is complete, or three: a tensor, and the ends of its archive. All are plain."""
    if isinstance(data, io.BytesIO):
        return [bytes_part(offset, data.getbuffer())]
    if not _is_dense(data) or not data.nbytes:
        archive = io.BytesIO()
        torch.save(data.detach().cpu().clone(), archive)
        return _item_parts(offset, archive)
    head, tail = _archive_ends(data.shape, data.dtype)
    start = offset + len(head)
    body = Part(start, data.detach() if is_plain(data) else tensors_stage([data])[0])
    return [bytes_part(offset, head), body, bytes_part(start + data.nbytes, tail)]


def _checksum_write(fd: int, tail: Part, crc32: int) -> None:
    """A record's checksum stands in the descriptor that follows it, and in the directory."""
    listing = tail.tensor.numpy().tobytes().rindex(b"archive/data/0") - _CHECKSUM_TO_NAME_BYTES
    for place in (_DESCRIPTOR_SIGNATURE_BYTES, listing):
        os.pwrite(fd, crc32.to_bytes(4, "little"), tail.offset + place)


def _item_size(item: WriteItem) -> int:
    data = item.tensor_data
    return data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0


def _copy_release(leaf: Any) -> None:
    """Gives a written copy's memory back now, which spares the next save a garbage collection."""
    if getattr(_local(leaf), _FOR_ONE_SAVE, False):
        _local(leaf).set_()


def _copy_mark(leaf: Any) -> None:
    if _is_dense(_local(leaf)):
        vars(_local(leaf))[_FOR_ONE_SAVE] = True


def _inherits(planner: object, base: type, *methods: str) -> bool:
    return all(
        getattr(getattr(planner, m, None), "__func__", None) is vars(base)[m] for m in methods
    )


def _queued_write(queued: dict[int, list[list[Part]]]) -> None:
    """Writes the items that are queued for each descriptor."""
    files = [(fd, [part for item in items for part in item]) for fd, items in queued.items()]
    summed = files if torch.serialization.get_crc32_options() else []
    checksums = {fd: np.zeros(len(parts), np.uint32) for fd, parts in summed}
    streams_wait([part.tensor for _, parts in files for part in parts])
    files_write(files, None, checksums)
    for fd, crc32 in checksums.items():
        first = 0
        for item in queued[fd]:
            if len(item) > 1:
                _checksum_write(fd, item[2], int(crc32[first + 1]))
            first += len(item)
    queued.clear()


def _items_write(
    files: list[tuple[str, int, list[WriteItem]]], planner: SavePlanner
) -> list[WriteResult]:
    """Writes the items of each file, which is given by its name and descriptor."""
    # A custom planner may make each item anew, or in one buffer, so write its items one by one.
    methods = "resolve_data", "lookup_object", "transform_object"
    together = _inherits(planner, DefaultSavePlanner, *methods)
    queued: dict[int, list[list[Part]]] = {}
    results, copied = [], 0
    for name, fd, items in files:
        offset = 0
        for item in items:
            data = planner.resolve_data(item)
            queued.setdefault(fd, []).append(parts := _item_parts(offset, data))
            size = sum(part.tensor.nbytes for part in parts)
            results.append(WriteResult(item.index, size, DCP.StorageInfo(name, offset, size)))
            offset += size
            copied += 0 if len(parts) > 1 and is_plain(cast(torch.Tensor, data)) else size
            del data, parts
            if not together or copied > BUFFER_BYTES:
                _queued_write(queued)
                copied = 0
    _queued_write(queued)
    return results


def _replaced_remove(mark: str, kept: set[str]) -> None:
    """Runs on each other rank. One that found the coordinator's mark shares its tidied folder."""
    files = vars(_found).pop("files", [])
    if all(path.name != mark for path in files):
        files_remove(path for path in files if path.name not in kept)


class _Committed:
    """Tells the other ranks that the new checkpoint is whole, so they can tidy their own disks.

    PyTorch calls no method of their writers after that. But it sends them the metadata, with this
    in it, and unpickling this calls `_replaced_remove`. Any later pickle of it is just None.
    """

    def __init__(self, mark: str, kept: set[str]) -> None:
        self._calls: list[Any] = [(_replaced_remove, (mark, kept))]

    def __reduce__(self) -> Any:
        return self._calls.pop() if self._calls else (type(None), ())


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class Writer(Stager, filesystem.FileSystemWriter):
    """Writes several files for each rank, side by side, and is its own `Stager`.

    A checkpoint that is already in `path` stays whole until the new one is. As with PyTorch's
    writer, the files are flushed to storage, unless `durable` is false.
    """

    def __init__(self, path: str | os.PathLike[str], *, durable: bool = True) -> None:
        DCP.require()
        filesystem.FileSystemWriter.__init__(self, path, sync_files=durable)
        self.fs = _Committing()
        self._marks: dict[int, Path] = {}  # of the save that each thread is coordinating

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        staged = super().stage(state_dict)
        # Any other caller may keep the copies, so only those of async_save may be emptied.
        if sys._getframe(1).f_globals is vars(state_dict_saver):
            _leaves_map(staged, _copy_mark)
        return staged

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("without collectives, ranks cannot replace a checkpoint in one step")
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        folder_make(Path(self.path), self.sync_files)
        return plan

    def _data_files(self) -> dict[Path, str | None]:
        """Maps each data file to the random token in its name, or to None if PyTorch wrote it."""
        matches = ((path, _DATA_FILE.fullmatch(path.name)) for path in Path(self.path).iterdir())
        return {path: match["token"] for path, match in matches if match}

    def _folder_lock(self) -> PathLock:
        return PathLock(Path(self.path, _METADATA))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Removes the files of unfinished saves, and creates an empty file to mark this one.

        If an earlier save is still running, its mark is removed too, and its `finish` then fails.
        """
        with self._folder_lock():
            # The metadata is a pickle, so it is searched for the names of its files, not loaded.
            metadata = b""
            with contextlib.suppress(FileNotFoundError):
                metadata = Path(self.path, _METADATA).read_bytes()
            named = set(re.findall(r"_([0-9a-f]{16})_", metadata.decode("latin-1")))
            strays = [p for p, token in self._data_files().items() if token and token not in named]
            if strays and self.sync_files:  # a killed save may not have flushed that metadata
                folder_sync(Path(self.path))
            files_remove(strays)
            mark = Path(self.path, f"__0_{secrets.token_hex(8)}_begun")
            mark.touch()
        self._marks[threading.get_ident()] = mark
        return super().prepare_global_plan(plans)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        _found.files = list(self._data_files())
        mine = plan.storage_data.prefix
        old = (path for path in _found.files if path.name.startswith(mine))
        access = access_shared(path for path in old if path.suffix == ".distcp")
        # Each rank picks a token here. One in the plan might repeat, since planners cache plans.
        prefix = f"{mine}{secrets.token_hex(8)}_"
        groups = files_divide(plan.items, list(map(_item_size, plan.items)))
        files: list[tuple[str, int, list[WriteItem]]] = []
        try:
            with contextlib.ExitStack() as stack:
                for number, items in enumerate(filter(None, groups)):
                    name = f"{prefix}{number}.distcp"
                    files.append((name, fd := file_create(Path(self.path, name), access), items))
                    stack.callback(os.close, fd)
                results = _items_write(files, planner)
                for _, fd, _ in files:
                    file_settle(fd, access, self.sync_files)
            if self.sync_files:
                folder_sync(Path(self.path))
        except BaseException:
            files_remove(Path(self.path, name) for name, _, _ in files)
            raise
        finally:
            _leaves_map(getattr(planner, "state_dict", {}), _copy_release)
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        vars(metadata).pop(_NEWS, None)  # a planner that caches plans uses the metadata again
        with self._folder_lock():
            if not (mark := self._marks.pop(threading.get_ident())).exists():
                raise RuntimeError(f"a later save to {self.path} began before this one ended")
            files_remove([Path(self.path, f"{_METADATA}.tmp")])  # it may be another user's
            super().finish(metadata, results)
            if self.sync_files:
                folder_sync(Path(self.path))
            kept = {result.storage_data.relative_path for rank in results for result in rank}
            files_remove(path for path in self._data_files() if path.name not in kept)
        if len(results) > 1:
            vars(metadata)[_NEWS] = _Committed(mark.name, kept)


class Reader(filesystem.FileSystemReader):
    """Reads only each rank's share, straight into its tensors. `direct` is as for `load_file`."""

    def __init__(self, path: str | os.PathLike[str], *, direct: bool | None = None) -> None:
        super().__init__(path)
        self._direct = direct

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        self._items = metadata.state_dict_metadata

    def _locate(self, item: ReadItem, file: OpenFile) -> Stored | None:
        """Finds an item's bytes in the file. Returns None if PyTorch's reader must load it.

        That is so unless it is a contiguous tensor, in the archive that this PyTorch would write.
        """
        index, place = item.storage_index, self.storage_data[item.storage_index]
        whole = self._items[index.fqn]
        if not isinstance(whole, TensorStorageMetadata) or place.transform_descriptors:
            return None
        shapes = [torch.Size(c.sizes) for c in whole.chunks if c.offsets == index.offset]
        if len(shapes) != 1 or not shapes[0].numel():
            return None
        head, _ = _archive_ends(shapes[0], whole.properties.dtype)
        if os.pread(file.fd, len(head), place.offset) != head:
            return None
        view = tensor_make(shapes[0], whole.properties.dtype, "meta")
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            view = view.narrow(dim, start, length)
        return Stored(file, place.offset + len(head), view)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[str, list[ReadItem]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        size = sum(Path(self.path, name).stat().st_size for name in by_file)
        flags, others = read_flags(self._direct, size), []
        # A custom planner may give every item the same buffer, so read its items one by one.
        methods = "resolve_tensor", "lookup_tensor", "transform_tensor"
        together = _inherits(planner, DefaultLoadPlanner, *methods)
        for name, items in by_file.items():
            file, found = OpenFile(Path(self.path, name)), []
            for item in items:
                if stored := self._locate(item, file):
                    found.append((item, stored))
                else:
                    others.append(item)
            for group in [found] if together else [[one] for one in found]:
                _items_read(group, planner, flags)
        return super().read_data(dataclasses.replace(plan, items=others), planner)


def _items_read(found: list[tuple[ReadItem, Stored]], planner: LoadPlanner, flags: int) -> None:
    pairs = [(planner.resolve_tensor(item).detach(), stored) for item, stored in found]
    for (item, stored), (tensor, _) in zip(found, pairs, strict=True):
        if tensor.shape != stored.view.shape:
            raise ValueError(
                f"{item.storage_index.fqn!r} has shape {list(stored.view.shape)} in the "
                f"checkpoint, not {list(tensor.shape)}"
            )
    tensors = [tensor for tensor, _ in pairs]
    torch.autograd.graph.increment_version(tensors)
    singly = overlapping(tensors)
    tensors_fill((pair for number, pair in enumerate(pairs) if number not in singly), flags)
    for number in sorted(singly):
        tensors_fill([pairs[number]], flags)
    for (item, _), (tensor, _) in zip(found, pairs, strict=True):
        planner.commit_tensor(item, tensor)
