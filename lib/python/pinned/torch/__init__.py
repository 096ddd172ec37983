# SPDX-License-Identifier: MIT
"""PyTorch on libpinned: its allocators, a DataLoader and a safetensors loader."""

from ._install import install
from ._loader import DataLoader
from ._safetensors import load_file

__all__ = ["DataLoader", "install", "load_file"]
