"""From an embedder's token vectors to the text's, as sentence-transformers computes it.

Shapes: B rows, n tokens, d model width.
"""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from .embedder import Dense, Embedder
from .loading import refusing


class Pooling(nn.Module):
    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.modes = embedder.pooling_mode
        self.behind = nn.Sequential(*(_Dense(d) if d else _Normalize() for d in embedder.behind))

    def forward(self, hidden: Tensor, counted: Tensor) -> Tensor:
        """`hidden` (B, n, d), and `counted` (B, n), which is zero at padding."""
        counted = counted.to(hidden)[..., None]
        return self.behind(torch.cat([_pool(mode, hidden, counted) for mode in self.modes], -1))


def _pool(mode: str, hidden: Tensor, counted: Tensor) -> Tensor:
    places = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)[:, None]
    if mode == "max":
        return hidden.masked_fill(counted == 0, -1e9).amax(1)
    if mode in ("cls", "lasttoken"):
        index = (counted * places if mode == "lasttoken" else counted).argmax(1, keepdim=True)
        return hidden.take_along_dim(index, 1)[:, 0]
    weights = counted * places if mode == "weightedmean" else counted
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return normalize(x, dim=-1)


class _Dense(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, dense: Dense) -> None:
        super().__init__()
        with refusing(f"Cannot load {dense.weights}"):
            stored = load_file(dense.weights)
            self.register_buffer("weight", stored["linear.weight"])
        self.register_buffer("bias", stored.get("linear.bias", torch.zeros(len(self.weight))))
        self.squashes = dense.activation_function.endswith("Tanh")

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.weight.to(x), self.bias.to(x))
        return y.tanh() if self.squashes else y
