"""The attention mask and the position encodings of one forward pass.

- `Arrangement` is what the caller says of an encoder's batch: padding, token types and positions.
- `Positions` holds the learned position weights that all layers share.
- `Placement` is the record that `Positions.place` builds for each segment, before the blocks run.
  They get it as `context.placement`.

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
from .structure import Structure
from .transfer import to_device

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

    def to(self, other: Tensor | torch.device) -> "Arrangement":
        """On the device of `other`."""
        if self is PLAIN:
            return self
        return Arrangement(*(part if part is None else to_device(part, other) for part in self))


PLAIN = Arrangement()


@dataclass
class Source:
    """A translator's encoded source: S sentences, padded to s tokens.

    The decoder has the same number of rows for each sentence: one, or the beams of a search.
    """

    states: Tensor  # (S, s, d)
    mask: Tensor | None = None  # (S, 1, 1, s): minus infinity for padding, to be added
    penalty: Tensor | None = None  # the auxiliary loss of the encoder's blocks
    projected: dict[int, list[Tensor]] = field(default_factory=dict)  # KV cache, by `Block.number`

    def select(self, sentences: Tensor) -> "Source":
        mask = None if self.mask is None else self.mask[sentences]
        kept = {key: [part[sentences] for part in parts] for key, parts in self.projected.items()}
        return Source(self.states[sentences], mask, self.penalty, kept)


@dataclass(frozen=True)
class Placement:
    """One segment's attention mask and position encodings: tensors and plain values, read only."""

    span: Span
    queries: int  # n
    keys: int  # k
    # The tokens before this segment. A traceable block must not read it, or the compiler would
    # build a graph for each value. In a CUDA or ONNX graph it counts only those in the memory.
    seen: int
    dtype: torch.dtype
    device: torch.device
    plainly_causal: bool  # the mask is the lower triangle that fused kernels apply with `is_causal`
    unmasked: bool  # every query sees every key
    arrangement: Arrangement
    source: Source | None  # what a translator's cross-attention reads
    structure: Structure | None  # of a long input with global tokens
    shared_mask: Tensor | None  # `mask`, unless no block was expected to need it
    rotations: Tensor | None  # (n, H, w / 2, 2): RoPE's cosines and sines
    past_rotations: Tensor | None  # (m, H, w / 2, 2): the same for a memory that is no KV cache
    # Transformer-XL's sinusoids (memory + n + 1, d), from the distance memory + n down to 0, and
    # its biases u and v (H, w).
    distances: Tensor | None
    content_bias: Tensor | None
    position_bias: Tensor | None
    graph_constants: dict[Hashable, Any] | None  # only in a CUDA graph; see `table`

    @property
    def mask(self) -> Tensor:
        """The additive attention mask: 0 where a query may look, minus infinity elsewhere.

        (n, k), or with padding (B, 1, n or 1, k).
        """
        if self.shared_mask is not None:
            return self.shared_mask
        if self.unmasked:
            return torch.zeros(1, self.keys, dtype=self.dtype, device=self.device)
        return _causal_mask(self.queries, self.keys, self.span, self.dtype, self.device)

    def rotate(self, x: Tensor, remembered: bool = False) -> Tensor:
        """RoPE on this segment's heads (B, n, ·, w), or if `remembered` on the memory's last."""
        table = self.past_rotations if remembered else self.rotations
        assert table is not None, "the model has no rotary positions"
        return rope.apply(x, table[-x.shape[1] :] if remembered else table)

    def table(self, build: Callable[..., T], *given: Hashable) -> T:
        """`build(*given)`, for constants that are made on the host.

        A CUDA graph cannot copy from the host, and reads its constants again on every replay. So
        those that its warm-up steps build are kept for as long as the network.
        """
        return _constant(self.graph_constants, build, *given)


