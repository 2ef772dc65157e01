"""The interface of every block: what it is given, what it implements, and how it is registered.

A block is one letter of an architecture string. It maps hidden states to hidden states, and brings
its own norm and residual connection. Most blocks subclass `Sublayer`, write `transform`, and are
decorated with `register`: feed_forward.py is the shortest example.

A slot is one position in the network's stack. It holds one block, or during a differentiable search
a weighted sum of all candidates, which is called a soft slot. A segment is the tokens of one
forward pass, and the memory is what a decoder keeps of earlier segments, as in Transformer-XL.

Shapes: B batch, H heads, d model width, n tokens in this segment, m tokens in the memory,
k = m + n keys.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..config import Settings, Shape
from ..layers import build_norm
from ..positions import Placement

T = TypeVar("T")
B = TypeVar("B", bound="type[Block]")

# Keys in `Context.parcels`.
PENALTY = "penalty"  # the auxiliary loss
ATTENTION_MAP = "attention map"  # (B, H, n, k): the probabilities, if `Context.watching`

# No plug-in may take these: the baselines, the named patterns and the exporters are made of them.
RESERVED_LETTERS = frozenset("sfirx")

_blocks: dict[str, type["Block"]] = {}
BLOCKS: Mapping[str, type["Block"]] = MappingProxyType(_blocks)  # the registry, by letter


class Carried(NamedTuple):
    """Attention scores that are carried to a later residual-attention block (RealFormer)."""

    scores: Tensor  # (B, H, n, k), scaled and unmasked
    # (): how many blocks' scores were summed, which is fractional after a soft slot. As a Python
    # number it would make the compiler build a graph for each depth.
    depth: Tensor


State = dict[str, Tensor]  # a recurrent block's, by name; each tensor begins with the axis B


@dataclass
class Context:
    """What a block gets beside its input, for one slot and one segment.

    Each block gets a copy of its own. It passes something on by replacing `carried`, `parcels` or
    `state`, which its slot then returns. Only the `cache` of inference is changed in place.

    A block that mixes tokens finds the memory in `past` or `state` during training, and in `cache`
    during inference.
    """

    placement: Placement  # the attention mask, the padding and the position encodings
    past: Tensor | None = None  # (B, m, d): this slot's inputs in earlier segments
    cache: dict[str, Any] | None = None  # the block's KV cache or recurrent state; it fills this
    carried: Carried | None = None  # the scores of earlier attention; `writes_scores` replaces them
    scores_wanted: bool = False  # whether a later block reads the scores that leave this slot
    # Named tensors that earlier blocks pass to later ones, beside the hidden states.
    # A soft slot mixes them as it does the outputs, and counts a missing one as 0.
    parcels: dict[str, Tensor] = field(default_factory=dict)
    # The recurrent states after the previous segment, one for each of the slot's blocks. One is
    # empty if its block did not run there. None without a memory, and with a `cache`.
    states: Sequence[State] | None = None
    watching: bool = False  # whether attention hands on its `ATTENTION_MAP`
    state: State | None = None  # this block's entry of `states`
    shared: dict[Hashable, Any] | None = None  # within one soft slot: the results of `once`
    constants: Any = None  # in a compiled block: what `Block.constants` has built

    def for_block(self, index: int, shared: dict[Hashable, Any] | None = None) -> "Context":
        """The copy for the slot's block `index`. Activation checkpointing needs the original."""
        return Context(
            self.placement,
            self.past,
            self.cache,
            self.carried,
            self.scores_wanted,
            self.parcels,
            watching=self.watching,
            state=None if self.states is None else self.states[index],
            shared=shared,
        )

    def hand_on(self, name: str, tensor: Tensor) -> None:
        """Pass a tensor to later blocks, which find it in `context.parcels[name]`."""
        self.parcels = self.parcels | {name: tensor}

    def accumulate(self, name: str, tensor: Tensor) -> Tensor:
        """Add `tensor` to what earlier blocks passed on under `name`. Returns the sum."""
        self.hand_on(name, tensor + self.parcels.get(name, 0))
        return self.parcels[name]

    def penalise(self, amount: Tensor) -> None:
        """Add an auxiliary loss. It trains the weights, and no reported loss includes it."""
        self.accumulate(PENALTY, amount)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, memoised within a soft slot, whose candidates may share weights.

        The key names the weights that are used: usually it is the module that holds them.
        """
        if self.shared is None:
            return compute()
        if key not in self.shared:
            self.shared[key] = compute()
        return self.shared[key]


class Block(nn.Module):
    """Maps hidden states (B, n, d) to hidden states. Subclass it, then `register` the class.

    A subclass needs a `letter`, a `name` and `forward`. The other methods are optional: hooks for
    training, and the estimates from which budgets and the memory check are computed.
    `shape` is the model's sizes, and `options` an instance of the block's `Options`.
    """

    letter: ClassVar[str]
    name: ClassVar[str]
    causal: ClassVar[bool] = True  # it can keep later tokens from changing earlier outputs
    attends: ClassVar[bool] = False  # it mixes tokens, and so needs memory of earlier segments
    recurrent: ClassVar[bool] = False  # it mixes them through a state of fixed size: no attention
    crosses: ClassVar[bool] = False  # it reads a translator's encoded source
    skips: ClassVar[bool] = False  # it returns its input, and so is left out of strings
    reads_scores: ClassVar[bool] = False  # it uses earlier attention scores, `Context.carried`
    writes_scores: ClassVar[bool] = False  # it replaces them with its own
    family: ClassVar[str | None] = None  # blocks of one family may share weights in a supernet
    # It can be captured in a CUDA graph: its work depends on shapes alone, and all that changes
    # in its cache is in `Window`s.
    replayable: bool = False
    traceable: ClassVar[bool] = True  # torch.compile may try to trace it
    any_mask: ClassVar[bool] = False  # it follows any `placement.mask`, with tokens in any order
    bounded: ClassVar[bool] = False  # it has weights for `max_length` positions, and no more
    explicit: ClassVar[bool] = False  # it materialises the whole score matrix
    sparse: ClassVar[bool] = False  # it attends in tiles, so the whole mask need not be built

    number = 0  # its index among the network's blocks

    class Options(Settings):
        """The options in brackets after the letter, as in `f[inner=1024]`."""

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__()
        self.shape = shape
        self.options = options

    def forward(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        """The reason why the block does not support these settings, or None if it does."""
        return None

    @classmethod
    def exportable(cls, shape: Shape) -> bool:
        """Whether the ONNX export supports it."""
        return cls.traceable

    @property
    def static(self) -> bool:
        """Whether every training step runs the same operations and uses all its weights."""
        return self.replayable and self.traceable

    def constants(self, placement: Placement) -> Any:
        """What a compiled block cannot build inside its graph, such as a sparse mask.

        It may depend only on the segment's lengths. The block gets it as `context.constants`.
        """
        return None

    def initialise(self, shared: dict[Any, Any]) -> None:
        """Set initial weights, after the network's default initialisation.

        All blocks get the same dict `shared`, through which they can tie weights across layers.
        """

    def matrices(self) -> list[Tensor]:
        """The weights that are linear maps of hidden states, which Muon trains."""
        return [layer.weight for layer in self.modules() if isinstance(layer, nn.Linear)]

    def sections(self) -> dict[str, list[int]]:
        """For each `nn.Linear` whose size depends on its options, the parts of the output.

        In a supernet, a narrower block can then use the start of each part of a wider one's.
        """
        return {}

    def constrain(self) -> None:
        """Called after each optimizer step, for example to clamp a weight."""

    def assume_worst_case(self) -> None:
        """Take the most expensive state that training could reach, such as the longest span.

        Called before an untrained block is timed.
        """

    def flops(self, keys: int) -> int:
        """Twice the multiply-adds for one token that can see `keys` tokens."""
        return sum(2 * m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))

    def cache_size(self, keys: int) -> int:
        """The number of elements in its KV cache or state, for one sequence of `keys` tokens."""
        return 0

    def cache_bytes(self, keys: int, element_bytes: int) -> int:
        """The same in bytes, in a model whose weights have `element_bytes` each."""
        return self.cache_size(keys) * element_bytes

    def activations(self, queries: int, keys: int) -> int:
        """About how many elements are saved for the backward pass, for one row of a batch."""
        inputs = sum(m.in_features for m in self.modules() if isinstance(m, nn.Linear))
        return queries * (self.shape.d_model + inputs * (3 if self.shape.dropout else 1))

    def spared_on_cuda(self, queries: int, keys: int) -> int:
        """How many of the elements that `activations` counts are not saved by CUDA's kernels."""
        return 0


