# SPDX-License-Identifier: MIT
"""The header, the libraries and the man pages agree on what is public."""

import re

import pytest
from tree import FUNCTIONS, HEADER, TOP, run, without_comments

PAGES = sorted((TOP / "Documentation/man").glob("*.[37]"))


def squeeze(text):
    return "".join(text.split())


@pytest.fixture(scope="module")
def pages(prefix):
    """The plain text of each installed page, by the name that `man` is given."""
    return {
        path.stem: re.sub(".\b", "", run("mandoc", "-Tascii", path))
        for path in prefix.glob("share/man/man[37]/*")
    }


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


def test_each_function_has_a_page_with_its_prototype(pages):
    assert set(pages) == {*FUNCTIONS, "libpinned"}
    assert [
        name for name, text in FUNCTIONS.items() if squeeze(text) not in squeeze(pages[name])
    ] == []


def test_the_pages_show_each_constant_and_struct(pages):
    manual = without_comments("".join(pages.values()))
    header = without_comments(HEADER)
    assert set(re.findall(r"\bPINNED_\w+", header)) - set(re.findall(r"\w+", manual)) == {
        "PINNED_H"
    }
    for name, fields in re.findall(r"struct (\w+) (\{.*?\})", header, re.DOTALL):
        assert name in manual and squeeze(fields) in squeeze(manual), name


def test_the_pages_are_well_formed():
    assert run("mandoc", "-Tlint", "-Wwarning", *PAGES) == ""


def test_the_pages_name_only_real_functions():
    for page in PAGES:
        assert set(re.findall(r"(pinned_\w+) \"?\(", page.read_text())) <= set(FUNCTIONS), page


def test_the_overviews_reach_every_call(pages):
    guide = (TOP / "Documentation/api.md").read_text()
    assert [name for name in FUNCTIONS if f"`{name}`" not in guide] == []
    assert [page.stem for page in PAGES if page.stem not in pages["libpinned"]] == []
