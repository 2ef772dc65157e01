"""Gated DeltaNet, as in Qwen3.5: linear attention whose state decays, and each token corrects.

Shapes: B batch, n tokens, H value heads, w head width.

Yang et al., "Gated Delta Networks: Improving Mamba2 with Delta Rule", 2024, arXiv:2412.06464.
"""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from ...config import Shape
from ...layers import CausalConvolution, build_norm
from ..base import State, register
from .base import Recurrent
from .delta_rule import CHUNK, gated_delta_rule


@register
class DeltaNet(Recurrent):
    letter = "d"
    name = "Gated DeltaNet"
    replayable = True
    traceable = False  # The compiler would unroll its loop over chunks.

    class Options(Recurrent.Options):
        heads: int | None = Field(default=None, ge=1, le=2**12)  # of values; default: the model's
        key_heads: int | None = Field(default=None, ge=1, le=2**12)  # default: `heads`
        kernel: int = Field(default=4, ge=2, le=64)  # of the convolution on Q, K and V

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.heads = options.heads or shape.n_heads
        self.key_heads = options.key_heads or self.heads
        self.width = self.heads * shape.head_width
        channels = 2 * self.key_heads * shape.head_width + self.width
        self.qkv = nn.Linear(shape.d_model, channels, bias=False)
        self.convolution = CausalConvolution(channels, options.kernel)
        self.gate = nn.Linear(shape.d_model, self.width, bias=False)
        self.rates = nn.Linear(shape.d_model, 2 * self.heads, bias=False)  # of writing, of decay
        # Mamba-2's initialisation, with which a head remembers for one to a thousand tokens.
        # With transformers' own, most heads start by forgetting each token at once.
        step = torch.empty(self.heads).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(step.expm1().log())  # the inverse of softplus
        self.log_rate = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        self.head_norm = build_norm(shape, "rms", shape.head_width)
        self.out = nn.Linear(self.directions * self.width, shape.d_model, bias=False)

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if (heads := options.heads or shape.n_heads) % (options.key_heads or 1):
            return f"key_heads ({options.key_heads}) must divide the number of heads ({heads})"
        return None

    @classmethod
    def exportable(cls, shape: Shape) -> bool:
        return not shape.encoder

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.shape.head_width
        inputs = self.options.kernel - 1, self.convolution.taps.shape[1]
        return {"inputs": inputs, "state": (self.heads, width, width)}

    def scan(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        mixed, inputs = self.convolution(self.qkv(x), state.get("inputs"))
        # Rounding in the state adds up over the text, so the rule runs in float32 at least.
        precise = torch.promote_types(x.dtype, torch.float32)
        query, key, value = self._heads(silu(mixed).to(precise))
        writing, step = self.rates(x).to(precise).mT.chunk(2, 1)  # each (B, H, n)
        rate = self.log_rate.to(precise).exp()[:, None]
        log_decay = -rate * softplus(step + self.step_bias[:, None])
        heads, matrix = gated_delta_rule(
            query, key, value, writing.sigmoid(), log_decay, state.get("state"), mixed.dtype
        )
        y = self.head_norm(heads.transpose(1, 2)).flatten(2) * silu(self.gate(x))
        return y, {"inputs": inputs, "state": matrix}

    def _heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V, each (B, H, n, w). Keys have the length 1, and queries 1 / √w."""
        width = self.shape.head_width
        heads = mixed.unflatten(-1, (-1, width)).transpose(1, 2)
        both, value = heads.split([2 * self.key_heads, self.heads], 1)
        both = both * ((both * both).sum(-1, keepdim=True) + 1e-6).rsqrt()
        if self.key_heads != self.heads:
            both = both.repeat_interleave(self.heads // self.key_heads, 1)
        query, key = both.chunk(2, 1)
        return query * width**-0.5, key, value

    def flops(self, keys: int) -> int:
        """Of the plain recurrence, which reads the state twice and writes it once."""
        layers = self.qkv.weight, self.convolution.taps, self.gate.weight, self.rates.weight
        rule = 3 * self.width * self.shape.head_width
        one_way = sum(weight.numel() for weight in layers) + rule
        return 2 * (self.directions * one_way + self.out.weight.numel())

    def cache_bytes(self, keys: int, element_bytes: int) -> int:
        inputs, state = map(math.prod, self.state_shapes().values())
        return inputs * element_bytes + state * max(4, element_bytes)

    def activations(self, queries: int, keys: int) -> int:
        channels = self.convolution.taps.shape[1]
        chunks = self.heads * (8 * min(queries, CHUNK) + self.shape.head_width**2 // CHUNK)
        each = 2 * self.shape.d_model + 3 * channels + 16 * self.width + chunks
        return self.directions * queries * each
