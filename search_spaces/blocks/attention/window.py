"""Sliding-window attention, with optional dilation and global tokens.

Beltagy et al., "Longformer: The Long-Document Transformer", 2020, arXiv:2004.05150.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import dropout, scaled_dot_product_attention

from ...config import Shape
from ...kernels import flex, for_each_head
from ...positions import Placement
from ..base import ATTENTION_MAP, Context, register
from .sparse import Geometry, SparseAttention, Tiles, band


@register
class WindowAttention(SparseAttention):
    letter = "w"
    name = "window attention"
    traceable = True

    class Options(SparseAttention.Options):
        size: int = Field(default=16, ge=1, le=2**20)  # keys on each side
        dilation: int = Field(default=1, ge=1, le=2**10)
        globals: int = Field(default=0, ge=0, le=2**10)  # the first tokens of a row

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        if options.globals:  # The global tokens' projections are the ordinary ones plus this.
            self.global_change = nn.Linear(shape.d_model, self.qkv.out_features, shape.bias)

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if options.globals and not shape.encoder:
            return "a global token sees all others, later ones too, so it needs an encoder"
        return super().objection(options, shape)

    @classmethod
    def exportable(cls, shape: Shape) -> bool:
        return not shape.encoder and shape.positions == "rotary"

    def initialise(self, shared: dict[Any, Any]) -> None:
        if self.options.globals:
            nn.init.zeros_(self.global_change.weight)

    @property
    def lookback(self) -> int:
        return self.options.size * self.options.dilation

    def parts(self, geometry: Geometry) -> Sequence[Tiles]:
        return [window(geometry, self.options.size, self.options.dilation, self.options.globals)]

    def constants(self, placement: Placement) -> Any:
        if (mask := self._flex_mask(placement, self.options.dilation)) is not None:
            return mask
        kind = placement.device.type
        casts = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if casts else placement.dtype
        [tiles] = self.tiles(placement, self._keys(placement), dtype)
        if self.relative:
            _ = tiles.distinct_distances  # Their number depends on values, which no graph can.
        return [tiles]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        if context.constants is not None or not torch.compiler.is_compiling():
            return super().attend(query, key, value, context)
        # In ONNX a call has few tokens and the cache is the window, so one tile holds them all.
        span = context.placement.span
        places = torch.arange(key.shape[2], device=key.device)
        distance = places[key.shape[2] - query.shape[2] :, None] - places
        reach = min(self.lookback, span.memory - 1) if span.same_length else self.lookback
        allowed = (distance >= 0) & (distance <= reach) & (distance % self.options.dilation == 0)
        return scaled_dot_product_attention(query, key, value, allowed)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        if isinstance(context.constants, BlockMask):
            query, key, value = self._project(x, context)
            return self._merge(flex(query, key, value, context.constants))
        y = super().transform(x, context)
        count = self.options.globals
        if not count:
            return y
        query, key, value = self._heads(self.qkv(x) + self.global_change(x), context)
        key, value = for_each_head(key, query), for_each_head(value, query)
        weights = (query[:, :, :count] * self.scale @ key.mT + context.placement.mask).softmax(-1)
        if context.watching:
            context.parcels[ATTENTION_MAP][:, :, :count] = weights
        return torch.cat([self._merge(dropout(weights, self._dropout) @ value), y[:, count:]], 1)

    def seen_keys(self, keys: int) -> int:
        sides = 2 if self.shape.encoder else 1
        return min(keys, sides * self.options.size + 1 + self.options.globals)

    def flops(self, keys: int) -> int:
        flops = super().flops(keys)
        if self.options.globals:
            flops += 4 * (self.global_change.weight.numel() + self.width * self.options.globals)
        return flops

    def cache_size(self, keys: int) -> int:
        return super().cache_size(min(keys, self.lookback + 1))


@lru_cache(maxsize=16)
def window(geometry: Geometry, size: int, dilation: int = 1, globals: int = 0) -> Tiles:
    """A sliding window's tiles. The first `globals` keys are in every tile, and not in the band."""
    rows, columns = band(*geometry[:2], size, 0 if geometry.causal else size, dilation)
    if globals:
        everywhere = torch.arange(globals).expand(len(rows), -1)
        columns = torch.cat([columns.where(columns >= globals, -1), everywhere], 1)

    def rule(query: Tensor, key: Tensor) -> Tensor:
        return ((query - key).abs() <= size * dilation) | (key < globals)

    return Tiles.of((rows, columns), geometry, rule)
