# SPDX-License-Identifier: MIT
"""`python -m pinned` is the `pinned` command."""

from _pinned_command import main

if __name__ == "__main__":
    main()
