#!/usr/bin/env python3
# SPDX-License-Identifier: MIT
"""A KV cache that all ranks share, and that a job finds again after it was killed.

torchrun --standalone --nproc-per-node=2 kv_cache.py --crash   # fills the cache, and is killed
torchrun --standalone --nproc-per-node=2 kv_cache.py           # finds it, checks it, removes it
"""

import os
import signal
import sys

import numpy as np
import pinned
import torch
from torch import distributed
from torch.utils.dlpack import from_dlpack

NAME, MODEL = "kv-example", "toy-model-v1"
BLOCKS = 16
BLOCK_SHAPE = (2, 12, 128, 512)  # keys and values, layers, tokens, width
BLOCK_BYTES = int(np.prod(BLOCK_SHAPE)) * np.dtype(np.float16).itemsize


def prefill(block: int, device: torch.device) -> torch.Tensor:
    """Stands for the costly work of a model on one block of tokens."""
    generator = torch.Generator(device).manual_seed(block)
    return torch.randn(BLOCK_SHAPE, generator=generator, device=device).half()


def main() -> None:
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    # This returns at once, whatever the size. Each copy below moves one record.
    size = BLOCKS * BLOCK_BYTES
    region = pinned.SharedRegion.open(NAME, size, record=BLOCK_BYTES, background=True)
    cache = from_dlpack(region.array((BLOCKS, *BLOCK_SHAPE), np.float16))

    # The label decides, since an earlier job may have been killed half way through.
    if region.label != MODEL:
        region.label = None
        distributed.barrier()
        for block in range(rank, BLOCKS, ranks):
            cache[block].copy_(prefill(block, device))
        print(f"rank {rank}: computed its share of {BLOCKS} blocks", flush=True)
        distributed.barrier()
        region.label = MODEL
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)

    wrong = sum(
        not torch.equal(cache[block].to(device, non_blocking=True), prefill(block, device))
        for block in range(BLOCKS)
    )
    print(f"rank {rank}: found {BLOCKS} blocks, {wrong} wrong", flush=True)
    distributed.barrier()
    if rank == 0:
        pinned.SharedRegion.unlink(NAME)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
