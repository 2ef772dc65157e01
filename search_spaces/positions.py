"""The attention mask and the position encodings of one forward pass.

- `Arrangement` is what the caller says of an encoder's batch: padding, token types and positions.
- `Positions` holds the learned position weights that all layers share.
- `Placement` is built from both for each segment. Blocks get it as `context.placement`.

Positions are rotary (see rope.py), relative as in Transformer-XL, learned or sinusoidal. The last
two are added to the embeddings, and blocks need nothing for them.

Shapes: B batch, H heads, d model width, w head width, n tokens in this segment, m tokens in the
memory, k = m + n keys.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from . import rope
from .config import Shape, Span
from .source import Source
from .structure import Structure
from .transfer import beside

T = TypeVar("T")

_LARGEST_CACHED_MASK = 2**20  # in elements


class Arrangement(NamedTuple):
    """An encoder's inputs beside its tokens: attention mask, token type ids and position ids.

    By default a row is a single text without padding, and every token sees every other.
    """

    real: Tensor | None = None  # (B, n): False for padding, which stands at the end of a row
    segments: Tensor | None = None  # (B, n): token types, 0 or 1 for the two texts of a pair
    places: Tensor | None = None  # (B, n): position ids, if the tokens are not in order
    visible: Tensor | None = None  # (n, n): the keys that each query may see

    def beside(self, other: Tensor) -> "Arrangement":
        """On the device of `other`."""
        return Arrangement(*(part if part is None else beside(part, other) for part in self))


PLAIN = Arrangement()


class Positions(nn.Module):
    """Transformer-XL's biases u and v, which all layers share. RoPE needs no weights."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.graph_constants: dict[Hashable, Any] = {}  # see `Placement.table`
        if shape.positions == "relative":
            self.content_bias = nn.Parameter(torch.zeros(shape.n_heads, shape.head_width))
            self.position_bias = nn.Parameter(torch.zeros(shape.n_heads, shape.head_width))


@dataclass
class Placement:
    """One segment's attention mask and position encodings, built once for all its blocks."""

    positions: Positions
    span: Span
    queries: int  # n
    seen: int  # tokens before this segment, whether or not they are still in the memory
    like: Tensor  # the embeddings (B, n, d), for their batch size, device and dtype
    # Set only in a CUDA graph or an ONNX graph, where a position that grows must be a tensor.
    # It counts the tokens that have left the memory, and `seen` then counts only those in it.
    forgotten: Tensor | None = None
    arrangement: Arrangement = PLAIN
    watched: list[Tensor] | None = None  # if set, attention appends its probabilities (B, H, n, k)
    source: Source | None = None  # what a translator's cross-attention reads
    structure: Structure | None = None  # of a long input with global tokens
    keys: int = field(init=False)  # k
    penalty: Tensor | None = field(default=None, init=False)  # the blocks' summed auxiliary loss
    _mask: Tensor | None = field(default=None, init=False)
    _distances: Tensor | None = field(default=None, init=False)
    _past_rotations: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        shape, span = self.positions.shape, self.span
        in_graph = self.forgotten is not None
        remembered = self.seen if in_graph else min(self.seen, span.memory)
        self.keys = remembered + self.queries
        # Whether the mask is the lower triangle that fused kernels apply with `is_causal`.
        self.plainly_causal = (
            not shape.encoder
            and not (in_graph and span.memory)
            and self.keys == self.queries
            and not (span.same_length and self.keys > span.memory)
        )
        real, _, places, visible = self.arrangement
        # Whether every query sees every key.
        self.unmasked = shape.encoder and real is None and visible is None
        if shape.positions == "rotary":
            self._rotations = self._rotations_of(self.keys - self.queries, self.queries)
            if places is not None:
                self._rotations = self._rotations[places]
        if shape.encoder and not self.unmasked:
            self._mask = _encoder_mask(self.arrangement, self.like)
        # Training builds these now and not on first use, because a block may be compiled, or run
        # twice under activation checkpointing.
        if self.positions.training and shape.positions == "relative":
            self._distances = self.distances
        elif self.positions.training and self.keys > self.queries:
            self._past_rotations = self.past_rotations

    def table(self, build: Callable[..., T], *given: Hashable) -> T:
        """`build(*given)`, for constants that are made on the host.

        A CUDA graph cannot copy from the host, and reads its constants again on every replay. So
        those that its warm-up steps build are kept for as long as the network.
        """
        if self.forgotten is None or torch.compiler.is_compiling():
            return build(*given)
        constants = self.positions.graph_constants
        key = build, given
        if key not in constants:
            constants[key] = build(*given)
        return constants[key]

    @property
    def mask(self) -> Tensor:
        """The additive attention mask: 0 where a query may look, minus infinity elsewhere.

        (n, k), or with padding (B, 1, n or 1, k).
        """
        if self.unmasked:
            return self.like.new_zeros(1, self.keys)
        if self._mask is None:
            span, like = self.span, self.like
            # A graph must own its mask, and a large one is not worth caching.
            in_graph = self.forgotten is not None or torch.compiler.is_compiling()
            uncached = in_graph or self.queries * self.keys > _LARGEST_CACHED_MASK
            make = _causal_mask if uncached else _kept_mask
            reach = span.memory if span.same_length else None
            self._mask = make(self.queries, self.keys, reach, like.dtype, like.device)
        return self._mask

    @property
    def distances(self) -> Tensor:
        """(memory + n + 1, d): Transformer-XL's sinusoids, from distance memory + n down to 0."""
        if self._distances is None:
            shape = self.positions.shape
            farthest = self.span.memory + self.queries
            table = self.table(
                _sinusoids, farthest, self.span.clamp, shape.d_model, self.like.device
            )
            self._distances = dropout(table.to(self.like), shape.dropout, self.positions.training)
        return self._distances

    def rotate(self, x: Tensor, remembered: bool = False) -> Tensor:
        """RoPE on this segment's heads (B, n, ·, w), or if `remembered` on the memory's last."""
        return rope.apply(x, self.past_rotations[-x.shape[1] :] if remembered else self._rotations)

    @property
    def past_rotations(self) -> Tensor:
        """RoPE's cosines and sines for the memory's K and V."""
        if self._past_rotations is None:
            self._past_rotations = self._rotations_of(0, self.keys - self.queries)
        return self._past_rotations

    def _rotations_of(self, first_key: int, count: int) -> Tensor:
        """For `count` tokens. `first_key` counts from the start of the memory."""
        shape, device = self.positions.shape, self.like.device
        if self.forgotten is not None:
            places = torch.arange(count, device=device) + (self.forgotten + first_key)
            return rope.rotations_at(places, shape)
        first = self.seen + self.queries - self.keys + first_key
        return rope.rotations(first, count, shape, device)


def absolute_sinusoids(first: int, like: Tensor) -> Tensor:
    """(n, d): Vaswani's encodings for `like` (B, n, d), which begins at the position `first`."""
    angles = rope.angles(torch.arange(first, first + like.shape[1]), like.shape[2])
    return beside(torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(like.dtype), like)


def _causal_mask(
    queries: int, keys: int, reach: int | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(n, k). Hides later keys, and those at the distance `reach` or beyond."""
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


# These two are built outside inference mode, because training may get the cached tensors later.
_kept_mask = lru_cache(maxsize=8)(torch.inference_mode(False)(_causal_mask))


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _sinusoids(farthest: int, clamp: int, width: int, device: torch.device) -> Tensor:
    angles = rope.angles(torch.arange(farthest, -1, -1).clamp(max=clamp or farthest), width)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float().to(device)
