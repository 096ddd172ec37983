# SPDX-License-Identifier: MIT
"""safe_open, load_into and folders. test_load_file.py has the format itself."""

import copy
import json
import os
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake
import pinned
import pytest
import safetensors
import torch
from checkpoints import DEVICES, assert_same, every_dtype, few_descriptors, raw, shrink, state, to
from disk import counted
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from pinned._transfers import Transfers
from pinned.torch import load_file, load_into, safe_open
from safetensors.torch import save_file, save_model
from support import RUNTIME, MiB, isolated, open_descriptors

INDEX = "model.safetensors.index.json"
SHAPES = [(), (0, 4), (700,), (40, 300), (5, 1, 130), (6, 7, 90), (3, 4, 5, 70)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def test_safe_open_answers_as_safetensors_does(path):
    save_file(every_dtype(), path, {"format": "pt", "ü": "1"})
    with safe_open(path, framework="pt") as ours, safetensors.safe_open(path, "pt") as theirs:
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        assert sorted(ours.offset_keys()) == ours.keys()
        assert_same(ours.get_tensors(), theirs.get_tensors())
        for name in theirs.offset_keys():
            mine, other = ours.get_slice(name), theirs.get_slice(name)
            assert (mine.get_shape(), mine.get_dtype()) == (other.get_shape(), other.get_dtype())
            assert_same({name: ours.get_tensor(name)}, {name: theirs.get_tensor(name)})
        with pytest.raises(KeyError, match="does not hold tensor 'absent'"):
            ours.get_tensor("absent")


@pytest.mark.parametrize("direct", [None, True])
@isolated(**({} if torch.cuda.is_available() else RUNTIME))
def test_tensors_and_rows_go_to_cuda_one_at_a_time(path, direct):
    save_file(tensors := every_dtype() | {"rows": torch.randn(1024, 1024)}, path)
    with safe_open(path, "pt", "cuda", direct=direct) as file:
        loaded = {name: file.get_tensor(name) for name in tensors}
        loaded["part"], tensors["part"] = file.get_slice("rows")[3:900], tensors["rows"][3:900]
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same(loaded, tensors)


@isolated(**RUNTIME, PINNED_CONF="host_max:2M")
def test_a_small_tensor_needs_no_pinned_memory(path):
    save_file(tensors := {"bias": torch.randn(16)}, path)
    pinned.torch.install()
    _all_of_it = torch.empty(2 * MiB, dtype=torch.uint8, pin_memory=True)
    assert_same({"bias": safe_open(path, "pt", "cuda").get_tensor("bias")}, tensors)


def reads_ones_as_a_daemon(file):
    """A daemon closes the descriptors that it did not open, and then reuses their numbers."""
    os.closerange(3, 256)
    while os.open("/dev/zero", os.O_RDONLY) < 255:
        pass
    with file:
        right = all(bool((file.get_tensor(name) == 1).all()) for name in ("small", "large"))
    return right and all(os.read(fd, 1) == b"\0" for fd in range(3, 256))


def in_child(function):
    if not (child := os.fork()):
        try:
            os._exit(not function())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.fixture
def ones(path):
    save_file({"small": torch.ones(4), "large": torch.ones(1 << 18)}, path)
    return path


@isolated
def test_a_daemon_reads_the_right_file(ones):
    def daemon():
        file = safe_open(ones)
        file.get_tensor("small"), file.get_tensor("large")
        return reads_ones_as_a_daemon(file)

    assert in_child(daemon)


@isolated
def test_so_does_one_that_is_forked_while_another_thread_reads(ones):
    file, reading, forked = safe_open(ones), threading.Event(), threading.Event()
    real = Transfers.start

    def start(*arguments, **options):
        Transfers.start = real
        reading.set()
        forked.wait()
        return real(*arguments, **options)

    Transfers.start = start
    with ThreadPoolExecutor() as threads:
        tensor = threads.submit(file.get_tensor, "large")
        reading.wait()
        right = in_child(lambda: reads_ones_as_a_daemon(file))
        forked.set()
    assert right and bool((tensor.result() == 1).all())


def test_an_error_from_a_signal_handler_ends_a_small_read(ones, monkeypatch):
    def interrupted(*_):
        raise TimeoutError("too late")

    file = safe_open(ones)
    monkeypatch.setattr(os, "preadv", interrupted)
    with pytest.raises(TimeoutError, match="too late"):
        file.get_tensor("small")


def test_a_slice_outlasts_its_handle_and_holds_no_descriptor(path):
    save_file(state(1), path)
    load_file(path)
    before = open_descriptors()
    with safe_open(path, "pt") as file:
        part = file.get_slice("layer.1")
        file.get_tensor("layer.0")
    with pytest.raises(ValueError, match="closed"):
        file.keys()
    assert torch.equal(part[5:9], state(1)["layer.1"][5:9])
    assert open_descriptors() == before
    del part
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("kind", [safe_open, safetensors.safe_open])
@pytest.mark.parametrize("change", [os.unlink, lambda path: save_file(state(2), path)])
def test_a_handle_keeps_to_the_file_that_it_opened(path, kind, change):
    save_file(state(1) | {"empty": torch.ones(0)}, path)
    file = kind(path, "pt")
    change(path)
    assert_same(file.get_tensors(), state(1) | {"empty": torch.ones(0)})
    assert torch.equal(file.get_slice("layer.3")[5::7], state(1)["layer.3"][5::7])


@pytest.mark.parametrize("change", [os.unlink, lambda path: save_file(state(2), path)])
def test_a_file_that_is_replaced_between_two_tensors(path, change):
    save_file(tensors := state(1), path)
    first, second = safe_open(path), safe_open(path)
    first.get_tensor("layer.0")
    change(path)
    for file in (first, second, first):
        assert_same({name: file.get_tensor(name) for name in tensors}, tensors)


def test_a_file_that_is_cut_after_it_was_opened(path):
    save_file(state(1), path)
    file = safe_open(path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises((OSError, ValueError), match="end"):
        file.get_tensor("layer.5")


def test_more_files_than_descriptors(tmp_path):
    tensors = state(1, count=400, size=3)
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / name)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {name: name for name in tensors}}))
    with few_descriptors():
        slices = {name: safe_open(tmp_path / name).get_slice(name) for name in tensors}
        assert_same({name: part[:] for name, part in slices.items()}, tensors)
        files = {name: safe_open(tmp_path / name) for name in tensors}
        assert_same({name: file.get_tensor(name) for name, file in files.items()}, tensors)
        assert_same(load_file(tmp_path), tensors)
        load_into(target := state(2, count=400, size=3), tmp_path)
    assert_same(target, tensors)


