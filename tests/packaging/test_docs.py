# SPDX-License-Identifier: MIT
"""The manual's C examples build and run, and its links lead somewhere."""

import re
import tempfile
import textwrap
from urllib.parse import unquote

import pytest
from tree import BUILD, FAKE_CUDA, HEADER, HERE, TOP, run

DOCUMENTS = sorted([*TOP.glob("*.md"), *TOP.glob("Documentation/*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.DOTALL)
HEADER_EXAMPLE = re.compile(r"^ \* @code\n(.*?)^ \* @endcode$", re.M | re.DOTALL)
HEADERS = "cuda_runtime errno fcntl inttypes pinned stdio stdlib string sys/mman sys/wait unistd"


def example(path, match, code):
    line = match.string.count("\n", 0, match.start()) + 2
    return pytest.param(f'#line {line} "{path}"\n{code}', id=f"{path.name}:{line}")


def examples():
    for path in DOCUMENTS:
        for match in FENCE.finditer(path.read_text()):
            if match[1].lower() == "c":
                yield example(path, match, textwrap.dedent(match[2]))
    for match in HEADER_EXAMPLE.finditer(HEADER):
        code = re.sub(r"^ \*", "", match[1], flags=re.M)
        yield example(TOP / "lib/include/pinned.h", match, code)


def program_of(code):
    """A block that has no main is the body of one."""
    if re.search(r"\bmain\(", code):
        return code
    includes = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())
    return f"{includes}int main(void)\n{{\n{code}}}\n"


@pytest.mark.parametrize("code", list(examples()))
def test_example(tmp_path, code):
    (tmp_path / "example.c").write_text(program_of(code))
    (tmp_path / "data.bin").write_bytes(bytes(range(256)) * (4 << 12))
    folders = [HERE / "include", TOP / "lib/include", TOP / "lib", TOP / "tests"]
    flags = ["-Wall", "-Werror", *(f"-I{folder}" for folder in folders)]
    libraries = [BUILD / "libpinned.so", FAKE_CUDA / "libcuda.so.1"]
    run("cc", *flags, "example.c", "-o", "example", *libraries, cwd=tmp_path)
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="libpinned-test-") as regions:
        env = {"LD_LIBRARY_PATH": f"{BUILD}:{FAKE_CUDA}", "PINNED_CONF": f"region_dir:{regions}"}
        run("timeout", "60", "./example", cwd=tmp_path, **env)


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def resolves(source, link):
    name, _, anchor = unquote(link).partition("#")
    target = source.parent / name if name else source
    if name.startswith("/") or not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors(target)


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_links(path):
    text = re.sub(r"`[^`]*`", "", prose(path))
    links = re.findall(r'(?:\]\(|^\[[^]]+\]: |\b(?:src|href)=")([^\s)"]+)', text, re.M)
    relative = [link for link in links if not re.match(r"\w+:", link)]
    assert [link for link in relative if not resolves(path, link)] == []
