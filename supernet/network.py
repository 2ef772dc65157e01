"""The network: an embedding, a stack of blocks and a head. It is a decoder, an encoder or both.

`Model` is the network of one architecture, and `Supernet` (in supernet.py) holds every candidate.
Both run a route: a list of slots, each with one block or a weighted mixture of blocks. A model has
one route, and a supernet has one for each architecture. A forward pass goes:

    Network.forward -> hidden -> transform -> run_route -> run_slot -> Block.forward

A decoder reads a long text in segments, and `Memory` carries the context from one to the next.
A translator's route begins with its encoder's slots, which `encode` runs and `transform` skips.

Shapes: B batch, d model width, n tokens in this segment, m tokens in the memory.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..search_spaces import Architecture, Block, Context
from ..search_spaces.blocks.base import PENALTY, Carried, State
from ..search_spaces.config import Span
from ..search_spaces.layers import build_norm
from ..search_spaces.positions import PLAIN, Arrangement, Placement, Positions, absolute_sinusoids
from ..search_spaces.source import Source
from ..search_spaces.structure import Structure
from .config import ModelConfig
from .embedding import Embedding, EncoderEmbedding
from .heads import Head, LabelHead, PooledHead, Readout, SpanHead, TokenHead

N = TypeVar("N", bound="Network")


@dataclass
class Memory:
    """What a decoder keeps of earlier segments. Pass one to consecutive calls, which update it.

    Without `cached` it is Transformer-XL's memory: each slot's inputs, which attention projects
    again for every segment, as training must, and the states of the recurrent blocks. With `cached`
    it is a KV cache, for fixed weights and a fixed architecture. The outputs are the same.
    """

    span: Span = field(default_factory=Span)
    cached: bool = False
    seen: int = 0  # tokens so far
    inputs: dict[int, Tensor] = field(default_factory=dict)  # by slot: (B, m, d)
    caches: dict[int, dict[str, Any]] = field(default_factory=dict)  # by slot
    forgotten: Tensor | None = None  # in a CUDA or ONNX graph: the `offset` of `Positions.place`
    states: dict[int, dict[int, State]] = field(default_factory=dict)  # by slot and block
    source: Source | None = None  # in a translator: what `Network.encode` has made
    structure: Structure | None = None  # in an encoder of long inputs, for this batch alone
    penalty: Tensor | None = field(default=None, init=False)  # see `run_route`

    def enter(
        self, slot: int, x: Tensor, keep_inputs: bool
    ) -> tuple[Tensor | None, dict[str, Any] | None]:
        """The slot's `Context.past` and `Context.cache`. With `keep_inputs`, `x` joins the past."""
        if self.cached:
            return None, self.caches.setdefault(slot, {})
        past = self.inputs.pop(slot, None)
        if keep_inputs:
            joined = x.detach() if past is None else torch.cat([past, x.detach()], 1)
            # A view's strides would vary, and the compiler builds a graph for each.
            self.inputs[slot] = joined[:, -self.span.memory :].contiguous()
        return past, None

    def advance(self, tokens: int) -> None:
        """Count a segment's tokens. Without a memory, every segment starts at the position 0."""
        if self.span.memory:
            self.seen += tokens

    def select(self, rows: Tensor) -> None:
        """Keep these rows of a KV cache, in this order."""
        for cache in self.caches.values():
            for window in cache.values():
                window.hold(window.rows.index_select(0, rows))

    def fork(self) -> "Memory":
        """An independent copy of a memory that is not `cached`."""
        return replace(self, inputs=dict(self.inputs), states=dict(self.states))


class Slot(NamedTuple):
    """One position in the stack: a single block, or a weighted mixture (a soft slot)."""

    blocks: Sequence[Block]
    weights: Tensor | None = None  # (blocks,), summing to 1; None for a single block

    @property
    def encodes(self) -> bool:
        """Whether it belongs to a translator's encoder."""
        return any(block.shape.encoder for block in self.blocks)


class Passed(NamedTuple):
    """A slot's output, and what its `Context` passes to the next slot."""

    x: Tensor
    carried: Carried | None
    parcels: dict[str, Tensor]
    states: Sequence[State | None] = ()  # one for each of its blocks


Route = Sequence[Slot]
SlotRunner = Callable[[Slot, Tensor, Context], Passed]
RouteRunner = Callable[[Route, Tensor, Placement, Memory, bool], Tensor]
# A task's loss: from the network, its final hidden states (B, n, d) and the targets, to the losses.
Criterion = Callable[["Network", Tensor, Tensor], Tensor]


