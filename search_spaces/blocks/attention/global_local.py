"""ETC's global-local attention: a sliding window over the text, and a few global tokens.

The text is the "long" sequence. The global tokens are a second one, which passes from one such
block to the next, and to which each adds learned vectors. Relative position labels on the pairs of
tokens take the place of position encodings.

Ainslie et al., "ETC: Encoding Long and Structured Inputs in Transformers", 2020, arXiv:2004.08483.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import dropout, pad

from ...config import Shape
from ..base import ATTENTION_MAP, Block, Context, register
from .dense import AttentionVariant
from .sparse import Geometry, Tiles
from .window import window


@register
class GlobalLocal(AttentionVariant):
    letter = "e"
    name = "global-local attention"
    causal = False
    family = None
    standard_qkv = False

    class Options(Block.Options):
        radius: int = Field(default=16, ge=1, le=2**12)
        globals: int = Field(default=8, ge=1, le=2**12)
        residual: bool = False  # add the scores of the last block with the same options

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.seeds = nn.Parameter(torch.randn(options.globals, shape.d_model))
        # One label for each distance; then for a token and its own global one, in both directions.
        size = shape.n_heads, 2 * options.radius + 3, shape.head_width
        self.labels = nn.Parameter(torch.randn(size) * 0.5)
        self.label_bias = nn.Parameter(torch.zeros(size[0] * size[1]))  # 1-D: no weight decay

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if not shape.encoder:
            return "its global tokens tell every token of the whole row, so it cannot be causal"
        return super().objection(options, shape)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        radius, count = self.options.radius, self.options.globals
        length = x.shape[1]
        real = context.placement.arrangement.real
        name = f"{count} global tokens"
        state = context.parcels.get(name, 0) + self.seeds.expand(len(x), -1, -1)
        both = self.qkv(torch.cat([x, self.prepare(state)], 1))
        query, key, value = both.unflatten(-1, (3, self.shape.n_heads, -1)).permute(2, 0, 3, 1, 4)
        long_query, global_query = (query * self.scale).split([length, count], 2)
        # Stretches of `radius` tokens belong to the global tokens in turn.
        owners = torch.arange(length, device=x.device) // radius % count
        owned = owners[:, None] == torch.arange(count, device=x.device)

        # The scores: `near` from long queries to long keys, `up` from long queries to global keys,
        # and `down` from global queries to all keys.
        bias = self.scale * self.label_bias.view(self.shape.n_heads, 1, -1)
        labelled = long_query @ self.labels.mT + bias
        owner_scores = (global_query @ self.labels.mT + bias)[..., -1:]
        tiles, near = local_scores(long_query, key[:, :, :length], labelled, radius, context)
        up = tiles.of_queries(long_query @ key[:, :, length:].mT + labelled[..., -2:-1] * owned)
        down = global_query @ key.mT + owner_scores * pad(owned.T, (0, count))
        scores = torch.cat([near, up], -1)
        if self.options.residual:  # As in RealFormer, among blocks with the same options.
            scores = context.accumulate(f"long scores of {radius}, {count}", scores)
            down = context.accumulate(f"global scores of {radius}, {count}", down)

        weights = (scores + pad(tiles.padded_mask(real), (0, count))).softmax(-1)
        if real is not None:
            down = down.where(pad(real, (0, count), value=True)[:, None, None], -torch.inf)
        if context.watching:
            parts = tiles.dense(weights[..., :-count]), tiles.join(weights[..., -count:])
            context.hand_on(ATTENTION_MAP, torch.cat(parts, -1))
        near, up = dropout(weights, self._dropout).split([near.shape[-1], count], -1)
        heads = (
            tiles.join(near @ tiles.of_keys(value[:, :, :length]))
            + tiles.join(up) @ value[:, :, length:]
        )
        state = state + self.drop(self._merge(dropout(down.softmax(-1), self._dropout) @ value))
        context.hand_on(name, state if self.shape.norm == "pre" else self.norm(state))
        return self._merge(heads)

    def flops(self, keys: int) -> int:
        near = min(keys, 2 * self.options.radius + 1)
        return super().flops(near + near // 2 + 2 * self.options.globals)

    def activations(self, queries: int, keys: int) -> int:
        seen = min(keys, 32 + 3 * self.options.radius) + 2 * self.options.globals
        return queries * (2 * self.shape.d_model + 10 * self.width + 4 * self.shape.n_heads * seen)


def local_scores(
    query: Tensor, key: Tensor, by_distance: Tensor, radius: int, context: Context
) -> tuple[Tiles, Tensor]:
    """The window's tiles, and their scores (B, G, H, a, b), as in sparse.py.

    `by_distance` (B, H, n, ·) begins with the labels' scores for the distances -radius to radius.
    """
    length = query.shape[2]
    geometry = Geometry(length, length, False, None, 0, query.dtype, query.device)
    tiles = context.placement.table(window, geometry, radius)
    scores = tiles.of_queries(query) @ tiles.of_keys(key).mT
    index = (tiles.distances.clamp(-radius, radius) + radius).expand_as(scores)
    return tiles, scores + tiles.of_queries(by_distance).gather(-1, index)
