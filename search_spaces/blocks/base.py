"""The interface of every block: what it is given, what it implements, and how it is registered.

Shapes: B batch, H heads, n tokens in this segment, m remembered tokens, k = m + n keys.
"""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..config import Shape
from ..kinds import KINDS, IdentityKind, Kind
from ..positions import Placement

T = TypeVar("T")
PENALTY = "penalty"  # the parcel that training adds to the loss


class Carried(NamedTuple):
    """Attention scores on their way to a residual-attention block."""

    scores: Tensor  # (B, H, n, k), scaled and unmasked
    depth: Tensor | float  # how many blocks' scores were summed; fractional after a soft slot


@dataclass
class Context:
    """One slot's surroundings, for one segment."""

    placement: Placement
    past: Tensor | None = None  # (B, m, d): this slot's earlier inputs, when there is no cache
    cache: dict[str, Any] | None = None  # the block's own store, kept between segments
    carried: Carried | None = None  # a block that writes scores replaces this
    scores_wanted: bool = False  # whether a later block reads what this one would hand on
    shared: dict[Hashable, Any] | None = None  # in a soft slot: what its blocks have computed
    # What earlier blocks have handed on. A soft slot mixes them, and counts a missing one as 0.
    parcels: dict[str, Tensor] = field(default_factory=dict)

    def hand_on(self, name: str, tensor: Tensor) -> None:
        self.parcels = self.parcels | {name: tensor}

    def penalise(self, amount: Tensor) -> None:
        """Add to the loss that trains the weights. No reported loss includes it."""
        self.hand_on(PENALTY, amount + self.parcels.get(PENALTY, 0))

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute once for all blocks of a slot. The key names the weights that are used."""
        if self.shared is None:
            return compute()
        if key not in self.shared:
            self.shared[key] = compute()
        return self.shared[key]


def build_norm(shape: Shape, kind: Literal["layer", "rms"] = "layer") -> nn.Module:
    """Every norm of a network is built here."""
    return (nn.RMSNorm if kind == "rms" else nn.LayerNorm)(shape.d_model, shape.norm_eps)


def activation(shape: Shape) -> nn.Module:
    """It may overwrite its input."""
    return nn.GELU() if shape.activation == "gelu" else nn.ReLU(inplace=True)


class Block(Kind, nn.Module):
    """Maps hidden states (B, n, d) to hidden states. Subclass it, then `register` the class."""

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__()
        self.shape = shape
        self.options = options

    def forward(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    @property
    def static(self) -> bool:
        """Whether every step of training runs the same operations, on all its weights."""
        return self.replayable and self.traceable

    def initialise(self, shared: dict[Any, Any]) -> None:
        """Called after the network has drawn the weights. All its blocks get the same `shared`."""

    def constrain(self) -> None:
        """Called after each update of the weights."""

    def assume_dearest(self) -> None:
        """Called before random weights are timed, if the time depends on what is learned."""

    def flops(self, keys: int) -> int:
        """Twice the multiply-adds for one token that can see `keys` tokens."""
        return sum(2 * m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))

    def cache_size(self, keys: int) -> int:
        """The numbers kept for one sequence of `keys` tokens."""
        return 0

    def activations(self, queries: int, keys: int) -> int:
        """About how many numbers training keeps for the gradient of one row of a batch."""
        inputs = sum(m.in_features for m in self.modules() if isinstance(m, nn.Linear))
        return queries * (self.shape.d_model + inputs * (3 if self.shape.dropout else 1))

    def spared_on_cuda(self, queries: int, keys: int) -> int:
        """How many of those `activations` CUDA's fused kernels do without."""
        return 0


class Sublayer(Block):
    """A block of the form x + F(norm(x)) or norm(x + F(x)). Subclasses write F as `transform`."""

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__(shape, options)
        self.norm = build_norm(shape)
        self.shortcut = nn.Parameter(torch.ones(shape.d_model)) if shape.admin else None

    def transform(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def prepare(self, x: Tensor) -> Tensor:
        """The input as `transform` receives it."""
        return self.norm(x) if self.shape.norm == "pre" else x

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.shape.dropout) if self.training and self.shape.dropout else x

    def forward(self, x: Tensor, context: Context) -> Tensor:
        prepared = context.once(self.norm, lambda: self.prepare(x))
        shortcut = x if self.shortcut is None else x * self.shortcut
        y = shortcut + self.drop(self.transform(prepared, context))
        return y if self.shape.norm == "pre" else self.norm(y)


_blocks: dict[str, type[Block]] = {}
BLOCKS: Mapping[str, type[Block]] = MappingProxyType(_blocks)

B = TypeVar("B", bound=type[Block])


def register(block: B) -> B:
    """Class decorator: makes a block available under its letter, in strings and in searches."""
    if not re.fullmatch("[a-wyz]", block.letter):
        raise ValueError(f"A block's letter is one of a to z except x, not {block.letter!r}.")
    taken = KINDS.setdefault(block.letter, block)
    if block.letter in _blocks or not issubclass(block, taken):
        raise ValueError(f"The letter '{block.letter}' already stands for {taken.name}.")
    _blocks[block.letter] = block
    return block


@register
class Identity(IdentityKind, Block):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x

    def activations(self, queries: int, keys: int) -> int:
        return 0
