"""Linformer: keys and values are projected along the sequence, down to `rank` of each.

Wang et al., "Linformer: Self-Attention with Linear Complexity", 2020, arXiv:2006.04768.
"""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize

from ...config import Shape
from ...kernels import fused_attention
from ..base import Context, register
from .dense import AttentionVariant


@register
class Linformer(AttentionVariant):
    letter = "l"
    name = "Linformer attention"
    causal = False
    bounded = True
    family = None

    class Options(AttentionVariant.Options):
        rank: int = Field(default=64, ge=1, le=2**12)
        # One projection for keys and one for values; one for both; or one for all such blocks.
        sharing: Literal["headwise", "keyvalue", "layerwise"] = "headwise"

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        # Each projected key starts as the blend of one stretch of the row, and `damping` shrinks
        # its updates. Without either, a short training does not learn to use the context.
        length = shape.max_length
        stretches = torch.arange(length) * options.rank // length
        start = normalize((stretches == torch.arange(options.rank)[:, None]).float())
        self.damping = length**-0.5
        copies = 2 if options.sharing == "headwise" else 1
        self.compress = nn.Parameter(start.repeat(copies, 1, 1) / self.damping)

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if not shape.encoder:
            return "each projected key blends all positions, so no mask can make it causal"
        return super().objection(options, shape)

    def initialise(self, shared: dict[Any, Any]) -> None:
        if self.options.sharing == "layerwise":
            self.compress = shared.setdefault((self.letter, self.options.rank), self.compress)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        matrices = self.compress[..., : key.shape[2]] * self.damping
        if (real := context.placement.arrangement.real) is not None:
            matrices = matrices[:, None, None] * real[:, None, None]
        key, value = matrices[0] @ key, matrices[-1] @ value
        if context.watching:
            return self._weigh((query * self.scale @ key.mT).softmax(-1), value, context)
        return fused_attention(query, key, value, None, self._dropout)

    def flops(self, keys: int) -> int:
        return super().flops(2 * self.options.rank)
