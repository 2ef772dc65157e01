"""The base of attention whose pattern depends on places alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import dropout

from ...context import Context
from .dense import AttentionVariant, fused_attention
from .tiles import Geometry, Tiles, softmax_and_mass


class SparseAttention(AttentionVariant):
    """One softmax over the keys of all its parts, of which no two may hold the same pair."""

    period = 1  # after which the pattern repeats

    def parts(self, geometry: Geometry) -> Sequence[Tiles]:
        raise NotImplementedError

    def bias(self, tiles: Tiles) -> Tensor | None:
        """(G, H, a, b), to be added to the scores."""
        return None

    def seen_keys(self, keys: int) -> int:
        """How many of `keys` a query sees."""
        raise NotImplementedError

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        placement, (queries, keys) = context.placement, (query.shape[2], key.shape[2])
        span, origin = placement.span, (placement.seen + queries - keys) % self.period
        reach, causal = span.memory if span.same_length else None, not self.shape.encoder
        geometry = Geometry(queries, keys, causal, reach, origin, query.dtype, query.device)
        parts = placement.table(self.parts, geometry)
        masks = [self._mask(tiles, query, context) for tiles in parts]
        query = self._for_content(query, context) if self.relative else query
        if len(parts) == 1 and placement.watched is None:
            return self._fused(parts[0], query, key, value, masks[0])
        found = [
            softmax_and_mass(tiles.of_queries(query * self.scale) @ tiles.of_keys(key).mT + mask)
            for tiles, mask in zip(parts, masks, strict=True)
        ]
        masses = [tiles.join(mass) for tiles, (_, mass) in zip(parts, found, strict=True)]
        shared = list(zip(parts, found, torch.stack(masses).softmax(0), strict=True))
        if placement.watched is not None:
            placement.watched.append(
                torch.stack([s * t.dense(p) for t, (p, _), s in shared]).sum(0)
            )
        return torch.stack(
            [
                share * tiles.join(dropout(weights, self._dropout) @ tiles.of_keys(value))
                for tiles, (weights, _), share in shared
            ]
        ).sum(0)

    def _fused(
        self, tiles: Tiles, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        groups = len(query), len(tiles.keys)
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
        table = self.distance(placement.distances[-1 - used])
        table = table.unflatten(-1, (self.shape.n_heads, -1))
        query = (query + placement.positions.position_bias[:, None]) * self.scale
        by_distance = tiles.of_queries(query @ table.permute(1, 2, 0))
        return mask + by_distance.gather(-1, index.expand(*by_distance.shape[:-1], -1))

    def flops(self, keys: int) -> int:
        return super().flops(self.seen_keys(keys))

    def activations(self, queries: int, keys: int) -> int:
        scores = 4 * self.shape.n_heads * queries * self.seen_keys(keys)
        return 2 * self.shape.d_model * keys + self.width * (5 * queries + 6 * keys) + scores
