# SPDX-License-Identifier: MIT
"""Results in the format of `pinned bench --json`, and its table."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from job import BYTES, MIB, RATE, RATIO, Job, Metric, Wrong
from runner import Outcome, Outcomes

Record = dict[str, Any]

COLUMNS = f"{'':32} {'median':>10}  {'spread':23} {'n':>3} {'our lead':>8}"


def lead(unit: str, ours: Record, theirs: Record) -> float | None:
    """How many times better one row's median is than another's."""
    if not ours["median"] or not theirs["median"]:
        return None
    ratio: float = theirs["median"] / ours["median"]
    return 1 / ratio if unit == RATE else ratio


def row_make(name: str, samples: list[float], outcome: Outcome) -> Record:
    counts = bool(samples) and not isinstance(outcome.error, Wrong)
    return {
        "name": name,
        "not_measured": None if counts else str(outcome.error),
        "median": statistics.median(samples) if counts else None,
        "min": min(samples) if counts else None,
        "max": max(samples) if counts else None,
        "lead": None,
        "samples": samples,
    }


def targets_judge(job: Job, metric: Metric, rows: dict[str, Record]) -> Iterator[Record]:
    def judged(what: str, value: float | None, kind: str, bound: float) -> Iterator[Record]:
        if value is not None:
            met = value >= bound if kind == "at_least" else value <= bound
            yield {"what": what, "value": value, kind: bound, "met": met}

    first = rows[job.variants[0].key]
    if metric.bound is not None and first["median"] is not None:
        if metric.unit == RATE:
            yield from judged("the median in GB/s", first["median"] / 1e9, "at_least", metric.bound)
        else:
            yield from judged("the median in ms", first["median"] * 1e3, "at_most", metric.bound)
    if metric.extra_ms is not None and lead(metric.unit, first, rows["stock"]):
        extra = (first["median"] - rows["stock"]["median"]) * 1e3
        yield from judged("the time added in ms", extra, "at_most", metric.extra_ms)
    for key, bound in metric.leads.items():
        if key in rows:
            value = lead(metric.unit, first, rows[key])
            yield from judged(f"the lead over {rows[key]['name']}", value, "at_least", bound)
    if metric.equal and metric.unit != RATIO and "stock" in rows.keys() - metric.leads.keys():
        ours = [rows[v.key] for v in job.variants if v.ours and v.key in rows]
        leads = filter(None, (lead(metric.unit, row, rows["stock"]) for row in ours))
        least = min(leads, default=None)
        yield from judged("the least lead over stock", least, "at_least", metric.equal)


def metrics_make(job: Job, outcomes: Outcomes) -> Iterator[Record]:
    """A variant that ended well without a sample of some metric has no row in it.

    If that is the first variant, the metric is left out.
    """
    for name, metric in job.metrics.items():
        rows = {}
        for variant in job.variants:
            outcome = outcomes[variant.key]
            if name in outcome.samples or outcome.error:
                rows[variant.key] = row_make(variant.name, outcome.samples.get(name, []), outcome)
        if job.variants[0].key not in rows:
            continue
        first, *rivals = rows.values()
        for row in rivals:
            row["lead"] = lead(metric.unit, first, row)
        yield {
            "id": f"{job.name}.{name}",
            "title": metric.title,
            "unit": metric.unit,
            "rows": list(rows.values()),
            "targets": list(targets_judge(job, metric, rows)),
        }


def value_text(value: float, unit: str) -> str:
    if unit == RATIO:
        return f"{value:.3f}x"
    of_time = (1e9, "ns") if value < 1e-4 else (1e3, "ms")
    scale, suffix = {RATE: (1e-9, "GB/s"), BYTES: (1 / MIB, "MiB")}.get(unit, of_time)
    value *= scale
    return f"{value:.{(value < 100) + (value < 10)}f} {suffix}"


def header_text(results: Record) -> str:
    return (
        f"libpinned {results['version']} on {results['gpu'] or 'no GPU'}, {results['cpus']} CPUs, "
        f"Linux {results['kernel']}, PyTorch {results['torch'] or 'not loaded'}\n\n{COLUMNS}"
    )


def metric_text(metric: Record) -> str:
    lines = ["", metric["title"]]
    for row in metric["rows"]:
        if row["median"] is None:
            lines.append(f"  {row['name']:30} not measured: {row['not_measured']}")
            continue
        median, least, most = (value_text(row[k], metric["unit"]) for k in ("median", "min", "max"))
        count = len(row["samples"])
        spread = f"{least} to {most}" if count > 1 else ""
        ahead = f" {row['lead']:7.2f}x" if row["lead"] else ""
        lines.append(f"  {row['name']:30} {median:>10}  {spread:23} {count:3}{ahead}")
    for target in metric["targets"]:
        side = "least" if "at_least" in target else "most"
        lines.append(
            f"  target {'met' if target['met'] else 'MISSED'}: {target['what']} is "
            f"{target['value']:.4g}, wanted at {side} {target['at_' + side]:g}"
        )
    return "\n".join(lines)


def results_save(results: Record, path: Path) -> None:
    """Replaces the file in one step, so that a run that is killed leaves a whole one."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(results, indent=2) + "\n")
    draft.replace(path)


def results_merge(paths: Sequence[Path]) -> Record:
    """A later file's metric replaces an earlier one's, unless it has no figure for libpinned."""
    runs, metrics = [], dict[str, Record]()
    for path in paths:
        try:
            runs.append(json.loads(path.read_bytes()))
            header_text(runs[-1])
            for metric in runs[-1]["metrics"]:
                metric_text(metric)
                if metric["id"] not in metrics or metric["rows"][0]["median"] is not None:
                    metrics[metric["id"]] = metric
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path} does not hold a benchmark's results ({error!r})") from None
    gpus = " and ".join(dict.fromkeys(run["gpu"] or "no GPU" for run in runs))
    torch = next((run["torch"] for run in runs if run["torch"]), None)
    return {**runs[0], "gpu": gpus, "torch": torch, "metrics": list(metrics.values())}
