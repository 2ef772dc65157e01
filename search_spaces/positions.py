"""Where a segment's tokens stand: the causal mask, and rotary or Transformer-XL positions."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from .shape import Shape
from .span import Span


class Positions(nn.Module):
    """Owns Transformer-XL's u and v, which all layers share. Rotary positions need no weights."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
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
    keys: int = field(init=False)
    _mask: Tensor | None = field(default=None, init=False)
    _distances: Tensor | None = field(default=None, init=False)
    _scratch: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        recorded, shape = self.forgotten is not None, self.positions.shape
        self.keys = (self.seen if recorded else min(self.seen, self.span.memory)) + self.queries
        # Whether the mask is the lower triangle that fused kernels apply by themselves.
        self.plainly_causal = not (recorded and self.span.memory) and (
            self.keys == self.queries
            and not (self.span.same_length and self.keys > self.span.memory)
        )
        if shape.positions == "rotary":
            self._turns = self._make_turns()
        elif self.positions.training:
            # Its dropout must not be drawn inside a block that is computed twice.
            self._distances = self.distances

    @property
    def mask(self) -> Tensor:
        """(n, k), to be added to scores: 0 where a query may look, minus infinity elsewhere."""
        if self._mask is None:
            keys = torch.arange(self.keys, device=self.like.device)
            queries = torch.arange(self.queries, device=self.like.device)
            distance = (queries + (self.keys - self.queries))[:, None] - keys
            hidden = distance < 0
            if self.span.same_length:
                hidden = hidden | (distance >= self.span.memory)
            self._mask = self.like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._mask

    @property
    def distances(self) -> Tensor:
        """(memory + n + 1, d): encodings of the distances from memory + n down to 0."""
        if self._distances is None:
            shape, farthest = self.positions.shape, self.span.memory + self.queries
            table = _sinusoids(farthest, self.span.clamp, shape.d_model, self.like.device)
            self._distances = dropout(table.to(self.like), shape.dropout, self.positions.training)
        return self._distances

    @property
    def scratch(self) -> Tensor:
        """(B, H, n, k) for any block to overwrite. Fresh memory for each would cost page faults."""
        if self._scratch is None:
            heads = self.positions.shape.n_heads
            self._scratch = self.like.new_empty(len(self.like), heads, self.queries, self.keys)
        return self._scratch

    def rotate(self, x: Tensor) -> Tensor:
        """Turn (B, t, H, head width), the last t tokens so far, by their positions."""
        turns = self._turns[self.keys - x.shape[1] :]
        pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # Neither the compiler nor ONNX has complex numbers.
            (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
            turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
        else:
            turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
        return turned.flatten(-2).to(x.dtype)

    def _make_turns(self) -> Tensor:
        """(k, 1, head width / 2, 2): the cosine and sine of each key's angles."""
        width, device = self.positions.shape.head_width, self.like.device
        if self.forgotten is None:
            first = self.seen + self.queries - self.keys
            start = first - first % _TURNS_AHEAD  # so that many steps share one table
            table = _turns(start, self.span.memory + self.queries + _TURNS_AHEAD, width, device)
            return table[first - start : first - start + self.keys]
        angles = _angles(torch.arange(self.keys, device=device) + self.forgotten, width)
        angles = (angles - (angles / math.tau).floor() * math.tau).float()
        return torch.stack([angles.cos(), angles.sin()], -1)[:, None]


_TURNS_AHEAD = 256


def _angles(positions: Tensor, width: int) -> Tensor:
    # In float64, because positions in a long stream outgrow float32's precision.
    planes = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device)
    return positions[:, None].double() * 10000 ** (-planes / width)


# The tables outlive the call, so they must stay usable when training follows inference.
@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _turns(start: int, count: int, width: int, device: torch.device) -> Tensor:
    angles = _angles(torch.arange(start, start + count), width)[:, None]
    table = torch.view_as_real(torch.polar(torch.ones_like(angles), angles))
    return table.float().to(device, non_blocking=True)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _sinusoids(farthest: int, clamp: int, width: int, device: torch.device) -> Tensor:
    angles = _angles(torch.arange(farthest, -1, -1).clamp(max=clamp or farthest), width)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float().to(device)
