# SPDX-License-Identifier: MIT
"""The one call that turns each part of the integration on."""

from ._allocators import allocators_install
from ._archive import serialization_take_over
from ._checkpoint.takeover import safetensors_take_over
from ._loader import every_loader_take_over


def install(
    *, device: bool = False, loader: bool = False, checkpoints: bool = False, strict: bool = False
) -> None:
    """Gives libpinned PyTorch's large copies and pinned memory, and with `device` its CUDA memory.

    The first use on a machine compiles a small C++ shim. If that cannot be done, or the shim does
    not work with this PyTorch, it warns once and PyTorch keeps its own allocators and copies.
    `strict` raises where PyTorch would keep an allocator; any other part that is left out only
    warns. Repeating the call does nothing, and there is no way back.
    `device=True` must come before PyTorch initialises CUDA.

    With `loader`, every DataLoader in the process behaves as `pinned.torch.DataLoader` does.
    With `checkpoints`, `torch.save`, `torch.load` and safetensors go through the library's loader.
    """
    if loader:
        every_loader_take_over()
    if checkpoints:
        safetensors_take_over()
        serialization_take_over()
    # Last, so that the rest is on even where a warning is an error.
    allocators_install(device, strict)
