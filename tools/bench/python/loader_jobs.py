# SPDX-License-Identifier: MIT
"""The jobs of loaders.py. All use `torch.utils.data.DataLoader`, as an unchanged program does.

A framework takes seconds to import, so only the jobs that use it do.
"""

import contextlib
import functools
import io
import logging
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

Sample = dict[str, Any]

DEVICE = "cuda"
WORKERS = 8
BATCH = 256
PICTURES = 2048
IMAGE_SHAPE = 3, 224, 224
STEPS = 56
# The clock leaves out the first batches, which the workers make before anyone asks, and the last,
# among which accelerate shuts the workers down.
PRIMED_BATCHES, LAST_BATCHES = 2 * WORKERS, WORKERS
# While a model warms up the workers get ahead, and it takes longer for that lead to be used up.
TRAINING_STEPS, WARMING_STEPS = 72, 32


@functools.cache
def pictures() -> torch.Tensor:
    """1.2 GB of decoded images: far more than the processor's caches hold."""
    return torch.arange(float(PICTURES)).view(-1, 1, 1, 1).expand(-1, *IMAGE_SHAPE).contiguous()


class InMemory(data.Dataset[Sample]):
    def __init__(self, length: int, wrap: Callable[[torch.Tensor], Any] = lambda x: x) -> None:
        self.images, self.wrap = pictures(), wrap
        self.order = random.Random(0).choices(range(PICTURES), k=length)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Sample:
        return {"images": self.wrap(self.images[self.order[index]]), "labels": self.order[index]}


class Jpegs(data.Dataset[Sample]):
    """Decodes and scales a 500 by 375 picture, the usual size in ImageNet."""

    def __init__(self) -> None:
        noise = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def __getitem__(self, index: int) -> Sample:
        picture = Image.open(io.BytesIO(self.jpeg)).resize((224, 224), Image.Resampling.BILINEAR)
        return {"images": torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous() / 255}


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class Clock:
    """Ticks once for each of `batches`, and gives the seconds that one takes in mid-epoch."""

    def __init__(self, batches: int, skipped: int = PRIMED_BATCHES) -> None:
        self._count, self._first, self._last = 0, skipped, batches - LAST_BATCHES
        self._marks: list[float] = []

    def tick(self) -> None:
        self._count += 1
        if self._count in (self._first, self._last):
            self._marks.append(now())

    def seconds(self) -> float:
        return (self._marks[1] - self._marks[0]) / (self._last - self._first)


def loader_make(variant: str, dataset: Any, batch: int, workers: int, **options: Any) -> Any:
    persistent = variant == "tuned" and workers > 0
    options = {"pin_memory": True, "persistent_workers": persistent, **options}
    return data.DataLoader(dataset, batch, num_workers=workers, **options)


def seconds_a_batch(loader: Any, verify: bool = False) -> float:
    clock = Clock(len(loader))
    wrong = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for batch in loader:
        batch = {name: tensor.to(DEVICE, non_blocking=True) for name, tensor in batch.items()}
        if verify:
            wrong += (batch["images"] != batch["labels"].view(-1, 1, 1, 1)).any()
        clock.tick()
    if wrong:
        raise RuntimeError("a batch reached the GPU corrupted")
    return clock.seconds()


def image_loader(variant: str, **options: Any) -> Any:
    batches = 8 * STEPS if variant == "ours" else STEPS  # so that each runs for a second or more
    return loader_make(variant, InMemory(batches * BATCH, **options), BATCH, WORKERS)


def gigabytes_a_second(loader: Iterable[Any], batch: int = BATCH) -> float:
    return batch * pictures()[0].nbytes / seconds_a_batch(loader, verify=True) / 1e9


def images(variant: str) -> float:
    return gigabytes_a_second(image_loader(variant))


def accelerate_images(variant: str) -> float:
    import accelerate

    copies = accelerate.DataLoaderConfiguration(non_blocking=variant == "tuned")
    accelerator = accelerate.Accelerator(dataloader_config=copies)
    return gigabytes_a_second(accelerator.prepare(image_loader(variant)))


def tv_images(variant: str) -> float:
    from torchvision import tv_tensors

    return gigabytes_a_second(image_loader(variant, wrap=tv_tensors.Image))


def images_no_workers(variant: str) -> float:
    return gigabytes_a_second(loader_make(variant, InMemory(STEPS * 64), 64, 0), 64)


def short_epochs(variant: str) -> float:
    """Counts what the other jobs leave out: starting the workers and making their memory."""
    loader = loader_make(variant, InMemory(32 * 32), 32, WORKERS)
    start = now()
    for _ in range(3):
        seconds_a_batch(loader, verify=True)
    return 3 * len(loader) / (now() - start)


def jpeg(variant: str) -> float:
    loader = loader_make(variant, Jpegs(), 64, WORKERS, sampler=range(STEPS * 64))
    return 64 / seconds_a_batch(loader)


@contextlib.contextmanager
def on_last_cores(count: int) -> Iterator[None]:
    """Small batches vary more with the cores that they run on than with the variant."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def tokens_run(variant: str, batches: int, workers: int, **options: Any) -> float:
    rows = [{"ids": row, "mask": row > 9} for row in torch.randint(50257, (64, 128))]
    loader = loader_make(variant, rows * (batches // 8), 8, workers, **options)
    with on_last_cores(1 + 2 * workers):
        return 1 / seconds_a_batch(loader)


def tokens(variant: str) -> float:
    return tokens_run(variant, 120, 0)


def tokens_unpinned(variant: str) -> float:
    return tokens_run(variant, 120, 0, pin_memory=variant == "tuned")


def tokens_workers(variant: str) -> float:
    return tokens_run(variant, 200, 2)


def texts(variant: str) -> float:
    """Batches without a tensor, for which there is nothing to gain."""
    loader = loader_make(variant, ["word " * 100] * 8 * 600, 8, 2)
    clock = Clock(len(loader))
    with on_last_cores(5):
        for _ in loader:
            clock.tick()
    return 1 / clock.seconds()


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        from torchvision import models

        super().__init__()
        self.net = models.resnet18(num_classes=PICTURES).to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        with torch.autocast(DEVICE, torch.bfloat16):
            return {"loss": torch.nn.functional.cross_entropy(self.net(images), labels)}


def trainer(variant: str) -> float:
    import transformers

    clock, dataset = Clock(TRAINING_STEPS, WARMING_STEPS), InMemory(TRAINING_STEPS * BATCH)

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            dataloader_num_workers=WORKERS,
            dataloader_persistent_workers=variant == "tuned",
            accelerator_config={"non_blocking": variant == "tuned"},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        job = transformers.Trainer(
            Classifier(), arguments, train_dataset=dataset, callbacks=[Ticking()]
        )
        job.remove_callback(transformers.PrinterCallback)
        job.train()
    return 1 / clock.seconds()


def lightning_fit(variant: str) -> float:
    import lightning

    clock, dataset = Clock(TRAINING_STEPS, WARMING_STEPS), InMemory(TRAINING_STEPS * BATCH)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.classifier = Classifier()

        def training_step(self, batch: Sample) -> Any:
            clock.tick()
            return self.classifier(**batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    job = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, barebones=True)
    job.fit(Module(), loader_make(variant, dataset, BATCH, WORKERS))
    return 1 / clock.seconds()
