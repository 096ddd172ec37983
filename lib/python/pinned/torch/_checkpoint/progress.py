# SPDX-License-Identifier: MIT
"""The progress bar, which is tqdm's."""

import contextlib
from collections.abc import Iterator

from ..._transfers import Progress


@contextlib.contextmanager
def progress_bar(wanted: bool, title: str, total: int) -> Iterator[Progress | None]:
    if not wanted:
        yield None
        return
    from tqdm.auto import tqdm  # type: ignore[import-untyped,unused-ignore]

    with tqdm(desc=title, total=total, unit="B", unit_scale=True) as bar:
        yield bar.update
