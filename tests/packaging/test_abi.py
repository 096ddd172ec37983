# SPDX-License-Identifier: MIT
"""The library keeps its recorded ABI, and the check tells a break from an addition."""

import pytest
from tree import BUILD, HEADER, TOP, attempt, prototypes, run

CHECK = TOP / "tools/packaging/abi.sh"
STATS_END = "uint64_t in_graph;"
STATS_GROWN = (STATS_END, STATS_END + "\n\tuint64_t later;")

ADDITIONS = {
    "nothing": [],
    "function": [("int pinned_trim(", "int pinned_later(int x);\nint pinned_trim(")],
    "stats field": [STATS_GROWN],
    "option": [("uint32_t *crc32;", "uint32_t *crc32;\n\tuint64_t later;")],
    "enumerator": [("MALLOC = 7,", "MALLOC = 7,\n\tPINNED_BACKEND_LATER = 100,")],
}

# Each with a word that the report must have.
BREAKS = {
    "function removed": ("pinned_trim", [("pinned_trim(", "pinned_shrink(")]),
    "parameter narrowed": ("pinned_trim", [("size_t keep", "uint32_t keep")]),
    "parameter added": ("pinned_trim", [("size_t keep", "size_t keep, int flags")]),
    "result changed": ("pinned_shared_size", [("size_t pinned_shared_", "int pinned_shared_")]),
    "field inserted": ("frees", [("uint64_t allocs;", "uint64_t allocs;\n\tuint64_t later;")]),
    "field changed in a grown struct": ("node", [STATS_GROWN, ("int32_t node", "float node")]),
    "array element grown": ("pinned_io_range", [("void *data;", "void *data;\n\tint later;")]),
    "callback changed": ("pinned_pool_set_oom", [("size_t size, void *arg", "void *arg")]),
    "enumerator renumbered": ("PINNED_IO_PATH_FIXED", [("FIXED = 1 << 4", "FIXED = 1 << 20")]),
    "flag renumbered": ("PINNED_LEND", [("LEND (1U << 0)", "LEND (1U << 1)")]),
}


def check_edited(folder, edits):
    """Checks a library of empty functions, built from the header with these replacements."""
    header = HEADER
    for old, new in edits:
        assert old in header
        header = header.replace(old, new)
    bodies = [f"{text} {{ __builtin_trap(); }}\n" for text in prototypes(header).values()]
    (folder / "pinned.h").write_text(header)
    (folder / "stub.c").write_text('#include "pinned.h"\n' + "".join(bodies))
    script = f"-Wl,-soname,libpinned.so.0,--version-script={folder}/stub.map"
    versions = (TOP / "lib/libpinned.map").read_text()
    (folder / "stub.map").write_text(versions + "LATER { pinned_later; pinned_shrink; };")
    run("cc", "-g", "-shared", "-fPIC", script, "-o", "stub.so", "stub.c", cwd=folder)
    return attempt(CHECK, "check", folder / "stub.so", folder / "pinned.h")


def test_the_library_keeps_the_recorded_abi():
    run(CHECK, "check", BUILD / "libpinned.so")


def test_the_record_has_no_paths_or_private_types():
    record = (TOP / "tools/packaging/abi/libpinned.abi").read_text()
    assert "path='/" not in record
    assert "name='pinned_stats' size-in-bits" in record
    for name in ("pool", "private", "shared", "io"):
        assert f"name='pinned_{name}' size-in-bits" not in record


@pytest.mark.parametrize("name", ADDITIONS)
def test_an_addition_passes(tmp_path, name):
    result = check_edited(tmp_path, ADDITIONS[name])
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", BREAKS)
def test_a_break_fails(tmp_path, name):
    word, edits = BREAKS[name]
    result = check_edited(tmp_path, edits)
    assert result.returncode == 1 and "breaks programs" in result.stdout, result.stdout
    assert word in result.stdout


def test_a_library_without_debug_information_is_refused(tmp_path):
    run("strip", "-o", tmp_path / "stripped.so", BUILD / "libpinned.so")
    result = attempt(CHECK, "check", tmp_path / "stripped.so")
    assert result.returncode == 2 and "-g" in result.stdout