class Positions(nn.Module):
    """Builds each segment's `Placement`. Its only weights are Transformer-XL's biases u and v."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.graph_constants: dict[Hashable, Any] = {}  # see `Placement.table`
        if shape.positions == "relative":
            self.content_bias = nn.Parameter(torch.zeros(shape.n_heads, shape.head_width))
            self.position_bias = nn.Parameter(torch.zeros(shape.n_heads, shape.head_width))

    def place(
        self,
        x: Tensor,
        queries: int,
        span: Span,
        seen: int = 0,
        *,
        cached: bool = False,
        offset: Tensor | None = None,
        arrangement: Arrangement = PLAIN,
        source: Source | None = None,
        structure: Structure | None = None,
        dense: bool = True,
    ) -> Placement:
        """For `queries` tokens that follow `seen` others, with the dtype and device of `x`.

        `cached` says that the memory is a KV cache, and `dense` that some block may read the mask.
        `offset` is given only in a CUDA or ONNX graph, where a position that grows must be a
        tensor. It counts the tokens that have left the memory, and `seen` then counts the others.
        """
        shape, dtype, device = self.shape, x.dtype, x.device
        in_graph = offset is not None
        remembered = seen if in_graph else min(seen, span.memory)
        keys = remembered + queries
        constants = self.graph_constants if in_graph and not torch.compiler.is_compiling() else None
        plainly_causal = (
            not shape.encoder
            and not (in_graph and span.memory)
            and remembered == 0
            and not (span.same_length and keys > span.memory)
        )

        mask = None
        if shape.encoder:
            mask = _encoder_mask(arrangement, dtype)
        elif dense and not in_graph and queries * keys <= _LARGEST_CACHED_MASK:
            mask = _cached_causal_mask(queries, keys, span, dtype, device)
        elif dense and not plainly_causal:  # A graph must own its mask, so it gets a new one too.
            mask = _causal_mask(queries, keys, span, dtype, device)

        rotations = past_rotations = None
        if shape.positions == "rotary":
            # An exported graph's length is symbolic, so it cannot use the cached table either.
            if in_graph or torch.compiler.is_exporting():
                first = seen if offset is None else offset + seen
                rotations = rope.rotations_at(torch.arange(queries, device=device) + first, shape)
            else:
                rotations = rope.rotations(seen, queries, shape, device)
            if arrangement.places is not None:
                rotations = rotations[arrangement.places]
            if not cached and remembered:  # A KV cache holds keys that are rotated already.
                past_rotations = rope.rotations(seen - remembered, remembered, shape, device)

        distances = None
        relative = shape.positions == "relative"
        if relative and not torch.compiler.is_exporting():  # ONNX has them projected in advance.
            sizes = span.memory + queries, span.clamp, shape.d_model
            sinusoids = _constant(constants, _sinusoids, *sizes, dtype, device)
            distances = dropout(sinusoids, shape.dropout, self.training)

        return Placement(
            span=span,
            queries=queries,
            keys=keys,
            seen=seen,
            dtype=dtype,
            device=device,
            plainly_causal=plainly_causal,
            unmasked=shape.encoder and mask is None,
            arrangement=arrangement,
            source=source,
            structure=structure,
            shared_mask=mask,
            rotations=rotations,
            past_rotations=past_rotations,
            distances=distances,
            content_bias=self.content_bias if relative else None,
            position_bias=self.position_bias if relative else None,
            graph_constants=constants,
        )


def absolute_sinusoids(first: int, like: Tensor) -> Tensor:
    """(n, d): Vaswani's encodings for `like` (B, n, d), which begins at the position `first`."""
    angles = rope.angles(torch.arange(first, first + like.shape[1]), like.shape[2])
    return to_device(torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(like.dtype), like)


def _constant(store: dict[Hashable, Any] | None, build: Callable[..., T], *given: Hashable) -> T:
    if store is None:
        return build(*given)
    if (build, given) not in store:
        store[build, given] = build(*given)
    return store[build, given]


def _causal_mask(
    queries: int, keys: int, span: Span, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(n, k). Hides later keys, and with `same_length` those that are `memory` or more back."""
    query = torch.arange(queries, device=device)[:, None] + (keys - queries)
    key = torch.arange(keys, device=device)
    hidden = (key > query) | (key <= query - span.memory) if span.same_length else key > query
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _encoder_mask(arrangement: Arrangement, dtype: torch.dtype) -> Tensor | None:
    """None if every query sees every key."""
    real, visible = arrangement.real, arrangement.visible
    if real is not None:
        visible = real[:, None, None] if visible is None else real[:, None, None] & visible
    if visible is None:
        return None
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


# These two are built outside inference mode, because training may get the cached tensors later.
_cached_causal_mask = lru_cache(maxsize=8)(torch.inference_mode(False)(_causal_mask))


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _sinusoids(
    farthest: int, clamp: int, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    angles = rope.angles(torch.arange(farthest, -1, -1).clamp(max=clamp or farthest), width)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float().to(device, dtype)
