# SPDX-License-Identifier: MIT
"""Decides which errors send a call to the stock function whose place we have taken."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

# We call these, and none of them installs a signal handler that raises an Exception.
_OUR_CODE = {"pinned", "safetensors", *sys.stdlib_module_names}


@contextlib.contextmanager
def stock_on_error() -> Iterator[None]:
    """Drops an error of ours. Stock then does without us, or meets it too and raises its own.

    An error that came from or through other code, such as the program's signal handler, goes on.
    """
    try:
        yield
    except Exception as error:
        *callers, source = (
            frame.f_globals.get("__name__", "").partition(".")[0]
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        if source not in _OUR_CODE or {*callers} - _OUR_CODE - {"torch"}:
            raise
        # In Python 3.12, the error's frames would keep it, and so the call's tensors.
        error.__traceback__ = error.__context__ = error.__cause__ = None
