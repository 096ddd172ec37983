# SPDX-License-Identifier: MIT
"""What each tensor of a cached safetensors file costs to load, by its size."""

import functools
from pathlib import Path
from typing import Any

import pinned.torch
import torch
from job import KIB, MIB, RUN, STOCK, Job, Metric, Samples, Turns, Variant, check, sized

from . import file_flush, seconds_of
from .llama import Tensors

SIZES = {
    "256 B": 256,
    "16 KiB": 16 * KIB,
    "256 KiB": 256 * KIB,
    "1 MiB": MIB,
    "8 MiB": 8 * MIB,
    "16 MiB": 16 * MIB,
}
COUNTS = {size: max(min(sized(256 * MIB, MIB) // size, 2000), 1) for size in SIZES.values()}
CALLS = ("load_file", "get_tensor")


def path_of(size: int) -> Path:
    return RUN.folder / f"tensors-{size}.safetensors"


def tensors_make(size: int) -> Tensors:
    """On the GPU: variants set up at the same time, and each would keep every core busy."""
    values = torch.arange(COUNTS[size] * size // 4, dtype=torch.int32, device=RUN.device)
    parts = values.view(COUNTS[size], 4, -1)
    return {f"layers.{number}.weight": part.clone() for number, part in enumerate(parts)}


def files_write() -> None:
    for size in SIZES.values():
        pinned.torch.save_file(tensors_make(size), path_of(size))
        file_flush(path_of(size))


def tensor_sizes(variant: Variant) -> Turns:
    """PyTorch's cache keeps the device memory from the first loads, which are not timed."""
    import safetensors.torch

    module: Any = pinned.torch if variant.ours else safetensors.torch

    def load(call: str, size: int) -> Tensors:
        if call == "load_file":
            return dict(module.load_file(path_of(size), RUN.device))
        with module.safe_open(path_of(size), "pt", RUN.device) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def timed(call: str) -> Samples:
        return {
            f"{call} {text}": seconds_of(functools.partial(load, call, size))
            for text, size in SIZES.items()
        }

    for size in SIZES.values():
        wanted = tensors_make(size)
        for loaded in (load(call, size) for call in CALLS):
            check(all(loaded[name].equal(t) for name, t in wanted.items()), "wrong values")
    yield {}
    for call in CALLS * sized(7, 1):
        yield timed(call)


JOBS = [
    Job(
        tensor_sizes,
        [Variant("own", "libpinned, its own calls"), STOCK],
        {
            f"{call} {text}": Metric(f"{call} of {COUNTS[size]} tensors of {text} to the GPU")
            for call in CALLS
            for text, size in SIZES.items()
        },
        ["safetensors.torch"],
        files_write,
    )
]
