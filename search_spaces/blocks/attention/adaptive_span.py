"""Adaptive span: each attention head learns how far back it looks.

Sukhbaatar et al., "Adaptive Attention Span in Transformers", 2019, arXiv:1905.07799.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from ...config import Shape
from ..base import Context, register
from .sparse import Geometry, SparseAttention, Tiles, hiding
from .window import window

_GRAIN = 16  # The window is a multiple of this, so that cached tiles last for many steps.


@register
class AdaptiveSpan(SparseAttention):
    letter = "a"
    name = "adaptive-span attention"
    replayable = False  # The size of its window depends on its weights.

    class Options(SparseAttention.Options):
        limit: int = Field(default=128, ge=1, le=2**20)  # the longest span
        ramp: int = Field(default=32, ge=1, le=2**12)  # tokens over which the mask fades to 0
        penalty: float = Field(default=2e-6, ge=0)  # the auxiliary loss per token of mean span

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.share = nn.Parameter(torch.zeros(self.shape.n_heads))  # each head's span / limit

    @property
    def spans(self) -> Tensor:
        """(H,), in tokens."""
        precise = torch.promote_types(self.share.dtype, torch.float32)
        return self.share.to(precise) * self.options.limit

    @property
    def lookback(self) -> int:
        longest = torch.nan_to_num(self.spans.detach()).clamp(0, self.options.limit).max().item()
        return math.ceil((longest + self.options.ramp) / _GRAIN) * _GRAIN

    def constrain(self) -> None:
        self.share.data.clamp_(0, 1)

    def assume_worst_case(self) -> None:
        self.share.data.fill_(1)

    def parts(self, geometry: Geometry) -> Sequence[Tiles]:
        return [window(geometry, self.lookback)]

    def bias(self, tiles: Tiles) -> Tensor:
        """The log of the soft mask. Adding it equals masking the weights and renormalising."""
        ramp = self.options.ramp
        far = self.lookback + 1
        distances = torch.arange(far + 1, device=self.share.device)
        fading = ((ramp + self.spans[:, None] - distances) / ramp).clamp(max=1)
        table = fading.clamp(min=1e-30).log().where(fading > 0, hiding(tiles.mask.dtype))
        index = tiles.distances[:, 0].abs().clamp(max=far)
        return table.index_select(1, index.flatten()).unflatten(1, index.shape).transpose(0, 1)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        if self.training:
            context.penalise(self.options.penalty * self.spans.mean())
        return super().transform(x, context)

    def seen_keys(self, keys: int) -> int:
        sides = 2 if self.shape.encoder else 1
        return min(keys, sides * (self.options.limit + self.options.ramp))

    def cache_size(self, keys: int) -> int:
        most = math.ceil((self.options.limit + self.options.ramp) / _GRAIN) * _GRAIN
        return super().cache_size(min(keys, most + 1))
