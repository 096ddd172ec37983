# SPDX-License-Identifier: MIT
"""The shared regions that batches travel in, and the thread that lends them to workers.

A slot goes round in a circle, and only a worker that has been granted it may write to it:

    ready -> granted to a worker -> delivered -> tensors gone -> copies done -> ready

Nobody waits for the user to drop a batch: when no slot is ready, a new one is made.
"""

import atexit
import collections
import contextlib
import itertools
import os
import selectors
import socket
import threading
import weakref
from collections.abc import Container, Sequence
from multiprocessing.process import BaseProcess

import torch

from .. import _lib
from .._pool import Pool
from .._shared import SharedRegion
from . import _channel

_HUGE_PAGE = 2 << 20
# How many batches the user and the GPU may hold before later ones are copied out of their slots.
_HELD_BATCHES = 8
# A copy that ends this soon is cheaper to wait for than a new slot is to make.
_COPY_WAIT_MS = 20
_OUT_OF_MEMORY_WAIT_MS = 10_000
_EXIT_WAIT_SECONDS = 5

_ids = itertools.count()
_servers: "weakref.WeakValueDictionary[int, SlotServer]" = weakref.WeakValueDictionary()


def _size_class(size: int) -> int:
    """Rounds up by at most an eighth, so that batches of varying shapes fit the same slots."""
    step = max(_HUGE_PAGE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


class Slot(SharedRegion):
    def __init__(self, size: int, pool: Pool) -> None:
        super().__init__(_size_class(size), pool=pool)
        self.id = next(_ids)


class SlotStore:
    """A loader's slots, kept from epoch to epoch because closing one stalls the GPU."""

    def __init__(self, pool: Pool) -> None:
        self.pid = os.getpid()
        self._pool = pool
        self.slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        # Finalizers use these two at any moment and from any thread, so they have no lock.
        self._delivered: set[int] = set()
        self._returned: collections.deque[Slot] = collections.deque()
        self._lock = threading.Lock()
        self._copying: list[Slot] = []
        self._ready: list[Slot] = []

    def take(self, size: int, mapped: Container[int], limit: int) -> Slot:
        """A slot that nothing uses, if possible one of those that the worker has `mapped`."""
        with self._lock:
            self._collect()
            if slot := self._ready_take(size, mapped) or self._copying_take(size, _COPY_WAIT_MS):
                return slot
            if self._ready and len(self.slots) >= limit:
                self._ready.pop(0)  # batches have outgrown it
            try:
                return self._create(size)
            except MemoryError:
                if slot := self._copying_take(size, _OUT_OF_MEMORY_WAIT_MS):
                    return slot
            self._ready.clear()
            return self._create(size)

    def give_back(self, slot: Slot) -> None:
        self._delivered.discard(slot.id)
        self._returned.append(slot)

    def deliver(self, slot: Slot) -> object:
        """Returns a lease. The slot comes back once that has been collected."""
        lease = _Lease()
        self._delivered.add(slot.id)
        _lib.when_collected(lease, _lease_end, weakref.ref(self), slot)
        return lease

    def held(self) -> int:
        return len(self._delivered) + len(self._copying)

    def _create(self, size: int) -> Slot:
        slot = Slot(size, self._pool)
        self.slots[slot.id] = slot
        return slot

    def _copies_done(self, slot: Slot, timeout_ms: int) -> bool:
        return _lib.wait(self._pool._handle, slot.ptr, timeout_ms)

    def _collect(self) -> None:
        while self._returned:
            self._copying.append(self._returned.popleft())
        for slot in [slot for slot in self._copying if self._copies_done(slot, 0)]:
            self._copying.remove(slot)
            self._ready.append(slot)

    def _ready_take(self, size: int, mapped: Container[int]) -> Slot | None:
        fitting = (slot for slot in self._ready if slot.size >= size)
        best = min(fitting, key=lambda slot: (slot.size, slot.id not in mapped), default=None)
        if best:
            self._ready.remove(best)
        return best

    def _copying_take(self, size: int, timeout_ms: int) -> Slot | None:
        oldest = next((slot for slot in self._copying if slot.size >= size), None)
        if oldest is None or not self._copies_done(oldest, timeout_ms):
            return None
        self._copying.remove(oldest)
        return oldest


class _Lease:
    pass


def _lease_end(reference: "weakref.ref[SlotStore]", slot: Slot) -> None:
    if store := reference():
        store.give_back(slot)


class SlotServer:
    """Answers the requests of one iterator's workers."""

    def __init__(self, store: SlotStore, workers: int, in_flight: int, pin: bool) -> None:
        self.token = next(_ids)
        self.pin = pin
        pairs = [_channel.pair() for _ in range(workers)]
        self.worker_ends = [end for _, end in pairs]
        self._ends = [end for end, _ in pairs]
        self._store = store
        self._limit = in_flight + _HELD_BATCHES
        self._granted: dict[int, tuple[Slot, int]] = {}
        self._mapped: list[set[int]] = [set() for _ in range(workers)]
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        _servers[self.token] = self

    def start(self) -> None:
        """Comes after the workers have started, so that they are not forked beside the thread."""
        for end in self.worker_ends:
            end.close()
        device = torch.cuda.current_device() if self.pin else None
        self._thread = threading.Thread(
            target=self._serve, args=(device,), name="pinned-slots", daemon=True
        )
        self._thread.start()

    def stop(self, workers: Sequence[BaseProcess] = ()) -> None:
        if self._pid != os.getpid():
            return
        self._hang_up()
        if self._thread is None:
            self._close()
        elif self._thread is not threading.current_thread():
            self._thread.join(_EXIT_WAIT_SECONDS)
        # A worker that has not died yet may still write, so its slots are dropped instead.
        dead = {index for index, worker in enumerate(workers) if not worker.is_alive()}
        while self._granted:
            _, (slot, worker) = self._granted.popitem()
            if worker in dead:
                self._store.give_back(slot)

    def deliver(self, slot_id: int) -> tuple[int, object]:
        """Takes a filled slot over from its worker. Returns its address and its lease."""
        slot, _ = self._granted.pop(slot_id)
        return slot.ptr, self._store.deliver(slot)

    def crowded(self) -> bool:
        return self._store.held() >= self._limit

    def _hang_up(self) -> None:
        """Closing would not do, since forked workers hold copies of these sockets."""
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _close(self) -> None:
        for end in (*self._ends, *self.worker_ends):
            end.close()

    def _serve(self, device: int | None) -> None:
        try:
            if device is not None:
                torch.cuda.set_device(device)
            with selectors.PollSelector() as selector:
                for worker, end in enumerate(self._ends):
                    selector.register(end, selectors.EVENT_READ, worker)
                while selector.get_map():
                    for key, _ in selector.select():
                        try:
                            self._answer(key.data)
                        except (EOFError, OSError):
                            selector.unregister(key.fileobj)
        finally:
            self._hang_up()
            self._close()

    def _answer(self, worker: int) -> None:
        end, mapped = self._ends[worker], self._mapped[worker]
        request, _ = _channel.receive(end)
        assert isinstance(request, _channel.Request)
        try:
            for slot_id in request.unused:
                self._store.give_back(self._granted.pop(slot_id)[0])
            slot = self._store.take(request.size, mapped, self._limit)
            fd = None if slot.id in mapped else slot.export()
        except Exception as error:
            _channel.send(end, error)
            return
        retired = [slot_id for slot_id in mapped if slot_id not in self._store.slots]
        mapped.difference_update(retired)
        mapped.add(slot.id)
        self._granted[slot.id] = (slot, worker)
        try:
            _channel.send(end, _channel.Grant(slot.id, retired), fd)
        finally:
            if fd is not None:
                os.close(fd)


def server_find(token: int) -> SlotServer:
    return _servers[token]


@atexit.register
def _servers_stop() -> None:
    """No thread may be registering memory when the driver shuts down."""
    for server in list(_servers.values()):
        server.stop()
