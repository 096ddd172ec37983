# SPDX-License-Identifier: MIT
"""install(checkpoints=True), with the real safetensors and transformers.

Without a GPU these run on the fake one, which copies but runs no kernels.
"""

import builtins
import gc
import os
import queue
import signal
import sys
import weakref
from unittest import mock

import huggingface_hub
import pinned.torch
import pytest
import safetensors
import safetensors.torch
import torch
from checkpoints import assert_same, few_descriptors, raw, state, to
from disk import counted
from overrides import Halving
from pinned.torch._checkpoint import saving, takeover
from safetensors import safe_open as imported_earlier
from support import RUNTIME, MiB, isolated, open_descriptors

on_a_gpu = isolated(**({} if torch.cuda.is_available() else RUNTIME))


def through_the_loader(action):
    """The original maps files, so only the loader's reads are counted."""
    results = []
    return counted("rchar", lambda: results.append(action())), results[0]


def refusals_check(path):
    with pytest.raises(FileNotFoundError):
        safetensors.safe_open(path.parent / "absent", "pt", "cuda")
    with safetensors.safe_open(path, "pt", "cuda") as file:
        with pytest.raises(safetensors.SafetensorError, match="does not contain"):
            file.get_tensor("absent")
        with pytest.raises(IndexError):
            file.get_slice("weight")[5000]
    with pytest.raises(safetensors.SafetensorError, match="closed"):
        file.get_tensor("weight")
    big = torch.ones(1024, 4096).cuda()
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file({"a": big, "b": big}, path)
    with pytest.raises(ValueError, match="non contiguous"):
        safetensors.torch.save_file({"a": big.T}, path)
    with pytest.raises(safetensors.SafetensorError, match="No such file"):
        safetensors.torch.save_file({"a": big}, path.parent / "absent" / "file")


@on_a_gpu
def test_the_calls_of_safetensors(tmp_path):
    path, tensors = tmp_path / "file", {"weight": torch.randn(1024, 8192), **state(1)}
    for _ in range(2):
        pinned.torch.install(checkpoints=True)

    with mock.patch.object(saving, "files_write", wraps=saving.files_write) as write:
        safetensors.torch.save_file(to(tensors, 0), path, {"k": "v"})
    assert write.called
    assert path.read_bytes() == safetensors.torch.save(tensors, {"k": "v"})

    count, loaded = through_the_loader(lambda: safetensors.torch.load_file(path, "cuda"))
    assert count >= 4 * MiB and all(tensor.is_cuda for tensor in loaded.values())
    assert_same(loaded, tensors)
    with imported_earlier(path, framework="pt", device=0) as file:
        assert (file.keys(), file.metadata()) == (sorted(tensors), {"k": "v"})
        count, weight = through_the_loader(lambda: file.get_tensor("weight"))
        assert count >= 4 * MiB and raw(weight) == raw(tensors["weight"])
        assert isinstance(file, safetensors.safe_open)
        count, half = through_the_loader(lambda: file.get_slice("weight")[:, 4096:])
        assert count >= 16 * MiB and raw(half) == raw(tensors["weight"][:, 4096:])

    count, loaded = through_the_loader(lambda: safetensors.torch.load_file(path))
    assert count < MiB and type(loaded["weight"]) is torch.Tensor
    assert safetensors.safe_open(path, "np").get_slice("weight")[:].tobytes() == raw(weight)

    refusals_check(path)

    opened = safetensors.safe_open(path, "pt", "cuda")
    safetensors.torch.save_file({"weight": torch.zeros(1024, 1024)}, path)
    assert raw(opened.get_tensor("weight")) == raw(tensors["weight"])


@on_a_gpu
def test_a_file_opened_for_the_cpu_is_the_originals(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1024, 4096)}, path := tmp_path / "file")
    original = type(safetensors.safe_open(path, "pt"))
    pinned.torch.install(checkpoints=True)
    torch.cuda.init()
    file = safetensors.safe_open(path, "pt")
    assert type(file) is original and isinstance(file, safetensors.safe_open)
    parameter = torch.nn.Parameter(file.get_slice("weight")[:])
    assert type(parameter) is torch.nn.Parameter
    tensor = file.get_slice("weight")[:]
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)).zero_()
    assert type(tensor) is torch.Tensor and not tensor.cuda().cpu().any()


@on_a_gpu
def test_an_open_file_is_read_with_no_descriptor_to_spare(tmp_path):
    safetensors.torch.save_file(tensors := {"weight": torch.ones(4 * MiB)}, path := tmp_path / "a")
    pinned.torch.install(checkpoints=True)
    file = safetensors.safe_open(path, "pt", "cuda")
    file.get_tensor("weight"), tensors["weight"].cuda()
    with few_descriptors(-open_descriptors()):
        loaded = [file.get_tensor("weight"), file.get_slice("weight")[:]]
    assert all(raw(tensor) == raw(tensors["weight"]) for tensor in loaded)


