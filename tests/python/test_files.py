# SPDX-License-Identifier: MIT
import os

import numpy as np
import pinned
import pytest
from support import MiB

DATA = np.random.default_rng(1).bytes(5 * MiB + 7)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def test_read_makes_a_pinned_array(path):
    pool = pinned.Pool(cuda="off")
    array = pinned.read(path, offset=3, pool=pool)
    assert array.tobytes() == DATA[3:]
    assert pool.stats().requested_bytes == len(DATA) - 3
    assert pinned.read(str(path), offset=4097, size=11).tobytes() == DATA[4097:4108]
    assert pinned.read(path, offset=len(DATA)).size == 0


def test_read_into_what_the_caller_has(path):
    array = np.zeros((3, 1000), np.float32)
    with open(path, "rb", buffering=0) as file:
        pinned.read(file, array[1], offset=5)
        assert pinned.read(file.fileno(), bytearray(9), size=4) == DATA[:4] + bytes(5)
        assert file.tell() == 0
    assert array.tobytes() == bytes(4000) + DATA[5:4005] + bytes(4000)


def test_write_changes_only_its_range(path, tmp_path):
    pinned.write(path, b"abc", offset=2, durable=True)
    assert path.read_bytes() == DATA[:2] + b"abc" + DATA[5:]
    pinned.write(tmp_path / "new", pinned.read(path))
    assert (tmp_path / "new").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda path: pinned.read(path.parent / "missing"), FileNotFoundError, "missing"),
        (lambda path: pinned.read(path.parent, size=1), OSError, "directory"),
        (lambda path: pinned.read(path, size=len(DATA) + 1), (OSError, ValueError), "end"),
        (lambda path: pinned.read(path, offset=len(DATA) + 1), ValueError, "past the end"),
        (lambda path: pinned.read(path, offset=-1), ValueError, "offset"),
        (lambda path: pinned.read(path, b"fixed"), ValueError, "read-only"),
        (lambda path: pinned.read(path, np.zeros(8)[::2]), ValueError, "contiguous"),
        (lambda path: pinned.read(path, np.empty(8, object)), ValueError, "objects"),
        (lambda path: pinned.read(path, bytearray(2), size=3), ValueError, "destination of 2"),
    ],
)
def test_bad_input_is_named(path, call, error, words):
    with pytest.raises(error, match=words):
        call(path)


def test_fifo_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match="regular file"):
        pinned.read(tmp_path / "fifo")


class Converted:
    """Like an image or a table, whose array is a view of a copy made for the occasion."""

    def __array__(self, dtype=None, copy=None):
        return np.frombuffer(bytearray(DATA * 8), np.uint8)


def test_memory_made_for_the_call_lasts_until_it_is_written(tmp_path):
    pinned.write(tmp_path / "new", Converted())
    assert (tmp_path / "new").read_bytes() == DATA * 8


def test_read_into_a_copy_is_refused(path):
    with pytest.raises(ValueError, match="its own memory"):
        pinned.read(path, Converted(), size=10)
