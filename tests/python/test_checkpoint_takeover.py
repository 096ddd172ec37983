# SPDX-License-Identifier: MIT
"""install(checkpoints=True), with the real safetensors and transformers.

Without a GPU these run on the fake one, which copies but runs no kernels.
"""

import copy
import io

import huggingface_hub
import pinned.torch
import pytest
import safetensors
import safetensors.torch
import torch
from checkpoints import assert_same, raw, state, to
from disk import counted
from safetensors import safe_open as imported_earlier
from support import RUNTIME, MiB, isolated

on_a_gpu = isolated(**({} if torch.cuda.is_available() else RUNTIME))


def through_the_loader(action):
    """The original maps files, so only the loader's reads are counted."""
    results = []
    return counted("rchar", lambda: results.append(action())), results[0]


def slices_check(path, weight):
    def untouched():
        return safetensors.safe_open(path, "pt").get_slice("weight")[256:]

    moves = [
        lambda t: t.to("cuda"),
        lambda t: t.to(device=0, dtype=torch.float32),
        lambda t: t.cuda(non_blocking=True),
    ]
    for move in moves:
        tensor = untouched()
        count, moved = through_the_loader(lambda: move(tensor))  # noqa: B023
        assert 3 * MiB <= count < 4 * MiB
        assert type(moved) is type(tensor) is torch.Tensor and moved.is_cuda
        assert raw(moved) == raw(tensor) == raw(weight[256:])

    changes = [
        lambda t: t.zero_(),
        lambda t: t.numpy().fill(0),
        lambda t: t.data[...].fill_(0),
        lambda t: torch.zeros(t.size(), out=t),
    ]
    for change in changes:
        change(tensor := untouched())
        assert not tensor.cuda().cpu().any()

    torch.save({"t": untouched()}, file := io.BytesIO())
    file.seek(0)
    uses = [torch.load(file)["t"], copy.deepcopy(untouched()), torch.cat([untouched()])]
    for result in [*uses, untouched().to("cpu", torch.float32), untouched().to(weight)]:
        assert type(result) is torch.Tensor and torch.equal(result, weight[256:])
    assert isinstance(torch.nn.Parameter(untouched()), torch.nn.Parameter)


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
    big = torch.ones(1024, 1024).cuda()
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file({"a": big, "b": big}, path)
    with pytest.raises(ValueError, match="non contiguous"):
        safetensors.torch.save_file({"a": big.T}, path)
    with pytest.raises(safetensors.SafetensorError, match="No such file"):
        safetensors.torch.save_file({"a": big}, path.parent / "absent" / "file")


@on_a_gpu
def test_the_calls_of_safetensors(tmp_path):
    path, tensors = tmp_path / "file", {"weight": torch.randn(1024, 1024), **state(1)}
    for _ in range(2):
        pinned.torch.install(checkpoints=True)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(safetensors.torch, "serialize_file")
        safetensors.torch.save_file(to(tensors, 0), path, {"k": "v"})
    assert path.read_bytes() == safetensors.torch.save(tensors, {"k": "v"})

    count, loaded = through_the_loader(lambda: safetensors.torch.load_file(path, "cuda"))
    assert count >= 4 * MiB and all(tensor.is_cuda for tensor in loaded.values())
    assert_same(loaded, tensors)
    with imported_earlier(path, framework="pt", device=0) as file:
        assert (file.keys(), file.metadata()) == (sorted(tensors), {"k": "v"})
        count, weight = through_the_loader(lambda: file.get_tensor("weight"))
        assert count >= 4 * MiB and raw(weight) == raw(tensors["weight"])
        assert raw(file.get_slice("weight")[:, 512:]) == raw(tensors["weight"][:, 512:])

    count, loaded = through_the_loader(lambda: safetensors.torch.load_file(path))
    assert count < MiB and type(loaded["weight"]) is torch.Tensor
    assert safetensors.safe_open(path, "np").get_slice("weight")[:].tobytes() == raw(weight)

    slices_check(path, tensors["weight"])
    refusals_check(path)

    opened = safetensors.safe_open(path, "pt", "cuda")
    safetensors.torch.save_file({"weight": torch.zeros(1024, 1024)}, path)
    assert raw(opened.get_tensor("weight")) == raw(tensors["weight"])


@pytest.fixture
def model():
    try:
        return huggingface_hub.snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2",
            allow_patterns=["config.json", "model.safetensors"],
        )
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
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
    large = sum(tensor.nbytes for tensor in expected.values() if tensor.nbytes >= MiB)
    for folder in (model, tmp_path):
        count, ours = through_the_loader(
            lambda: AutoModel.from_pretrained(folder, device_map="cuda")  # noqa: B023
        )
        assert count >= large and ours.device.type == "cuda"
        assert_same(ours.state_dict(), expected)
    ours = AutoModel.from_pretrained(model)
    assert {type(parameter) for parameter in ours.parameters()} == {torch.nn.Parameter}
    tokens = torch.arange(1000, 1010)[None]
    assert torch.equal(ours(tokens).last_hidden_state, stock(tokens).last_hidden_state)

    empty = AutoModel.from_config(stock.config)
    assert pinned.torch.load_into(empty, model, strict=False).missing_keys == []
    assert_same(empty.state_dict(), expected)
