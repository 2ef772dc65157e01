"""The base of attention whose pattern depends on positions alone: block-sparse attention.

A pattern is cut into tiles: G groups of a queries, each with the b keys that it may need. Only the
tiles' scores are computed, so the work is G·a·b and not n·k. The other shapes are dense.py's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout

from ...kernels import fused_attention
from ...positions import Placement
from ..base import ATTENTION_MAP, Context
from .dense import AttentionVariant

Grid = tuple[Tensor, Tensor]  # queries (G, a) and keys (G, b); those out of range are ignored
Rule = Callable[[Tensor, Tensor], Tensor]  # from their positions: whether a query may see a key

_TILE_SIZES = 32, 128  # the usual bounds on a tile's queries


class Geometry(NamedTuple):
    """All that tiles depend on. The queries are the last of the keys."""

    queries: int
    keys: int
    causal: bool
    reach: int | None  # keys at this distance and beyond are hidden
    origin: int  # the position of the first key
    dtype: torch.dtype
    device: torch.device


def hiding(dtype: torch.dtype) -> float:
    """The value added to masked scores. It is finite, so that a fully masked row gives no NaN."""
    return torch.finfo(dtype).min / 4


def band(queries: int, keys: int, back: int, ahead: int, dilation: int = 1) -> Grid:
    """Tiles that cover `back` steps of `dilation` before each query, and `ahead` after it."""
    before = keys - queries
    low, high = -before // dilation, -(-queries // dilation)  # in steps from the first query
    size = min(high, max(_TILE_SIZES[0], min(_TILE_SIZES[1], (back + ahead) // 2)))
    if dilation == 1:
        low = max(low, -back)
    width = min(size + back + ahead, high - low)
    if width == high - low:
        size = high
    firsts, residues = torch.arange(0, high, size), torch.arange(min(dilation, queries))

    def spread(starts: Tensor, count: int) -> Tensor:
        steps = starts[:, None] + torch.arange(count)
        return (residues[:, None, None] + dilation * steps).flatten(0, 1)

    return spread(firsts, size), before + spread((firsts - back).clamp(low, high - width), width)


@dataclass(frozen=True, eq=False)
class Tiles:
    """A sparse pattern: its tiles' indices and mask, and the gathers into and out of them."""

    queries: Tensor  # (G, a)
    keys: Tensor  # (G, b)
    mask: Tensor  # (G, 1, a, b), to be added
    homes: Tensor  # (n,): each query's index among the G·a
    geometry: Geometry
    in_order: tuple[bool, bool]  # for queries and for keys: whether they need no gather

    @classmethod
    @torch.inference_mode(False)  # Training may get the cached tensors later.
    def of(cls, grid: Grid, geometry: Geometry, rule: Rule) -> "Tiles":
        rows, columns = (part.clone() for part in grid)
        n, k = geometry.queries, geometry.keys
        query, key = (rows + k - n)[:, :, None], columns[:, None]
        allowed = (key >= 0) & (key < k) & rule(query + geometry.origin, key + geometry.origin)
        if geometry.causal:
            allowed &= key <= query
        if geometry.reach is not None:
            allowed &= query - key < geometry.reach
        mask = torch.zeros(allowed.shape, dtype=geometry.dtype)
        mask.masked_fill_(~allowed, hiding(geometry.dtype))
        parts = rows.clamp(max=n - 1), columns.clamp(0, k - 1), mask[:, None]
        queries, keys, mask = (part.to(geometry.device) for part in parts)
        homes = rows.flatten().argsort()[:n].to(geometry.device)
        in_order = rows.flatten().equal(torch.arange(n)), columns.flatten().equal(torch.arange(k))
        return cls(queries, keys, mask, homes, geometry, in_order)

    @cached_property
    @torch.inference_mode(False)
    def distances(self) -> Tensor:
        """(G, 1, a, b), from each key to its query."""
        before = self.geometry.keys - self.geometry.queries
        return (self.queries + before)[:, None, :, None] - self.keys[:, None, None]

    @cached_property
    @torch.inference_mode(False)
    def distinct_distances(self) -> tuple[Tensor, Tensor]:
        """The distances of the allowed pairs, and (G, 1, a, b) each pair's index among them."""
        return self.distances.where(self.mask == 0, 0).unique(return_inverse=True)

    def of_queries(self, x: Tensor) -> Tensor:
        """(B, H, n, ·) to (B, G, H, a, ·)."""
        return _take(x, self.queries, self.in_order[0])

    def of_keys(self, x: Tensor) -> Tensor:
        """(B, H, k, ·) to (B, G, H, b, ·)."""
        return _take(x, self.keys, self.in_order[1])

    def join(self, x: Tensor) -> Tensor:
        """(B, G, H, a, ·) to (B, H, n, ·)."""
        rows = x.transpose(2, 3).flatten(1, 2)
        return (rows if self.in_order[0] else rows.index_select(1, self.homes)).transpose(1, 2)

    def padded_mask(self, real: Tensor | None) -> Tensor:
        """(B or 1, G, 1, a, b): the mask, with padding hidden too."""
        if real is None:
            return self.mask[None]
        return self.mask.where(real[:, self.keys][:, :, None, None], hiding(self.mask.dtype))

    def dense(self, weights: Tensor) -> Tensor:
        """(B, G, H, a, b) to (B, H, n, k)."""
        whole = weights.new_zeros(*weights.shape[:-1], self.geometry.keys)
        return self.join(
            whole.scatter_add(-1, self.keys[:, None, None].expand_as(weights), weights)
        )


