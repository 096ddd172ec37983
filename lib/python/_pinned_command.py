# SPDX-License-Identifier: MIT
"""Starts the `pinned` command that the wheel carries.

This lies outside the package so that `pinned run` does not wait for NumPy to be imported.
"""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    folder = os.path.dirname(os.path.realpath(__file__))
    os.execv(f"{folder}/pinned/_native/bin/pinned", ["pinned", *sys.argv[1:]])
