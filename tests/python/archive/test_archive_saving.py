# SPDX-License-Identifier: MIT
"""pinned.torch.save, beside the real torch.save."""

import faulthandler
import fcntl
import gzip
import inspect
import io
import os
import pickle
import resource
import signal
import tempfile
import zipfile
from unittest import mock

import pinned.torch
import pytest
import torch
from archives import as_ours, io_error, moved, noise, saved, shrunk
from pinned._transfers import Transfers
from pinned.torch._archive import layout, places, saving
from support import MiB, isolated

STATE = {"large": noise(20 * MiB + 3), "step": torch.tensor(7), "more": [noise(MiB, seed=1)]}


@pytest.fixture(scope="module")
def wanted():
    return saved(torch.save, STATE)


def failure(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.type, str(caught.value)


def test_the_calls_have_pytorchs_signatures_and_can_be_pickled():
    for name in ("save", "load"):
        ours = getattr(pinned.torch, name)
        assert inspect.signature(ours) == inspect.signature(getattr(torch, name))
        assert pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.parametrize("name", ["model.pt", "a.b.ckpt", "bare", "größe.pt", "a\\b.pt", "dot."])
def test_a_file_is_stocks_byte_for_byte_and_its_checksums_are_right(tmp_path, name):
    torch.save(STATE, path := tmp_path / name)
    theirs = path.read_bytes()
    path.unlink()
    with moved() as counts:
        pinned.torch.save(STATE, path)
    assert path.read_bytes() == theirs and counts["written"] == len(theirs)
    assert zipfile.ZipFile(path).testzip() is None


@pytest.mark.parametrize(
    "settings", [{"save.compute_crc32": False}, {"save.storage_alignment": 4096}]
)
def test_pytorchs_settings_hold(settings):
    from torch.utils.serialization import config

    with config.patch(settings), moved() as counts:
        ours = saved(pinned.torch.save, STATE, pickle_protocol=4)
        assert ours == saved(torch.save, STATE, pickle_protocol=4)
    assert counts["written"] == len(ours)


@pytest.mark.parametrize(
    "sizes",
    [[1, 5 << 30, 1, 5 << 30, 0], [2**32 - 1], [2**32 - 2, 1], [2**32 - 81, 1], [1] * 66000],
    ids=["large", "at the limit", "below it", "a header at it", "many"],
)
def test_the_layout_is_stocks_past_the_limits_of_plain_zip(tmp_path, sizes):
    """PyTorch leaves holes for the data, so these files take no space."""
    writer = torch._C.PyTorchFileWriter(str(path := tmp_path / "a.pt"), False, 64)
    for number, size in enumerate(sizes):
        writer.write_record_metadata(f"data/{number}", size)
    writer.write_end_of_file()
    listed = [(info.filename.encode(), info.file_size) for info in zipfile.ZipFile(path).filelist]
    records = layout.records_place(listed, 64)
    parts = [layout.directory_make(records, [0] * len(records))]
    parts += [(record.header, layout.header_make(record)) for record in records]
    parts += [(record.end, layout.descriptor_make(record, 0)) for record in records]
    with open(path, "rb") as file:
        place = places.source_find(file, 0)
        assert all(place.read(offset, len(part)) == part for offset, part in parts)
        assert layout.directory_read(place.read, place.size) == {r[0]: r[1:3] for r in records}


@pytest.mark.parametrize("mode", ["wb", "w+b", "ab"])
@pytest.mark.parametrize("buffering", [0, -1])
def test_an_open_file_gets_the_archive_at_its_position(tmp_path, wanted, mode, buffering):
    with open(path := tmp_path / "file", mode, buffering) as file, moved() as counts:
        file.write(b"before")
        pinned.torch.save(STATE, file)
        assert path.read_bytes() == b"before" + wanted and file.tell() == 6 + len(wanted)
        file.write(b"after")
    assert path.read_bytes() == b"before" + wanted + b"after"
    assert counts["written"] == (0 if mode == "ab" else len(wanted))


def test_a_file_that_is_open_for_writing_only_keeps_its_lock(tmp_path, wanted):
    for locked in (False, True):
        with open(path := tmp_path / f"{locked}", "wb") as file:
            if locked:
                fcntl.lockf(file, fcntl.LOCK_EX)
            with places.destination_open(file, 0) as place:
                assert (place.fd == file.fileno()) == locked
            pinned.torch.save(STATE, file)
            assert places._is_locked(file.fileno()) == locked
        assert path.read_bytes() == wanted


def test_a_temporary_file_and_a_buffer_go_through_the_loader(tmp_path, wanted):
    for file in (tempfile.NamedTemporaryFile(dir=tmp_path), io.BytesIO()):  # noqa: SIM115
        with file, moved() as counts:
            pinned.torch.save(STATE, file)
            file.write(b"after")
            file.seek(0)
            assert file.read() == wanted + b"after" and counts["written"] == len(wanted)


def test_what_lies_around_the_position_is_kept(tmp_path, wanted):
    old = b"x" * (30 * MiB)
    for file in ((tmp_path / "file").open("w+b"), io.BytesIO()):
        with file:
            file.write(old)
            file.seek(5)
            pinned.torch.save(STATE, file)
            file.seek(0)
            assert file.read() == old[:5] + wanted + old[5 + len(wanted) :]


def test_anything_unusual_is_left_to_pytorch(tmp_path, wanted):
    class Counting(io.BytesIO):
        pass

    with moved() as counts:
        with gzip.open(tmp_path / "file.gz", "wb", 0) as file:
            pinned.torch.save(STATE, file)
        pinned.torch.save(STATE, buffer := Counting())
        pinned.torch.save(STATE, os.devnull)
        for state, options in [
            (noise(MiB), {}),
            ([noise(2000, seed=n) for n in range(5000)], {}),
            (STATE, {"_use_new_zipfile_serialization": False}),
        ]:
            assert saved(pinned.torch.save, state, **options) == saved(torch.save, state, **options)
        with torch.serialization.skip_data():
            pinned.torch.save(STATE, tmp_path / "skipped")
        with mock.patch.dict(places._FILE_SYSTEMS, clear=True):
            pinned.torch.save(STATE, tmp_path / "archive")
    assert not counts["written"] and not torch.load(tmp_path / "skipped")["large"].any()
    assert gzip.decompress((tmp_path / "file.gz").read_bytes()) == buffer.getvalue() == wanted
    assert (tmp_path / "archive").read_bytes() == wanted


def test_a_pytorch_with_another_layout_writes_its_own_files(wanted):
    saving._layout_is_stock.cache_clear()
    try:
        with mock.patch.object(layout, "_UTF8", 0):
            assert saved(pinned.torch.save, STATE) == wanted
    finally:
        saving._layout_is_stock.cache_clear()


def test_an_existing_file_is_written_in_place(tmp_path, wanted):
    (path := tmp_path / "real").write_bytes(bytes(30 * MiB))
    path.chmod(0o640)
    os.link(path, tmp_path / "hard")
    (tmp_path / "archive").symlink_to(path)
    pinned.torch.save(STATE, tmp_path / "archive")
    assert (tmp_path / "hard").read_bytes() == wanted and path.stat().st_mode & 0o777 == 0o640


def test_errors_are_stocks(tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    closed, reading = io.BytesIO(), (tmp_path / "old").open("rb")
    closed.close()
    for file in (tmp_path / "no/such", tmp_path, tmp_path / ".pt", "", closed, reading, 3):
        assert failure(pinned.torch.save, STATE, file) == failure(torch.save, STATE, file), file
    reading.close()
    unpicklable = [STATE, lambda: 0]
    ours = (
        failure(pinned.torch.save, unpicklable, tmp_path / "old"),
        (tmp_path / "old").read_bytes(),
    )
    theirs = failure(torch.save, unpicklable, tmp_path / "old"), (tmp_path / "old").read_bytes()
    assert ours == theirs


@isolated
def test_a_file_that_cannot_grow_fails_as_with_stock(tmp_path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 * MiB, resource.RLIM_INFINITY))
    path = tmp_path / "file"
    assert failure(pinned.torch.save, STATE, path) == failure(torch.save, STATE, path)


def at_batch(number, action):
    """Runs `action` in the place of one of a save's three batches."""
    start, calls = Transfers.start, iter(range(99))
    assert saving._layout_is_stock()
    replaced = as_ours(lambda *a, **k: action() if next(calls) == number else start(*a, **k))
    return mock.patch.object(Transfers, "start", replaced)


@pytest.mark.parametrize("batch", range(3))
def test_after_an_error_of_the_loader_pytorch_starts_over(tmp_path, wanted, batch):
    with open(tmp_path / "open", "wb") as file:
        for target in (tmp_path / "archive", file, buffer := io.BytesIO()):
            with at_batch(batch, io_error):
                pinned.torch.save(STATE, target)
    assert (tmp_path / "archive").read_bytes() == (tmp_path / "open").read_bytes() == wanted
    assert buffer.getvalue() == wanted


@pytest.mark.parametrize("batch", range(3))
@isolated
def test_a_killed_or_interrupted_save_leaves_nothing_that_loads(tmp_path, batch):
    path = tmp_path / "file"
    torch.save({"large": noise(20 * MiB + 3, seed=5)}, path)
    if not (child := os.fork()):
        with at_batch(batch, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            pinned.torch.save(STATE, path)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    with (
        at_batch(batch, mock.Mock(side_effect=KeyboardInterrupt)),
        pytest.raises(KeyboardInterrupt),
    ):
        pinned.torch.save(STATE, buffer := io.BytesIO())
    assert not buffer.getvalue()
    for options in ({}, {"mmap": True}):
        with pytest.raises(Exception):  # noqa: B017
            torch.load(path, **options)


@isolated
def test_an_error_from_a_signal_handler_reaches_the_program(tmp_path):
    def expire(*_):
        raise TimeoutError

    signal.signal(signal.SIGUSR1, expire)
    interrupt = as_ours(lambda: signal.raise_signal(signal.SIGUSR1))
    with at_batch(0, interrupt), pytest.raises(TimeoutError):
        pinned.torch.save(STATE, tmp_path / "file")


@isolated
def test_tensors_that_map_the_file_are_never_saved_over_it_as_zeros(tmp_path):
    torch.save(STATE, path := tmp_path / "file")
    for save in (pinned.torch.save, torch.save):
        if not (child := os.fork()):
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            save(torch.load(path, mmap=True), path)
            os._exit(0)
        assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGBUS
        assert not zipfile.is_zipfile(path)
        torch.save(STATE, path)


def test_saving_changes_no_tensor():
    tensor = torch.ones(100)
    with shrunk():
        saved(pinned.torch.save, tensor)
    assert tensor._version == 0 and tensor.untyped_storage().resizable()
