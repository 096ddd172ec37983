# SPDX-License-Identifier: MIT
"""Starts the `pinned` command that the wheel carries."""

import os
import signal
import sys

from ._lib import NATIVE


def main() -> None:
    # Python ignores these, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(NATIVE / "bin" / "pinned", ["pinned", *sys.argv[1:]])


if __name__ == "__main__":
    main()
