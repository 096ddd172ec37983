# SPDX-License-Identifier: MIT
"""In a worker: makes `default_collate` and `torch.stack` put large results straight in a slot.

`torch.stack` is replaced while the collate function runs. A TorchFunctionMode would be tidier, but
it slows every call, and modules such as TransformerEncoder compute differently under one.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from ._borrowing import Borrower
from ._empty import tensor_make
from ._stacking import LARGE_STACK_BYTES, stack_bytes, stack_into, stock_stack, stock_tensor_collate

# A stack in a slot is not freed until its batch is, so only this many per batch go there.
_STACKS_PER_BATCH = 32


def _ordinary_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return tensor_make(shape, dtype, "cpu")


class _Stack:
    """Stands in for `torch.stack`, which it calls whenever `attempt` returns None."""

    def __init__(self, attempt: Callable[..., Any]) -> None:
        self._attempt = attempt
        functools.update_wrapper(self, stock_stack)
        # TorchScript, which later versions lack, knows PyTorch's functions by their identity.
        with contextlib.suppress(AttributeError):
            torch.jit._builtins._register_builtin(self, "aten::stack")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock_stack(*args, **kwargs)
        out = self._attempt(*args, **kwargs)
        if out is not None:
            return out
        # A subclass may recognise the call by `func is torch.stack`.
        current, torch.stack = torch.stack, stock_stack
        try:
            return stock_stack(*args, **kwargs)
        finally:
            torch.stack = current

    # A module that the collate function imports may use `torch.stack` as a key.
    def __eq__(self, other: object) -> bool:
        return other is self or other is stock_stack

    def __hash__(self) -> int:
        return hash(stock_stack)

    def __reduce__(self) -> Any:
        return stock_stack.__reduce__()


class Redirection:
    def __init__(self, borrower: Borrower) -> None:
        self._borrower = borrower
        self._thread: int | None = None  # the one that is collating
        self._watched: list[int] = []
        self._stack: Any = None
        self._resizing_wrapped = False
        if collate.default_collate_fn_map.get(torch.Tensor) is stock_tensor_collate:
            collate.default_collate_fn_map[torch.Tensor] = self._tensor_collate

    @contextlib.contextmanager
    def collating(self, watch_stack: bool) -> Iterator[list[int]]:
        """Gives a list that receives the addresses of `torch.stack`'s results in slots."""
        self._thread, self._watched = threading.get_ident(), []
        if watch_stack and torch.stack is stock_stack:
            torch.stack = self._stack = self._stack or _Stack(self._stack_in_slot)
        try:
            yield self._watched
        finally:
            self._thread = None
            if torch.stack is self._stack:
                torch.stack = stock_stack

    def _tensor_collate(self, samples: Sequence[Any], **options: Any) -> Any:
        out = None
        if self._thread == threading.get_ident() and (size := stack_bytes(samples)):
            # Even a small stack avoids PyTorch's function, which makes a file in /dev/shm for it.
            allocate = self._large_empty if size >= LARGE_STACK_BYTES else _ordinary_empty
            out = stack_into(allocate, samples, convert=True)
        return stock_tensor_collate(samples, **options) if out is None else out

    def _large_empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        out = self._borrower.empty(shape, dtype)
        return _ordinary_empty(shape, dtype) if out is None else out

    def _stack_in_slot(self, *args: Any, **kwargs: Any) -> Any:
        if not self._suits(*args, **kwargs):
            return None
        out = stack_into(self._borrower.empty, args[0], convert=False)
        if out is not None:
            self._watched.append(out.data_ptr())
            self._resizing_wrap()
        return out

    def _suits(self, samples: Any = (), dim: Any = 0, /, **options: Any) -> bool:
        return (
            self._thread == threading.get_ident()
            and type(samples) in (list, tuple)
            and len(samples) > 0
            and dim == 0
            and options in ({}, {"dim": 0})
            and len(self._watched) < _STACKS_PER_BATCH
            and not _calls_are_observed()
            and stack_bytes(samples) >= LARGE_STACK_BYTES
        )

    def _resizing_wrap(self) -> None:
        """Wraps `resize_` and `resize_as_`, so that a tensor leaves its slot before it grows."""
        if self._resizing_wrapped:
            return
        self._resizing_wrapped = True
        for name in ("resize_", "resize_as_"):
            setattr(torch.Tensor, name, self._moving_first(getattr(torch.Tensor, name)))

    def _moving_first(self, stock_resize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock_resize)
        def resize(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                if self._borrower.owns(tensor):
                    wanted = stock_resize(torch.empty(0, device="meta"), *args, **kwargs).numel()
                    _outgrown_move(tensor, wanted)
            return stock_resize(tensor, *args, **kwargs)

        return resize


def _calls_are_observed() -> bool:
    """Whether a transform, a tracer or a mode has to see the real call."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or (hasattr(torch._C, "_get_tracing_state") and torch._C._get_tracing_state())
    )


def _outgrown_move(tensor: torch.Tensor, elements: int) -> None:
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    # Programs resize a tensor to nothing so that `out=` may then grow it, so move that one too.
    if not elements or (offset + elements) * tensor.itemsize > storage.nbytes():
        tensor.set_(storage.clone(), offset, tensor.shape, tensor.stride())  # type: ignore[no-untyped-call,call-overload,unused-ignore]
