# SPDX-License-Identifier: MIT
"""A worker's side of the slots: it borrows them and carves each batch's tensors out of them."""

import collections
import math
import os
import socket
import weakref
from typing import Any

import numpy as np
import torch

from .._dlpack import bytes_interface
from .._shared import SharedRegion
from . import _channel
from ._empty import tensor_make

_ALIGNMENT = 256
_BATCHES_REMEMBERED = 8
# A collate function that keeps its results gets ordinary memory once it holds this many slots.
_KEPT_LIMIT = 2


class NoSlotError(Exception):
    """No slot can be had, so the batch has to travel as PyTorch would send it."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Window:
    """Lets NumPy, and through it PyTorch, view foreign memory and keep its owner alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.__array_interface__ = bytes_interface(address, size)
        self.owner = owner


def storage_at(address: int, size: int, owner: object) -> torch.UntypedStorage:
    return torch.from_numpy(np.asarray(_Window(address, size, owner))).untyped_storage()


def tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    """`layout` is the offset, the shape and, unless they are the usual ones, the strides."""
    return tensor_make((0,), dtype, "cpu").set_(storage, *layout)


class Loan:
    """A slot that the main process has lent to this worker. It is filled from its start."""

    def __init__(self, slot: int, region: SharedRegion) -> None:
        self.slot = slot
        self.region = region
        self.used = 0
        self._tokens: weakref.WeakSet[_Token] = weakref.WeakSet()

    def storage(self, address: int, size: int) -> torch.UntypedStorage:
        token = _Token(self.region)
        self._tokens.add(token)
        return storage_at(address, size, token)

    def has_tensors(self) -> bool:
        return bool(self._tokens)


class _Token:
    """Lives as long as one storage in a slot, which tells the loan whether tensors still use it."""

    def __init__(self, region: SharedRegion) -> None:
        self.region = region


class Borrower:
    """Gets the slots for one worker's batches, and gives back those that were not sent."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._unanswered = False
        self._regions: dict[int, SharedRegion] = {}
        self._recent: collections.deque[int] = collections.deque([0], _BATCHES_REMEMBERED)
        self._loans: list[Loan] = []  # of the batch being made
        self._withheld: list[Loan] = []  # taken out of this batch, but still being copied from
        self._aside: list[Loan] = []  # to be given back once no tensor here uses them
        self._unmapped: list[int] = []  # granted, but could not be mapped
        # What `empty` has made for this batch, by address, with its size.
        self.stacks: dict[int, tuple[Loan, int]] = {}
        self.refusal: str | None = None  # why this batch can have no further slot

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """A tensor in a slot, if one can be had."""
        if sum(loan.has_tensors() for loan in self._aside) >= _KEPT_LIMIT:
            return None
        size = math.prod(shape) * dtype.itemsize
        try:
            loan, address = self.carve(size)
        except NoSlotError:
            return None
        self.stacks[address] = loan, size
        return tensor_on(loan.storage(address, size), dtype, 0, shape)

    def owns(self, tensor: torch.Tensor) -> bool:
        if not torch._C._has_storage(tensor) or tensor.untyped_storage().resizable():
            return False
        address = tensor.untyped_storage().data_ptr()
        return any(0 <= address - region.ptr < region.size for region in self._regions.values())

    def carve(self, size: int, then: int = 0) -> tuple[Loan, int]:
        """Finds room for `size` bytes. If that takes a new slot, it asks for `then` bytes more."""
        size = aligned(size)
        loan = next((loan for loan in self._loans if loan.used + size <= loan.region.size), None)
        if loan is None:
            used = sum(loan.used for loan in self._loans)
            expected = max(self._recent) - used
            loan = self._borrow(max(size + then, expected if expected > 0 else used // 8))
            self._loans.append(loan)
        loan.used += size
        return loan, loan.region.ptr + loan.used - size

    def withhold_used(self) -> list[Loan]:
        """Takes out of this batch the slots that tensors in this process still refer to."""
        used = [loan for loan in self._loans if loan.has_tensors()]
        self._loans = [loan for loan in self._loans if loan not in used]
        self._withheld = used
        return used

    def finish(self, sent: set[int]) -> None:
        """Ends a batch. The slots `sent` now belong to the main process."""
        if sent:
            self._recent.append(sum(loan.used for loan in self._loans))
        self._aside += self._withheld + [loan for loan in self._loans if loan.slot not in sent]
        self._loans, self._withheld = [], []
        self.stacks, self.refusal = {}, None

    def _borrow(self, size: int) -> Loan:
        if self.refusal is None:
            try:
                return self._request(size)
            except (NoSlotError, EOFError, MemoryError, OSError) as error:
                self.refusal = str(error)
        raise NoSlotError

    def _request(self, size: int) -> Loan:
        idle = [loan for loan in self._aside if not loan.has_tensors()]
        self._aside = [loan for loan in self._aside if loan not in idle]
        unused, self._unmapped = self._unmapped + [loan.slot for loan in idle], []
        grant, fd = self._ask(_channel.Request(size, set(self._regions), unused))
        for slot in grant.retired:
            self._regions.pop(slot, None)
        if grant.slot not in self._regions:
            self._unmapped = [grant.slot]
            if fd is None:
                raise NoSlotError("a worker has run out of descriptors; see ulimit -n")
            try:
                self._regions[grant.slot] = SharedRegion.from_fd(fd)
            finally:
                os.close(fd)
            self._unmapped = []
        return Loan(grant.slot, self._regions[grant.slot])

    def _ask(self, request: _channel.Request) -> tuple[_channel.Grant, int | None]:
        # If a signal's handler raised while we waited, the next reply is for that earlier request.
        if self._unanswered:
            raise NoSlotError("a worker's request for a slot was left unanswered")
        self._unanswered = True
        _channel.send(self._end, request)
        _channel.wait(self._end)
        reply, fd = _channel.receive(self._end)
        self._unanswered = False
        if isinstance(reply, _channel.Refusal):
            raise NoSlotError(reply.reason)
        assert isinstance(reply, _channel.Grant)
        return reply, fd
