# SPDX-License-Identifier: MIT
"""In the main process: turns what a worker sent back into a batch."""

import ctypes
import dataclasses
import io
import pickle
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper

from ._borrowing import storage_at, tensor_on
from ._slots import server_find

# Up to this much of a batch, its smallest tensors, is copied out of the slot. Those are the ones
# that users collect, labels for instance, and each would keep a whole slot from reuse.
_COPIED_BYTES = 256 << 10
_COPIED_FRACTION = 1 / 32


class Place(NamedTuple):
    slot: int | None  # None for no bytes
    offset: int
    size: int


@dataclasses.dataclass
class Parcel:
    token: int
    payload: bytes
    places: list[Place]

    def __reduce__(self) -> tuple[Any, ...]:
        return _parcel_open, (self.token, self.payload, self.places)


def tensor_rebuild(*_: Any) -> torch.Tensor:
    """Marks a tensor in a payload; `_Joiner` puts its own function in this one's place."""
    raise pickle.UnpicklingError("this tensor can be rebuilt only by its DataLoader")


class _Joiner(pickle.Unpickler):
    def __init__(self, payload: bytes, storages: list[torch.UntypedStorage]) -> None:
        super().__init__(io.BytesIO(payload))
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is not tensor_rebuild:
            return found
        storages = self._storages  # not self: a cycle through the memo would hold the slots
        return lambda index, *layout: tensor_on(storages[index], *layout)


def _smallest(places: list[Place]) -> set[int]:
    budget = max(_COPIED_BYTES, sum(place.size for place in places) * _COPIED_FRACTION)
    chosen = set()
    for index in sorted(range(len(places)), key=lambda index: places[index].size):
        budget -= places[index].size
        if budget < 0:
            break
        chosen.add(index)
    return chosen


def _storage_copy(address: int, size: int, pin: bool) -> torch.UntypedStorage:
    copy = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
    ctypes.memmove(copy.data_ptr(), address, size)
    return copy.untyped_storage()


def _storages_open(token: int, places: list[Place]) -> list[torch.UntypedStorage]:
    server = server_find(token)
    copied = range(len(places)) if server.crowded() else _smallest(places)
    slots = {place.slot for place in places if place.slot is not None}
    leases = {slot: server.deliver(slot) for slot in slots}
    storages = []
    for index, (slot, offset, size) in enumerate(places):
        base, lease = (0, None) if slot is None else leases[slot]
        if index in copied:
            storages.append(_storage_copy(base + offset, size, server.pin))
        else:
            storages.append(storage_at(base + offset, size, lease))
    return storages


def _parcel_open(token: int, payload: bytes, places: list[Place]) -> Any:
    try:
        return _Joiner(payload, _storages_open(token, places)).load()
    except Exception:
        # Raised here, it would end PyTorch's pinning thread and hide the cause.
        return ExceptionWrapper(where="while receiving a batch")  # type: ignore[no-untyped-call]
