# SPDX-License-Identifier: MIT
"""pinned.torch.dcp, against PyTorch's own writer and reader. torchrun runs this file as well."""

import errno
import gc
import io
import os
import pickle
import sys
import threading
import weakref
import zipfile
from pathlib import Path

import pinned
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoints import DEVICES, assert_same, every_dtype, every_layout, shrink, state, to
from disk import counted
from pinned.torch import dcp as ours
from support import RUNTIME, MiB, isolated, python
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def blank(tensors, device="cpu"):
    return {n: torch.empty(t.shape, dtype=t.dtype, device=device) for n, t in tensors.items()}


def loaded(like, reader, device="cpu"):
    dcp.load(tensors := blank(like, device), storage_reader=reader)
    return tensors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("writer", [ours.Writer, dcp.FileSystemWriter])
def test_either_reads_what_either_writes(tmp_path, monkeypatch, writer, device):
    shrink(monkeypatch)
    tensors = every_layout(device) | to(every_dtype(), device)
    tensors = {name: tensor for name, tensor in tensors.items() if "float4" not in name}
    dcp.save({"tensors": tensors, "step": 7, "rng": (1, "a")}, storage_writer=writer(tmp_path))
    for reader in (ours.Reader, dcp.FileSystemReader):
        target = {"tensors": blank(tensors, device), "step": 0, "rng": None}
        dcp.load(target, storage_reader=reader(tmp_path))
        assert_same(target.pop("tensors"), tensors)
        assert target == {"step": 7, "rng": (1, "a")}


@pytest.mark.parametrize("device", DEVICES)
def test_each_tensors_archive_has_its_checksums(tmp_path, monkeypatch, device):
    shrink(monkeypatch)
    tensors = every_layout(device) | to(state(1, count=2, size=3 * MiB), device)
    del tensors["float4"]
    dcp.save(tensors, storage_writer=ours.Writer(tmp_path))
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    assert len(metadata.storage_data) == len(tensors)
    for place in metadata.storage_data.values():
        content = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
        archive = zipfile.ZipFile(io.BytesIO(content))
        assert archive.testzip() is None
        assert b"PK\7\10" + archive.getinfo("archive/data/0").CRC.to_bytes(4, "little") in content


@pytest.mark.parametrize("writer", [ours.Writer, dcp.FileSystemWriter])
def test_the_loader_reads_the_tensors(tmp_path, monkeypatch, writer):
    dcp.save(state(1), storage_writer=writer(tmp_path))
    monkeypatch.delattr(torch, "load")
    assert_same(loaded(state(1), ours.Reader(tmp_path)), state(1))


