# SPDX-License-Identifier: MIT
"""Programs that pin nothing, and copy between ordinary memory and the GPU."""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
from job import HOST, PROGRAMS, RATE, RUN, SECONDS, STOCK, Job, Metric, Turns, Variant, sized

from . import gpu_need
from .programs import PINNED_RUN, cuda_build, module_need, processes_time

C_PROGRAM, MODEL = RUN.folder / "copies", RUN.folder / "copied-model"
PINNED_MEMORY = Variant("pinned", "from pinned memory")
c_build = functools.partial(cuda_build, C_PROGRAM, "-Xcompiler=-fopenmp")


def model_make() -> None:
    """It has the shapes of Llama 3.2 1B: tensors of 2 to 500 MiB, and 2.3 GiB in all."""
    import transformers

    gpu_need()
    config = transformers.LlamaConfig.from_dict(
        {
            "num_hidden_layers": sized(16, 1),
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_key_value_heads": 8,
            "vocab_size": sized(128256, 2000),
            "tie_word_embeddings": True,
        }
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call,unused-ignore]
    model.save_pretrained(MODEL)


def in_c(name: str, argument: str, metrics: dict[str, Metric], *more: Variant) -> Job:
    def turns(variant: Variant) -> Turns:
        command = [str(C_PROGRAM), "pinned" if variant is PINNED_MEMORY else argument]
        return processes_time(variant, [command], stock_rounds=1 if argument == "ranks" else 3)

    turns.__name__ = f"copy_{name}"
    return Job(turns, [PINNED_RUN, STOCK, *more], metrics, prepare=c_build, starts_cuda=False)


def in_python(
    name: str,
    module: str,
    metrics: dict[str, Metric],
    more: Sequence[Variant] = (),
    prepare: Callable[[], object] | None = None,
) -> Job:
    def turns(variant: Variant) -> Turns:
        module_need(module)
        command = [sys.executable, str(PROGRAMS / "copies.py"), name, str(MODEL)]
        return processes_time(variant, [[*command, "install"] if variant is HOST else command])

    turns.__name__ = f"copy_{name}"
    return Job(turns, [PINNED_RUN, *more, STOCK], metrics, prepare=prepare, starts_cuda=False)


def faster(title: str, lead: float, unit: str = SECONDS) -> Metric:
    return Metric(title, unit, leads={"stock": lead})


def no_slower(title: str, unit: str = RATE) -> Metric:
    return Metric(title, unit, equal=0.95)


def few_cpus(count: int) -> Job:
    metrics = {
        f"{kind}_{way}": no_slower(f"{way.title()}loads of {size} MiB, on {count} CPUs")
        for kind, size in (("large", 64), ("small", 2))
        for way in ("up", "down")
    }
    return in_c(f"on_{count}", str(count), metrics)


JOBS = [
    in_c(
        "sizes",
        "sizes",
        {
            "up": Metric("cudaMemcpy of 1 GiB to the GPU", RATE, leads={"pinned": 0.9}),
            "down": Metric("cudaMemcpy of 1 GiB from the GPU", RATE, leads={"pinned": 0.9}),
            "up1": faster("Uploads of 1 MiB", 2.5, RATE),
            "up4": faster("Uploads of 4 MiB", 4, RATE),
            "up16": faster("Uploads of 16 MiB", 5, RATE),
            **{f"down{n}": no_slower(f"Downloads of {n} MiB") for n in (1, 4, 16)},
            "tiny": no_slower("An upload of 4 KiB", SECONDS),
        },
        PINNED_MEMORY,
    ),
    in_python(
        "model",
        "accelerate",
        {
            "cuda": faster('model.to("cuda")', 5.5),
            "cpu": faster("model.cpu()", 9),
            "direct": faster("from_pretrained to the GPU", 4),
            "then_to": faster('from_pretrained, and .to("cuda") afterwards', 4),
            "offload": faster("A forward pass under accelerate's cpu_offload", 4),
        },
        [HOST],
        model_make,
    ),
    in_python(
        "loader",
        "torch",
        {
            "copy": faster("Copying a batch of images from a loader without pin_memory", 3),
            "batch": faster("Loading and copying that batch", 3),
        },
        [HOST],
    ),
    in_python("cupy", "cupy", {"set": faster("CuPy's set", 6), "get": faster("CuPy's get", 6)}),
    in_python("jax", "jax", {"put": faster("jax.device_put of 1 GiB", 5)}),
    in_c(
        "ranks",
        "ranks",
        {
            f"{way}{size}": no_slower(f"Eight ranks {way}loading {size} MiB at a time, in all")
            for size in (32, 8, 2)
            for way in ("up", "down")
        },
    ),
    in_c(
        "openmp",
        "openmp",
        {
            f"{way}{size}": no_slower(f"An OpenMP loop, then {way}loading {size} MiB", SECONDS)
            for size in (2, 8)
            for way in ("up", "down")
        },
    ),
    few_cpus(1),
    few_cpus(2),
]
