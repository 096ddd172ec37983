# SPDX-License-Identifier: MIT
"""In a worker: collates a batch and splits it into bytes in slots and a pickle of the rest."""

import contextlib
import dataclasses
import io
import socket
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils import data

from .._gather import gather
from . import _stacking
from ._borrowing import Borrower, Loan, aligned, storage_at, tensor_on
from ._unpacking import Parcel, Place, tensor_rebuild

# Watching for torch.stack slows every call of PyTorch, so it ends where it has not been paying.
_FRUITLESS_BATCHES = 4


@dataclasses.dataclass
class _Piece:
    """The bytes of one storage: at `address` in `loan`, or still in the tensor `source`."""

    size: int
    address: int = 0
    loan: Loan | None = None
    source: torch.Tensor | None = None


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor)).stride()


class _Splitter:
    """Pickles a batch with each plain tensor reduced to a reference into `pieces`."""

    def __init__(self, stacks: dict[int, tuple[Loan, int]]) -> None:
        self.pieces: list[_Piece] = []
        self.stack_pieces: dict[int, int] = {}
        self._stacks = stacks

    def split(self, batch: Any) -> bytes:
        output = io.BytesIO()
        pickler = ForkingPickler(output)
        pickler.dispatch_table = {**pickler.dispatch_table, torch.Tensor: self._reduce}
        pickler.dump(batch)
        return output.getvalue()

    def _reduce(self, tensor: torch.Tensor) -> Any:
        if not _stacking.is_plain(tensor):
            return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
        address = tensor.untyped_storage().data_ptr()
        if tensor.numel() and address in self._stacks:
            if address not in self.stack_pieces:
                # Not the storage's size: one made through NumPy may begin here and be shorter.
                loan, size = self._stacks[address]
                self.stack_pieces[address] = len(self.pieces)
                self.pieces.append(_Piece(size, address, loan))
            index, offset = self.stack_pieces[address], tensor.storage_offset()
            strides = tensor.stride()
        else:
            # Only the tensor's own elements are sent: its storage may be a whole data set.
            index, offset, strides = len(self.pieces), 0, _dense_strides(tensor)
            self.pieces.append(_Piece(tensor.nbytes, source=tensor))
        return tensor_rebuild, (index, tensor.dtype, offset, tuple(tensor.shape), strides)


def _piece_move(piece: _Piece, loan: Loan, address: int) -> None:
    source = piece.source
    if source is None:
        gather(address, [piece.address], piece.size)
    elif source.is_contiguous():
        gather(address, [source.data_ptr()], piece.size)
    else:
        storage = storage_at(address, piece.size, loan)
        tensor_on(storage, source.dtype, 0, source.shape, _dense_strides(source)).copy_(source)
    piece.loan, piece.address, piece.source = loan, address, None


def _place(piece: _Piece) -> Place:
    if piece.loan is None:
        return Place(None, 0, 0)
    return Place(piece.loan.slot, piece.address - piece.loan.region.ptr, piece.size)


class Packer:
    """Stands in for the user's collate function. Each worker gets a copy."""

    def __init__(self, collate: Callable[[Any], Any], token: int, ends: list[socket.socket]):
        self._collate = collate
        self._token = token
        self._ends = ends
        self._borrower: Borrower | None = None
        self._collating_thread: int | None = None
        stock = collate is data.default_collate or collate is data.default_convert
        self._patience = 0 if stock else _FRUITLESS_BATCHES

    def __call__(self, samples: Any) -> Parcel:
        borrower = self._borrower or self._connect()
        places: list[Place] = []
        try:
            payload, pieces = self._collate_and_split(borrower, samples)
            self._pieces_settle(borrower, pieces)
            places = [_place(piece) for piece in pieces]
            return Parcel(self._token, payload, places)
        finally:
            borrower.finish({place.slot for place in places if place.slot is not None})

    def _connect(self) -> Borrower:
        worker = data.get_worker_info()
        assert worker is not None
        self._borrower = Borrower(self._ends.pop(worker.id))
        for end in self._ends:
            end.close()
        _stacking.default_collate_redirect(self._allocator)
        return self._borrower

    def _allocator(self) -> _stacking.Allocate | None:
        if self._borrower and self._collating_thread == threading.get_ident():
            return self._borrower.empty
        return None

    def _collate_and_split(self, borrower: Borrower, samples: Any) -> tuple[bytes, list[_Piece]]:
        """The batch dies on return, which shows what the collate function has kept of it."""
        redirect = _stacking.StackRedirect(borrower.empty)
        self._collating_thread = threading.get_ident()
        try:
            with redirect if self._patience else contextlib.nullcontext():
                batch = self._collate(samples)
        finally:
            self._collating_thread = None
        splitter = _Splitter(borrower.stacks)
        payload = splitter.split(batch)
        if self._patience:
            paid = not splitter.stack_pieces.keys().isdisjoint(redirect.addresses)
            self._patience = _FRUITLESS_BATCHES if paid else self._patience - 1
        return payload, splitter.pieces

    @staticmethod
    def _pieces_settle(borrower: Borrower, pieces: list[_Piece]) -> None:
        """Copies to a slot every piece that is not in one, or that this process can still reach."""
        withheld = borrower.withhold_used()
        moving = [p for p in pieces if p.size and (p.loan is None or p.loan in withheld)]
        remaining = sum(aligned(piece.size) for piece in moving)
        for piece in moving:
            remaining -= aligned(piece.size)
            _piece_move(piece, *borrower.carve(piece.size, remaining))