def test_f4_is_sliced_by_the_shape_that_it_reports(path):
    pairs = torch.arange(32, dtype=torch.uint8).view(4, 8)
    save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, path)
    part = safe_open(path).get_slice("w")
    assert part.get_shape() == [4, 16]
    assert raw(part[:, :8]) == raw(pairs[:, :4]) and raw(part[1::2, 8:]) == raw(pairs[1::2, 4:])
    assert raw(part[2]) == raw(pairs[2]) and part[None, 2:].shape == (1, 2, 8)
    for index in [(..., 0), (0, 0), (..., slice(1, 5)), (..., slice(3)), (..., slice(0, 8, 2))]:
        with pytest.raises(ValueError, match="two values in each byte"):
            part[index]


@pytest.mark.parametrize("kind, shape", [("F6_E2M3", [4]), ("F6_E3M2", [4]), ("F4", [2, 3])])
def test_a_tensor_that_pytorch_cannot_hold_leaves_the_others_readable(path, kind, shape):
    header = {
        "a": {"dtype": kind, "shape": shape, "data_offsets": [0, 3]},
        "b": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"aaab")
    for file in (safe_open(path), safetensors.safe_open(path, "pt")):
        assert raw(file.get_tensor("b")) == b"b"
        assert (file.get_slice("a").get_dtype(), file.get_slice("a").get_shape()) == (kind, shape)
    assert load_into({"b": torch.zeros(1)}, path, strict=False) == ([], ["a"])
    with pytest.raises(ValueError, match="tensor 'a'"):
        load_file(path)


