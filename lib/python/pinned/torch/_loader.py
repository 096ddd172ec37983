# SPDX-License-Identifier: MIT
"""PyTorch's DataLoader, with batches that travel in shared pinned memory.

Sampling, seeding, ordering and the workers' lives stay PyTorch's business. Only the collate
function is replaced: in a worker it writes the batch to a slot (`_packing`), and what it returns
turns back into the batch as this process unpickles it (`_unpacking`). `_slots` owns the memory.
"""

import copy
import functools
import os
from typing import Any, TypeVar

import torch
from torch.utils.data import dataloader

from .._pool import default_pool, unregistered_pool
from . import _stacking
from ._install import install
from ._packing import Packer
from ._slots import SlotServer, SlotStore

_Sample_co = TypeVar("_Sample_co", covariant=True)


class _WorkerIterator(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: "DataLoader[Any]", store: SlotStore, pin: bool) -> None:
        in_flight = loader.num_workers * (loader.prefetch_factor or 0)
        self._server = SlotServer(store, loader.num_workers, in_flight, pin)
        packing = copy.copy(loader)
        packing.collate_fn = Packer(loader.collate_fn, self._server.token, self._server.worker_ends)
        super().__init__(packing)
        self._server.start()

    def _shutdown_workers(self) -> None:
        try:
            if hasattr(self, "_workers"):
                super()._shutdown_workers()
        finally:
            if hasattr(self, "_server"):
                self._server.stop(getattr(self, "_workers", []))


class DataLoader(dataloader.DataLoader[_Sample_co]):
    """`torch.utils.data.DataLoader`, whose workers collate straight into pinned memory.

    With workers and a GPU, batches are pinned whatever `pin_memory` says, and iterating calls
    `install()`, since PyTorch reports copies only to its pinned allocator.
    """

    _store: SlotStore | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_store": None}

    def _get_iterator(self) -> dataloader._BaseDataLoaderIter:
        pin = (self.num_workers > 0 or self.pin_memory) and _gpu_usable()
        if pin:
            install()
        if self.num_workers > 0:
            self.check_worker_number_rationality()
            # Inherited slots are still the parent's to fill.
            if self._store is None or self._store.pid != os.getpid():
                self._store = SlotStore(default_pool() if pin else unregistered_pool())
            return _WorkerIterator(self, self._store, pin)
        if pin and self.collate_fn is dataloader.default_collate:
            direct = copy.copy(self)
            direct.collate_fn = functools.partial(_stacking.collate_into, _pinned_empty)
            return dataloader._SingleProcessDataLoaderIter(direct)
        return super()._get_iterator()


def _gpu_usable() -> bool:
    """A process forked after CUDA was started cannot use it, but can still load data."""
    return bool(
        torch.version.cuda and not torch.cuda._is_in_bad_fork() and torch.cuda.is_available()
    )


def _pinned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
