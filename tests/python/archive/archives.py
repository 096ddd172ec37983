# SPDX-License-Identifier: MIT
"""States for the tests of torch.save and torch.load, and ways to compare and to watch them."""

import contextlib
import errno
import io
import types
from unittest import mock

import torch
from checkpoints import raw
from hypothesis import strategies as st
from pinned import _lib
from pinned._transfers import Transfers
from pinned.torch._archive import loading, places, saving

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.cfloat, torch.float8_e5m2]


class Tagged(torch.Tensor):
    """A subclass with state of its own."""


class Summed:
    """Uses its tensor while it is being unpickled."""

    def __init__(self, tensor):
        self.tensor, self.seen = tensor, raw(tensor)

    def __reduce__(self):
        return Summed, (self.tensor,)


class Packed:
    """Saves and loads an archive of its own, inside the outer call."""

    def __init__(self, content):
        self.content = torch.load(io.BytesIO(content)) if isinstance(content, bytes) else content

    def __reduce__(self):
        return Packed, (saved(torch.save, self.content),)


OWN_CLASSES = [Tagged, Summed, Packed]


def saved(save, state, **options):
    save(state, buffer := io.BytesIO(), **options)
    assert buffer.tell() == len(buffer.getvalue())
    return buffer.getvalue()


def as_ours(function):
    """A stand-in that counts as the library's code: an error through other code is not handled."""
    scope = {**function.__globals__, "__name__": "pinned"}
    return types.FunctionType(function.__code__, scope, closure=function.__closure__)


@as_ours
def io_error(*_):
    _lib.check(-errno.EIO)


def noise(count, dtype=torch.uint8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return values.view(dtype) if count else torch.empty(0, dtype=dtype)


def _tagged(tensor):
    tensor = tensor.as_subclass(Tagged)
    tensor.tag = "kept"
    return tensor


FORMS = [
    lambda t: t,
    lambda t: [t, t, t[1:], t[::2]],
    lambda t: t[len(t) // 2 :],
    lambda t: t.expand(3, -1).T,
    lambda t: torch.nn.Parameter(t, requires_grad=t.is_floating_point()),
    lambda t: t.untyped_storage(),
    _tagged,
    Summed,
    lambda t: Packed({"inner": t}),
]


def states(devices):
    """Nested containers of tensors in all of FORMS, and of plain values."""
    tensors = st.builds(
        lambda count, dtype, seed, device, form: form(noise(count, dtype, seed).to(device)),
        st.sampled_from([0, 1, 63, 64]) | st.integers(0, 5000),
        st.sampled_from(DTYPES),
        st.integers(0, 99),
        st.sampled_from(devices),
        st.sampled_from(FORMS),
    )
    return st.recursive(
        tensors | tensors | st.none() | st.integers() | st.text(max_size=5),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )


def described(value, storages=None):
    """All that a program can tell about a loaded value, with which of its tensors share memory."""
    storages = {} if storages is None else storages
    if isinstance(value, torch.TypedStorage):
        value = value._untyped_storage
    if isinstance(value, torch.UntypedStorage):
        content = bytes(torch.empty(0, dtype=torch.uint8).set_(value.cpu()).clone().numpy())
        number = storages.setdefault(value._cdata, len(storages))
        return number, value.device, value.resizable(), value.is_shared(), content
    if isinstance(value, torch.Tensor):
        layout = value.dtype, value.shape, value.stride(), value.storage_offset()
        storage = None if value.is_meta else described(value.untyped_storage(), storages)
        return type(value), layout, value.requires_grad, vars(value), storage
    if isinstance(value, Summed | Packed):
        return described(vars(value), storages)
    if isinstance(value, dict):
        return type(value), [(key, described(item, storages)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item, storages) for item in value]
    return value


@contextlib.contextmanager
def shrunk(ahead=6000):
    """Sends small archives through the loader too, and reads them ahead in several batches."""
    with (
        mock.patch.multiple(places, MIN_BYTES=1, MIN_RECORD_BYTES=0),
        mock.patch.multiple(
            loading, _MIN_STORAGE_BYTES=1, _MIN_BATCH_BYTES=2000, _AHEAD_BYTES=ahead
        ),
    ):
        yield


@contextlib.contextmanager
def moved():
    """Gives a dict of how many bytes the loader is asked to read and to write."""
    assert saving._layout_is_stock()
    counts, start = {"read": 0, "written": 0}, Transfers.start

    def counting(self, submit, pool, ranges, *more, **options):
        start(self, submit, pool, ranges, *more, **options)
        counts["read" if submit is _lib.io_read else "written"] += int(ranges["size"].sum())

    with mock.patch.object(Transfers, "start", counting):
        yield counts


def round_trip_check(state, map_location, folder):
    """Our file is stock's, byte for byte, and we load from it what stock does."""
    import pinned.torch

    path = folder / "state.pt"
    torch.save(state, path)
    wanted = path.read_bytes()
    path.unlink()
    with shrunk(), moved() as counts:
        pinned.torch.save(state, path)
    assert path.read_bytes() == wanted
    with torch.serialization.safe_globals(OWN_CLASSES):
        theirs = torch.load(path, map_location)
        with shrunk(), moved() as loaded:
            ours = pinned.torch.load(path, map_location)
    assert described(ours) == described(theirs)
    assert counts["written"] in (0, len(wanted)) and bool(counts["written"]) == bool(loaded["read"])
