# SPDX-License-Identifier: MIT
"""The calls that save a safetensors file, or a folder of shards in the background."""

import collections
import itertools
import os
import queue
import threading
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

import torch

from ... import _lib
from ..._pool import default_pool
from .draft import FileDraft, FolderDraft, shard_names
from .header import header_make
from .index import index_make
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


def save_file(
    tensors: Tensors,
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    durable: bool = False,
    progress: bool = False,
) -> None:
    """Like `safetensors.torch.save_file`, for any layout, after the current stream's work.

    A failure leaves an earlier file as it was. With `durable`, the new one survives a power cut.
    """
    _tensors_check(tensors)
    parts = _file_parts(tensors, metadata)
    with (
        progress_bar(progress, "Saving", parts_size(parts)) as advance,
        FileDraft(Path(os.fsdecode(filename)), durable) as draft,
    ):
        os.ftruncate(draft.fd, parts_size(parts))  # lets the loader get the pages in parallel
        streams_wait(tensors.values())
        files_write([(draft.fd, parts)], advance)
        draft.commit()


def _staging_room() -> int:
    """What the pool can give, leaving a quarter of free memory to the page cache and the job."""
    pool = default_pool()
    stats = pool.stats()
    idle = stats.reserved_bytes - stats.allocated_bytes - stats.pending_bytes
    return max(idle + pool.memory()[0] * 3 // 4, POOL_GRAIN)


def _rounds(shards: list[list[Part]], limit: int) -> Iterator[Round]:
    """Each round takes from every shard, so that they are still written side by side."""
    if sum(staged_size(part.tensor) for parts in shards for part in parts) <= limit:
        yield shards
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


class _Save:
    """The caller stages round after round, and a thread writes each and then commits."""

    def __init__(self, draft: FolderDraft, index: bytes, size: int, progress: bool) -> None:
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()
        self._rounds: queue.SimpleQueue[Round | BaseException | None] = queue.SimpleQueue()
        self._unwritten = iter(self._rounds.get, None)
        self._failed = False
        self._written = threading.Semaphore(0)
        # Not a daemon, so the interpreter waits for it at exit.
        self.thread = threading.Thread(
            target=self._run, args=(draft, index, size, progress), name="pinned-save", daemon=False
        )

    def feed(self, shards: list[list[Part]], limit: int) -> None:
        try:
            self.thread.start()
            for number, parts in enumerate(_rounds(shards, limit)):
                if number:
                    self._written.acquire()
                    if self._failed:
                        break
                self._rounds.put(_round_stage(parts))
        except BaseException as error:
            self._rounds.put(RuntimeError(f"the save was abandoned: {error!r}"))
            raise
        finally:
            self._rounds.put(None)

    def write_now(self, shards: list[list[Part]]) -> None:
        """Does the thread's work in the caller's, straight from the tensors."""
        streams_wait([part.tensor for parts in shards for part in parts])
        self._rounds.put(shards)
        self._rounds.put(None)
        self.thread.run()

    def _write(self, draft: FolderDraft, index: bytes, size: int, progress: bool) -> None:
        with progress_bar(progress, "Saving", size) as advance, draft:
            for parts in self._unwritten:
                if isinstance(parts, BaseException):
                    raise parts
                files_write(list(zip(draft.fds, parts, strict=True)), advance)
                del parts  # gives the staging back
                self._written.release()
            draft.commit(index)

    def _run(self, draft: FolderDraft, index: bytes, size: int, progress: bool) -> None:
        try:
            self._write(draft, index, size, progress)
        except BaseException as error:
            self._failed = True
            self._written.release()
            # Whoever keeps the error must not keep the staging with it.
            collections.deque(self._unwritten, maxlen=0)
            traceback.clear_frames(error.__traceback__)
            self.future.set_exception(error)
        else:
            self.future.set_result(None)


class _Turns:
    """One save at a time, which bounds the staging and keeps checkpoints in order."""

    def __init__(self) -> None:
        self.renew()
        os.register_at_fork(after_in_child=self.renew)

    def renew(self) -> None:
        self.lock = threading.Lock()
        self.last: Future[None] | None = None


_turns = _Turns()


def save_async(
    tensors: Tensors,
    folder: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    durable: bool = False,
    staging_max: int | None = None,
    progress: bool = False,
) -> Future[None]:
    """Copies the tensors to the host and returns. They may then change while shards are written.

    The future ends when `folder` holds the new checkpoint, in the layout that transformers reads,
    or with the error that left it the old one. The call first waits for the save before it. With
    more than `staging_max` bytes to save, it also waits until the rest fits in that.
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
    draft = FolderDraft(Path(os.fsdecode(folder)).absolute(), files, durable)
    save = _Save(draft, index, sum(map(parts_size, shards)), progress)
    with _turns.lock:
        if _turns.last:
            _turns.last.exception()
        if not threading.main_thread().is_alive():  # exit may be past waiting for threads
            save.write_now(shards)
            return save.future
        if any(tensor.is_cuda for tensor in tensors.values()):
            limit = min(limit, _staging_room())
        try:
            save.feed(shards, stageable(limit))
        finally:
            _turns.last = save.future if save.thread.ident else None
    return save.future
