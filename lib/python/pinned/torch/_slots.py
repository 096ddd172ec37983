# SPDX-License-Identifier: MIT
"""Slots: the shared regions in which batches travel from the workers to the main process.

Each slot repeats this cycle, and only the worker that has been granted it may write to it:

    ready -> granted to a worker -> delivered -> tensors gone -> copies done -> ready

Nothing waits for the user to drop a batch: when no slot is ready, a new one is made. A slot lasts
as long as the loader that it was made for, because closing one stalls the GPU. Meanwhile any loader
may use it, so idle loaders need none of their own.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Container
from typing import Any

from .. import _lib
from .._pool import default_pool, unregistered_pool
from .._shared import SharedRegion

_HUGE_PAGE = 2 << 20
# A copy that ends this soon is cheaper to wait for than a new slot is to make.
_COPY_WAIT_MS = 20
_OUT_OF_MEMORY_WAIT_MS = 1000

_serial = itertools.count(1)
# Held only while choosing a slot. Giving one back takes no lock, because finalizers do that, and
# they can run at any moment.
_lock = threading.Lock()
_slots: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()


def _size_class(size: int) -> int:
    """Rounds up by at most an eighth, so that batches of varying shapes fit the same slots."""
    step = max(_HUGE_PAGE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


class Slot(SharedRegion):
    def __init__(self, size: int, pinned: bool, maker: "SlotStore") -> None:
        self._pool = default_pool() if pinned else unregistered_pool()
        super().__init__(_size_class(size), pool=self._pool)
        self.id = next(_serial)
        self.pinned = pinned
        self.returned = 0  # 0 while granted or delivered; else a number that orders the returns
        self.held_with: weakref.WeakSet[Slot] | None = None  # from delivery until it is ready
        self._maker = weakref.ref(maker)

    def give_back(self) -> None:
        self.returned = next(_serial)

    def is_ready(self, wait_ms: int = 0) -> bool:
        if not self.returned:
            return False
        if self.held_with is not None and _lib.wait(self._pool._handle, self.ptr, wait_ms):
            self.held_with.discard(self)
            self.held_with = None
        return self.held_with is None

    def retire(self) -> None:
        """Stops the slot from being reused. It closes when the last reference to it goes."""
        _slots.pop(self.id, None)
        if maker := self._maker():
            maker.made.discard(self)


class _Lease:
    pass


class SlotStore:
    """One loader's share of the slots."""

    def __init__(self) -> None:
        self.made: set[Slot] = set()
        # The slots that its batches, or copies from them, still use.
        self.held: weakref.WeakSet[Slot] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled loader has no slots, and can be loaded where this package is missing."""
        return type(None), ()

    def take(self, size: int, pinned: bool, mapped: Container[int], limit: int) -> Slot:
        """A slot that nothing uses, if possible one of those that the worker has `mapped`."""
        with _lock:
            slot = self._reuse(size, pinned, mapped, _COPY_WAIT_MS)
            if slot is None:
                self._make_room(size, pinned, limit)
                try:
                    return self._create(size, pinned)
                except MemoryError:
                    slot = self._reuse(size, pinned, mapped, _OUT_OF_MEMORY_WAIT_MS)
            if slot is None:
                _ready_retire()
                return self._create(size, pinned)
            slot.returned = 0
            return slot

    def deliver(self, slot: Slot) -> object:
        """Returns a lease. The slot comes back once that has been collected."""
        lease = _Lease()
        self.held.add(slot)
        slot.held_with = self.held
        _lib.when_collected(lease, slot.give_back)
        return lease

    def _reuse(self, size: int, pinned: bool, mapped: Container[int], wait_ms: int) -> Slot | None:
        # Small batches keep out of another loader's large slots, which it would have to replace.
        largest = 2 * _size_class(size)

        def fits(slot: Slot) -> bool:
            roomy = slot.size > largest and slot not in self.made
            return slot.pinned == pinned and slot.size >= size and not roomy

        returned = _returned()
        ready = [slot for slot in returned if slot.is_ready() and fits(slot)]
        if ready:
            return min(ready, key=lambda slot: (slot.size, slot.id not in mapped))
        oldest = next(filter(fits, returned), None)
        return oldest if oldest and oldest.is_ready(wait_ms) else None

    def _make_room(self, size: int, pinned: bool, limit: int) -> None:
        """Retires what batches have outgrown, and what was made before the GPU came into use."""
        ready = [slot for slot in _returned() if slot.is_ready()]
        outgrown = [slot for slot in ready if slot.size < size]
        if outgrown and len(_slots) >= limit:
            outgrown[0].retire()
        for slot in self.made.copy():
            if pinned and not slot.pinned:
                slot.retire()

    def _create(self, size: int, pinned: bool) -> Slot:
        slot = Slot(size, pinned, self)
        self.made.add(slot)
        _slots[slot.id] = slot
        return slot


def slot_exists(slot_id: int) -> bool:
    return slot_id in _slots


def _returned() -> list[Slot]:
    """The slots that no worker or tensor uses, the longest idle first."""
    slots = (reference() for reference in _slots.valuerefs())
    return sorted((s for s in slots if s and s.returned), key=lambda slot: slot.returned)


def _ready_retire() -> None:
    for slot in _returned():
        if slot.is_ready():
            slot.retire()


def _inherited_forget() -> None:
    """The slots that a forked child inherits are still its parent's to fill."""
    global _lock, _slots
    _lock, _slots = threading.Lock(), weakref.WeakValueDictionary()


os.register_at_fork(after_in_child=_inherited_forget)
