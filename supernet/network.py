"""The network: an embedding, a stack of blocks and a head. It is a decoder, an encoder or both.

`Model` is the network of one architecture, and `Supernet` (in supernet.py) holds every candidate.
Both run a route (see route.py): a model has one, and a supernet has one for each architecture.
A forward pass goes:

    Network.forward -> hidden -> transform -> run_route -> run_slot -> run_block

A translator's route begins with its encoder's slots, which `encode` runs and `transform` skips.

Shapes: B batch, d model width, n tokens in this segment.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..search_spaces import Architecture, Block
from ..search_spaces.config import Span
from ..search_spaces.layers import build_norm
from ..search_spaces.positions import PLAIN, Arrangement, Positions, Source, absolute_sinusoids
from .config import ModelConfig
from .embedding import Embedding, EncoderEmbedding
from .heads import Head, Readout, build_head
from .route import Memory, Route, RouteRunner, Slot, run_route

N = TypeVar("N", bound="Network")
# A task's loss: from the network, its final hidden states (B, n, d) and the targets, to the losses.
Criterion = Callable[["Network", Tensor, Tensor], Tensor]
LossRunner = Criterion  # The same, from the last block's output, before the final norm.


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
        self.run_loss: LossRunner = Network.final_loss
        self.penalty: Tensor | None = None  # the last pass's auxiliary loss; see `take_penalty`
        self._initialise()

    def _build_embedding_and_head(self) -> None:
        """Build every part but the blocks. A pretrained model overrides this."""
        config = self.config
        embedding_class = EncoderEmbedding if config.encoder else Embedding
        self.embedding = embedding_class(config, self.vocabulary)
        self.positions = Positions(config)
        self.head = build_head(config, self.embedding)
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
        arrangement = arrangement.to(self.device)
        x = self._embed(tokens, memory, arrangement)
        x = self._through_blocks(x, memory, route, arrangement)
        if targets is None:
            return self.head(self._final(x), self.embedding)
        if criterion:
            return criterion(self, self._final(x), targets)
        return self.run_loss(self, x, targets)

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

    def final_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """As `token_loss`, from the last block's output."""
        return self.token_loss(self._final(x), targets)

    def hidden(
        self,
        tokens: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
        arrangement: Arrangement = PLAIN,
    ) -> Tensor:
        """Tokens (B, n) to the final hidden states (B, n, d)."""
        arrangement = arrangement.to(self.device)
        return self.transform(self._embed(tokens, memory, arrangement), memory, route, arrangement)

    def _embed(self, tokens: Tensor, memory: Memory | None, arrangement: Arrangement) -> Tensor:
        if self.config.encoder and memory and memory.span.memory:
            raise ValueError("An encoder reads each row by itself, so it takes no memory.")
        if self.config.encoder_decoder and not (memory and memory.source):
            raise ValueError("A translator needs its source: give Memory(source=encode(...)).")
        if arrangement is not PLAIN and not self.config.encoder:
            raise ValueError("Only an encoder takes an arrangement.")
        return self.embedding(tokens, arrangement)

    def transform(
        self,
        x: Tensor,
        memory: Memory | None = None,
        route: Route | None = None,
        arrangement: Arrangement = PLAIN,
    ) -> Tensor:
        """Embeddings (B, n, d) to the final hidden states."""
        return self._final(self._through_blocks(x, memory, route, arrangement))

    def _through_blocks(
        self, x: Tensor, memory: Memory | None, route: Route | None, arrangement: Arrangement
    ) -> Tensor:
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
        return x

    def _final(self, x: Tensor) -> Tensor:
        return dropout(self.final_norm(x), self.final_dropout, self.training)

    @property
    def final_dropout(self) -> float:
        """The rate after the final norm. BERT has no dropout there."""
        return self.config.dropout if self.training and not self.config.encoder else 0.0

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
    def routed_by(self, runner: RouteRunner, loss: LossRunner | None = None) -> Iterator[None]:
        """Run the blocks and the head's loss in another way: to compile, time or inspect them."""
        self.run_route, self.run_loss = runner, loss or Network.final_loss
        try:
            yield
        finally:
            self.run_route, self.run_loss = run_route, Network.final_loss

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


def _has_dense_attention(route: Route) -> bool:
    blocks = (block for slot in route for block in slot.blocks)
    return any(block.attends and not (block.recurrent or block.sparse) for block in blocks)
