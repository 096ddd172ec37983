# SPDX-License-Identifier: MIT
"""Checkpoints while a framework changes what `torch.empty` returns."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import DEVICES, assert_same, to
from overrides import Halving, each_override
from pinned.torch import dcp as ours
from pinned.torch import load_file, load_into, safe_open, save_async, save_file


@pytest.fixture
def tensors():
    return {"a": torch.randn(4, 6), "b": torch.randn(100, 3), "empty": torch.randn(0, 2)}


def transposed(tensors):
    return {name: tensor.T.contiguous().T for name, tensor in tensors.items()}


@each_override
@pytest.mark.parametrize("device", DEVICES)
def test_loading(tmp_path, override, tensors, device):
    safetensors.torch.save_file(tensors, path := tmp_path / "file")
    target = transposed({n: torch.zeros_like(t, device=device) for n, t in tensors.items()})
    with override(), safe_open(path, "pt", device) as file:
        whole = load_file(path, device)
        singly = {name: file.get_tensor(name) for name in tensors}
        load_into(target, path)
    for loaded in (whole, singly, target):
        assert_same(loaded, tensors)


def test_a_mode_that_converts_does_not_change_how_a_slice_is_read(tmp_path, tensors):
    safetensors.torch.save_file(tensors, path := tmp_path / "file")
    with Halving():
        part = safe_open(path).get_slice("b")[1:]
    assert torch.equal(part.half(), tensors["b"][1:].half())


@each_override
@pytest.mark.parametrize("device", DEVICES)
def test_saving(tmp_path, override, tensors, device):
    source = transposed(to(tensors, device))
    with override():
        save_file(source, tmp_path / "file")
        save_async(source, tmp_path / "folder").result()
    assert_same(safetensors.torch.load_file(tmp_path / "file"), tensors)
    assert_same(load_file(tmp_path / "folder"), tensors)


@each_override
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints(tmp_path, override, tensors):
    ours._archive_ends.cache_clear()
    mine, theirs = ({n: torch.zeros_like(t) for n, t in tensors.items()} for _ in range(2))
    with override():
        dcp.save(tensors, storage_writer=ours.Writer(tmp_path))
        dcp.load(mine, storage_reader=ours.Reader(tmp_path))
    dcp.load(theirs, storage_reader=dcp.FileSystemReader(tmp_path))
    assert_same(mine, tensors)
    assert_same(theirs, tensors)
