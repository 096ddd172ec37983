# SPDX-License-Identifier: MIT
"""GPT-2 with random weights, as a realistic source of allocations."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 1024
HEAD_SIZE = 64


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)  # type: ignore[no-any-return]


class GPT2(nn.Module):
    """The defaults are those of the 124M model. Calling it gives the next-token loss."""

    def __init__(self, layers: int = 12, width: int = 768, vocabulary: int = 50257) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.02)
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, text: Tensor) -> Tensor:
        x = functional.embedding(text[:, :-1], self.tokens) + self.positions[: text.shape[1] - 1]
        logits = functional.linear(self.layers(x), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
