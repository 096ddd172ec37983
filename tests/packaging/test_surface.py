# SPDX-License-Identifier: MIT
"""The header and the libraries agree on what is public."""

import re

from tree import FUNCTIONS, HEADER, TOP, run, without_comments


def test_every_function_is_found_in_the_header():
    assert set(FUNCTIONS) == set(re.findall(r"(pinned_\w+)\(", without_comments(HEADER)))
    assert "pinned_alloc" in FUNCTIONS


def test_the_version_script_lists_the_header():
    listed = re.findall(r"^\s*(\w+);", (TOP / "lib/libpinned.map").read_text(), re.M)
    assert sorted(listed) == sorted(FUNCTIONS)


def test_the_shared_library_exports_just_the_header(prefix):
    symbols = run("nm", "-Dj", "--defined-only", prefix / "lib/libpinned.so").split()
    exported = [re.sub(r"@@PINNED_[\d.]+$", "()", s) for s in symbols if s[:7] != "PINNED_"]
    assert sorted(exported) == sorted(f"{name}()" for name in FUNCTIONS)


def test_the_static_library_has_no_other_globals(prefix):
    symbols = run("nm", "-gj", "--defined-only", prefix / "lib/libpinned.a").split()
    assert sorted(symbols) == sorted(FUNCTIONS)


def test_the_shared_library_loads_without_cuda(prefix):
    dynamic = run("readelf", "-d", prefix / "lib/libpinned.so")
    assert "soname: [libpinned.so.0]" in dynamic
    assert not re.search("libcuda|RPATH|RUNPATH|TEXTREL", dynamic)
