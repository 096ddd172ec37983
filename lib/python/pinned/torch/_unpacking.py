# SPDX-License-Identifier: MIT
"""In the main process: turns what a worker sent back into a batch."""

import contextlib
import contextvars
import ctypes
import dataclasses
import pickle
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper

from ._borrowing import storage_at, tensor_on
from ._empty import tensor_make
from ._layout import View
from ._lending import SlotServer, server_find, warn_once
from ._mailbox import Letter

# A batch's smallest tensors are copied out of the slot, up to the larger of these two limits. Users
# tend to keep such tensors, labels for instance, and each would keep a whole slot from being
# reused.
_COPIED_BYTES = 256 << 10
_COPIED_FRACTION = 1 / 32

_tensors: contextvars.ContextVar[dict[int, torch.Tensor]] = contextvars.ContextVar("tensors")


class InSlot(NamedTuple):
    slot: int
    offset: int
    size: int


# Where a piece is: in a slot, at hand because it is small, or in PyTorch's own shared memory.
Place = InSlot | bytes | torch.UntypedStorage


@dataclasses.dataclass
class Parcel:
    """What a worker sends in place of a batch. Unpickling it gives the batch."""

    token: int
    places: dict[int, Place]  # by the piece's index; the last piece is the batch's pickle
    letter: Letter | None  # holds the pieces that `places` lacks
    views: dict[int, View]
    refusal: str | None  # why the worker got no slot

    def __reduce__(self) -> tuple[Any, ...]:
        return _parcel_open, (self.token, self.places, self.letter, self.views, self.refusal)


def tensor_at(position: int) -> torch.Tensor:
    """What a batch's pickle calls for each of its tensors."""
    return _tensors.get()[position]


def _smallest(places: list[InSlot]) -> set[InSlot]:
    budget = max(_COPIED_BYTES, sum(place.size for place in places) * _COPIED_FRACTION)
    chosen = set()
    for place in sorted(places, key=lambda place: place.size):
        budget -= place.size
        if budget < 0:
            break
        chosen.add(place)
    return chosen


def _storage_new(size: int, pin: bool) -> torch.UntypedStorage:
    if pin:
        # If pinning fails, deliver the batch in ordinary memory rather than fail.
        with contextlib.suppress(RuntimeError):
            return tensor_make((size,), torch.uint8, "cpu", pin_memory=True).untyped_storage()
    return tensor_make((size,), torch.uint8, "cpu").untyped_storage()


def _storage_copy(source: int | bytes, size: int, pin: bool) -> torch.UntypedStorage:
    storage = _storage_new(size, pin)
    ctypes.memmove(storage.data_ptr(), source, size)
    return storage


class _Delivery:
    """Holds the slots of one parcel while it is being opened."""

    def __init__(self, server: SlotServer, places: list[Place]) -> None:
        in_slots = [place for place in places if isinstance(place, InSlot)]
        self._copied = set(in_slots) if server.crowded() else _smallest(in_slots)
        self._slots = {slot: server.deliver(slot) for slot in {place.slot for place in in_slots}}
        self._pin = server.pins()

    def storage(self, place: Place) -> torch.UntypedStorage:
        if isinstance(place, bytes):
            return _storage_copy(place, len(place), self._pin)
        if not isinstance(place, InSlot):
            return place
        slot, lease = self._slots[place.slot]
        # A slot is not pinned if it was filled before the process began to use a GPU.
        if place in self._copied or slot.pinned != self._pin:
            return _storage_copy(slot.ptr + place.offset, place.size, self._pin)
        return storage_at(slot.ptr + place.offset, place.size, lease)

    def buffer(self, place: Place) -> Any:
        if isinstance(place, bytes):
            return place
        if isinstance(place, InSlot):
            address = self._slots[place.slot][0].ptr + place.offset
            return (ctypes.c_char * place.size).from_address(address)
        return tensor_on(place, torch.uint8).numpy()


def _parcel_open(
    token: int,
    known: dict[int, Place],
    letter: Letter | None,
    views: dict[int, View],
    refusal: str | None,
) -> Any:
    try:
        server = server_find(token)
        if letter:
            known.update(server.mailboxes.collect(letter))
        places = [known[index] for index in range(len(known))]
        delivery = _Delivery(server, places)
        if refusal:
            warn_once("slot", "pinned.torch sends some batches in PyTorch's slower way", refusal)
        storages = [delivery.storage(place) for place in places[:-1]]
        before = _tensors.set({at: tensor_on(storages[v[0]], *v[1:]) for at, v in views.items()})
        try:
            return pickle.loads(delivery.buffer(places[-1]))
        finally:
            _tensors.reset(before)
    except Exception:
        # Raised here, it would end PyTorch's pinning thread and hide the cause.
        return ExceptionWrapper(where="while receiving a batch")  # type: ignore[no-untyped-call]
