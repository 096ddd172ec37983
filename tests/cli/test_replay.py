# SPDX-License-Identifier: MIT
import csv
import gzip
import lzma
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

MIB = 1 << 20
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
ROWS = """\
7,14:21:19.998533,allocate,0x7f0000a00000,1048576,0x0
7,14:21:19.998540,allocate,0x7f0000c00000,3000,0x55d0c0de
7,14:21:19.998551,free,0x7f0000a00000,1048576,0x0
8,14:21:19.998562,allocate,0x7f0000a00000,4194304,0x0
8,14:21:19.998570,free,0x7f0000c00000,3000,0x55d0c0de
"""
CLEAN = HEADER + ROWS
FIGURES = {"allocs": 3, "frees": 2, "created_streams": 1, "peak_requested_bytes": 4 * MIB + 3000}


def replay(pinned, text, *args, **options):
    return pinned.json("replay", "-", *args, text=text, **options)


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


def with_size(text):
    return CLEAN.replace("4194304", text)


def test_figures(pinned):
    result = replay(pinned, CLEAN)
    assert result.items() >= FIGURES.items()
    assert result["pool"] == "device"
    assert result["peak_allocated_bytes"] == 4 * MIB + 3072
    assert result["peak_allocated_bytes"] <= result["peak_reserved_bytes"] <= 10 * MIB
    assert result["driver_calls"] > 0 and result["seconds"] > 0


def test_text_output_and_its_caveat(pinned):
    result = pinned.run("replay", "-", text=CLEAN)
    assert "Peak allocated  4 MiB" in result.stdout
    assert "fake" in result.stderr


@pytest.mark.parametrize("name", ["gpt2-train", "llama-generate"])
def test_models_reserve_little_more_than_is_live(pinned, name):
    path = pinned.root / "tests/traces" / f"{name}.csv.xz"
    live = peak = 0
    with lzma.open(path, "rt") as file:
        for row in csv.DictReader(file):
            live += int(row["Size"]) * (1 if row["Action"] == "allocate" else -1)
            peak = max(peak, live)

    result = pinned.json("replay", path, "--repeat", "4")
    assert result["peak_requested_bytes"] == peak
    assert peak <= result["peak_allocated_bytes"] <= result["peak_reserved_bytes"] <= 1.036 * peak
    assert result["passes"][-1]["driver_calls"] < result["passes"][0]["driver_calls"] / 10


RECORDER = """
import ctypes as c, sys
lib, pool, blocks = c.CDLL(sys.argv[1]), c.c_void_p(), [c.c_void_p() for _ in range(3)]
assert lib.pinned_device_pool_create(0, None, c.byref(pool)) == 0
assert lib.pinned_alloc(pool, c.c_size_t(999), c.byref(blocks[0])) == 0
assert lib.pinned_pool_trace(pool, 1) == 0
assert lib.pinned_alloc(pool, c.c_size_t(1000), c.byref(blocks[1])) == 0
assert lib.pinned_alloc_async(pool, c.c_size_t(5000000), None, c.byref(blocks[2])) == 0
assert lib.pinned_alloc(pool, c.c_size_t(1 << 40), c.byref(c.c_void_p())) < 0
assert [lib.pinned_free(pool, block) for block in blocks] == [0, 0, 0]
assert lib.pinned_pool_destroy(pool) == 0
"""


@pytest.mark.skipif(bool(os.environ.get("SANITIZE")), reason="Python cannot load this build")
def test_a_pools_own_log(pinned):
    command = [sys.executable, "-c", RECORDER, pinned.path.parents[1] / "libpinned.so"]
    log = subprocess.run(command, env=pinned.environment(), check=True, stdout=subprocess.PIPE)
    result = replay(pinned, log.stdout)
    assert (result["allocs"], result["frees"], result["skipped_frees"]) == (2, 2, 1)
    assert result["peak_requested_bytes"] == 5001000


def test_repeat_finds_the_pool_warm(pinned):
    result = replay(pinned, HEADER + "1,0,allocate,0x100,5000000,0\n", "--repeat", "3")
    calls = [one["driver_calls"] for one in result["passes"]]
    assert calls == [result["driver_calls"], 0, 0]


SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "title": 'Run 12, "final\n\nsep=,\n' + CLEAN,
    "comments": "# a\n" + HEADER + "# b, c\n" + ROWS,
    "commented row": CLEAN + "#7,0,allocate,0x10,8,0\n",
    "spreadsheet error": CLEAN.replace("\n7,", "\n#N/A,"),
    "markdown fence": "```csv\n" + CLEAN + "```\n",
    "empty rows": each_line(lambda line: line + "\n\n,,,,,\n  "),
    "no header": ROWS,
    "header twice": CLEAN + HEADER,
    "upper case": CLEAN.upper(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " ,\u00a0 "),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "trailing separators": each_line(lambda line: line + ",,"),
    "index column": each_line(lambda line: "0," + line),
    "column order": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "no thread column": each_line(lambda line: line.split(",", 1)[1]),
    "unit in the header": CLEAN.replace("Size", "Size (bytes)"),
    "older time": CLEAN.replace(".", ":"),
    "bare hexadecimal": CLEAN.replace("0x", ""),
    "nil stream": CLEAN.replace(",0x0\n", ",(nil)\n"),
    "empty block": CLEAN + "7,0,allocate,(nil),0,0\n7,0,free,0x0,0,0\n",
    "grouped": with_size('"4,194,304"'),
    "grouped by dots": with_size("4.194.304"),
    "grouped by spaces": with_size("4\u202f194\u202f304"),
    "float": with_size("4194304.0"),
    "unit": with_size("4 MiB"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_give_the_same_figures(pinned, form):
    assert replay(pinned, SAME[form]).items() >= FIGURES.items()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("7,0,borrow,0x10,8,0", "Action is 'borrow'"),
        ("7,0,allocate,here,8,0", "Pointer is 'here'"),
        ("7,0,allocate,-0x10,8,0", "Pointer is '-0x10'"),
        ("7,0,allocate,0x10000000000000000,8,0", "Pointer is"),
        ("7,0,allocate,0x0,8,0", "Pointer is '0x0'"),
        ("7,0,allocate,0x10,-8,0", "Size is '-8'"),
        ("7,0,allocate,0x10,8.5,0", "Size is '8.5'"),
        ("7,0,allocate,0x10,1.54E+08,0", "Size is '1.54E+08'"),
        ("7,0,allocate,0x10,3.000,0", "Size is '3.000'; expected plain digits"),
        ("7,0,allocate,0x10,18446744073709551616,0", "Size is"),
        ("7,0,allocate,0x10,18446744073709551615,0", "the live sizes add up"),
        ("7,0,allocate,0x10,,0", "Size is missing"),
        ("7,0,allocate,0x10,8", "Stream is missing"),
        ("7,0,allocate,0x10,8,main", "Stream is 'main'"),
        ("7,0,allocate,0x10,1,024,0", "7 fields where 6"),
        ('7,0,allocate,0x10,"8,0', "a quote is not closed"),
        ("7,0,allocate,0x7f0000a00000,8,0", "0x7f0000a00000 was already allocated on line 5"),
        ("7,0,free,0x7f0000c00000,3000,0", "0x7f0000c00000 was already freed on line 6"),
        ("7,0,\0", "this is not text"),
        pytest.param("7" * 5000, "longer than 4096 bytes", id="long"),
        pytest.param("7," * 100, "more than 64 fields", id="wide"),
    ],
)
def test_a_malformed_row_names_its_line(pinned, row, message):
    text = (CLEAN + row + "\n").replace("\n", "\r\n")
    assert f"standard input: line 7: {message}" in pinned.error("replay", "-", text=text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the trace is empty"),
        ("name,age\nx,3\n", "no header"),
        pytest.param("words\n" * 1000, "line 101: still no header", id="prose"),
        ("damaged\n" + ROWS, "line 2: a row comes before the header"),
        (CLEAN.replace("Pointer", "Where"), "no Pointer column"),
        (CLEAN.replace("Thread", "Size"), "two Size columns"),
        (CLEAN.replace("Size", "Size (MiB)"), "a column of bytes"),
        pytest.param(lzma.compress(CLEAN.encode()), "unpack it first", id="packed pipe"),
    ],
)
def test_not_a_trace(pinned, text, message):
    assert message in pinned.error("replay", "-", text=text)


def test_unreadable_files(pinned, tmp_path):
    assert "No such file" in pinned.error("replay", tmp_path / "missing")
    assert "Is a directory" in pinned.error("replay", tmp_path)
    assert "not text" in pinned.error("replay", "/dev/zero")


def test_packed_files(pinned, tmp_path):
    path = tmp_path / "trace"
    for pack in (gzip.compress, lzma.compress):
        path.write_bytes(pack(CLEAN.encode()))
        assert pinned.json("replay", path).items() >= FIGURES.items()
        assert "cannot be run" in pinned.error("replay", path, env={"PATH": str(tmp_path)})
        path.write_bytes(pack(CLEAN.encode())[:-4])
        assert "could not unpack" in pinned.error("replay", path)
        path.write_bytes(pack((HEADER + "oops\n" * 500_000).encode()))
        assert "line 2" in pinned.error("replay", path)


