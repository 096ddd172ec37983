# SPDX-License-Identifier: MIT
"""pinned.torch.load, beside the real torch.load."""

import io
import os
import pickle
import struct
import zipfile
from unittest import mock

import pinned.torch
import pytest
import torch
from archives import (
    Tagged,
    described,
    io_error,
    moved,
    noise,
    round_trip_check,
    saved,
    shrunk,
    states,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pinned._transfers import Transfers
from support import MiB, isolated, open_descriptors

STATE = {"large": noise(9 * MiB + 3), "step": torch.tensor(7), "more": [noise(MiB, seed=1)]}
LARGE_BYTES = 10 * MiB + 3
SMALL = saved(torch.save, [noise(300), noise(200, seed=1), noise(100, seed=2)])

many = settings(
    max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def path(tmp_path):
    torch.save(STATE, tmp_path / "state.pt")
    return tmp_path / "state.pt"


def outcome(load, *arguments, **options):
    try:
        return described(load(*arguments, **options))
    except Exception as error:
        return type(error), str(error)


def assert_as_stock(file, read, **options):
    with moved() as counts:
        assert outcome(pinned.torch.load, file, **options) == outcome(torch.load, file, **options)
    assert counts["read"] == read


def rezipped(path, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(new := io.BytesIO(), "w", method) as out:
        for name in old.namelist():
            out.writestr(name, change(name, old.read(name)))
    path.write_bytes(new.getvalue())
    return path


@many
@given(states(["cpu"]), st.sampled_from([None, "cpu", torch.device("cpu"), lambda s, _: s, {}]))
def test_nested_states_are_saved_and_loaded_as_by_stock(tmp_path, state, map_location):
    round_trip_check(state, map_location, tmp_path)


def test_tensors_that_are_checked_or_converted_as_they_load(tmp_path):
    dense = torch.arange(4000.0).view(40, 100)
    state = [
        dense.to_sparse(),
        dense.to_sparse_csr(),
        torch.nested.nested_tensor([dense, dense[1:]], layout=torch.jagged),
    ]
    with shrunk(), moved() as counts:
        pinned.torch.save(state, tmp_path / "file")
        coo, csr, nested = pinned.torch.load(tmp_path / "file", weights_only=False)
    assert counts["read"] and counts["written"]
    assert all(torch.equal(t, dense) for t in (coo.to_dense(), csr.to_dense(), nested[0]))


def test_open_files_and_buffers_are_read_from_their_position(path):
    content = b"before" + path.read_bytes()
    (other := path.with_name("other")).write_bytes(content)
    unflushed = path.open("w+b")
    unflushed.write(content[:-9])
    unflushed.write(content[-9:])
    fsspec = pytest.importorskip("fsspec")
    wrapped = fsspec.filesystem("file").open(other)
    for file in (other.open("rb"), other.open("rb", 0), io.BytesIO(content), unflushed, wrapped):
        with file, moved() as counts:
            file.seek(6)
            assert torch.equal(pinned.torch.load(file)["large"], STATE["large"])
        assert counts["read"] == LARGE_BYTES


def test_options_are_pytorchs(path):
    assert_as_stock(path, LARGE_BYTES, weights_only=False, pickle_module=pickle)
    assert_as_stock(path, 0, weights_only=True, pickle_module=pickle)
    assert outcome(pinned.torch.load, path, "meta") == outcome(torch.load, path, "meta")
    assert_as_stock(path.with_name("missing"), 0)
    with moved() as counts:
        assert described(pinned.torch.load(path, mmap=True)) == outcome(torch.load, path, mmap=True)
        with torch.serialization.skip_data():
            pinned.torch.load(path)
    assert not counts["read"]
    for place in ("nowhere", "cuda:99", {"cpu": "cuda:01"}):
        assert_as_stock(path, LARGE_BYTES, map_location=place)
    torch.save([STATE, torch.ones(1).as_subclass(Tagged)], path)
    assert outcome(pinned.torch.load, path)[0] is pickle.UnpicklingError
    assert_as_stock(path, LARGE_BYTES)


def test_a_function_sees_each_storage_whole_once_and_in_order(path):
    def seen_by(load):
        seen = []
        load(path, lambda storage, location: seen.append((described(storage), location)))
        return seen

    assert seen_by(pinned.torch.load) == seen_by(torch.load)


def test_anything_unusual_is_left_to_pytorch(path):
    assert_as_stock(rezipped(path, method=zipfile.ZIP_DEFLATED), 0)
    for state in (noise(MiB), [noise(2000, seed=n) for n in range(5000)]):
        torch.save(state, path)
        assert_as_stock(path, 0)
    torch.save(STATE, path, _use_new_zipfile_serialization=False)
    assert_as_stock(path, 0, weights_only=False)
    with mock.patch("sys.byteorder", "big"):
        torch.save(noise(3 * MiB, torch.int32), path)
    assert_as_stock(path, 0)


def test_a_loaded_tensor_does_not_depend_on_its_file(path):
    before = open_descriptors()
    loaded = pinned.torch.load(path)
    assert open_descriptors() == before
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    os.truncate(path, 0)
    assert torch.equal(loaded["large"], STATE["large"])


def test_a_file_that_is_cut_while_it_loads_is_an_error(path):
    def cut(storage, location):
        os.truncate(path, 9 * MiB + 4096)

    with shrunk(ahead=0), pytest.raises(RuntimeError, match="PytorchStreamReader"):
        pinned.torch.load(path, cut)


def test_after_an_error_of_the_loader_pytorch_reads_on(path):
    with mock.patch.object(Transfers, "wait", io_error):
        assert described(pinned.torch.load(path)) == outcome(torch.load, path)


def damaged_check(content, folder):
    (path := folder / "damaged").write_bytes(content)
    theirs = outcome(torch.load, path)
    with shrunk():
        ours = outcome(pinned.torch.load, path)
        from_buffer = outcome(pinned.torch.load, io.BytesIO(content))
    assert (ours, from_buffer) == (theirs, outcome(torch.load, io.BytesIO(content)))


def test_a_cut_file_gives_stocks_error(tmp_path):
    for size in range(0, len(SMALL), 23):
        damaged_check(SMALL[:size], tmp_path)


def test_each_damaged_field_of_a_storages_record_gives_what_stock_gives(tmp_path):
    header, listing = SMALL.index(b"archive/data/1") - 30, SMALL.rindex(b"archive/data/1") - 46
    fields = {*range(header, header + 30), *range(listing, listing + 60)}
    fields |= set(range(len(SMALL) - 98, len(SMALL)))
    # Stock leaves the storage unfilled if these call the record compressed, or a folder.
    for at in fields - {listing + 10, listing + 38}:
        for flip in (0x01, 0x08, 0xFF):
            damaged_check(SMALL[:at] + bytes([SMALL[at] ^ flip]) + SMALL[at + 1 :], tmp_path)


def test_a_size_that_passes_the_archives_end_reads_nothing(tmp_path):
    content = bytearray(saved(torch.save, noise(300)))
    content = content.replace(b"M,\1", b"M\0\xf0")  # the pickle's count, from 300 to 0xF000
    struct.pack_into("<II", content, content.rindex(b"archive/data/0") - 26, 0xF000, 0xF000)
    with moved() as counts:
        damaged_check(bytes(content), tmp_path)
    assert not counts["read"] and outcome(torch.load, tmp_path / "damaged")[0] is RuntimeError


@isolated
def test_a_forked_child_uses_the_loader_too_unless_it_is_a_dataloaders_worker(tmp_path):
    pinned.torch.save(STATE, path := tmp_path / "state.pt")

    def sample(_):
        with moved() as counts:
            return torch.equal(pinned.torch.load(path)["large"], STATE["large"]), counts["read"]

    if not (child := os.fork()):
        os._exit(sample(0) != (True, LARGE_BYTES))
    assert os.waitpid(child, 0)[1] == 0
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=sample, multiprocessing_context="fork"
    )
    assert list(loader) == [(True, 0)]
