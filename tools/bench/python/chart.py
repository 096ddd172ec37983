# SPDX-License-Identifier: MIT
"""The README's chart: how long whole jobs take with libpinned, stock and tuned stock."""

import re
from pathlib import Path
from xml.etree import ElementTree

from results import Record

# A metric's id, the job's name, and what is timed. Jobs that gain nothing belong here too.
CHARTED = (
    ("restart.again", "Restart with a pinned KV cache", "until all of it is pinned again"),
    (
        "checkpoint.later",
        "Save a checkpoint while training",
        "how long training waits, later saves",
    ),
    ("save.first", "Save a model", "save_file from the GPU, first call"),
    ("from_pretrained.first", "Load a model", "from_pretrained to the GPU, first call"),
    ("trainer.step", "Train under Trainer", "a step that waits for its images"),
    ("sleep.first", "Sleep and wake", "weights to the host and back, first time"),
    ("sleep.later", "Sleep and wake again", "the same, with the memory cached"),
    ("offload.first", "Generate with an offloaded cache", "the first request"),
    ("offload.later", "Generate with it again", "later requests"),
    ("training.later", "Train, bound by the GPU", "a step of GPT-2"),
    ("jpeg.batch", "Load images, bound by decoding", "a batch of JPEGs"),
)
TITLE = "Time that whole jobs take (shorter is better)"
WIDTH, MARGIN, HEADER, JOB_HEIGHT = 880, 20, 84, 56
BARS_LEFT, BARS_WIDTH, BAR_HEIGHT, BAR_PITCH = 290, 330, 11, 15
KINDS = {"stock": "stock", "tuned": "tuned stock", "ours": "libpinned"}
NOISE = 1.1  # a smaller difference is called none
STYLE = """
text{font:13px Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-size:16px}.title,.strong{font-weight:bold}.small{font-size:12px}.end{text-anchor:end}
.muted{fill:#59636e}.page{fill:#fff;stroke:#d1d9e0}.rule{fill:#d1d9e0}
.stock{fill:#afb8c1}.tuned{fill:#6e7781}.ours{fill:#2f81f7}
@media (prefers-color-scheme:dark){
text{fill:#f0f6fc}.muted{fill:#9198a1}.page{fill:#0d1117;stroke:#3d444d}.rule{fill:#3d444d}
.stock{fill:#656c76}.tuned{fill:#b7bdc8}}
"""
NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def text_add(svg: ElementTree.Element, x: float, y: float, style: str, text: str) -> None:
    attributes = {"class": style, "x": f"{x:.1f}", "y": f"{y:.1f}"}
    ElementTree.SubElement(svg, "text", attributes).text = NOT_XML.sub("\ufffd", text)


def rect_add(svg: ElementTree.Element, style: str, *box: float) -> None:
    attributes = dict(zip(("x", "y", "width", "height"), (f"{side:.1f}" for side in box)))
    ElementTree.SubElement(svg, "rect", {"class": style, **attributes})


def medians_pick(metric: Record) -> dict[str, float]:
    """By kind. libpinned's is the first row, and the others are the first of their names."""
    medians = {}
    for kind, name in KINDS.items():
        row = next((row for row in metric["rows"] if row["name"].startswith(name)), None)
        if row and row["median"]:
            medians[kind] = row["median"]
    return medians


def time_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def gain_text(gain: float, rival: str) -> str:
    if 1 / NOISE < gain < NOISE:
        return f"the same as {rival}"
    factor = max(gain, 1 / gain)
    way = "faster" if gain > 1 else "slower"
    return f"{factor:.{int(factor < 9.95)}f}\u00d7 {way} than {rival}"


def job_draw(svg: ElementTree.Element, top: float, names: list[str], by: dict[str, float]) -> None:
    rect_add(svg, "rule", MARGIN, top, WIDTH - 2 * MARGIN, 1)
    text_add(svg, MARGIN, top + 24, "strong", names[0])
    text_add(svg, MARGIN, top + 41, "muted small", names[1])
    for index, (kind, seconds) in enumerate(by.items()):
        y, width = top + 8 + index * BAR_PITCH, max(BARS_WIDTH * seconds / max(by.values()), 1.5)
        rect_add(svg, kind, BARS_LEFT, y, width, BAR_HEIGHT)
        style = "small strong" if kind == "ours" else "small muted"
        text_add(svg, BARS_LEFT + width + 6, y + 10, style, time_text(seconds))
    for kind, y, style in (("stock", 24, "strong end"), ("tuned", 41, "muted small end")):
        if kind in by:
            text_add(svg, WIDTH - MARGIN, top + y, style, gain_text(by[kind] / by["ours"], kind))


def chart_write(results: Record, path: Path) -> None:
    medians = {metric["id"]: medians_pick(metric) for metric in results["metrics"]}
    jobs = [(names, medians[key]) for key, *names in CHARTED if "ours" in medians.get(key, ())]
    if not jobs:
        raise ValueError("the results hold none of the chart's jobs")
    height = HEADER + JOB_HEIGHT * len(jobs) + 6
    size = {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", role="img")
    ElementTree.SubElement(svg, "title").text = TITLE
    ElementTree.SubElement(svg, "style").text = STYLE
    rect_add(svg, "page", 0.5, 0.5, WIDTH - 1, height - 1)
    text_add(svg, MARGIN, 30, "title", TITLE)
    machine = f"{results['gpu'] or 'No GPU'}, {results['cpus']} CPUs, PyTorch {results['torch']}"
    text_add(svg, MARGIN, 50, "muted", f"{machine}. Medians; each job has its own scale.")
    for index, (kind, name) in enumerate(KINDS.items()):
        rect_add(svg, kind, BARS_LEFT + 110 * index, 64, BAR_HEIGHT, BAR_HEIGHT)
        text_add(svg, BARS_LEFT + 110 * index + 17, 74, "small", name)
    for index, (names, by_kind) in enumerate(jobs):
        job_draw(svg, HEADER + index * JOB_HEIGHT, names, by_kind)
    ElementTree.indent(svg, "")
    path.write_bytes(ElementTree.tostring(svg) + b"\n")
