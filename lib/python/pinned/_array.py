# SPDX-License-Identifier: MIT
"""NumPy arrays in pinned memory."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._pool import Pool, host_pool

Shape = SupportsIndex | Iterable[SupportsIndex]


def layout_check(shape: Shape, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any]]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative dimension")
    kind = np.dtype(dtype)
    if kind.hasobject:
        raise ValueError(f"dtype {kind} holds Python objects, which cannot be pinned")
    # NumPy widens a string type that has no length, such as "U", when it makes an array.
    return sizes, kind if kind.itemsize else np.empty(0, kind).dtype


def empty(
    shape: Shape,
    dtype: DTypeLike = float,
    order: Literal["C", "F"] = "C",
    *,
    pool: Pool | None = None,
) -> NDArray[Any]:
    """Like `numpy.empty`, in pinned memory that lives as long as any view of the array."""
    sizes, kind = layout_check(shape, dtype)
    pool = host_pool(pool)
    size = math.prod(sizes) * kind.itemsize
    if not size:
        return np.empty(sizes, kind, order)
    return np.ndarray(sizes, kind, np.asarray(pool.alloc(size)), order=order)