@pytest.fixture(scope="module")
def shapes_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("slices") / "file"
    tensors = {f"{s}": torch.randn(s) for s in SHAPES}
    save_file(tensors | {f"{name} half": t.half() for name, t in tensors.items()}, path)
    return path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("small_buffers", [False, True])
@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(data=st.data())
def test_any_slice_is_what_safetensors_gives(shapes_file, device, small_buffers, data):
    shape = data.draw(st.sampled_from(SHAPES))
    name = f"{shape}" + data.draw(st.sampled_from(["", " half"]))
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    index = tuple(  # PyTorch has no negative steps
        slice(i.stop, i.start, -i.step) if isinstance(i, slice) and (i.step or 1) < 0 else i
        for i in (index if isinstance(index, tuple) else [index])
    )
    expected = safetensors.safe_open(shapes_file, "pt").get_slice(name)[index]
    with pytest.MonkeyPatch.context() as monkeypatch:
        if small_buffers:
            shrink(monkeypatch)
        ours = safe_open(shapes_file, "pt", device).get_slice(name)[index]
    assert ours.device.type == device
    assert_same({name: ours}, {name: expected})


def test_unusual_and_bad_indices(shapes_file):
    ours, theirs = (
        kind(shapes_file, "pt").get_slice("(6, 7, 90)")
        for kind in (safe_open, safetensors.safe_open)
    )
    for index in ([0, 5, 2], (slice(1, 3), torch.tensor([6, 0])), True, slice(9, 99)):
        assert torch.equal(ours[index], theirs[index])
    for index, error in [(6, IndexError), ((0,) * 4, IndexError), (slice(0, 3, -1), ValueError)]:
        for part in (ours, theirs):
            with pytest.raises(error):
                part[index]


@pytest.mark.parametrize("index", [slice(128, 256), (slice(None), slice(512, 1024))])
def test_a_rank_reads_its_share(path, index):
    weight = torch.randn(1024, 4096).bfloat16()
    save_file({"weight": weight}, path)
    part = safe_open(path, "pt").get_slice("weight")
    assert torch.equal(part[index], weight[index])
    assert weight.nbytes / 8 <= counted("rchar", lambda: part[index]) < 1.05 * weight.nbytes / 8