@on_a_gpu
def test_a_full_pool_leaves_a_save_to_the_original(tmp_path):
    tensors, path = {"weight": torch.randn(4 * MiB)}, tmp_path / "file"
    pinned.torch.install(checkpoints=True)
    pinned.configure(host_max="4M")
    full, on_gpu = pinned.empty(4 * MiB, "u1"), to(tensors, 0)
    weight = weakref.ref(on_gpu["weight"])
    gc.disable()
    safetensors.torch.save_file(on_gpu, path)
    del on_gpu
    assert weight() is None
    assert_same(safetensors.torch.load_file(path), tensors)
    assert os.listdir(tmp_path) == ["file"] and pinned.stats().reserved_bytes == full.nbytes


@pytest.mark.parametrize("kind", ["TimeoutError", "RuntimeError"])
@on_a_gpu
def test_an_error_from_a_signal_handler_reaches_the_program(tmp_path, kind):
    tensors, path, error = {"weight": torch.ones(4 * MiB)}, tmp_path / "a", getattr(builtins, kind)
    safetensors.torch.save_file(tensors, path)
    pinned.torch.install(checkpoints=True)

    def deadline(*_):
        raise error("too late")

    def interrupted(*_, **__):
        signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, deadline)
    file = safetensors.safe_open(path, "pt", "cuda")
    for owner, name, call in (
        (takeover, "Checkpoint", lambda: file.get_tensor("weight")),
        (takeover.Checkpoint, "read", lambda: file.get_tensor("weight")),
        (takeover.Checkpoint, "read", lambda: file.get_slice("weight")[:]),
        (takeover.Checkpoint, "load", lambda: safetensors.torch.load_file(path, "cuda")),
        (saving, "file_save", lambda: safetensors.torch.save_file(to(tensors, 0), path)),
    ):
        with mock.patch.object(owner, name, interrupted), pytest.raises(error, match="too late"):
            call()


@on_a_gpu
def test_so_does_one_that_the_handler_gets_from_the_standard_library(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(4 * MiB)}, path := tmp_path / "a")
    pinned.torch.install(checkpoints=True)
    file = safetensors.safe_open(path, "pt", "cuda")
    signal.signal(signal.SIGUSR1, lambda *_: queue.Queue().get_nowait())
    read = mock.Mock(side_effect=lambda *_: signal.raise_signal(signal.SIGUSR1))
    with mock.patch.object(takeover.Checkpoint, "read", read), pytest.raises(queue.Empty):
        file.get_tensor("weight")


@on_a_gpu
def test_so_does_one_that_comes_as_a_read_closes_its_file(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(4 * MiB)}, path := tmp_path / "a")
    pinned.torch.install(checkpoints=True)
    file, close = safetensors.safe_open(path, "pt", "cuda"), os.close
    file.get_tensor("weight")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def interrupted(fd):
        close(fd)
        signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(os, "close", interrupted), pytest.raises(SystemExit):
        file.get_tensor("weight")


@on_a_gpu
def test_small_tensors_are_left_to_the_original(tmp_path):
    safetensors.torch.save_file(state(1, count=5000), many := tmp_path / "many")
    safetensors.torch.save_file(
        state(1) | {"large": torch.ones(4 * MiB)}, mixed := tmp_path / "mix"
    )
    original = type(safetensors.safe_open(many, "pt"))
    pinned.torch.install(checkpoints=True)
    assert type(safetensors.safe_open(many, "pt", "cuda")) is original
    with mock.patch.object(takeover, "Checkpoint", None):  # so the header is not parsed again
        file = safetensors.safe_open(mixed, "pt", "cuda")
        assert raw(file.get_tensor("layer.1")) == raw(state(1)["layer.1"])


def under_halving(read):
    with Halving():
        return read()


def under_grad(read):
    return torch.func.grad(lambda x: (x, read()), has_aux=True)(torch.ones(()))[1]


def under_functionalize(read):
    return torch.func.functionalize(read)()


@pytest.mark.parametrize("way", ["under_halving", "under_grad", "under_functionalize"])
@on_a_gpu
def test_a_slice_under_a_mode_or_a_transform_is_the_originals(tmp_path, way):
    safetensors.torch.save_file({"w": torch.randn(1025, 8192)}, path := tmp_path / "file")

    def read():
        return safetensors.safe_open(path, "pt", "cuda").get_slice("w")[1:]

    expected = globals()[way](read)
    pinned.torch.install(checkpoints=True)
    assert_same({"w": globals()[way](read)}, {"w": expected})


class KeepingOnTheHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].cpu() if function is torch.Tensor.to else function(*args, **(kwargs or {}))


@on_a_gpu
def test_a_mode_sees_tensors_go_to_their_device(tmp_path):
    safetensors.torch.save_file(tensors := {"w": torch.randn(1024, 8192)}, tmp_path / "file")
    for _ in ("with the original", "and with ours"):
        with KeepingOnTheHost():
            loaded = safetensors.torch.load_file(tmp_path / "file", "cuda")
        assert loaded["w"].is_cpu and torch.equal(loaded["w"], tensors["w"])
        pinned.torch.install(checkpoints=True)


@on_a_gpu
def test_more_handles_and_slices_than_descriptors(tmp_path):
    weight = torch.randn(1024, 4096)
    safetensors.torch.save_file({"weight": weight}, path := tmp_path / "file")
    pinned.torch.install(checkpoints=True)
    with few_descriptors():
        files = [safetensors.safe_open(path, "pt", "cuda") for _ in range(300)]
        slices = [file.get_slice("weight") for file in files]
        path.unlink()
        assert raw(slices[-1][:]) == raw(weight)


@on_a_gpu
def test_a_method_that_the_original_lacks_is_lacking(tmp_path):
    class Older:
        def __init__(self, *_):
            pass

    safetensors.torch.save_file({"weight": torch.ones(4 * MiB)}, path := tmp_path / "file")
    safetensors.torch.safe_open = safetensors.safe_open = Older
    pinned.torch.install(checkpoints=True)
    assert not hasattr(safetensors.safe_open(path, "pt", "cuda"), "get_tensors")
    assert not hasattr(safetensors.safe_open, "get_tensors")


def save_in_place(tensors, filename, metadata=None):
    """As safetensors saves before 0.8."""
    with open(filename, "wb") as file:
        file.write(safetensors.torch.save(tensors, metadata))


@on_a_gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_a_save_leaves_the_modes_and_links_that_the_original_does(tmp_path, in_place):
    tensors = {"weight": torch.ones(4 * MiB).cuda()}

    def outcome(folder):
        folder.mkdir()
        for name, mode in {"private": 0o600, "shared": 0o664, "blob": 0o644, "twin": 0o644}.items():
            (folder / name).touch()
            (folder / name).chmod(mode)
        (folder / "soft").symlink_to("blob")
        os.link(folder / "twin", folder / "hard")
        for name in ("new", "private", "shared", "soft", "hard"):
            safetensors.torch.save_file(tensors, folder / name)
        return {p.name: (p.lstat().st_mode, p.stat().st_size) for p in folder.iterdir()}

    if in_place:
        safetensors.torch.save_file = save_in_place
    expected = outcome(tmp_path / "stock")
    pinned.torch.install(checkpoints=True)
    with mock.patch.object(saving, "files_write", wraps=saving.files_write) as write:
        assert outcome(tmp_path / "ours") == expected
    assert write.called


@pytest.fixture
def model():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        # The download's own first request has no time limit, and a firewall may never answer it.
        revision = huggingface_hub.model_info(name, timeout=5).sha
        return huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=["config.json", "model.safetensors"]
        )
    except Exception as error:  # its class depends on the hub's HTTP library
        pytest.skip(f"the model cannot be downloaded: {error}")


@on_a_gpu
def test_a_public_model(tmp_path, model):
    from transformers import AutoModel

    stock = AutoModel.from_pretrained(model)
    expected = stock.state_dict()
    stock.config.save_pretrained(tmp_path)
    pinned.torch.save_async(to(expected, 0), tmp_path).result()
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert_same(AutoModel.from_pretrained(tmp_path).state_dict(), expected)

    pinned.torch.install(checkpoints=True)
    for folder in (model, tmp_path):
        ours = AutoModel.from_pretrained(folder, device_map="cuda")
        assert ours.device.type == "cuda"
        assert_same(ours.state_dict(), expected)
    ours = AutoModel.from_pretrained(model)
    assert {type(parameter) for parameter in ours.parameters()} == {torch.nn.Parameter}
    tokens = torch.arange(1000, 1010)[None]
    assert torch.equal(ours(tokens).last_hidden_state, stock(tokens).last_hidden_state)

    empty = AutoModel.from_config(stock.config)
    assert pinned.torch.load_into(empty, model, strict=False).missing_keys == []
    assert_same(empty.state_dict(), expected)