def _take(x: Tensor, places: Tensor, in_order: bool) -> Tensor:
    rows = x.transpose(1, 2)
    if not in_order:
        rows = rows.index_select(1, places.flatten())
    return rows.unflatten(1, places.shape).transpose(2, 3)


def softmax_and_mass(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax, and the log-sum-exp (..., 1) with which parts of one softmax are joined."""
    weights = scores.softmax(-1)
    return weights, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()


class SparseAttention(AttentionVariant):
    """One softmax over the keys of all its `parts`. No two parts may allow the same pair."""

    sparse = True
    period = 1  # in tokens: a shift by this many leaves the pattern the same

    def parts(self, geometry: Geometry) -> Sequence[Tiles]:
        raise NotImplementedError

    def bias(self, tiles: Tiles) -> Tensor | None:
        """(G, H, a, b), to be added to the scores."""
        return None

    def seen_keys(self, keys: int) -> int:
        """How many of `keys` a query sees."""
        raise NotImplementedError

    def tiles(self, placement: Placement, keys: int, dtype: torch.dtype) -> Sequence[Tiles]:
        queries, span, causal = placement.queries, placement.span, not self.shape.encoder
        reach = span.memory if span.same_length else None
        origin = (placement.seen + queries - keys) % self.period
        geometry = Geometry(queries, keys, causal, reach, origin, dtype, placement.device)
        return placement.table(self.parts, geometry)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        parts = context.constants or self.tiles(context.placement, key.shape[2], query.dtype)
        masks = [self._mask(tiles, query, context) for tiles in parts]
        if self.relative:
            query = self._for_content(query, context)
        if len(parts) == 1 and not context.watching:
            return self._fused(parts[0], query, key, value, masks[0])

        # Each part gets its own softmax. Weighted by their log-sum-exps, they make the joint one.
        softmaxes = [
            softmax_and_mass(tiles.of_queries(query * self.scale) @ tiles.of_keys(key).mT + mask)
            for tiles, mask in zip(parts, masks, strict=True)
        ]
        masses = [tiles.join(mass) for tiles, (_, mass) in zip(parts, softmaxes, strict=True)]
        weighted = list(zip(parts, softmaxes, torch.stack(masses).softmax(0), strict=True))
        if context.watching:
            maps = [share * tiles.dense(weights) for tiles, (weights, _), share in weighted]
            context.hand_on(ATTENTION_MAP, torch.stack(maps).sum(0))
        outputs = [
            share * tiles.join(dropout(weights, self._dropout) @ tiles.of_keys(value))
            for tiles, (weights, _), share in weighted
        ]
        return torch.stack(outputs).sum(0)

    def _fused(
        self, tiles: Tiles, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        """One call of the fused kernel, with each tile as a row of the batch."""
        groups = len(query), len(tiles.keys)
        # A query in the padding, or past the end of the row, may have no key. Its output is never
        # read, but CUDA's kernel gives such a row a gradient of NaN, so it gets to see all keys.
        has_key = mask.detach().amax(-1, keepdim=True) > hiding(tiles.mask.dtype) / 2
        mask = mask.where(has_key, 0)
        tiled = tiles.of_queries(query), tiles.of_keys(key), tiles.of_keys(value)
        query, key, value, mask = (
            part.flatten(0, 1) for part in (*tiled, mask.expand(*groups, -1, -1, -1))
        )
        heads = fused_attention(query, key, value, mask, self._dropout)
        return tiles.join(heads.unflatten(0, groups))

    def _mask(self, tiles: Tiles, query: Tensor, context: Context) -> Tensor:
        placement = context.placement
        mask = tiles.padded_mask(placement.arrangement.real)
        if (bias := self.bias(tiles)) is not None:
            mask = mask + bias.to(mask.dtype)
        if not self.relative:
            return mask
        # Transformer-XL's position term, for the distances that occur.
        used, index = tiles.distinct_distances
        assert placement.distances is not None
        table = self.distance(placement.distances[-1 - used])
        table = table.unflatten(-1, (self.shape.n_heads, -1))
        by_distance = tiles.of_queries(self._for_position(query, context) @ table.permute(1, 2, 0))
        return mask + by_distance.gather(-1, index.expand(*by_distance.shape[:-1], -1))

    def flops(self, keys: int) -> int:
        return super().flops(self.seen_keys(keys))

    def activations(self, queries: int, keys: int) -> int:
        scores = 4 * self.shape.n_heads * queries * self.seen_keys(keys)
        return 2 * self.shape.d_model * keys + self.width * (5 * queries + 6 * keys) + scores
