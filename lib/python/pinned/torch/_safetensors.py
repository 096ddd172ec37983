# SPDX-License-Identifier: MIT
"""Loads safetensors files with the library's loader."""

import errno
import json
import os
import stat
from typing import Any, NamedTuple

import torch

from .. import _files, _lib
from .._pool import default_pool, unregistered_pool

_PREFIX_BYTES = 8
_HEADER_LIMIT = 100_000_000  # the format's own

_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


class _Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: list[int]
    start: int
    end: int


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} appears twice")
        fields[key] = value
    return fields


def _header_read(fd: int, file_size: int) -> tuple[dict[str, Any], int]:
    """Returns the header and the offset of the data."""
    if file_size < _PREFIX_BYTES:
        raise ValueError(f"the file is truncated: it has only {file_size} bytes")
    size = int.from_bytes(os.pread(fd, _PREFIX_BYTES, 0), "little")
    if size > _HEADER_LIMIT:
        raise ValueError(
            f"the header is too large ({size} bytes; the limit is {_HEADER_LIMIT}), "
            "or this is not a safetensors file"
        )
    if _PREFIX_BYTES + size > file_size:
        raise ValueError(f"the file is truncated: it ends inside its header of {size} bytes")
    try:
        header = json.loads(os.pread(fd, size, _PREFIX_BYTES).decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise ValueError("the header is not a JSON object")
    header.pop("__metadata__", None)
    return header, _PREFIX_BYTES + size


def _naturals(name: str, fields: dict[str, Any], key: str) -> list[int]:
    values = fields.get(key)
    if not isinstance(values, list) or any(type(v) is not int or v < 0 for v in values):
        raise ValueError(f"the {key} of tensor {name!r} must be a list of non-negative integers")
    return values


def _bytes_needed(name: str, shape: list[int], dtype: torch.dtype) -> int:
    size = dtype.itemsize
    for length in shape:
        size *= length or 1
        if size >> 63:
            raise ValueError(f"the shape of tensor {name!r} is too large")
    return 0 if 0 in shape else size


def _entry_parse(name: str, fields: Any) -> _Entry:
    if not isinstance(fields, dict):
        raise ValueError(f"the entry of tensor {name!r} is not a JSON object")
    kind = str(fields.get("dtype"))
    dtype = getattr(torch, _DTYPES.get(kind, ""), None)
    if dtype is None:
        raise ValueError(f"tensor {name!r} has dtype {kind!r}, which this PyTorch cannot hold")
    shape, offsets = _naturals(name, fields, "shape"), _naturals(name, fields, "data_offsets")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"the data_offsets of tensor {name!r} must be a start and a later end")
    if kind == "F4":  # PyTorch counts pairs
        if not shape or shape[-1] % 2:
            raise ValueError(f"the last dimension of F4 tensor {name!r} must be even")
        shape[-1] //= 2
    needed, given = _bytes_needed(name, shape, dtype), offsets[1] - offsets[0]
    if needed != given:
        raise ValueError(f"tensor {name!r} needs {needed} bytes, but its range has {given}")
    return _Entry(name, dtype, shape, *offsets)


def _ranges_check(entries: list[_Entry], data_size: int) -> None:
    """The format has the tensors cover the data exactly."""
    end, previous = 0, ""
    for entry in entries:
        if entry.start < end:
            raise ValueError(f"tensors {previous!r} and {entry.name!r} overlap")
        if entry.end > data_size:
            raise ValueError(
                f"tensor {entry.name!r} overruns the file, which may be truncated: "
                f"it ends at byte {entry.end} of {data_size}"
            )
        if entry.start > end:
            raise ValueError(
                f"no tensor covers the {entry.start - end} bytes before {entry.name!r}"
            )
        end, previous = entry.end, entry.name
    if end < data_size:
        raise ValueError(f"no tensor covers the last {data_size - end} bytes")


def _index_read(fd: int, path: str) -> tuple[list[_Entry], int]:
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    try:
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        header, base = _header_read(fd, status.st_size)
        entries = [_entry_parse(name, fields) for name, fields in header.items()]
        entries.sort(key=lambda entry: (entry.start, entry.end))
        _ranges_check(entries, status.st_size - base)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return entries, base


def load_file(
    filename: str | os.PathLike[str], device: str | int | torch.device = "cpu"
) -> dict[str, torch.Tensor]:
    """Like `safetensors.torch.load_file`. A malformed file raises ValueError.

    The tensors are complete on return, and each has memory of its own.
    """
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if target.type not in ("cpu", "cuda"):
        return {name: tensor.to(target) for name, tensor in load_file(filename).items()}
    with _files.descriptor(filename, os.O_RDONLY) as fd:
        entries, base = _index_read(fd, os.fsdecode(filename))
        tensors = {e.name: torch.empty(e.shape, dtype=e.dtype, device=target) for e in entries}
        if target.type == "cuda":
            # Kernels that are still queued may be using what the allocator has just handed out.
            torch.cuda.current_stream(target).synchronize()
        ranges = [
            _lib.IoRange(fd, base + e.start, e.end - e.start, tensors[e.name].data_ptr())
            for e in entries
            if e.end > e.start
        ]
        if ranges:
            pool = default_pool() if target.type == "cuda" else unregistered_pool()
            _files.transfer(_lib.io_read, pool, ranges)
    return tensors