def test_header_alone(pinned, tmp_path):
    result = replay(pinned, HEADER, "--svg", tmp_path / "a.svg")
    assert (result["allocs"], result["peak_reserved_bytes"]) == (0, 0)
    assert "nan" not in (tmp_path / "a.svg").read_text()


def test_rows_that_cannot_be_replayed_are_counted(pinned):
    text = CLEAN + "7,0,allocate failure,(nil),999999999999,0\n7,0,free,0xabc000,64,0\n"
    result = replay(pinned, text)
    assert result.items() >= (FIGURES | {"skipped_allocs": 1, "skipped_frees": 1}).items()
    assert pinned.run("replay", "-", text=text).stderr.count("skipped") == 2


@pytest.mark.parametrize("cut", [1, 8, 14, 25, 30])
def test_a_log_that_was_cut_in_mid_row(pinned, cut):
    text = CLEAN + "7,14:21,allocate,0xabc000,64000,0x0"[:cut]
    assert replay(pinned, text).items() >= FIGURES.items()
    assert "line 7" in pinned.run("replay", "-", text=text).stderr


def test_each_thread_has_its_own_per_thread_stream(pinned):
    rows = [f"{thread},0,allocate,{at + 1:x}00,8,0x2\n" for at, thread in enumerate([5, 6, 7, 5])]
    assert replay(pinned, "".join(rows))["created_streams"] == 3


def test_streams_are_really_created(pinned):
    env = {"FAKE_CUDA_FAIL": "cuStreamCreate:1"}
    assert "cuStreamCreate" in pinned.error("replay", "-", text=CLEAN, env=env)


def test_stream_limit(pinned):
    rows = [f"1,0,allocate,{i:x}00,8,{i:x}0\n" for i in range(1, 4098)]
    assert replay(pinned, "".join(rows[:-1]))["created_streams"] == 4096
    assert "line 4097: a trace can have at most" in pinned.error("replay", "-", text="".join(rows))


def test_many_live_blocks(pinned):
    count = 200_000
    rows = [
        f"1,0,{act},{i + 1:x}00000,512,0\n" for act in ("allocate", "free") for i in range(count)
    ]
    result = replay(pinned, "".join(rows))
    assert (result["frees"], result["peak_allocated_bytes"]) == (count, 512 * count)


def test_out_of_memory_names_the_line(pinned):
    message = pinned.error("replay", "-", text=CLEAN, env={"PINNED_CONF": "device_max:4M"})
    assert "line 5" in message and "device_max" in message


def test_other_pools(pinned):
    assert replay(pinned, CLEAN, "--device", "1").items() >= FIGURES.items()
    assert "no GPU 5" in pinned.error("replay", "-", "--device", "5", text=CLEAN)
    assert "--host" in pinned.error("replay", "-", text=CLEAN, gpu=False)
    for gpu in (True, False):
        result = replay(pinned, CLEAN, "--host", gpu=gpu)
        assert result["pool"] == "host" and (result["gpu"] is not None) == gpu
        assert result["peak_reserved_bytes"] >= FIGURES["peak_requested_bytes"]


def test_a_file_name_stays_text(pinned, tmp_path):
    name = '<b>&"é\U0001f600\x01\\'
    path = os.fsencode(tmp_path / name) + b"\xff\xed\xa0\x80.csv"
    with open(path, "w") as file:
        file.write(CLEAN)
    result = pinned.json("replay", path, "--svg", tmp_path / "a.svg")
    assert result["file"] == os.fspath(tmp_path / name) + "\ufffd" * 4 + ".csv"
    chart = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert name.replace("\x01", "\ufffd") in "".join(chart.itertext())
    assert "Live, peak 4 MiB" in "".join(chart.itertext())
    assert len(chart.findall("{*}path")) == 2


def test_the_chart_destroys_nothing(pinned, tmp_path):
    trace, chart = tmp_path / "trace.csv", tmp_path / "old.svg"
    trace.write_text(CLEAN)
    chart.write_text("old")
    assert "overwrite" in pinned.error("replay", trace, "--svg", trace, status=2)
    assert "cannot write" in pinned.error("replay", trace, "--svg", tmp_path / "no" / "a.svg")
    assert "cannot write" in pinned.run("replay", trace, "--svg", "/dev/full", status=1).stderr
    pinned.error("replay", "-", "--svg", chart, text="oops")
    assert (trace.read_text(), chart.read_text()) == (CLEAN, "old")