class Sublayer(Block):
    """A block with a norm, dropout and a residual connection. Subclasses write F as `transform`.

    Pre-norm computes x + F(norm(x)), and post-norm computes norm(x + F(x)).
    """

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__(shape, options)
        self.norm = build_norm(shape)
        # ADMIN's learned weight on the residual connection.
        self.shortcut = nn.Parameter(torch.ones(shape.d_model)) if shape.admin else None

    def transform(self, x: Tensor, context: Context) -> Tensor:
        """F: (B, n, d) to (B, n, d)."""
        raise NotImplementedError

    def prepare(self, x: Tensor) -> Tensor:
        """The input as `transform` receives it. Apply this to `context.past` too."""
        return self.norm(x) if self.shape.norm == "pre" else x

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.shape.dropout) if self.training and self.shape.dropout else x

    def forward(self, x: Tensor, context: Context) -> Tensor:
        prepared = context.once(self.norm, lambda: self.prepare(x))
        residual = x if self.shortcut is None else x * self.shortcut
        y = residual + self.drop(self.transform(prepared, context))
        return y if self.shape.norm == "pre" else self.norm(y)


def register(block: B) -> B:
    """Class decorator: makes a block available under its letter, in strings and in searches.

    A plug-in replaces the built-in block of its letter, but never another plug-in.
    """
    letter = block.letter
    if not re.fullmatch("x" if block.crosses else "[a-wyz]", letter):
        raise ValueError(f"A block's letter is one of a to z except x, not {letter!r}.")
    if letter in _blocks and (letter in RESERVED_LETTERS or not is_built_in(letter)):
        raise ValueError(f"The letter '{letter}' already stands for {_blocks[letter].name}.")
    _blocks[letter] = block
    return block


def is_built_in(letter: str) -> bool:
    """Whether the letter now stands for one of parsearch's blocks, and not for a plug-in's."""
    return letter in _blocks and _blocks[letter].__module__.startswith(f"{__package__}.")


@register
class Identity(Block):
    """The candidate that leaves a slot empty."""

    letter = "i"
    name = "identity"
    skips = replayable = True

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x

    def activations(self, queries: int, keys: int) -> int:
        return 0
