"""Runs a route: a list of slots, each with one block or a weighted mixture of blocks.

A decoder reads a long text in segments, and `Memory` carries the context from one to the next.

Shapes: B batch, d model width, n tokens in this segment, m tokens in the memory.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..search_spaces import Block, Context, Span
from ..search_spaces.blocks.base import PENALTY, Carried, State
from ..search_spaces.positions import Placement, Source
from ..search_spaces.structure import Structure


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
BlockRunner = Callable[[Block, Tensor, Context], Passed]
SlotRunner = Callable[[Slot, Tensor, Context], Passed]
RouteRunner = Callable[[Route, Tensor, Placement, Memory, bool], Tensor]


def scores_wanted(route: Route) -> list[bool]:
    """For each slot, whether its attention scores can reach a residual-attention block."""
    wanted = []
    later = False
    for slot in reversed(route):
        wanted.append(later)
        later = any(b.reads_scores or (later and not b.writes_scores) for b in slot.blocks)
    return wanted[::-1]


def run_block(block: Block, x: Tensor, context: Context) -> Passed:
    """Run one block on `x` (B, n, d), with a `context` that is its own."""
    x = block(x, context)
    carried = context.carried if context.scores_wanted else None
    return Passed(x, carried, context.parcels, [context.state])


def run_slot(slot: Slot, x: Tensor, context: Context, run: BlockRunner = run_block) -> Passed:
    """Run one slot on `x` (B, n, d). It leaves `context` as it is, but for a KV cache."""
    if slot.weights is None:
        return run(slot.blocks[0], x, context.for_block(0))
    return _mix(slot.blocks, slot.weights, x, context, run)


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


def route_runner(run: BlockRunner, checkpointing: bool = False) -> RouteRunner:
    """With `checkpointing` it keeps only each slot's input, and the backward pass runs it again."""
    slot: SlotRunner = partial(run_slot, run=run)
    if checkpointing:
        slot = partial(checkpoint, slot, use_reentrant=False)
    return partial(run_route, run=slot)


def _mix(
    blocks: Sequence[Block], weights: Tensor, x: Tensor, context: Context, run: BlockRunner
) -> Passed:
    """A soft slot: the weighted sum of the blocks' outputs, and of their scores and parcels."""
    output = torch.zeros_like(x)
    carried: Carried | None = None
    parcels: dict[str, Tensor] = {}
    states: list[State | None] = []
    shared: dict[Hashable, Any] = {}
    for index, (block, weight) in enumerate(zip(blocks, weights, strict=True)):
        result = run(block, x, context.for_block(index, shared))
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