def sharded(folder, tensors, index=INDEX):
    names = {name: f"part-{n % 3:05}-of-00003.safetensors" for n, name in enumerate(tensors)}
    for file in set(names.values()):
        save_file({n: t for n, t in tensors.items() if names[n] == file}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": names}))
    return names


@pytest.mark.parametrize(
    "index",
    [
        INDEX,
        INDEX.upper(),
        "model.safetensors.index.fp16.json",
        "diffusion_pytorch_model.safetensors.fp16.index.json",
    ],
)
def test_a_folder_or_its_index(tmp_path, index):
    sharded(tmp_path, state(1), index)
    text = (tmp_path / index).read_text().replace(",", ",\r\n")
    (tmp_path / index).write_text(text, "utf-8-sig")
    assert_same(load_file(tmp_path), state(1))
    assert_same(load_file(tmp_path / index), state(1))
    assert torch.equal(safe_open(tmp_path).get_tensor("layer.4"), state(1)["layer.4"])
    save_file(state(2), tmp_path / "model.safetensors")
    assert_same(load_file(tmp_path), state(2))


@pytest.mark.parametrize(
    "name",
    [
        "model-00001-of-000163.safetensors",
        "model-1-of-61.safetensors",
        "model-00001-of-00002.fp16.safetensors",
        "MODEL_1_OF_2.SAFETENSORS",
    ],
)
def test_a_shard_does_not_pass_for_the_whole_model(tmp_path, name):
    save_file(state(1), tmp_path / name)
    with pytest.raises(IsADirectoryError, match="has shards.* but no index"):
        load_file(tmp_path)
    assert_same(load_file(tmp_path / name), state(1))


def test_models_of_transformers(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=8))
    model.save_pretrained(tmp_path, variant="fp16", max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert torch.equal(load_file(tmp_path)["lm_head.weight"], model.lm_head.weight)
    with pytest.raises(ValueError, match="load it with from_pretrained"):
        load_into(model, tmp_path)


def test_a_folder_with_two_checkpoints_is_refused(tmp_path):
    save_file(state(1), tmp_path / "a.safetensors")
    assert_same(load_file(tmp_path), state(1))
    save_file(state(2), tmp_path / "b.safetensors")
    with pytest.raises(IsADirectoryError, match="name one of a.safetensors, b.safetensors"):
        load_file(tmp_path)


@pytest.mark.parametrize(
    "index, words",
    [
        ('{"weight_map": {"layer.0": "../outside"}}', "no file in its folder"),
        ('{"weight_map": {"layer.0": "sub/../../outside"}}', "no file in its folder"),
        ('{"weight_map": {"layer.0": "OUTSIDE"}}', "no file in its folder"),
        ('{"weight_map": {"layer.0": ""}}', "no file in its folder"),
        ('{"weight_map": {"layer.0": "a\\u0000"}}', "no file in its folder"),
        ('{"weight_map": {"layer.0": 1}}', "weight_map"),
        ('{"weight_map": {"absent": "inside"}}', "inside does not hold 'absent'"),
        ('{"weight_map": {"layer.0": "fifo"}}', "not a regular file"),
        ("[]", "weight_map"),
        ("{", "not valid JSON"),
        (None, "too large"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, index, words):
    folder = tmp_path / "folder"
    (folder / "sub").mkdir(parents=True)
    os.mkfifo(folder / "fifo")
    for file in (tmp_path / "outside", folder / "inside"):
        save_file(state(1), file)
    (folder / INDEX).write_text((index or "").replace("OUTSIDE", str(tmp_path / "outside")))
    if index is None:
        os.truncate(folder / INDEX, 1 << 36)
    with pytest.raises(ValueError, match=words):
        load_file(folder)


def tied_model(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 40)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 16, 3))


@pytest.mark.parametrize("device", DEVICES)
def test_load_into_a_module_of_another_dtype_and_layout(path, device, monkeypatch):
    shrink(monkeypatch)
    save_model(tied_model(1), path)  # which leaves one of the tied weights out
    model = tied_model(2).to(device, torch.bfloat16, memory_format=torch.channels_last)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert load_into(model, path) == ([], [])
    assert_same(model.state_dict(), tied_model(1).bfloat16().state_dict())
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.parametrize("device", DEVICES)
def test_load_into_views_changes_nothing_around_them(tmp_path, device):
    sharded(tmp_path, state(1, count=2))
    whole = torch.zeros(3, 2000, device=device)
    load_into({"layer.0": whole[0, 500:1500], "layer.1": whole[1, ::2]}, tmp_path)
    expected = torch.zeros(3, 2000)
    expected[0, 500:1500], expected[1, ::2] = state(1, count=2).values()
    assert raw(whole) == raw(expected)


class Rescaling(torch.nn.Linear):
    def _load_from_state_dict(self, state, prefix, *others):
        state[prefix + "bias"] = state[prefix + "bias"] * 3
        super()._load_from_state_dict(state, prefix, *others)


def doubled(module, state, prefix, *_):
    state[prefix + "weight"] = state[prefix + "weight"] * 2


def zeroed(module, _):
    module.bias.data.zero_()


def partly_tied(model):
    model[1].bias.data = model[0].weight.data[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].register_load_state_dict_pre_hook(doubled),
        lambda model: model[1].register_load_state_dict_post_hook(zeroed),
        lambda model: setattr(model[1], "__class__", Rescaling),
        lambda model: setattr(model[1], "weight", model[0].weight),
        partly_tied,
    ],
    ids=["pre hook", "post hook", "override", "tied", "partly tied"],
)
def test_load_into_gives_what_load_state_dict_does(path, change, device):
    layers = {name: torch.nn.Linear(700, 700) for name in "ba"}  # the file has "a" first
    ours = torch.nn.Sequential(OrderedDict(layers))
    save_file(ours.state_dict(), path)
    theirs = copy.deepcopy(ours.to(device))
    for model in (ours, theirs):
        change(model)
    theirs.load_state_dict(load_file(path))
    assert load_into(ours, path) == ([], [])
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_module_with_hooks_needs_one_of_its_tied_tensors_and_all_others(path):
    save_model(tied_model(1), path)
    (model := tied_model(2))[1].register_load_state_dict_post_hook(lambda *_: None)
    assert load_into(model, path) == ([], [])
    assert_same(model.state_dict(), tied_model(1).state_dict())
    with pytest.raises(ValueError, match=r"Missing key.*4\.weight"):
        load_into(model.append(torch.nn.Linear(1, 1)), path)


