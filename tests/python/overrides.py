# SPDX-License-Identifier: MIT
"""Ways in which a framework changes what `torch.empty` returns."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

stock_empty = torch.empty


def widened(*args, **kwargs):
    """DeepSpeed's zero.Init likewise converts every float tensor, whatever dtype was asked for."""
    tensor = stock_empty(*args, **kwargs)
    return tensor.double() if tensor.is_floating_point() else tensor


class Carving(TorchFunctionMode):
    """Makes each tensor from the end of a larger one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is not stock_empty:
            return result
        return result.new_empty(result.numel() + 2)[2:].view(result.shape)


class Halving(TorchFunctionMode):
    """Converts the result of every call, and so of a slice too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) != torch.float32:
            return result
        # The fake GPU runs no kernels.
        return result.cpu().half().cuda() if result.is_cuda else result.half()


def replaced():
    return mock.patch("torch.empty", widened)


each_override = pytest.mark.parametrize("override", [replaced, Carving])