class Network(nn.Module):
    """The base of `Model` and `Supernet`. Without a route, it runs all its blocks in order."""

    # Whether the route may change between segments. Then every slot needs a memory, because one
    # that does not attend on this segment may do so on the next.
    routes_vary = False

    def __init__(self, blocks: Iterable[Block], config: ModelConfig, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary
        self._build_embedding_and_head()
        self.blocks = nn.ModuleList(blocks)
        for number, block in enumerate(self.each_block()):
            block.number = number
        self.run_route: RouteRunner = run_route
        self.penalty: Tensor | None = None  # the last pass's auxiliary loss; see `take_penalty`
        self._initialise()

    def _build_embedding_and_head(self) -> None:
        """Build every part but the blocks. A pretrained model overrides this."""
        config = self.config
        embedding_class = EncoderEmbedding if config.encoder else Embedding
        self.embedding = embedding_class(config, self.vocabulary)
        self.positions = Positions(config)
        self.head = _build_head(config, self.embedding)
        normed = config.norm == "pre" and config.final_norm
        self.final_norm = build_norm(config) if normed else nn.Identity()
        if config.encoder_decoder:
            self.source_positions = Positions(config.of_encoder())
            self.source_norm = build_norm(config) if normed else nn.Identity()

    def _initialise(self) -> None:
        """Transformer-XL's initialisation. Blocks set what is not a Linear or a LayerNorm."""
        std = self.config.init_std or 0.8 * self.config.d_model**-0.5
        tables, projections = list(self.embedding.tables), list(self.embedding.projections)
        if not isinstance(self.head, Readout):
            tables.extend(self.head.tables)
            projections.extend(self.head.projections)
        for weight in (*tables, *self.positions.parameters()):
            nn.init.normal_(weight, std=std)
        for weight in projections:
            nn.init.normal_(weight, std=0.01 if self.config.init_std else std)
        for weight in self.embedding.parameters(recurse=False):  # BERT's token types and positions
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

    @property
    def device(self) -> torch.device:
        return self.embedding.tables[0].device

    def each_block(self) -> list[Block]:
        """`blocks`, as a typed list."""
        return [block for block in self.blocks if isinstance(block, Block)]

    def default_route(self) -> Route:
        return [Slot([block]) for block in self.each_block()]

    def forward(
        self,
        tokens: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
        arrangement: Arrangement = PLAIN,
        *,
        targets: Tensor | None = None,
        criterion: Criterion | None = None,
        source: Tensor | None = None,
    ) -> Tensor:
        """Tokens (B, n) to the log-probabilities (B, n, vocabulary) of each next token.

        An encoder gives those of the token at each position, or the logits of its task's head.

        With `targets` it returns the losses instead: by `criterion`, or else by `token_loss`.
        A translator may be given its `source` sentences (B, s), with their padding as
        `arrangement`. So a training step uses every weight within this one call.
        """
        if source is not None:
            memory = Memory(source=self.encode(source, arrangement.real, route))
            arrangement = PLAIN
        hidden = self.hidden(tokens, memory, route, arrangement)
        if targets is None:
            return self.head(hidden, self.embedding)
        return criterion(self, hidden, targets) if criterion else self.token_loss(hidden, targets)

    def loss(
        self,
        tokens: Tensor,
        targets: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
    ) -> Tensor:
        """The loss (B, n) of each target, in nats."""
        return self(tokens, memory, route, targets=targets)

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
        if self.config.encoder_decoder and not (memory and memory.source):
            raise ValueError("A translator needs its source: give Memory(source=encode(...)).")
        if arrangement is not PLAIN:
            if not self.config.encoder:
                raise ValueError("Only an encoder takes an arrangement.")
            arrangement = arrangement.to(self.device)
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
        x, source = self._input(x, memory.seen), memory.source
        if source is not None:
            route = [slot for slot in route if not slot.encodes]
        placement = self.positions.place(
            x,
            x.shape[1],
            memory.span,
            memory.seen,
            cached=memory.cached,
            offset=memory.forgotten,
            arrangement=arrangement,
            source=source,
            structure=memory.structure,
            dense=_has_dense_attention(route),
        )
        x = self.run_route(route, x, placement, memory, self.routes_vary)
        memory.advance(placement.queries)
        penalties = memory.penalty, source.penalty if source else None
        memory.penalty = None  # The memory outlives this step's autograd graph.
        if present := [penalty for penalty in penalties if penalty is not None]:
            self.penalty = sum(present[1:], present[0])
        drops = self.training and not self.config.encoder  # BERT has no dropout here.
        return dropout(self.final_norm(x), self.config.dropout, drops)

    def encode(self, tokens: Tensor, real: Tensor | None, route: Route | None = None) -> Source:
        """Run a translator's encoder on sentences (S, s). `real` is False for their padding."""
        route = self.default_route() if route is None else route
        x = self._input(self.embedding(tokens, PLAIN), 0)
        padding, memory = Arrangement(real).to(x), Memory()
        placement = self.source_positions.place(x, x.shape[1], Span(), arrangement=padding)
        x = self.run_route([slot for slot in route if slot.encodes], x, placement, memory, False)
        return Source(self.source_norm(x), placement.shared_mask, memory.penalty)

    def _input(self, embeddings: Tensor, first: int) -> Tensor:
        if self.config.positions == "sinusoidal":
            embeddings = embeddings + absolute_sinusoids(first, embeddings)
        return dropout(embeddings, self.config.dropout, self.training)

    def take_penalty(self) -> Tensor | None:
        """Return the blocks' auxiliary loss of the last forward pass, and clear it."""
        penalty, self.penalty = self.penalty, None
        return penalty

    def constrain(self) -> None:
        """Let the blocks clamp their weights. Call it after each optimizer step."""
        for block in self.each_block():
            block.constrain()

    def worst_case(self: N) -> N:
        """Put each block in its most expensive state, for timing. Returns this network."""
        for block in self.each_block():
            block.assume_worst_case()
        return self

    @contextmanager
    def routed_by(self, runner: RouteRunner) -> Iterator[None]:
        """Use `runner` in place of `run_route`, to compile, time or inspect the blocks."""
        self.run_route = runner
        try:
            yield
        finally:
            self.run_route = run_route

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets no auxiliary loss: a tensor in an autograd graph cannot be deep-copied."""
        return super().__getstate__() | {"penalty": None}


class Model(Network):
    """The network of one architecture."""

    def __init__(
        self, architecture: Architecture | str, config: ModelConfig, vocabulary: int
    ) -> None:
        self.architecture = Architecture(architecture)
        super().__init__([spec.build(config) for spec in self.architecture], config, vocabulary)


def _build_head(config: ModelConfig, embedding: Embedding) -> Head | Readout:
    if config.head in ("tokens", "pooled"):
        return (Head if config.head == "tokens" else PooledHead)(config, embedding)
    return {"label": LabelHead, "span": SpanHead, "linked": TokenHead}[config.head](config)


def scores_wanted(route: Route) -> list[bool]:
    """For each slot, whether its attention scores can reach a residual-attention block."""
    wanted = []
    later = False
    for slot in reversed(route):
        wanted.append(later)
        later = any(b.reads_scores or (later and not b.writes_scores) for b in slot.blocks)
    return wanted[::-1]


def _has_dense_attention(route: Route) -> bool:
    blocks = (block for slot in route for block in slot.blocks)
    return any(block.attends and not (block.recurrent or block.sparse) for block in blocks)


def run_slot(slot: Slot, x: Tensor, context: Context) -> Passed:
    """Run one slot on `x` (B, n, d). It leaves `context` as it is, but for a KV cache."""
    if slot.weights is None:
        return _run_block(slot.blocks[0], x, context.for_block(0))
    return _mix(slot.blocks, slot.weights, x, context)


def run_route(
    route: Route,
    x: Tensor,
    placement: Placement,
    memory: Memory,
    remember_all: bool,
    run: SlotRunner = run_slot,
) -> Tensor:
    """Run the slots in order on `x` (B, n, d).

    It updates `memory`, and leaves the blocks' summed auxiliary loss in `memory.penalty`.
    With `remember_all`, the slots that do not mix tokens get a memory too.
    """
    passed = Passed(x, None, {})
    for index, (slot, wanted) in enumerate(zip(route, scores_wanted(route), strict=True)):
        past = cache = states = None
        if memory.span.memory and (remember_all or any(block.attends for block in slot.blocks)):
            keep_inputs = remember_all or not all(block.recurrent for block in slot.blocks)
            past, cache = memory.enter(index, passed.x, keep_inputs)
            if not memory.cached:
                states = [memory.states.get(index, {}).get(b.number, {}) for b in slot.blocks]
        context = Context(placement, past, cache, passed.carried, wanted, passed.parcels, states)
        passed = run(slot, passed.x, context)
        if states is not None:  # A state lasts only while its block runs on every segment.
            pairs = zip(slot.blocks, passed.states, strict=True)
            memory.states[index] = {block.number: state for block, state in pairs if state}
    memory.penalty = passed.parcels.get(PENALTY)
    return passed.x


def _run_block(block: Block, x: Tensor, context: Context) -> Passed:
    x = block(x, context)
    carried = context.carried if context.scores_wanted else None
    return Passed(x, carried, context.parcels, [context.state])


def _mix(blocks: Sequence[Block], weights: Tensor, x: Tensor, context: Context) -> Passed:
    """A soft slot: the weighted sum of the blocks' outputs, and of their scores and parcels."""
    output = torch.zeros_like(x)
    carried: Carried | None = None
    parcels: dict[str, Tensor] = {}
    states: list[State | None] = []
    shared: dict[Hashable, Any] = {}
    for index, (block, weight) in enumerate(zip(blocks, weights, strict=True)):
        result = _run_block(block, x, context.for_block(index, shared))
        output = torch.addcmul(output, weight, result.x)
        states += result.states
        for name, parcel in result.parcels.items():
            parcels[name] = parcels.get(name, 0) + weight * parcel
        if result.carried is not None:
            scores, depth = weight * result.carried.scores, weight * result.carried.depth
            if carried is not None:
                scores, depth = scores + carried.scores, depth + carried.depth
            carried = Carried(scores, depth)
    return Passed(output, carried, parcels, states)
