# SPDX-License-Identifier: MIT
"""Runs jobs: a process for each variant, one measuring at a time, in turns."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from job import RUN, Job, Missing, Turns, Variant, Wrong
from worker import Failed, Worker


@dataclass
class Outcome:
    """What one variant of a job gave."""

    samples: dict[str, list[float]] = field(default_factory=dict)
    error: Exception | None = None

    @property
    def failed(self) -> bool:
        return isinstance(self.error, (Failed, Wrong))


Outcomes = dict[str, Outcome]  # by the variant's key


def variant_start(variant: Variant) -> None:
    """Switches allocators and starts CUDA, so that no job times either."""
    import pinned.torch
    import torch

    if variant.tuning:
        os.environ["PYTORCH_ALLOC_CONF"] = variant.tuning
        # PyTorch may have read that variable while it was imported, before the fork.
        torch._C._accelerator_setAllocatorSettings(variant.tuning)
    if variant.install is not None:
        pinned.torch.install(**variant.install, strict=True)
    if RUN.device != "cuda":
        return
    torch.empty(1, pin_memory=True).cuda().cpu()
    if variant.tuning:
        found = torch.cuda.memory._snapshot()["allocator_settings"]
        for name, value in (item.split(":") for item in variant.tuning.split(",")):
            if str(found.get(name, value)) != value:
                raise Failed(f"PyTorch did not take {name}:{value}")
        if found["PYTORCH_CUDA_ALLOC_CONF"] != variant.tuning:
            raise Failed("PyTorch did not take its settings")


def variant_turns(job: Job, variant: Variant) -> Turns:
    if job.starts_cuda:
        variant_start(variant)
    return job.turns(variant)


def turns_take(job: Job, outcomes: Outcomes, deadline: float, turn_limit: float) -> None:
    variants = [v for v in job.variants if not outcomes[v.key].error]
    workers = {v.key: Worker(partial(variant_turns, job, v)) for v in variants}

    def turn(key: str, until: float) -> bool:
        """False once the variant has ended."""
        samples = None
        try:
            samples = workers[key].step(min(until, deadline))
        except (Missing, Wrong, Failed) as error:
            outcomes[key].error = error
        if samples is None:
            workers[key].close()
            return False
        for metric, value in samples.items():
            outcomes[key].samples.setdefault(metric, []).append(value)
        return True

    try:
        set_up_by = time.monotonic() + turn_limit
        waiting = deque(key for key in workers if turn(key, set_up_by))
        while waiting:
            waiting = deque(key for key in waiting if turn(key, time.monotonic() + turn_limit))
            waiting.rotate(-1)  # so that none always goes first
    finally:
        for worker in workers.values():
            worker.close()


def job_run(job: Job, keys: Sequence[str], repeat: int, limit: float) -> Outcomes:
    """A turn may take half of `limit`, so that a variant that hangs leaves the others some time."""
    outcomes = {variant.key: Outcome() for variant in job.variants}
    for key, outcome in outcomes.items():
        if keys and key not in keys:
            outcome.error = Missing("it was not chosen")
    for _ in range(repeat):
        deadline = time.monotonic() + limit
        for _ in range(job.repeat):
            turns_take(job, outcomes, deadline, limit / 2)
    return outcomes


def shim_build(name: str) -> None:
    from pinned.torch import _build

    _build.shim_build(name)


def preparations_run(
    jobs: Sequence[Job], limit: float, meanwhile: Callable[[], object]
) -> dict[object, Exception]:
    """Builds the shims and runs each `prepare`, all at once. Returns the errors, by function."""

    def steps(prepare: Callable[[], object]) -> Iterator[bool]:
        prepare()
        yield True

    functions = {job.prepare for job in jobs if job.prepare}
    installs = [v.install for job in jobs for v in job.variants if v.install is not None]
    for name, needed in (("host", installs), ("device", any("device" in i for i in installs))):
        if needed:
            functions.add(partial(shim_build, name))
    errors = dict[object, Exception]()
    with contextlib.ExitStack() as stack:
        workers = {
            prepare: stack.enter_context(contextlib.closing(Worker(partial(steps, prepare))))
            for prepare in functions
        }
        meanwhile()
        deadline = time.monotonic() + limit
        for prepare, worker in workers.items():
            try:
                worker.step(deadline)
            except (Missing, Wrong, Failed) as error:
                errors[prepare] = error
    return errors


def jobs_run(
    jobs: Sequence[Job],
    errors: dict[object, Exception],
    run: Callable[[Job], Outcomes],
    at_once: int = 1,
) -> Iterator[tuple[Job, Outcomes, float]]:
    """Yields each job's outcomes and the seconds that it took. Only a quick run has `at_once`."""

    def steps(job: Job) -> Iterator[tuple[Outcomes, float]]:
        start = time.monotonic()
        if error := errors.get(job.prepare):
            yield {variant.key: Outcome(error=error) for variant in job.variants}, 0
        else:
            yield run(job), time.monotonic() - start

    workers: list[Worker[tuple[Outcomes, float]]] = []
    try:
        for index, job in enumerate(jobs):
            for later in jobs[len(workers) : index + at_once]:
                workers.append(Worker(partial(steps, later)))
            try:
                result = workers[index].step()
            except Failed as error:
                result = {variant.key: Outcome(error=error) for variant in job.variants}, 0
            workers[index].close()
            assert result
            yield job, *result
    finally:
        for worker in workers:
            worker.close()