@pytest.mark.parametrize("method", ["resolve_tensor", "transform_tensor"])
def test_a_load_planner_with_one_buffer(tmp_path, method):
    class Doubling(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            self.lookup_tensor(item.dest_index).copy_(2 * tensor)

    buffer = torch.empty(1000)
    setattr(Doubling, method, lambda *_: buffer)
    dcp.save(state(1), storage_writer=ours.Writer(tmp_path))
    dcp.load(target := state(2), storage_reader=ours.Reader(tmp_path), planner=Doubling())
    assert_same(target, {name: 2 * tensor for name, tensor in state(1).items()})


def test_a_save_planner_with_one_buffer(tmp_path):
    class Doubling(dcp.DefaultSavePlanner):
        buffer = torch.empty(1000)

        def resolve_data(self, item):
            return torch.mul(super().resolve_data(item), 2, out=self.buffer)

    dcp.save(state(1), storage_writer=ours.Writer(tmp_path), planner=Doubling())
    expected = {name: 2 * tensor for name, tensor in state(1).items()}
    assert_same(loaded(expected, dcp.FileSystemReader(tmp_path)), expected)


def test_a_planner_that_converts_holds_one_item_at_a_time(tmp_path):
    made = []

    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            assert all(storage() is None for storage in made)
            made.append(weakref.ref((half := tensor.half()).untyped_storage()))
            return half

    dcp.save(state(1), storage_writer=ours.Writer(tmp_path), planner=Halving())
    expected = {name: tensor.half().float() for name, tensor in state(1).items()}
    assert_same(loaded(expected, ours.Reader(tmp_path)), expected)


@pytest.mark.parametrize("reader", [ours.Reader, dcp.FileSystemReader])
def test_autograd_notices_a_load(tmp_path, reader):
    dcp.save({"weight": torch.ones(3)}, checkpoint_id=tmp_path)
    weight = torch.zeros(3, requires_grad=True)
    loss = (weight * weight).sum()
    dcp.load({"weight": weight}, storage_reader=reader(tmp_path))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("reader", [ours.Reader, dcp.FileSystemReader])
def test_of_tied_tensors_the_last_wins(tmp_path, reader):
    dcp.save(saved := state(1, count=3, size=MiB), checkpoint_id=tmp_path)
    dcp.load(dict.fromkeys(saved, tied := torch.zeros(MiB)), storage_reader=reader(tmp_path))
    assert torch.equal(tied, saved["layer.2"])


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("writer", [ours.Writer, dcp.FileSystemWriter])
def test_private_data_stays_private(tmp_path, writer):
    dcp.save(state(1), storage_writer=writer(tmp_path))
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    dcp.save(state(2), storage_writer=writer(tmp_path))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.distcp")} == {0o600}


def test_what_the_caller_has_staged_can_be_saved_twice(tmp_path):
    staged = ours.Writer(tmp_path).stage(state(1))
    for _ in range(2):
        dcp.save(staged, storage_writer=ours.Writer(tmp_path))
        assert_same(loaded(state(1), ours.Reader(tmp_path)), state(1))


@pytest.mark.parametrize("device", DEVICES)
def test_the_stager_leaves_nothing_shared(device):
    live = {"model": to(state(1), device), "groups": [{"lr": 1, "seen": {1}}]}
    staged = ours.Stager().stage(live)
    for tensor in live["model"].values():
        tensor.zero_()
    live["groups"][0]["seen"].add(2)
    assert_same(staged["model"], state(1))
    assert staged["groups"] == [{"lr": 1, "seen": {1}}]


@pytest.mark.parametrize("call", ["fsync", "rename"])
@pytest.mark.parametrize("killed", [False, True])
def test_a_failed_save_leaves_the_previous_checkpoint(tmp_path, monkeypatch, call, killed):
    def fail(*_):
        if killed:
            os._exit(0)
        raise OSError(errno.EIO, "planted")

    def attempt():
        with monkeypatch.context() as patch, pytest.raises(dcp.CheckpointException):
            patch.setattr(os, call, fail)
            dcp.save(state(2), storage_writer=ours.Writer(tmp_path))

    dcp.save(state(1), checkpoint_id=tmp_path)
    for _ in range(2):
        if not killed:
            attempt()
        elif child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            try:
                attempt()
            finally:
                os._exit(1)
        assert_same(loaded(state(1), dcp.FileSystemReader(tmp_path)), state(1))
        assert len(list(tmp_path.glob("*.distcp"))) <= 2
    dcp.save(state(3), storage_writer=ours.Writer(tmp_path))
    assert_same(loaded(state(1), dcp.FileSystemReader(tmp_path)), state(3))
    assert len(os.listdir(tmp_path)) == 2


def test_a_planner_that_caches_its_plans(tmp_path):
    class Caching(dcp.DefaultSavePlanner):  # the cache goes by the class's name
        pass

    for seed in range(3):
        planner = Caching(enable_plan_caching=True)
        dcp.save(state(seed), storage_writer=ours.Writer(tmp_path), planner=planner)
        assert_same(loaded(state(1), dcp.FileSystemReader(tmp_path)), state(seed))
    assert len(os.listdir(tmp_path)) == 2


def test_a_save_that_another_overtakes(tmp_path, monkeypatch):
    writer, write = ours.Writer(tmp_path), ours.files_write

    def overtaken(*arguments):
        monkeypatch.undo()
        dcp.async_save(state(2), storage_writer=writer).result()
        write(*arguments)

    monkeypatch.setattr(ours, "files_write", overtaken)
    with pytest.raises(dcp.CheckpointException, match="a later save"):
        dcp.save(state(1), storage_writer=writer)
    assert_same(loaded(state(1), dcp.FileSystemReader(tmp_path)), state(2))


@isolated(**RUNTIME)
def test_staging_is_reused_on_a_fake_gpu(tmp_path):
    expected = state(1, count=6, size=2 * MiB)
    tensors = to(expected, 0)
    gc.disable()
    for _ in range(3):
        dcp.async_save(tensors, storage_writer=ours.Writer(tmp_path, durable=False)).result()
        assert pinned.stats().allocated_bytes == 0
    for _ in range(3):
        dcp.async_save(tensors, checkpoint_id=tmp_path, async_stager=ours.Stager()).result()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
    assert 48 * MiB <= pinned.stats().peak_reserved_bytes <= 1.05 * 48 * MiB
    assert_same(loaded(expected, ours.Reader(tmp_path), 0), expected)


PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "everywhere": Replicate()}


def whole_state():
    return {
        name: state(n, 1, 1001 * 513)["layer.0"].view(1001, 513)
        for n, name in enumerate(PLACEMENTS)
    }


def own_disks_check(folder, live):
    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            assert dist.get_rank() == 1, "planted"
            return super().resolve_data(item)

    for _ in range(3):
        metadata = dcp.save(live, storage_writer=ours.Writer(folder))
        assert len(whole := set(folder.glob("*.distcp"))) == 1
    assert b"pinned.torch" not in pickle.dumps(metadata)
    with pytest.raises(dcp.CheckpointException):
        dcp.save(live, storage_writer=ours.Writer(folder), planner=Failing())
    assert whole <= set(folder.iterdir())
    dcp.async_save(live, storage_writer=ours.Writer(folder)).result()
    assert len(set(folder.glob("*.distcp"))) == 1


def rank_main(folder):
    dist.init_process_group("gloo")
    mesh, whole = init_device_mesh("cpu", (2,)), whole_state()
    live = {
        name: distribute_tensor(whole[name].clone(), mesh, [p]) for name, p in PLACEMENTS.items()
    }
    own_disks_check(folder / f"host {dist.get_rank()}", live)
    dcp.save(live, storage_writer=ours.Writer(folder / "ours"))
    futures = [dcp.async_save(live, storage_writer=ours.Writer(folder / "ours"))]
    futures[0].result()
    futures.append(dcp.async_save(live, checkpoint_id=folder / "stock", async_stager=ours.Stager()))
    for tensor in live.values():
        tensor.zero_()
    futures[1].result()

    turned = {n: distribute_tensor(torch.zeros(1001, 513), mesh, [Shard(1)]) for n in whole}
    reader = ours.Reader(folder / "ours")
    count = counted("rchar", lambda: dcp.load(turned, storage_reader=reader))
    assert count < 0.6 * sum(tensor.nbytes for tensor in whole.values())
    assert_same({name: tensor.full_tensor() for name, tensor in turned.items()}, whole)
    dist.destroy_process_group()


def test_two_ranks_and_then_one(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    python(*launcher, *local, __file__, tmp_path)
    for folder in (tmp_path / "ours", tmp_path / "stock"):
        for reader in (ours.Reader, dcp.FileSystemReader):
            assert_same(loaded(whole_state(), reader(folder)), whole_state())


if __name__ == "__main__":
    rank_main(Path(sys.argv[1]))
