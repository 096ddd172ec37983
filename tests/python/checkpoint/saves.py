# SPDX-License-Identifier: MIT
"""The two ways to save a checkpoint into a folder, and checks on what they leave there."""

import contextlib
import json
import os
import threading

import pytest
import safetensors.torch
from pinned.torch import save_async, save_file
from pinned.torch._checkpoint import saving

INDEX = "model.safetensors.index.json"


def stock_load(folder):
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    return dict(item for f in files for item in safetensors.torch.load_file(folder / f).items())


def as_file(tensors, folder, **options):
    save_file(tensors, folder / "model.safetensors", **options)


def as_shards(tensors, folder, **options):
    save_async(tensors, folder, **options).result()


def assert_tidy(folder):
    expected = {"model.safetensors"}
    if (folder / INDEX).exists():
        expected = {INDEX, *json.loads((folder / INDEX).read_text())["weight_map"].values()}
    assert set(os.listdir(folder)) == expected


both_ways = pytest.mark.parametrize("save", [as_file, as_shards])


@contextlib.contextmanager
def writes_held():
    go, write = threading.Event(), saving.files_write
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(saving, "files_write", lambda *a: go.wait() and write(*a))
        try:
            yield
        finally:
            go.set()
