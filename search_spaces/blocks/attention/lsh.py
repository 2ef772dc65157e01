"""LSH attention: a token attends to those that locality-sensitive hashing puts into its bucket.

A query sees its `chunk` nearest neighbours in its bucket. That does not depend on later tokens, as
the paper's chunks do, which are cut from the whole sorted row.

Shapes are those of dense.py and sparse.py, and R is the number of hash rounds.

Kitaev et al., "Reformer: The Efficient Transformer", 2020, arXiv:2001.04451.
"""

from functools import lru_cache
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize

from ...config import Shape
from ...positions import Placement
from ..base import ATTENTION_MAP, Block, Context, register
from .dense import AttentionVariant
from .sparse import Grid, band, hiding, softmax_and_mass

_LAST_RESORT = -1e4  # a token's score with itself, so that it attends to itself only if alone


@register
class HashedAttention(AttentionVariant):
    letter = "h"
    name = "LSH attention"
    family = None
    standard_qkv = False
    sparse = True

    class Options(Block.Options):
        buckets: int = Field(default=4, ge=2, le=2**12, multiple_of=2)
        rounds: int = Field(default=2, ge=1, le=64)
        chunk: int = Field(default=16, ge=1, le=2**12)

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        # Drawn once and stored with the weights, so that every pass hashes alike.
        size = shape.n_heads, options.rounds, shape.head_width, options.buckets // 2
        self.rotations = nn.Parameter(torch.randn(size))

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if shape.positions == "relative":
            return "it hashes its keys without their distances, so it takes rotary positions"
        return super().objection(options, shape)

    def projections(self) -> str:
        return "kv"  # Shared QK: the queries are the keys before they are normalised.

    def transform(self, x: Tensor, context: Context) -> Tensor:
        shared, value = self._project(x, context)
        placement = context.placement
        keys = shared.shape[2]
        buckets, order = self._buckets(shared, placement.arrangement.real).sort(stable=True)
        ranks = order.argsort()[..., keys - placement.queries :]  # the queries' sorted positions
        rows, columns, homes = self._grid(ranks, placement)
        queries, seen = _pick(order, rows), _pick(order, columns)
        apart = rows[..., None] - columns[..., None, :]
        allowed = _pick(buckets, rows)[..., None] == _pick(buckets, columns)[..., None, :]
        allowed &= (apart.abs() <= self.options.chunk) & (columns < keys)[..., None, :]
        if not self.shape.encoder:
            allowed &= (apart >= 0) & (columns >= 0)[..., None, :]
        if placement.span.same_length:
            allowed &= queries[..., None] - seen[..., None, :] < placement.span.memory
        # No 1/√w here: keys of unit length equal keys of unit RMS with that scale.
        scores = _rows(shared, queries) @ _rows(normalize(shared, dim=-1), seen).mT
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        scores = scores.where(apart != 0, _LAST_RESORT).where(allowed, hiding(scores.dtype))
        weights, mass = softmax_and_mass(scores)

        def unsorted(tiled: Tensor) -> Tensor:
            """(B, H, R, G, a, ·) to (B, H, R, n, ·)."""
            flat = tiled.flatten(3, 4)
            return flat.gather(3, homes[..., None].expand(-1, -1, -1, -1, flat.shape[-1]))

        shares = unsorted(mass).softmax(2)  # Each round is weighted by its log-sum-exp.
        if context.watching:
            dense = weights.new_zeros(*weights.shape[:-1], keys)
            dense.scatter_add_(-1, seen[..., None, :].expand_as(weights), weights)
            context.hand_on(ATTENTION_MAP, (shares * unsorted(dense)).sum(2))
        heads = dropout(weights.to(value.dtype), self._dropout) @ _rows(value, seen)
        return self._merge((shares.to(heads.dtype) * unsorted(heads)).sum(2))

    @torch.no_grad()
    def _buckets(self, shared: Tensor, real: Tensor | None) -> Tensor:
        """(B, H, R, k). Padding has a bucket of its own."""
        rotated = shared[:, :, None] @ self.rotations
        buckets = torch.cat([rotated, -rotated], -1).argmax(-1)
        return buckets if real is None else buckets.where(real[:, None, None], self.options.buckets)

    def _grid(self, ranks: Tensor, placement: Placement) -> tuple[Tensor, Tensor, Tensor]:
        """Tiles over the sorted keys, and where in them each query stands."""
        chunk = self.options.chunk
        device = ranks.device
        queries, keys = placement.queries, placement.keys
        if 8 * queries < keys:  # In decoding, each query has a tile to itself.
            homes = torch.arange(queries, device=device).expand_as(ranks)
            rows = ranks[..., None]
            return rows, rows - torch.arange(chunk + 1, device=device), homes
        ahead = chunk if self.shape.encoder else 0
        rows, columns = placement.table(_band, keys, chunk, ahead, device)
        return rows, columns, ranks

    def flops(self, keys: int) -> int:
        sides = 2 if self.shape.encoder else 1
        seen = min(keys, sides * self.options.chunk + 1)
        each_round = self.width * (self.options.buckets + 4 * seen)
        return Block.flops(self, keys) + self.options.rounds * each_round

    def activations(self, queries: int, keys: int) -> int:
        scores = 4 * self.shape.n_heads * min(keys, 32 + 2 * self.options.chunk)
        return keys * (2 * self.shape.d_model + self.options.rounds * (8 * self.width + scores))


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # Training may get the cached tensors later.
def _band(keys: int, back: int, ahead: int, device: torch.device) -> Grid:
    rows, columns = band(keys, keys, back, ahead)
    return rows.to(device), columns.to(device)


def _pick(values: Tensor, places: Tensor) -> Tensor:
    """(B, H, R, k) at `places` (..., G, c), to (B, H, R, G, c)."""
    index = places.clamp(0, values.shape[-1] - 1).flatten(-2).expand(*values.shape[:3], -1)
    return values.gather(-1, index).unflatten(-1, places.shape[-2:])


def _rows(x: Tensor, places: Tensor) -> Tensor:
    """(B, H, k, w) at `places` (B, H, R, G, c), to (B, H, R, G, c, w)."""
    batch, heads, keys, width = x.shape
    starts = torch.arange(0, batch * heads * keys, keys, device=x.device).view(batch, heads, 1)
    index = (places.flatten(2) + starts).flatten()
    return x.reshape(-1, width).index_select(0, index).view(*places.shape, width)
