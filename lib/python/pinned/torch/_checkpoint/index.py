# SPDX-License-Identifier: MIT
"""Finds a folder's checkpoint, and reads and writes the index of a sharded one."""

import errno
import json
import os
import re
import stat
from pathlib import Path, PurePath

from ... import _files

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"

_INDEX_LIMIT = 100_000_000
_SHARD = re.compile(r".*-\d{5}-of-\d{5}\.safetensors")


def checkpoint_find(folder: Path) -> Path:
    """The file or index that stands for a folder. As in transformers, a single file comes first."""
    for name in (SINGLE, INDEX):
        if (folder / name).exists():
            return folder / name
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = [
        name
        for name in names
        if name.endswith((INDEX_SUFFIX, ".safetensors")) and not _SHARD.fullmatch(name)
    ]
    if len(found) == 1:
        return folder / found[0]
    reason = f"name one of {', '.join(found)}" if found else f"it has no {SINGLE} or {INDEX}"
    raise IsADirectoryError(errno.EISDIR, f"Cannot load this folder: {reason}", str(folder))


def _weight_map_parse(text: bytes) -> dict[str, str]:
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the index is not valid JSON: {error}") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or any(type(v) is not str for v in weight_map.values()):
        raise ValueError('the index has no "weight_map" from tensors to file names')
    for name in set(weight_map.values()):
        path = PurePath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
            raise ValueError(f"the index names {name!r}, which is no file in its folder")
    return weight_map


def index_read(path: Path) -> dict[str, str]:
    """The file that holds each tensor, relative to the index's folder."""
    with _files.descriptor(path, os.O_RDONLY) as fd:
        status = os.fstat(fd)
        try:
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is not a regular file")
            if status.st_size > _INDEX_LIMIT:
                raise ValueError(
                    f"the index is too large ({status.st_size} bytes; the limit is {_INDEX_LIMIT})"
                )
            return _weight_map_parse(os.pread(fd, status.st_size, 0))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def index_make(weight_map: dict[str, str], total_size: int) -> bytes:
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
