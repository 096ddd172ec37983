# SPDX-License-Identifier: MIT
"""Checkpoints on a device that is neither the CPU nor CUDA. `lazy` needs no hardware."""

import pytest
import safetensors.torch
import torch
import torch._lazy.ts_backend
from checkpoints import assert_same, to
from pinned.torch import load_file, load_into, safe_open, save_async, save_file
from pinned.torch._checkpoint.tensors import BUFFER_BYTES
from support import MiB, isolated


def samples():
    return {
        "above_the_buffer": torch.arange(BUFFER_BYTES // 4 + 24, dtype=torch.int32).reshape(-1, 8),
        "one_byte_each": torch.tensor([-1, 3], dtype=torch.int8),
        "scalar": torch.tensor(3.0),
    }


@isolated
def test_tensors_of_any_size_load(tmp_path):
    torch._lazy.ts_backend.init()
    tensors = samples()
    path = tmp_path / "file"
    safetensors.torch.save_file(tensors, path)
    loaded = load_file(path, "lazy")
    assert {tensor.device.type for tensor in loaded.values()} == {"lazy"}
    assert_same(to(loaded, "cpu"), tensors)

    with safe_open(path, "pt", "lazy") as file:
        columns = file.get_slice("above_the_buffer")[:, 1:]
    assert torch.equal(columns.cpu(), tensors["above_the_buffer"][:, 1:])

    wide = {name: tensor.double() for name, tensor in tensors.items()}
    target = to({name: torch.zeros_like(tensor) for name, tensor in wide.items()}, "lazy")
    load_into(target, path)
    assert_same(to(target, "cpu"), wide)


@isolated
def test_random_values_are_fixed_by_a_step_as_for_pytorchs_own_copies(tmp_path):
    torch._lazy.ts_backend.init()
    for stepped in (False, True):
        tensor = torch.ones(100, device="lazy").bernoulli_(0.5) * 2
        if stepped:
            torch._lazy.mark_step()
        save_file({"a": tensor}, tmp_path / "file")
        for copy in (load_file(tmp_path / "file")["a"], tensor.cpu()):
            assert torch.equal(copy, (tensor * 1).cpu()) == stepped


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))


@isolated
def test_layers_of_one_shape_are_not_taken_to_be_tied(tmp_path):
    torch._lazy.ts_backend.init()
    path, saved, model = tmp_path / "file", two_layers().state_dict(), two_layers().to("lazy")
    safetensors.torch.save_file(saved, path)
    load_into(model, path)
    assert_same(to(model.state_dict(), "cpu"), saved)

    del saved["1.weight"]
    safetensors.torch.save_file(saved, path)
    with pytest.raises(ValueError, match=r"missing keys: '1\.weight'"):
        load_into(model, path)

    model[1].weight = model[0].weight
    assert load_into(model, path) == ([], [])
    assert torch.equal(model[1].weight.cpu(), saved["0.weight"])


@isolated
def test_tensors_of_any_size_are_saved(tmp_path):
    torch._lazy.ts_backend.init()
    tensors = samples()
    lazy = to(tensors, "lazy")
    save_file(lazy, tmp_path / "file")
    assert_same(safetensors.torch.load_file(tmp_path / "file"), tensors)
    for staging_max in (None, 16 * MiB):
        save_async(lazy, tmp_path / f"{staging_max}", staging_max=staging_max).result()
        assert_same(load_file(tmp_path / f"{staging_max}"), tensors)
