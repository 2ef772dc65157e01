"""The one network: embedding, slots of weighted blocks, head, and its memory between segments."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..search_spaces import Architecture, Block, Context
from ..search_spaces.blocks.base import PENALTY, Carried, build_norm
from ..search_spaces.config import Span
from ..search_spaces.positions import PLAIN, Arrangement, Placement, Positions
from .config import ModelConfig
from .embedding import Embedding, EncoderEmbedding
from .heads import Head, LabelHead, Readout, SpanHead


@dataclass
class Memory:
    """Pass one to consecutive calls of a network, which updates it in place.

    Without `cached` it holds each slot's inputs, which attention projects again for every
    segment, as training must. With `cached`, for fixed weights and a fixed architecture, blocks
    keep their keys, values and projected positions. The outputs are the same.
    """

    span: Span = field(default_factory=Span)
    cached: bool = False
    seen: int = 0  # tokens so far
    inputs: dict[int, Tensor] = field(default_factory=dict)  # by slot: (B, m, d)
    caches: dict[int, dict[str, Any]] = field(default_factory=dict)  # by slot
    forgotten: Tensor | None = None  # for a recorded graph; see `Placement`

    def enter(self, slot: int, x: Tensor) -> tuple[Tensor | None, dict[str, Any] | None]:
        """Note that `x` (B, n, d) enters a slot. Returns its earlier inputs, or else its cache."""
        if not self.span.memory:
            return None, None
        if self.cached:
            return None, self.caches.setdefault(slot, {})
        past = self.inputs.get(slot)
        joined = x.detach() if past is None else torch.cat([past, x.detach()], 1)
        self.inputs[slot] = joined[:, -self.span.memory :]
        return past, None

    def advance(self, tokens: int) -> None:
        if self.span.memory:
            self.seen += tokens

    def fork(self) -> "Memory":
        """An independent copy of a memory that is not `cached`."""
        return replace(self, inputs=dict(self.inputs))


class Slot(NamedTuple):
    blocks: Sequence[Block]
    weights: Tensor | None = None  # (blocks,), summing to 1; None for a single block


class Passed(NamedTuple):
    """What leaves a slot."""

    x: Tensor
    carried: Carried | None
    parcels: dict[str, Tensor]


Route = Sequence[Slot]
SlotRunner = Callable[[Slot, Tensor, Context], Passed]
N = TypeVar("N", bound="Network")
RouteRunner = Callable[[Route, Tensor, Placement, Memory, bool], Tensor]


class Network(nn.Module):
    """A decoder or an encoder whose blocks run in the order of a route, by default in turn."""

    # Whether a slot may attend on the next segment though it does not on this one.
    routes_vary = False

    def __init__(self, blocks: Iterable[Block], config: ModelConfig, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary
        self.embedding = (EncoderEmbedding if config.encoder else Embedding)(config, vocabulary)
        self.positions = Positions(config)
        self.head: Head | Readout = (
            Head(config, self.embedding)
            if config.head == "tokens"
            else {"label": LabelHead, "span": SpanHead}[config.head](config)
        )
        normed = config.norm == "pre" and config.final_norm
        self.final_norm = build_norm(config) if normed else nn.Identity()
        self.blocks = nn.ModuleList(blocks)
        self.run_route: RouteRunner = run_route
        self.penalty: Tensor | None = None  # of the last pass in training, until it is taken
        self._initialise()

    def _initialise(self) -> None:
        """As Transformer-XL does. A block's parameters outside these layers are its own affair."""
        std = self.config.init_std or 0.8 * self.config.d_model**-0.5
        ends = [end for end in (self.embedding, self.head) if not isinstance(end, Readout)]
        for weight in (*(t for end in ends for t in end.tables), *self.positions.parameters()):
            nn.init.normal_(weight, std=std)
        for weight in (p for end in ends for p in end.projections):
            nn.init.normal_(weight, std=0.01 if self.config.init_std else std)
        for weight in self.embedding.parameters(recurse=False):  # an encoder's segments and places
            nn.init.normal_(weight, std=std)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                mean = 1.0 if isinstance(module, nn.LayerNorm) else 0.0
                nn.init.normal_(module.weight, mean, std)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        shared: dict[Any, Any] = {}
        for block in self.each_block():
            block.initialise(shared)

    def __getstate__(self) -> dict[str, Any]:
        """For copies. A penalty is part of a graph, which cannot be copied."""
        return super().__getstate__() | {"penalty": None}

    @contextmanager
    def routed_by(self, runner: RouteRunner) -> Iterator[None]:
        """Inside, `runner` takes the blocks: compiled, timed or watched."""
        self.run_route = runner
        try:
            yield
        finally:
            self.run_route = run_route

    def each_block(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def constrain(self) -> None:
        for block in self.each_block():
            block.constrain()

    def at_dearest(self: N) -> N:
        """Itself, for timing: what training could make slower is as slow as it can get."""
        for block in self.each_block():
            block.assume_dearest()
        return self

    def take_penalty(self) -> Tensor | None:
        penalty, self.penalty = self.penalty, None
        return penalty

    @property
    def device(self) -> torch.device:
        return self.embedding.tables[0].device

    def default_route(self) -> Route:
        return [Slot([block]) for block in self.each_block()]

    def forward(
        self,
        tokens: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
        arrangement: Arrangement = PLAIN,
    ) -> Tensor:
        """Tokens (B, n) to the log-probabilities (B, n, vocabulary) of each next token.

        An encoder gives those of the token in each place, or what its `Readout` does.
        """
        return self.head(self.hidden(tokens, memory, route, arrangement), self.embedding)

    def loss(
        self,
        tokens: Tensor,
        targets: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
    ) -> Tensor:
        """The loss (B, n) of each target, in nats."""
        return self.token_loss(self.hidden(tokens, memory, route), targets)

    def token_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Final hidden states (..., d) to the loss (...) of their targets."""
        assert isinstance(self.head, Head), "this model predicts no tokens"
        return self.head.loss(hidden, targets, self.embedding)

    def hidden(
        self,
        tokens: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
        arrangement: Arrangement = PLAIN,
    ) -> Tensor:
        """Tokens (B, n) to the final hidden states (B, n, d)."""
        if self.config.encoder and memory and memory.span.memory:
            raise ValueError("An encoder reads each row by itself, so it takes no memory.")
        if arrangement is not PLAIN:
            if not self.config.encoder:
                raise ValueError("Only an encoder takes an arrangement.")
            arrangement = arrangement.beside(self.embedding.tables[0])
        return self.transform(self.embedding(tokens, arrangement), memory, route, arrangement)

    def transform(
        self,
        x: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
        arrangement: Arrangement = PLAIN,
    ) -> Tensor:
        """Embeddings (B, n, d) to the final hidden states."""
        memory = memory or Memory()
        route = self.default_route() if route is None else route
        x, queries = dropout(x, self.config.dropout, self.training), x.shape[1]
        placement = Placement(
            self.positions, memory.span, queries, memory.seen, x, memory.forgotten, arrangement
        )
        x = self.run_route(route, x, placement, memory, self.routes_vary)
        memory.advance(queries)
        if placement.penalty is not None:
            self.penalty = placement.penalty
        learning = self.training and not self.config.encoder  # BERT drops nothing here.
        return dropout(self.final_norm(x), self.config.dropout, learning)


class Model(Network):
    """The network of one architecture."""

    def __init__(
        self, architecture: Architecture | str, config: ModelConfig, vocabulary: int
    ) -> None:
        self.architecture = Architecture(architecture)
        super().__init__([spec.build(config) for spec in self.architecture], config, vocabulary)


def scores_wanted(route: Route) -> list[bool]:
    """For each slot, whether the scores that leave it can reach a block that reads them."""
    wanted, later = [], False
    for slot in reversed(route):
        wanted.append(later)
        later = any(b.reads_scores or (later and not b.writes_scores) for b in slot.blocks)
    return wanted[::-1]


def run_slot(slot: Slot, x: Tensor, context: Context) -> Passed:
    # A copy, so that a second call, for the gradient, finds all as the first did.
    context = Context(
        context.placement,
        context.past,
        context.cache,
        context.carried,
        context.scores_wanted,
        parcels=context.parcels,
    )
    if slot.weights is None:
        x = slot.blocks[0](x, context)
    else:
        x = _mix(slot.blocks, slot.weights, x, context)
    return Passed(x, context.carried if context.scores_wanted else None, context.parcels)


def run_route(
    route: Route,
    x: Tensor,
    placement: Placement,
    memory: Memory,
    remember_all: bool,
    run: SlotRunner = run_slot,
) -> Tensor:
    carried: Carried | None = None
    parcels: dict[str, Tensor] = {}
    for index, (slot, wanted) in enumerate(zip(route, scores_wanted(route), strict=True)):
        remembers = remember_all or any(block.attends for block in slot.blocks)
        past, cache = memory.enter(index, x) if remembers else (None, None)
        context = Context(placement, past, cache, carried, wanted, parcels=parcels)
        x, carried, parcels = run(slot, x, context)
    placement.penalty = parcels.get(PENALTY)
    return x


def _mix(blocks: Sequence[Block], weights: Tensor, x: Tensor, context: Context) -> Tensor:
    """The weighted sum of the blocks' outputs. What they hand on is mixed alike."""
    arriving, output = context.carried, torch.zeros_like(x)
    mixed: Carried | None = None
    parcels: dict[str, Tensor] = {}
    context.shared, received = {}, context.parcels
    for block, weight in zip(blocks, weights, strict=True):
        context.carried, context.parcels = arriving, received
        output = torch.addcmul(output, weight, block(x, context))
        for name, parcel in context.parcels.items():
            parcels[name] = parcels.get(name, 0) + weight * parcel
        if context.scores_wanted and context.carried is not None:
            scores, depth = weight * context.carried.scores, weight * context.carried.depth
            if mixed is not None:
                scores, depth = scores + mixed.scores, depth + mixed.depth
            mixed = Carried(scores, depth)
    context.carried, context.parcels = mixed, parcels
    return output
