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

    An error from other code, such as the program's signal handler, goes on.
    """
    try:
        yield
    except Exception as error:
        module = list(traceback.walk_tb(error.__traceback__))[-1][0].f_globals.get("__name__", "")
        if module.partition(".")[0] not in _OUR_CODE:
            raise
        # A save's future holds its error, whose frames hold that future and the tensors.
        error.__traceback__ = error.__context__ = error.__cause__ = None