def test_autograd_notices_a_load(path):
    save_file({"weight": torch.ones(3)}, path)
    weight = torch.zeros(3, requires_grad=True)
    loss = (weight * weight).sum()
    load_into({"weight": weight}, path)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"extra": torch.zeros(1)}, "missing keys: 'extra'"),
        ({"layer.5": None}, "unexpected keys: 'layer.5'"),
        ({"layer.5": torch.zeros(10, 100)}, r"'layer.5' has shape \[1000\], not \[10, 100\]"),
        ({"layer.5": torch.zeros(1).expand(1000)}, "expanded"),
        ({"layer.5": torch.empty(1000, device="meta")}, "meta device"),
        ({"layer.5": 3}, "not a tensor"),
    ],
)
def test_a_mismatch_is_reported_before_anything_changes(path, changes, words):
    save_file(state(1), path)
    target = {name: value for name, value in (state(2) | changes).items() if value is not None}
    with pytest.raises(ValueError, match=words):
        load_into(target, path)
    assert torch.equal(target["layer.0"], state(2)["layer.0"])


def test_without_strict_the_unmatched_keys_are_returned(path):
    save_file(state(1, count=2), path)
    target = {"layer.0": torch.zeros(1000), "extra": torch.zeros(1)}
    result = load_into(target, path, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["extra"], ["layer.1"])
    assert torch.equal(target["layer.0"], state(1)["layer.0"])


def test_a_module_whose_state_is_a_copy_is_refused(path):
    model = torch.nn.Linear(2, 2)
    save_file(model.state_dict(), path)
    model.register_state_dict_post_hook(lambda _, d, *__: d.update(bias=d["bias"].clone()))
    with pytest.raises(ValueError, match="'bias' in the module's state cannot be filled"):
        load_into(model, path)


def test_progress(path, capsys):
    save_file(state(1), path)
    load_file(path)
    assert capsys.readouterr() == ("", "")
    load_file(path, progress=True)
    load_into(state(2), path, progress=True)
    assert capsys.readouterr().err.count("24.0k/24.0k") >= 2


@isolated(**RUNTIME)
def test_on_a_fake_gpu(tmp_path):
    path, tensors = tmp_path / "file", state(1, count=80, size=MiB // 2)
    save_file(tensors, path)
    loaded = load_file(path, 0)
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same(loaded, tensors)
    assert torch.cuda.max_memory_allocated() == 160 * MiB
    assert pinned.stats().peak_reserved_bytes <= 256 * MiB
    assert all(tensor.is_pinned() for tensor in load_file(path, pin_memory=True).values())

    # Earlier work on the stream must not land on top of what is loaded.
    target, zeros = to({"layer.0": torch.ones(MiB // 2)}, 0), torch.zeros(MiB // 2).pin_memory()
    with fake.held_torch_stream():
        target["layer.0"].copy_(zeros, non_blocking=True)
        load_into(target, path, strict=False)
    torch.cuda.synchronize()
    assert raw(target["layer.0"]) == raw(tensors["layer.0"])
