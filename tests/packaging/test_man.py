# SPDX-License-Identifier: MIT
"""The header describes all that is public, and the man pages made from it say the same."""

import re

import pytest
from tree import FUNCTIONS, HEADER, TOP, make, run, without_comments

# Each comment of the reference that stands before a function, by that function's name.
COMMENTS = {
    name: comment
    for comment, name in re.findall(
        r"^/\*\*((?:(?!\*/).)*)\*/\n\w[\w ]*[ *](pinned_\w+)\(", HEADER, re.M | re.DOTALL
    )
}
HANDLES = {"pool", "host", "priv", "shared", "io"}


def letters(text):
    """What is left of a text whatever its fonts, line breaks and punctuation."""
    return re.sub(r"\W", "", text)


def man(prefix, *arguments):
    return run("man", "-M", prefix / "share/man", *arguments, LC_ALL="C.UTF-8", MANWIDTH=80)


@pytest.fixture(scope="module")
def pages(prefix):
    """The plain text of each installed page that is not a link, by its path."""
    paths = [*prefix.glob("share/man/man[37]/libpinned*"), prefix / "share/man/man1/pinned.1"]
    return {str(path): man(prefix, "-l", path) for path in paths}


def test_doxygen_finds_everything_described(tmp_path):
    """It warns of any function, struct, field or macro that has no comment."""
    config = (TOP / "tools/packaging/Doxyfile").read_text()
    # Doxygen passes over what lies outside the topics unless the file itself has a comment.
    (tmp_path / "pinned.h").write_text("/** @file */\n" + HEADER.replace("#define PINNED_H\n", ""))
    (tmp_path / "Doxyfile").write_text(config + "INPUT = pinned.h\nWARN_AS_ERROR = YES\n")
    assert run("doxygen", cwd=tmp_path) == ""


def test_every_enumerator_is_described():
    assert re.findall(r"(?<!\*/)\n\t(PINNED_\w+) =(?!.*/\*\*<)", HEADER) == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_a_page_with_its_prototype_and_description(prefix, pages, name):
    page = letters(pages[man(prefix, "-w", "3", name).strip()])
    assert letters(FUNCTIONS[name]) in page
    for sentence in re.split(r"@\w+|\n \* - ", COMMENTS[name]):
        assert letters(sentence) in page


def test_every_argument_is_explained():
    for name, prototype in FUNCTIONS.items():
        arguments = set(re.findall(r"[ *](\w+)[,)]", prototype)) - HANDLES
        assert arguments - set(re.findall(r"`\*?(\w+)`", COMMENTS[name])) == set(), name


def test_the_pages_show_each_constant_struct_and_field(pages):
    manual = "".join(pages.values())
    header = without_comments(HEADER)
    assert set(re.findall(r"\bPINNED_\w+", header)) - set(re.findall(r"\w+", manual)) == {
        "PINNED_H"
    }
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", header, re.DOTALL):
        for field in re.findall(r"(\w+)(?:\[.*\])?;", body):
            assert f"{name}::{field}" in manual


def test_the_pages_render_without_warnings(pages):
    for path in pages:
        assert run("groff", "-man", "-ww", "-z", "-Tutf8", path) == "", path


def test_the_pages_name_only_real_functions(pages):
    for path, text in pages.items():
        assert set(re.findall(r"\b(pinned_\w+)\(", text)) <= set(FUNCTIONS), path


def test_the_overviews_reach_every_topic(prefix):
    topics = [f"{path.stem}(3)" for path in prefix.glob("share/man/man3/libpinned-*")]
    assert topics
    for overview in (man(prefix, "7", "libpinned"), (TOP / "Documentation/api.md").read_text()):
        assert [topic for topic in topics if topic not in overview] == []


def test_without_doxygen_the_rest_is_installed(tmp_path):
    output = make("install", f"PREFIX={tmp_path}", "DOXYGEN=no-such-program")
    assert "man pages are left out" in output
    assert [path.name for path in tmp_path.glob("share/man/*/*")] == ["pinned.1"]
    assert (tmp_path / "lib/libpinned.so").exists()
