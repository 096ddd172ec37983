# SPDX-License-Identifier: MIT
"""The calls that save a safetensors file, or a folder of shards in the background."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

import torch

from ... import _lib
from ..._pool import default_pool
from ..._transfers import Progress
from .._uncompiled import uncompiled
from .access import Access, access_shared
from .background import Save, turns
from .draft import FileDraft, replaceable_check
from .folder import FolderDraft, shard_names
from .header import header_make
from .index import index_make
from .outcome import Outcome
from .progress import progress_bar
from .tensors import streams_wait, tensor_check
from .writing import (
    POOL_GRAIN,
    Part,
    bytes_part,
    files_divide,
    files_write,
    parts_cut,
    parts_size,
    stageable,
    staged_size,
    tensors_stage,
)

Tensors = Mapping[str, torch.Tensor]
Round = list[list[Part]]  # what is staged at once, for each shard


def _tensors_check(tensors: Tensors) -> None:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of tensors, not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        tensor_check(name, tensor)


def _file_parts(tensors: Tensors, metadata: Mapping[str, str] | None) -> list[Part]:
    header, entries = header_make(tensors, metadata)
    data = (Part(len(header) + e.start, tensors[e.name].detach()) for e in entries)
    return [bytes_part(0, header), *data]


@contextlib.contextmanager
def _watched(save: Save, progress: bool, size: int) -> Iterator[Progress]:
    """What writes report to, which also ends them if the save is abandoned."""
    with progress_bar(progress, "Saving", size) as advance:

        def report(done: int) -> None:
            save.check()
            if advance:
                advance(done)

        yield report


def file_save(
    tensors: Tensors,
    path: Path,
    metadata: Mapping[str, str] | None,
    access: Access | None,
    durable: bool | None = None,
    progress: bool = False,
) -> None:
    _tensors_check(tensors)
    parts = _file_parts(tensors, metadata)
    replaceable_check(path)
    save = Save()
    draft = FileDraft(path.absolute(), access, save.check)

    def work() -> None:
        with _watched(save, progress, parts_size(parts)) as report, draft:
            os.ftruncate(draft.fd, parts_size(parts))  # lets the loader get the pages in parallel
            streams_wait(tensors.values())
            files_write([(draft.fd, parts)], report)
            draft.commit(durable)

    save.run(work, tensors.values(), Future()).result()


@uncompiled
def save_file(
    tensors: Tensors,
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    durable: bool | None = None,
    progress: bool = False,
) -> None:
    """Like `safetensors.torch.save_file`, for any layout, after the current stream's work.

    A failure leaves an earlier file as it was. With `durable`, which is the default if there is an
    earlier file, the new one is flushed first, so that a power cut leaves one of them whole.
    """
    path = Path(os.fsdecode(filename))
    file_save(tensors, path, metadata, access_shared([path]), durable, progress)


def _staging_room() -> int:
    """What the pool can give, leaving a quarter of free memory to the page cache and the job."""
    pool = default_pool()
    stats = pool.stats()
    idle = stats.reserved_bytes - stats.allocated_bytes - stats.pending_bytes
    return max(idle + pool.memory()[0] * 3 // 4, POOL_GRAIN)


def _rounds(shards: list[list[Part]], limit: int) -> Iterator[Round]:
    """Each round takes from every shard, so that they are still written side by side."""
    if sum(staged_size(part.tensor) for parts in shards for part in parts) <= limit:
        yield list(shards)
        return
    cut = [parts_cut(parts, limit // len(shards)) for parts in shards]
    taken: Round = [[] for _ in shards]
    size = 0
    for row in itertools.zip_longest(*cut):
        for shard, part in enumerate(row):
            if part is None:
                continue
            if size + staged_size(part.tensor) > limit:
                yield taken
                taken, size = [[] for _ in shards], 0
            taken[shard].append(part)
            size += staged_size(part.tensor)
    yield taken


def _round_stage(parts: Round) -> Round:
    copies = iter(tensors_stage([part.tensor for shard in parts for part in shard]))
    return [[Part(part.offset, next(copies)) for part in shard] for shard in parts]


def _shards_write(
    save: Save, draft: FolderDraft, index: bytes, rounds: list[Round], report: Progress
) -> None:
    """Stages and writes round after round. Each is taken out of `rounds`, to let go of it."""
    with contextlib.ExitStack() as stack:
        while rounds:
            staged = _round_stage(rounds.pop(0))
            save.check()
            if not rounds:
                save.release()
            if not draft.fds:  # only now, as it may wait for another process
                stack.enter_context(draft)
            files_write(list(zip(draft.fds, staged, strict=True)), report)
            del staged  # gives the staging back
        draft.commit(index)


@uncompiled
def save_async(
    tensors: Tensors,
    folder: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    durable: bool = True,
    overwrite: bool = False,
    staging_max: int | None = None,
    progress: bool = False,
) -> Future[None]:
    """Copies the tensors to the host and returns. They may then change while shards are written.

    The future ends when `folder` holds the new checkpoint, in the layout that transformers reads,
    or with the error that left it the old one. The call first waits for the save before it. With
    more than `staging_max` bytes to save, it also waits until the rest fits in that.

    Without `overwrite`, it raises ValueError if the old checkpoint has tensors that these lack. A
    failure is logged, and unless the program asks the future for it, the exit status is not 0.
    """
    _tensors_check(tensors)
    if not tensors:
        raise ValueError("there are no tensors to save")
    limit = _lib.unsigned(1 << 63 if staging_max is None else staging_max, "staging_max")
    if limit < POOL_GRAIN:
        raise ValueError(f"staging_max must be at least {POOL_GRAIN} bytes, not {limit}")
    metadata = {"format": "pt", **(metadata or {})}
    groups = files_divide(list(tensors), [tensor.nbytes for tensor in tensors.values()])
    shards = [_file_parts({name: tensors[name] for name in group}, metadata) for group in groups]
    files = shard_names(len(groups))
    weight_map = {name: file for file, group in zip(files, groups, strict=True) for name in group}
    index = index_make(weight_map, sum(tensor.nbytes for tensor in tensors.values()))
    path = Path(os.fsdecode(folder)).absolute()
    save = Save()
    draft = FolderDraft(path, files, None if overwrite else set(tensors), durable, save.check)
    on_gpu = any(tensor.is_cuda for tensor in tensors.values())
    size = sum(map(parts_size, shards))

    def work() -> None:
        try:
            draft.loss_check()  # in this save's turn, as the one before it may change the folder
        except ValueError as error:
            return save.refuse(error)
        rounds = list(_rounds(shards, stageable(min(limit, _staging_room()) if on_gpu else limit)))
        shards.clear()  # the caller may want its tensors' memory back before the writing ends
        with _watched(save, progress, size) as report:
            _shards_write(save, draft, index, rounds, report)

    return save.run(lambda: turns.run(save, work), tensors.values(), Outcome(path))
