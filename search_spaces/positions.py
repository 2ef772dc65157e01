"""Where a segment's tokens stand: padding, the attention mask and the position tables."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from . import rope
from .config import Shape, Span
from .transfer import beside


class Arrangement(NamedTuple):
    """Without one, a row is a single text that fills it, and every token sees every other."""

    real: Tensor | None = None  # (B, n): False for padding, which stands at the end of a row
    segments: Tensor | None = None  # (B, n): 0 in the first text of a pair, 1 in the second
    places: Tensor | None = None  # (B, n): each token's position, if they are not in order
    visible: Tensor | None = None  # (n, n): the keys that each query may see

    def beside(self, other: Tensor) -> "Arrangement":
        """On the device of `other`."""
        return Arrangement(*(part if part is None else beside(part, other) for part in self))


PLAIN = Arrangement()


T = TypeVar("T")


class Positions(nn.Module):
    """Owns Transformer-XL's u and v, which all layers share. Rotary positions need no weights."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.recorded: dict[Hashable, Any] = {}  # see `Placement.table`
        if shape.positions == "relative":
            self.content_bias = nn.Parameter(torch.zeros(shape.n_heads, shape.head_width))
            self.position_bias = nn.Parameter(torch.zeros(shape.n_heads, shape.head_width))


@dataclass
class Placement:
    """One segment's mask and position tables, each built at most once for all its blocks."""

    positions: Positions
    span: Span
    queries: int
    seen: int  # tokens before this segment, remembered or not
    like: Tensor  # gives the device and the type
    # In a recorded graph, `seen` counts the remembered tokens and this tensor those before them.
    forgotten: Tensor | None = None
    arrangement: Arrangement = PLAIN
    watched: list[Tensor] | None = None  # if set, attention adds its probabilities (B, H, n, k)
    keys: int = field(init=False)
    penalty: Tensor | None = field(default=None, init=False)  # what the blocks have asked for
    _mask: Tensor | None = field(default=None, init=False)
    _distances: Tensor | None = field(default=None, init=False)
    _past_rotations: Tensor | None = field(default=None, init=False)
    _scratch: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        recorded, shape = self.forgotten is not None, self.positions.shape
        self.keys = (self.seen if recorded else min(self.seen, self.span.memory)) + self.queries
        # Whether the mask is the lower triangle that fused kernels apply by themselves.
        self.plainly_causal = not (shape.encoder or (recorded and self.span.memory)) and (
            self.keys == self.queries
            and not (self.span.same_length and self.keys > self.span.memory)
        )
        real, _, places, visible = self.arrangement
        self.unmasked = shape.encoder and real is None and visible is None
        if shape.positions == "rotary":
            self._rotations = self._rotations_of(self.keys - self.queries, self.queries)
            self._rotations = self._rotations if places is None else self._rotations[places]
        if shape.encoder and not self.unmasked:
            self._mask = _encoder_mask(self.arrangement, self.like)
        # In training, blocks may be compiled or computed twice, so they must find these ready.
        if self.positions.training and shape.positions == "relative":
            self._distances = self.distances
        elif self.positions.training and self.keys > self.queries:
            self._past_rotations = self.past_rotations

    def table(self, build: Callable[..., T], *given: Hashable) -> T:
        """`build(*given)`, for constants that come from the host.

        A recorded graph can copy nothing from there, and reads its constants again on every replay.
        So those that its first steps build are kept for as long as the network.
        """
        if self.forgotten is None or torch.compiler.is_compiling():
            return build(*given)
        if (key := (build, given)) not in (kept := self.positions.recorded):
            kept[key] = build(*given)
        return kept[key]

    @property
    def mask(self) -> Tensor:
        """To be added to scores: 0 where a query may look, minus infinity elsewhere.

        (n, k), or with padding (B, 1, n or 1, k).
        """
        if self.unmasked:
            return self.like.new_zeros(1, self.keys)
        if self._mask is None:
            span, like = self.span, self.like
            # A recorded graph must own its mask, and a large one is not worth keeping.
            own = self.forgotten is not None or torch.compiler.is_compiling()
            make = _causal_mask if own or self.queries * self.keys > 2**20 else _kept_mask
            reach = span.memory if span.same_length else None
            self._mask = make(self.queries, self.keys, reach, like.dtype, like.device)
        return self._mask

    @property
    def distances(self) -> Tensor:
        """(memory + n + 1, d): encodings of the distances from memory + n down to 0."""
        if self._distances is None:
            shape, farthest = self.positions.shape, self.span.memory + self.queries
            table = self.table(
                _sinusoids, farthest, self.span.clamp, shape.d_model, self.like.device
            )
            self._distances = dropout(table.to(self.like), shape.dropout, self.positions.training)
        return self._distances

    @property
    def scratch(self) -> Tensor:
        """(B, H, n, k) for any block to overwrite. Fresh memory for each would cost page faults."""
        if self._scratch is None:
            heads = self.positions.shape.n_heads
            self._scratch = self.like.new_empty(len(self.like), heads, self.queries, self.keys)
        return self._scratch

    def rotate(self, x: Tensor, remembered: bool = False, parts: slice | None = None) -> Tensor:
        """RoPE on packed QKV.

        `x` is (B, n, 3, H, w): this segment's queries, keys and values. If `remembered`, it is
        (B, m, 2, H, w): the last keys and values of the memory. Or it is `parts` of those.
        """
        table = self.past_rotations[-x.shape[1] :] if remembered else self._rotations
        return rope.apply(x, table if parts is None else table[..., parts, :, :, :])

    @property
    def past_rotations(self) -> Tensor:
        if self._past_rotations is None:
            self._past_rotations = self._rotations_of(0, self.keys - self.queries)[:, 1:]
        return self._past_rotations

    def _rotations_of(self, first_key: int, count: int) -> Tensor:
        shape, device = self.positions.shape, self.like.device
        if self.forgotten is not None:
            places = torch.arange(count, device=device) + (self.forgotten + first_key)
            return rope.rotations_at(places, shape.head_width, shape.n_heads)
        first = self.seen + self.queries - self.keys + first_key
        return rope.rotations(first, count, shape.head_width, shape.n_heads, device)


def _causal_mask(
    queries: int, keys: int, reach: int | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    places = torch.arange(queries, device=device) + (keys - queries)
    distance = places[:, None] - torch.arange(keys, device=device)
    hidden = distance < 0 if reach is None else (distance < 0) | (distance >= reach)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _encoder_mask(arrangement: Arrangement, like: Tensor) -> Tensor:
    real, visible = arrangement.real, arrangement.visible
    if real is not None:
        visible = real[:, None, None] if visible is None else real[:, None, None] & visible
    assert visible is not None
    return torch.zeros_like(visible, dtype=like.dtype).masked_fill_(~visible, -torch.inf)


# The tables outlive the call, so they must stay usable when training follows inference.
_kept_mask = lru_cache(maxsize=8)(torch.inference_mode(False)(_causal_mask))


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _sinusoids(farthest: int, clamp: int, width: int, device: torch.device) -> Tensor:
    angles = rope.angles(torch.arange(farthest, -1, -1).clamp(max=clamp or farthest), width)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float().to(device)
