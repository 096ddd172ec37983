# SPDX-License-Identifier: MIT
"""PyTorch's private names stand in one file, and losing one costs only its feature."""

import ast
import re
import tempfile
from pathlib import Path

import pinned
import pytest
import torch
from pinned.torch import _private, _switch
from pinned.torch._checkpoint import filling
from support import RUNTIME, environment, isolated, python

FEATURES = {name: f for name, f in vars(_private).items() if isinstance(f, _private.Feature)}


def names_from_torch(source):
    """The dotted names that the code imports from PyTorch, or reaches through such an import."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.partition(".")[0] == "torch":
                    imported[alias.asname or alias.name.partition(".")[0]] = path
                    yield path
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in imported:
            yield ast.unparse(node)


def private_names(source):
    return {name for name in names_from_torch(source) if re.search(r"\._[^_]", name)}


def test_the_search_finds_planted_names():
    source = "import torch\nfrom torch._a import b\nfrom torch import c as d\ntorch._e(d._f, d.g)"
    assert private_names(source) == {"torch._a.b", "torch._e", "d._f"}


def test_no_other_file_names_one():
    files = Path(pinned.__file__).parent.rglob("*.py")
    assert not {(file.name, name) for file in files for name in private_names(file.read_text())}


@pytest.mark.parametrize("name", FEATURES)
def test_this_pytorch_has_them(name):
    assert FEATURES[name].usable()


def test_a_missing_name_warns_once_and_spreads_to_features_that_need_it():
    lost = _private.Feature("lost", gone="torch:_gone")
    feature = _private.Feature("we leave it to PyTorch", lost, there="torch:Tensor")
    with pytest.warns(UserWarning, match="we leave it to PyTorch: .* has no torch._gone") as warned:
        assert not feature.usable() and not feature.usable()
    assert len(warned) == 1
    assert feature.there is torch.Tensor


def test_import_and_install_succeed_without_any_of_them():
    code = """if True:
        import pkgutil, torch, warnings
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: resolve(name + "_gone" * name.startswith("torch"))
        with warnings.catch_warnings(record=True) as warned:
            import pinned.torch
            pinned.torch.install(device=True, loader=True, checkpoints=True)
        print(*(each.message for each in warned), sep="\\n")
        torch.save(list(pinned.torch.DataLoader(range(4), 2, pin_memory=True)), "/dev/null")
    """
    output = python("-c", code, env=environment(**RUNTIME))
    for lost in ("the DataLoader", "torch.save", "its own CUDA allocator"):
        assert output.count(lost) == 1


@pytest.mark.skipif(not torch.version.cuda, reason="needs PyTorch built for CUDA")
@isolated(**RUNTIME)
def test_install_warns_once_if_the_copy_kernels_are_elsewhere():
    _switch.COPY_KERNELS = "_gone"
    with pytest.warns(match="leaves copies.*_gone") as warned:
        for _ in range(2):
            pinned.torch.install()
    tensor = torch.ones(1 << 20).pin_memory()
    assert len(warned) == 1 and pinned.stats().requested_bytes == tensor.nbytes
    assert torch.equal(tensor.cuda().cpu(), tensor)


@isolated()
def test_load_into_warns_once_if_modules_keep_their_hooks_elsewhere():
    source, target = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    filling.MODULE_LOAD_HOOKS = ["_gone"]
    with tempfile.TemporaryDirectory() as folder, pytest.warns(match="_gone") as warned:
        pinned.torch.save_file(source.state_dict(), f"{folder}/model.safetensors")
        for _ in range(2):
            pinned.torch.load_into(target, folder)
    assert len(warned) == 1 and torch.equal(target.weight, source.weight)


@isolated()
def test_a_renamed_file_class_of_distributed_checkpoints_warns_once():
    from torch.distributed import checkpoint

    checkpoint.utils._ReaderView.__name__ = "Renamed"
    pinned.torch.install(checkpoints=True)
    saved = {name: torch.rand(4 << 20) for name in "ab"}
    loaded = {name: torch.zeros(4 << 20) for name in "ab"}
    with tempfile.TemporaryDirectory() as folder, pytest.warns() as warned:
        checkpoint.save(saved, checkpoint_id=folder)
        checkpoint.load(loaded, checkpoint_id=folder)
    assert sum("Renamed" in str(each.message) for each in warned) == 1
    torch.testing.assert_close(loaded, saved)
