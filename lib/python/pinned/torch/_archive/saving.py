# SPDX-License-Identifier: MIT
"""Stands in for the zip writer of `torch.save`, and writes the storages with the loader."""

import contextlib
import ctypes
import functools
import io
import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from ... import _lib
from ..._pool import Pool
from ..._transfers import RANGE, Checksums, Transfers
from .._checkpoint.tensors import pool_for, streams_wait
from .._empty import tensor_make
from .._fallback import stock_on_error
from .._private import ARCHIVE
from .._uncompiled import uncompiled
from . import layout, places, stock
from .places import Place

Storages = Mapping[str, torch.UntypedStorage]  # by the names of their records

_ID = ".data/serialization_id"


def _folder_name(file: object) -> str:
    """The folder in the archive that holds the records, as PyTorch names it."""
    if not (isinstance(file, str) and file.isascii()):
        return "archive"
    stem, dot, suffix = re.split(r"[/\\]", file)[-1].rpartition(".")
    if dot and not stem:
        raise ValueError("the file has no name")
    return stem or suffix


def _closing_records(names: Sequence[str]) -> dict[str, bytes]:
    """What PyTorch's writer adds after these records. Half of the id is a hash of their names."""
    buffer = io.BytesIO()
    with ARCHIVE.writer_open(buffer) as writer:
        for name in names:
            writer.write_record(name, b"", 0)
    place = places.source_find(buffer, 0)
    added = list(layout.directory_read(place.read, place.size).items())[len(names) :]
    return {
        name.decode().partition("/")[2]: place.read(layout.data_find(place.read, header), size)
        for name, (size, header) in added
    }


def _ranges_write(
    pool: Pool,
    place: Place,
    parts: Sequence[tuple[int, int, int]],
    crc32: Checksums | None = None,
) -> None:
    """Writes each part, which is an offset in the archive, a size and an address."""
    ranges = np.array([(place.fd, place.start + at, size, data) for at, size, data in parts], RANGE)
    with Transfers() as transfers:
        transfers.start(_lib.io_write, pool, ranges, crc32=crc32)
        transfers.wait()


def _bytes_write(pool: Pool, place: Place, parts: Sequence[tuple[int, bytes]]) -> None:
    _ranges_write(pool, place, [(at, len(data), places.address_of(data)) for at, data in parts])


def _file_grow(place: Place, storages: Storages) -> None:
    """Gives the file its size, which lets the loader's threads write side by side.

    A storage that maps this very file lost its pages when the file was emptied. Touching it now
    ends the program, as it does with stock. Afterwards, it would be saved as zeros.
    """
    if place.fd != _lib.IO_MEMORY:
        for storage in storages.values():
            if storage.device.type == "cpu" and storage.nbytes():
                ctypes.string_at(storage.data_ptr() + storage.nbytes() - 1, 1)
        os.ftruncate(place.fd, place.start + place.size)


def _archive_write(file: object, opening: Mapping[str, bytes], storages: Storages) -> None:
    """Writes the data, then the headers, and only then the directory, which makes them loadable."""
    small = {**opening, **_closing_records([*opening, *storages])}
    names = [*opening, *storages, *list(small)[len(opening) :]]
    sizes = [len(small[name]) if name in small else storages[name].nbytes() for name in names]
    folder = _folder_name(file)
    records = layout.records_place(
        zip((f"{folder}/{name}".encode() for name in names), sizes, strict=True),
        int(opening[".storage_alignment"]),
    )
    start, directory = layout.directory_make(records, [0] * len(records))
    addresses = [
        places.address_of(small[name]) if name in small else storages[name].data_ptr()
        for name in names
    ]
    summed = torch.serialization.get_crc32_options()
    crc32 = np.zeros(len(records), np.uint32)
    # Stock copies each storage on its device's current stream, after the work that is queued there.
    devices = {storage.device for storage in storages.values()}
    one_on_each = [tensor_make([0], torch.uint8, device) for device in devices]
    streams_wait(one_on_each)
    pool = pool_for(one_on_each)

    with places.destination_open(file, start + len(directory)) as place:
        _file_grow(place, storages)
        parts = [(r.data, r.size, address) for r, address in zip(records, addresses, strict=True)]
        # The last record is the id, which depends on the others' checksums.
        _ranges_write(pool, place, parts[:-1], crc32 if summed else None)
        checksums = crc32.tolist()
        identity = small[_ID][:20] + layout.checksums_digest(records[:-1], checksums)
        checksums[-1] = zlib.crc32(identity) if summed else 0
        frames = [(records[-1].data, identity)]
        for record, checksum in zip(records, checksums, strict=True):
            frames.append((record.header, layout.header_make(record)))
            frames.append((record.end, layout.descriptor_make(record, checksum)))
        _bytes_write(pool, place, frames)
        _bytes_write(pool, place, [layout.directory_make(records, checksums)])


def _stock_write(file: object, opening: Mapping[str, bytes], storages: Storages) -> None:
    with ARCHIVE.writer_open(file) as writer:
        for name, data in opening.items():
            writer.write_record(name, data, len(data))
        for name, storage in storages.items():
            writer.write_record(name, storage.cpu(), storage.nbytes())  # type: ignore[no-untyped-call]


@functools.cache
def _layout_is_stock() -> bool:
    """Whether this PyTorch lays an archive out as we do. A later release might not."""
    ours, theirs = io.BytesIO(), io.BytesIO()
    opening = {"data.pkl": b"pickle", ".storage_alignment": b"%d" % ARCHIVE.storage_alignment()}
    storages = {f"data/{n}": torch.from_numpy(np.ones(n)).untyped_storage() for n in (5, 0, 300)}
    _archive_write(ours, opening, storages)
    _stock_write(theirs, opening, storages)
    return ours.getvalue() == theirs.getvalue()


def _are_ours(storages: Storages) -> bool:
    each = storages.values()
    return places.is_worthwhile(sum(map(torch.UntypedStorage.nbytes, each)), len(each)) and all(
        type(storage) is torch.UntypedStorage
        and storage.device.type in ("cpu", "cuda")
        and (storage.data_ptr() or not storage.nbytes())
        for storage in each
    )


@uncompiled
class Writer:
    """Waits for the pickle, which is the first record, before it decides who writes the archive.

    By then `torch.save` has listed the storages, and would next copy each one to the host. Taking
    them off its list leaves that to us.
    """

    def __init__(self, file: object) -> None:
        self._file = file
        self._opening: dict[str, bytes] = {}
        self._storages: Storages = {}
        self._original: Any = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def _original_open(self) -> Any:
        if self._original is None:
            self._original = self._stack.enter_context(ARCHIVE.writer_open(self._file))
            vars(self)["write_record"] = self._original.write_record  # later ones skip this class
        return self._original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original_open(), name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if not self._storages:
            listed = stock.storages_listed(sys._getframe(1))
            if not _are_ours(listed):
                self._original_open().write_record(name, data, size)
                return
            self._storages = {f"data/{key}": storage for key, storage in listed.items()}
            listed.clear()
        self._opening[name] = data.encode() if isinstance(data, str) else data

    def __exit__(self, *failure: Any) -> None:
        if failure[0] or not self._storages:
            self._original_open()  # a save that fails has replaced the file all the same
            self._stack.__exit__(*failure)
            return
        with stock_on_error():
            if _layout_is_stock():
                return _archive_write(self._file, self._opening, self._storages)
        _stock_write(self._file, self._opening, self._storages)
