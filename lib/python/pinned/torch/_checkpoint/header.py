# SPDX-License-Identifier: MIT
"""Reads and writes the header of a safetensors file."""

import json
import math
import os
import re
import stat
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .descriptors import descriptor_close, descriptor_open

_PREFIX_BYTES = 8
_HEADER_LIMIT = 100_000_000  # the format's own
_METADATA = "__metadata__"

# In the order in which safetensors lays tensors out: widest first, which keeps each aligned.
_DTYPE_NAMES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
    "F4": "float4_e2m1fn_x2",
    "BOOL": "bool",
}
_DTYPES = {k: getattr(torch, name) for k, name in _DTYPE_NAMES.items() if hasattr(torch, name)}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_RANKS = {dtype: rank for rank, dtype in enumerate(_KINDS)}
# A kind's name begins with its width. PyTorch has no dtype for the last two.
BITS = {
    kind: int(re.findall(r"\d+|$", kind)[0] or 8) for kind in (*_DTYPE_NAMES, "F6_E2M3", "F6_E3M2")
}


class Entry(NamedTuple):
    name: str
    kind: str  # the format's name for the dtype
    shape: list[int]  # the format counts F4 values, where PyTorch counts pairs
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def layout(self) -> tuple[list[int], torch.dtype]:
        """The shape and dtype in PyTorch. Raises ValueError if it cannot hold the tensor."""
        if self.kind not in _DTYPES:
            raise ValueError(
                f"tensor {self.name!r} has dtype {self.kind!r}, which this PyTorch cannot hold"
            )
        if self.kind != "F4":
            return self.shape, _DTYPES[self.kind]
        if self.shape[-1] % 2:
            raise ValueError(f"the last dimension of F4 tensor {self.name!r} must be even")
        return [*self.shape[:-1], self.shape[-1] // 2], _DTYPES[self.kind]


class Header(NamedTuple):
    entries: list[Entry]  # in the order of their data
    metadata: dict[str, str] | None
    data_offset: int


class _Repeating(dict[str, Any]):
    """A JSON object with a repeated key, which only the metadata may have."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    return fields if len(fields) == len(pairs) else _Repeating(pairs)


def _unique_check(fields: dict[str, Any]) -> None:
    if isinstance(fields, _Repeating):
        raise ValueError(f"{fields.repeated!r} appears twice")


def _json_read(fd: int, file_size: int) -> tuple[dict[str, Any], int]:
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
        text = os.pread(fd, size, _PREFIX_BYTES).decode()
        header = json.loads(text, object_pairs_hook=_json_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise ValueError("the header is not a JSON object")
    _unique_check(header)
    return header, _PREFIX_BYTES + size


def _naturals(name: str, fields: dict[str, Any], key: str) -> list[int]:
    values = fields.get(key)
    if isinstance(values, list):
        for value in values:
            if type(value) is not int or value < 0:
                break
        else:
            return values
    raise ValueError(f"the {key} of tensor {name!r} must be a list of non-negative integers")


def _bytes_needed(name: str, shape: list[int], kind: str) -> int:
    bits = BITS[kind]
    for length in shape:
        bits *= length or 1
        if bits >> 66:
            raise ValueError(f"the shape of tensor {name!r} is too large")
    if 0 in shape:
        return 0
    if bits % 8:
        raise ValueError(f"the {math.prod(shape)} values of tensor {name!r} end inside a byte")
    return bits // 8


def _entry_parse(name: str, fields: Any) -> Entry:
    if not isinstance(fields, dict):
        raise ValueError(f"the entry of tensor {name!r} is not a JSON object")
    _unique_check(fields)
    kind = str(fields.get("dtype"))
    if kind not in BITS:
        raise ValueError(f"tensor {name!r} has the unknown dtype {kind!r}")
    shape, offsets = _naturals(name, fields, "shape"), _naturals(name, fields, "data_offsets")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"the data_offsets of tensor {name!r} must be a start and a later end")
    needed, given = _bytes_needed(name, shape, kind), offsets[1] - offsets[0]
    if needed != given:
        raise ValueError(f"tensor {name!r} needs {needed} bytes, but its range has {given}")
    return Entry(name, kind, shape, *offsets)


def _ranges_check(entries: list[Entry], data_size: int) -> None:
    """The format requires the tensors to cover the data with no gap or overlap."""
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


def header_size(path: str) -> int:
    fd = descriptor_open(path)
    try:
        return int.from_bytes(os.pread(fd, _PREFIX_BYTES, 0), "little")
    finally:
        descriptor_close(fd)


def header_read(fd: int, path: str) -> Header:
    """A malformed file raises ValueError."""
    status = os.fstat(fd)
    try:
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        fields, data_offset = _json_read(fd, status.st_size)
        metadata = fields.pop(_METADATA, None)
        entries = [_entry_parse(name, entry) for name, entry in fields.items()]
        entries.sort(key=lambda entry: (entry.start, entry.end))
        _ranges_check(entries, status.st_size - data_offset)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return Header(entries, dict(metadata) if isinstance(metadata, dict) else None, data_offset)


def _entries_lay_out(tensors: Mapping[str, torch.Tensor]) -> list[Entry]:
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"{name!r} cannot be the name of a tensor")
        if tensor.dtype not in _KINDS:
            raise ValueError(f"tensor {name!r} is {tensor.dtype}, which safetensors cannot hold")
        if _KINDS[tensor.dtype] == "F4" and not tensor.dim():
            raise ValueError(f"F4 tensor {name!r} needs at least one dimension")
    entries, start = [], 0
    for name in sorted(tensors, key=lambda name: (_RANKS[tensors[name].dtype], name)):
        tensor = tensors[name]
        kind, shape = _KINDS[tensor.dtype], list(tensor.shape)
        if kind == "F4":
            shape[-1] *= 2
        entries.append(Entry(name, kind, shape, start, start + tensor.nbytes))
        start += tensor.nbytes
    return entries


def header_make(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None
) -> tuple[bytes, list[Entry]]:
    """The bytes that come before the data, and where each tensor lies after them."""
    fields: dict[str, Any] = {} if metadata is None else {_METADATA: dict(metadata)}
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map strings to strings, not {key!r} to {value!r}")
    entries = _entries_lay_out(tensors)
    for e in entries:
        offsets = [e.start, e.end]
        fields[e.name] = {"dtype": e.kind, "shape": e.shape, "data_offsets": offsets}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _HEADER_LIMIT:
        raise ValueError(f"the header would have {len(text)} bytes; the limit is {_HEADER_LIMIT}")
    return len(text).to_bytes(_PREFIX_BYTES, "little") + text, entries
