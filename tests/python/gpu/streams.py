# SPDX-License-Identifier: MIT
import contextlib

import torch


@contextlib.contextmanager
def delayed(stream=None, seconds=1.5):
    """Queues the body's work behind a kernel that spins for about that long."""
    stream = stream or torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * 2e9))
        yield stream


def warm_up():
    """Loads the kernels that the tests use, since loading one may wait for the whole GPU."""
    for dtype in (torch.uint8, torch.int64, torch.float32):
        (torch.zeros(1 << 20, dtype=dtype, device="cuda").fill_(1).clone() + 1 == 2).all().item()
    with delayed(seconds=0.001):
        pass
    torch.cuda.synchronize()
