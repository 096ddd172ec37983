# SPDX-License-Identifier: MIT
"""A small GPT-2, trained with and without libpinned."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pinned.torch
import samples
import torch
from support import ROOT, environment, python


def text(index):
    return (torch.arange(16 + index * 37 % 200) * (1 + index % 3)) % 500


def train(ours):
    from gpt2 import GPT2

    if ours:
        pinned.torch.install(device=True)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    model = GPT2(layers=2, width=128, vocabulary=500).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    kind = pinned.torch.DataLoader if ours else torch.utils.data.DataLoader
    options = {"num_workers": 2, "pin_memory": True, "collate_fn": samples.collate_padded}
    losses = []
    for batch, _ in kind(samples.Mapped(text, 800), 8, shuffle=True, **options):
        loss = model(batch.cuda(non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def test_same_loss_at_every_step():
    env = environment(ROOT / "tools/bench/python", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    with ThreadPoolExecutor() as runs:
        ours, stock = runs.map(
            lambda v: json.loads(python(__file__, v, env=env)), ["ours", "stock"]
        )
    assert ours == stock
    assert ours[-1] < ours[0] / 2


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1] == "ours")))
