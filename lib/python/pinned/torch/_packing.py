# SPDX-License-Identifier: MIT
"""In a worker: collates a batch and splits it into its tensors' bytes and a pickle of the rest."""

import contextlib
import ctypes
import io
import os
import pickle
import socket
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._gather import gather
from . import _channel
from ._borrowing import Borrower, Loan, NoSlotError, aligned
from ._layout import Layout, Piece, View
from ._mailbox import LETTER_BYTES, Letter, Sender
from ._redirecting import Redirection
from ._stacking import FRUITLESS_BATCHES, is_plain
from ._unpacking import InSlot, Parcel, Place, tensor_at

# Packing only slows down a batch that has no tensors. So until we have seen a tensor, we pack just
# the first few batches, and then one in this many.
_LOOK_EVERY_BATCHES = 256


def _is_ours_to_send(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor):
        return False
    # PyTorch sends a shared tensor without a copy, and both sides go on seeing its changes.
    storage = tensor.untyped_storage()
    return not (storage.is_shared() and tensor.nbytes == storage.nbytes())


class _Splitter(ForkingPickler):
    """Pickles a batch with each plain tensor reduced to its position in `tensors`."""

    def __init__(self, output: io.BytesIO) -> None:
        super().__init__(output)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            if _is_ours_to_send(value):
                self.tensors.append(value)
                return tensor_at, (len(self.tensors) - 1,)
        elif issubclass(kind, torch.Tensor) and kind not in self.dispatch_table:
            return self._subclass_reduce(value)
        return NotImplemented

    @staticmethod
    def _subclass_reduce(tensor: torch.Tensor) -> Any:
        """A subclass pickles as a plain tensor, a type and a state. We send the plain tensor."""
        reduced: Any = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # type: ignore[no-untyped-call]
        if reduced[0] is torch._tensor._rebuild_from_type_v2:
            rebuild, kind, arguments, state = reduced[1]
            if rebuild is torch._utils._rebuild_tensor_v2:
                plain = rebuild(*arguments)  # type: ignore[no-untyped-call]
                if _is_ours_to_send(plain):
                    return reduced[0], (torch.detach, kind, (plain,), state)
        return reduced


class Packer:
    """Stands in for the user's collate function. Each worker gets a copy."""

    def __init__(self, collate: Callable[[Any], Any], token: int, ends: list[socket.socket]):
        self._collate = collate
        self._token = token
        self._ends = ends
        self._main_pid = os.getpid()
        self._connected = False
        self._batches = 0
        self._seen_tensors = False
        stock = collate is data.default_collate or collate is data.default_convert
        # For how many more batches to replace torch.stack, if none of them gains from it.
        self._patience = 0 if stock else FRUITLESS_BATCHES

    def __call__(self, samples: Any) -> Any:
        if not (self._connected or self._connect()):
            return self._collate(samples)
        self._batches += 1
        if not self._seen_tensors and not self._is_time_to_look():
            return self._collate(samples)
        places: dict[int, Place] = {}
        try:
            pieces, views = self._collate_and_split(samples)
            self._seen_tensors |= bool(views)
            places, letter = self._pieces_place(pieces)
            return Parcel(self._token, places, letter, views, self._borrower.refusal)
        finally:
            self._borrower.finish({at.slot for at in places.values() if isinstance(at, InSlot)})

    def _is_time_to_look(self) -> bool:
        return self._batches <= FRUITLESS_BATCHES or self._batches % _LOOK_EVERY_BATCHES == 0

    def _connect(self) -> bool:
        worker = data.get_worker_info()
        if worker is None or os.getpid() == self._main_pid:
            return False  # the workers are threads, and pickle nothing
        end = self._ends[worker.id]
        end.setblocking(False)
        try:
            _, mailbox = _channel.receive(end)
        except (EOFError, OSError):
            return False  # no greeting: this kind of iterator does not start the lending thread
        self._borrower = Borrower(self._ends.pop(worker.id))
        self._sender = Sender(worker.id, mailbox)
        for other in self._ends:
            other.close()
        self._redirection = Redirection(self._borrower)
        self._connected = True
        return True

    def _collate_and_split(self, samples: Any) -> tuple[list[Piece], dict[int, View]]:
        """Collates a batch. Returns its pieces, with the pickle last, and its tensors' views.

        A piece that was stacked in a slot is owned by its loan, not by a tensor. The batch is
        therefore freed on return, and a tensor that still uses a slot afterwards must be one that
        the collate function has kept.
        """
        with self._redirection.collating(watch_stack=self._patience > 0) as watched:
            batch = self._collate(samples)
        output = io.BytesIO()
        splitter = _Splitter(output)
        splitter.dump(batch)
        stacks = self._borrower.stacks
        layout = Layout(splitter.tensors, {at: size for at, (_, size) in stacks.items()})
        for piece in layout.pieces:
            if piece.address in stacks:
                piece.owner = stacks[piece.address][0]
        if self._patience:
            paid = any(piece.address in watched for piece in layout.pieces)
            self._patience = FRUITLESS_BATCHES if paid else self._patience - 1
        pickled = np.frombuffer(output.getbuffer(), np.uint8)
        return [*layout.pieces, Piece(pickled.ctypes.data, pickled.size, pickled)], layout.views

    def _pieces_place(self, pieces: list[Piece]) -> tuple[dict[int, Place], Letter | None]:
        """Decides how each piece travels, and copies it there if need be.

        A piece that is in a slot stays there, unless a tensor in this worker could still change
        that slot.
        """
        withheld = self._borrower.withhold_used()
        places: dict[int, Place] = {}
        mailed: dict[int, bytes] = {}
        small, moving = 0, []
        for index, piece in sorted(enumerate(pieces), key=lambda pair: pair[1].size):
            if isinstance(piece.owner, Loan) and piece.owner not in withheld:
                places[index] = _in_slot(piece.owner, piece.address, piece.size)
            elif (small := small + piece.size) <= LETTER_BYTES:
                mailed[index] = ctypes.string_at(piece.address, piece.size)
            else:
                moving.append(index)
        letter = self._sender.post(mailed) if mailed else None
        remaining = sum(aligned(pieces[index].size) for index in moving)
        for index in moving:
            remaining -= aligned(pieces[index].size)
            places[index] = self._piece_move(pieces[index], remaining)
        return places, letter

    def _piece_move(self, piece: Piece, then: int) -> Place:
        with contextlib.suppress(NoSlotError):
            loan, address = self._borrower.carve(piece.size, then)
            gather(address, [piece.address], piece.size)
            return _in_slot(loan, address, piece.size)
        shared: torch.UntypedStorage = torch.UntypedStorage._new_shared(piece.size)  # type: ignore[no-untyped-call]
        gather(shared.data_ptr(), [piece.address], piece.size)
        return shared


def _in_slot(loan: Loan, address: int, size: int) -> InSlot:
    return InSlot(loan.slot, address - loan.region.ptr, size)
