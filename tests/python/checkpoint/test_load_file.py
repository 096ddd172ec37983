# SPDX-License-Identifier: MIT
import json

import pytest
import safetensors
import safetensors.torch
import torch
from checkpoints import DEVICES, every_dtype, raw
from disk import counted, evict, from_disk, need_disk
from pinned.torch import load_file
from support import FAKE_DRIVER, MiB, environment, python


def assert_same_as_safetensors(path, device):
    ours, theirs = load_file(path, device=device), safetensors.torch.load_file(path)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        expected = theirs[name]
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
        assert tensor.device.type == device
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert not tensor.numel() or raw(tensor) == raw(expected), name


def write(path, header, data=b"", size=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes((len(text) if size is None else size).to_bytes(8, "little") + text + data)
    return path


def entry(start, end, dtype="U8", shape=None):
    shape = [end - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize("device", DEVICES)
def test_every_dtype_and_shape(tmp_path, device):
    safetensors.torch.save_file(every_dtype(), tmp_path / "file", metadata={"format": "pt"})
    assert_same_as_safetensors(tmp_path / "file", device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding", range(3))
def test_unaligned_offsets(tmp_path, device, padding):
    header = {"c": entry(83, 89, "BF16", [3]), "a": entry(0, 3), "b": entry(3, 83, "F64", [2, 5])}
    text = json.dumps(header).encode() + b" " * padding
    assert_same_as_safetensors(write(tmp_path / "file", text, bytes(range(89))), device)


@pytest.mark.parametrize("device", DEVICES)
def test_many_tensors(tmp_path, device):
    count = 20_000
    header = {str(i): entry(i, i + 1) for i in range(count)}
    data = bytes(i % 251 for i in range(count))
    tensors = load_file(write(tmp_path / "file", header, data), device)
    assert raw(torch.cat(list(tensors.values()))) == data


def test_no_tensors_and_other_devices(tmp_path):
    assert load_file(write(tmp_path / "none", {})) == {}
    assert load_file(write(tmp_path / "one", {"a": entry(0, 1)}, b"x"), "meta")["a"].is_meta


@pytest.mark.parametrize(
    "header, data, size, words",
    [
        (b"{}", 0, 2**62, "header is too large"),
        (b"{}", 0, 100, "truncated"),
        (b"{", 0, None, "not valid JSON"),
        (b"\xff{}", 0, None, "not valid JSON"),
        (b"[" * 100_000, 0, None, "not valid JSON"),
        (b"[]", 0, None, "not a JSON object"),
        (b'{"a":1,"a":2}', 0, None, "'a' appears twice"),
        ({"a": 1}, 0, None, "'a' is not a JSON object"),
        ({"a": entry(0, 8)}, 7, None, "'a' overruns the file.*truncated"),
        ({"a": entry(0, 2**50)}, 7, None, "'a' overruns"),
        ({"a": entry(0, 8), "b": entry(7, 9)}, 9, None, "'a' and 'b' overlap"),
        ({"a": entry(0, 8), "b": entry(0, 8)}, 8, None, "overlap"),
        ({"a": entry(1, 8)}, 8, None, "no tensor covers"),
        ({"a": entry(0, 8)}, 9, None, "no tensor covers the last"),
        ({"a": entry(8, 0, shape=[8])}, 8, None, "data_offsets"),
        ({"a": entry(0, 8, "F32", [3])}, 8, None, "needs 12 bytes"),
        ({"a": entry(0, 8, "F31", [2])}, 8, None, "F31"),
        ({"a": entry(0, 3, "F4", [2, 3])}, 3, None, "even"),
        ({"a": entry(0, 8, shape=[-2, -4])}, 8, None, "shape"),
        ({"a": entry(0, 8, shape=[8.0])}, 8, None, "shape"),
        ({"a": entry(0, 0, shape=[2**62, 2**62, 0])}, 0, None, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_refused_before_allocating(tmp_path, monkeypatch, header, data, size, words):
    path = write(tmp_path / "bad.safetensors", header, bytes(data), size)
    with pytest.raises((safetensors.SafetensorError, RuntimeError)):
        safetensors.torch.load_file(path)
    monkeypatch.delattr("pinned.torch._checkpoint.loading.tensor_make")
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{words}"):
        load_file(path)


def test_loading_to_the_cpu_does_not_start_cuda(tmp_path):
    code = """
import ctypes, sys, pinned.torch
print(int(pinned.torch.load_file(sys.argv[1])["a"]))
print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""
    path = write(tmp_path / "file", {"a": entry(0, 1)}, b"\x07")
    value, status = python("-c", code, path, env=environment(**FAKE_DRIVER)).split()
    assert (value, status) == ("7", "3")  # CUDA_ERROR_NOT_INITIALIZED


def test_what_is_no_safetensors_file(tmp_path):
    (tmp_path / "short").write_bytes(b"abc")
    with pytest.raises(ValueError, match="truncated"):
        load_file(tmp_path / "short")
    with pytest.raises(FileNotFoundError):
        load_file(tmp_path / "missing")
    with pytest.raises(IsADirectoryError):
        load_file(tmp_path)


def test_what_else_safetensors_accepts(tmp_path):
    text = b'{"__metadata__":{"k":"1","k":"2"},"a":%s}' % json.dumps(entry(0, 1)).encode()
    path = write(tmp_path / "file", text, b"x")
    assert_same_as_safetensors(path, "cpu")
    for load in (load_file, safetensors.torch.load_file):
        assert raw(load(write(tmp_path / "plain", {"a": entry(0, 1)}, b"x"), None)["a"]) == b"x"
        assert raw(load(path, backend="pread")["a"]) == b"x"


def test_the_meta_device_reads_only_the_header(tmp_path):
    path = write(tmp_path / "file", {"a": entry(0, 4 * MiB)}, bytes(4 * MiB))
    assert counted("rchar", lambda: load_file(path, "meta")) < MiB


def test_a_cold_checkpoint_is_read_from_disk_once(tmp_path):
    need_disk(tmp_path)
    path = write(tmp_path / "file", {"a": entry(0, 4 * MiB)}, bytes(4 * MiB))
    evict(path)
    assert from_disk(lambda: load_file(path)) >= 4 * MiB
    assert from_disk(lambda: load_file(path)) < MiB
    assert from_disk(lambda: load_file(path, direct=True)) >= 4 * MiB
