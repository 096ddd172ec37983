# SPDX-License-Identifier: MIT
"""Makes PyTorch's DataLoader deliver its batches in slots: memory that is shared and pinned.

PyTorch still does the sampling, seeding and ordering, and starts and stops the workers. The loader
object is not copied or replaced. Only its iterator's collate function is swapped for ours.

In a worker, that function writes the batch to a slot and returns a small description of it
(`_packing`). Unpickling the description in this process rebuilds the batch (`_unpacking`). `_slots`
owns the memory, and `_lending` hands it to the workers. Small pieces go by `_mailbox` instead.
"""

import functools
import operator
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import dataloader

from ._lending import SlotServer, warn_once
from ._packing import Packer
from ._slots import SlotStore
from ._stacking import PinningCollate

_Sample_co = TypeVar("_Sample_co", covariant=True)

# Looks up the private parts of PyTorch that our workers and threads use. If a version lacks one, we
# must find out before they start, while the loader can still run unchanged.
_privates_find = operator.attrgetter(
    "_C.DisableTorchFunction",
    "_C._VariableFunctions.empty",
    "_C._are_functorch_transforms_active",
    "_C._has_storage",
    "_C._is_torch_function_mode_enabled",
    "_C._len_torch_dispatch_stack",
    "_tensor._rebuild_from_type_v2",
    "_utils._rebuild_tensor_v2",
    "UntypedStorage._new_shared",
    "utils.data._utils.collate.default_collate_fn_map",
    *(["_C._cuda_hasPrimaryContext"] if torch.version.cuda else []),
)

_every_loader = False


class _OurTimeout(float):
    """A `timeout` whose type marks a loader as ours, even after the loader has been rebuilt.

    Frameworks such as accelerate replace a loader with a stock one that has the same arguments, so
    the mark has to be in an argument. `timeout` is the one that programs least often inspect or
    save.
    """

    def __new__(cls, seconds: float) -> Self:
        _iterators_hook()  # here, so that it also happens where a loader is unpickled
        return super().__new__(cls, seconds)


class DataLoader(dataloader.DataLoader[_Sample_co]):
    """`torch.utils.data.DataLoader`, whose workers collate straight into shared memory.

    Once the process uses a GPU, batches from workers are pinned whatever `pin_memory` says, and
    iterating calls `install()`, since PyTorch reports copies only to its pinned allocator.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _OurTimeout(value) if name == "timeout" else value)


def every_loader_take_over() -> None:
    """From now on, every DataLoader's new iterators behave as those of our own class do."""
    global _every_loader
    _iterators_hook()
    _every_loader = True


@functools.cache
def _iterators_hook() -> None:
    """Hooks the iterators' base class, which even loaders with iterators of their own use."""
    try:
        base: Any = dataloader._BaseDataLoaderIter
        stock_init, stock_reset = base.__init__, base._reset
    except AttributeError as error:
        _stock_warn(error)
        return

    @functools.wraps(stock_init)
    def before_workers_start(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, loader, *args, **kwargs)
        if _every_loader or isinstance(getattr(loader, "timeout", None), _OurTimeout):
            try:
                _privates_find(torch)
                _collate_replace(self, loader)
            except Exception as error:
                _stock_warn(error)

    @functools.wraps(stock_reset)
    def after_workers_start(self: Any, *args: Any, **kwargs: Any) -> Any:
        if server := vars(self).get("_pinned_server"):
            server.start(getattr(self, "_workers", []))
        return stock_reset(self, *args, **kwargs)

    base.__init__, base._reset = before_workers_start, after_workers_start


def _stock_warn(error: Exception) -> None:
    warn_once("iterator", f"pinned.torch leaves a DataLoader to PyTorch {torch.__version__}", error)


def _collate_replace(iterator: Any, loader: Any) -> None:
    collate, pin_memory = iterator._collate_fn, iterator._pin_memory
    if not iterator._num_workers:
        if pin_memory and torch.version.cuda and collate is dataloader.default_collate:
            iterator._collate_fn = PinningCollate()
    elif _forwards_batches(iterator) and not isinstance(collate, Packer):
        in_flight = loader.num_workers * loader.prefetch_factor
        server = SlotServer(_store_of(loader), loader.num_workers, in_flight, pin_memory)
        server.stop_with(iterator)
        iterator._pinned_server = server
        iterator._collate_fn = Packer(collate, server.token, server.worker_ends)


def _forwards_batches(iterator: Any) -> bool:
    """Whether its workers are known to send on what the collate function returns, unread."""
    return isinstance(iterator, dataloader._MultiProcessingDataLoaderIter) or any(
        kind.__name__ == "_StatefulMultiProcessingDataLoaderIter"  # torchdata's
        for kind in type(iterator).__mro__
    )


def _store_of(loader: Any) -> SlotStore:
    attributes = vars(loader)  # a subclass may forward or refuse unknown attributes
    store: SlotStore | None = attributes.get("_pinned_store")
    if store is None:
        store = attributes["_pinned_store"] = SlotStore()
    return store
