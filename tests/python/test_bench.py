# SPDX-License-Identifier: MIT
"""The PyTorch benchmark's runner, results and chart. Nothing here depends on how fast a job is."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from pinned._lib import NATIVE
from support import ROOT, TIMEOUT, environment, isolated

FOLDER = ROOT / "tools/bench/python"
sys.path.insert(0, str(FOLDER))

from job import DEVICE, HOST, RATE, STOCK, TUNED, Job, Metric, Missing, Wrong, check  # noqa: E402
from results import metrics_make  # noqa: E402
from runner import Outcome, job_run  # noqa: E402


def bench(*arguments, status=0):
    result = subprocess.run(
        [sys.executable, FOLDER / "bench.py", *arguments],
        env=environment(CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert result.returncode == status, result.stderr
    return result


def trainer(variant):
    raise AssertionError("this job lends only its name")


def metric_of(ours, stock, name="step", **options):
    job = Job(trainer, [HOST, STOCK], {name: Metric("A step", **options)})
    (metric,) = metrics_make(job, {"host": ours, "stock": stock})
    return metric


def timed(ours, stock, name="step", **options):
    return metric_of(Outcome({name: ours}), Outcome({name: stock}), name, **options)


def saved(path, *metrics, gpu="A GPU"):
    machine = {"version": "0", "gpu": gpu, "cpus": 2, "kernel": "6", "torch": "2"}
    path.write_text(json.dumps({**machine, "metrics": metrics}))
    return path


def test_leads_and_targets_come_from_the_medians():
    metric = timed([1, 9, 2], [6], leads={"stock": 4}, bound=2000)
    ours, stock = metric["rows"]
    assert (ours["min"], ours["median"], ours["max"], ours["lead"]) == (1, 2, 9, None)
    assert stock["lead"] == 3
    assert [(t["value"], t["met"]) for t in metric["targets"]] == [(2000, True), (3, False)]
    (no_slower,) = timed([2], [8], unit=RATE)["targets"]
    assert (no_slower["value"], no_slower["at_least"], no_slower["met"]) == (0.25, 0.97, False)
    (added,) = timed([0.004], [0.002], equal=None, extra_ms=1)["targets"]
    assert (added["value"], added["met"]) == (pytest.approx(2), False)


def test_a_wrong_result_has_no_figure():
    metric = metric_of(Outcome({"step": [1]}, Wrong("corrupted")), Outcome({"step": [2]}))
    assert (metric["rows"][0]["median"], metric["rows"][0]["not_measured"]) == (None, "corrupted")
    assert metric["rows"][1]["lead"] is None and not metric["targets"]


@isolated
def test_a_variant_that_fails_does_not_stop_the_others():
    def turns(variant):
        yield {}
        yield {"pid": os.getpid()}
        check(variant != HOST, "corrupted")
        if variant == DEVICE:
            os.kill(os.getpid(), signal.SIGKILL)
        if variant == TUNED:
            raise Missing("no peer")
        yield {"pid": os.getpid()}

    outcomes = job_run(Job(turns, [HOST, DEVICE, TUNED, STOCK], {}, starts_cuda=False), [], 1, 200)
    assert [(str(outcome.error), outcome.failed) for outcome in outcomes.values()] == [
        ("corrupted", True),
        ("its process ended with status -9", True),
        ("no peer", False),
        ("None", False),
    ]
    assert len(outcomes["stock"].samples["pid"]) == 2
    assert len({outcome.samples["pid"][0] for outcome in outcomes.values()}) == 4


@isolated
def test_a_variant_that_hangs_is_stopped():
    def turns(variant):
        yield {}
        signal.pause()

    outcome = job_run(Job(turns, [HOST], {}, starts_cuda=False), [], 1, 1)["host"]
    assert outcome.failed and "out of time" in str(outcome.error)


def test_later_results_replace_earlier_ones_that_they_measured(tmp_path):
    failed = metric_of(Outcome(error=Missing("no GPU")), Outcome({"b": [9]}), "b")
    first = saved(tmp_path / "1.json", timed([1], [2], "a"), timed([3], [4], "b"))
    second = saved(tmp_path / "2.json", timed([5], [6], "a"), failed, gpu="Another")
    merged = json.loads(bench("--show", first, second, "--json").stdout)
    medians = {metric["id"]: metric["rows"][0]["median"] for metric in merged["metrics"]}
    assert medians == {"trainer.a": 5, "trainer.b": 3}
    assert merged["gpu"] == "A GPU and Another"


def test_chart_shows_what_was_measured_even_if_slower(tmp_path):
    results = saved(tmp_path / "1.json", timed([0.5], [0.25]), gpu="<b>&\x01")
    bench("--show", results, "--svg", tmp_path / "chart.svg")
    svg = ElementTree.parse(tmp_path / "chart.svg").getroot()
    text = "".join(svg.itertext())
    assert "<b>&" in text and "500 ms" in text and "2.0\u00d7 slower than stock" in text
    assert "Train under Trainer" in text and "Load a model" not in text
    widths = {e.get("class"): float(e.get("width", 0)) for e in svg}  # the bars follow the key
    assert widths["ours"] == 2 * widths["stock"]


def test_bad_input_is_refused(tmp_path):
    (tmp_path / "bad.json").write_text('{"metrics": 3}')
    other = saved(tmp_path / "other.json", timed([1], [2], "other"))
    assert "does not hold" in bench("--show", tmp_path / "bad.json", status=1).stderr
    assert "none of" in bench("--show", other, "--svg", tmp_path / "a.svg", status=1).stderr
    assert "overwrite" in bench("--show", other, "--svg", other, status=2).stderr
    assert "cannot write" in bench("--out", tmp_path / "no/a.json", status=2).stderr
    assert "no GPU" in bench(status=1).stderr
    assert "unknown job 'nap'" in bench("--quick", "--only", "nap", status=1).stderr


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "results.json"
    bench("--quick", "--out", path)
    return path


def test_every_job_runs_and_has_the_commands_format(quick_run):
    from chart import CHARTED

    ours = json.loads(quick_run.read_text())
    measured = {m["id"] for m in ours["metrics"] if m["rows"][0]["median"] is not None}
    assert measured >= {name for name, *_ in CHARTED}
    assert "mean nothing" in ours["gpu"]

    command = [NATIVE / "bin/pinned", "bench", "scale", "--size=20M", "--repeat=1"]
    env = environment(CUDA_VISIBLE_DEVICES="")
    theirs = json.loads(subprocess.check_output([*command, "--json"], env=env))

    def keys(results):
        metrics = results["metrics"]
        rows, targets = ([x for m in metrics for x in m[part]] for part in ("rows", "targets"))
        bounded = [target for target in targets if "at_most" in target]
        return [{tuple(sorted(x)) for x in level} for level in ([results], metrics, rows, bounded)]

    assert keys(ours) == keys(theirs)
    saved_in_c = quick_run.with_name("c.json")
    saved_in_c.write_text(json.dumps(theirs))
    table = bench("--show", quick_run, saved_in_c).stdout
    assert ours["metrics"][0]["title"] in table and theirs["metrics"][0]["title"] in table
