# SPDX-License-Identifier: MIT
"""torch.save and torch.load with a GPU. Without a real one, these run on the fake."""

import re
import tempfile
from pathlib import Path
from unittest import mock

import pinned.torch
import torch
from archives import as_ours, described, moved, noise, round_trip_check, saved, shrunk, states
from checkpoints import raw
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pinned.torch._archive import loading
from support import RUNTIME, MiB, isolated

on_a_gpu = isolated(**({} if torch.cuda.is_available() else RUNTIME))

LOCATIONS = [
    None,
    "cpu",
    "cuda",
    torch.device("cuda", 0),
    {"cuda:0": "cpu", "cpu": "cuda:0"},
    lambda storage, _: storage,
    lambda storage, _: storage.cuda(),
    lambda *_: None,
]


def peak_growth(action):
    """How far `action` raises the resident set above what it was."""

    def status(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


@on_a_gpu
def test_nested_states_on_both_devices_are_saved_and_loaded_as_by_stock(tmp_path):
    @settings(
        max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(states(["cpu", "cuda"]), st.sampled_from(LOCATIONS))
    def check(state, map_location):
        round_trip_check(state, map_location, tmp_path)

    check()


@on_a_gpu
def test_storages_go_straight_to_the_gpu_and_each_is_read_once(tmp_path):
    state = [(torch.tensor(n), noise(2 * MiB, seed=n).cuda()) for n in range(12)]
    with mock.patch.object(torch.UntypedStorage, "copy_", side_effect=AssertionError):
        pinned.torch.save(state, tmp_path / "file")
        with mock.patch.object(loading, "_AHEAD_BYTES", 8 * MiB), moved() as counts:
            loaded = pinned.torch.load(tmp_path / "file")
    assert counts["read"] == 24 * MiB
    assert described(loaded) == described(torch.load(tmp_path / "file"))


@on_a_gpu
def test_only_weights_for_a_named_gpu_with_room_are_read_at_once(tmp_path):
    state = [noise(2 * MiB, seed=n).cuda() for n in range(12)]
    torch.save(state, path := tmp_path / "file")

    def largest_batch(map_location, memory=1024 * MiB, **options):
        start, gpu = loading._Storages._start, mock.Mock(total_memory=memory)
        with (
            mock.patch.object(loading, "_AHEAD_BYTES", 4 * MiB),
            mock.patch("torch.cuda.get_device_properties", lambda _: gpu),
            mock.patch.object(loading._Storages, "_start", autospec=True, side_effect=start) as spy,
        ):
            assert described(pinned.torch.load(path, map_location, **options)) == described(state)
        return max(len(call.args[1]) for call in spy.call_args_list)

    assert largest_batch("cuda") == 12
    assert largest_batch("cuda", 32 * MiB) == 4
    assert largest_batch(None) == 2
    assert largest_batch("cuda", weights_only=False) == 2


@on_a_gpu
def test_a_programs_own_restoring_gets_the_storage_on_the_cpu(tmp_path):
    torch.save(noise(9 * MiB).cuda(), path := tmp_path / "file")
    with mock.patch("torch.serialization.default_restore_location", lambda storage, _: storage):
        assert pinned.torch.load(path).is_cpu
    torch.serialization.register_package(15, lambda _: None, lambda storage, _: storage)
    assert pinned.torch.load(path).is_cpu


@on_a_gpu
def test_a_full_gpu_while_reading_ahead_fails_no_load(tmp_path):
    state = [noise(100, seed=n).cuda() for n in range(3)]
    torch.save(state, tmp_path / "file")
    make, sizes = loading._memory_make, iter([100, 1 << 50])
    second_is_too_large = as_ours(lambda _, device: make(next(sizes), device))
    with shrunk(), mock.patch.object(loading, "_memory_make", second_is_too_large):
        assert list(map(raw, pinned.torch.load(tmp_path / "file"))) == list(map(raw, state))


@on_a_gpu
def test_host_memory_does_not_grow_with_the_archive():
    """The fake's device memory is the host's, so each storage leaves it at once."""
    size = 48 * MiB
    whole = noise(size).cuda()
    state = [torch.empty_like(whole).copy_(whole) for _ in range(16)]
    saved(pinned.torch.save, noise(9 * MiB).cuda())

    def dropped(storage, _):
        return kept

    kept = torch.UntypedStorage(size)
    with tempfile.TemporaryDirectory() as folder:
        assert peak_growth(lambda: pinned.torch.save(state, f"{folder}/file")) < 256 * MiB
        assert peak_growth(lambda: pinned.torch.load(f"{folder}/file", dropped)) < 512 * MiB
