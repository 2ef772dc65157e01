"""A pretrained model as a `Supernet`. A slot's candidates are its sublayer, narrower ones, and `i`.

Shapes: B windows, n tokens, d model width.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...search_spaces import Architecture, Block
from ...search_spaces.architecture import BlockSpec
from ..network import Network, Route
from ..supernet import Supernet
from .blocks import FIRST_TOKENS, WindowedAttention
from .families import layer_windows
from .least_squares import Nested
from .modeling_pruned import Sublayer
from .nested import NarrowedBlock, SizeGates, run_gated
from .network import PretrainedNetwork
from .sizes import all_or_nothing, spec_with, window_spec

SupernetPath = tuple[int, ...]


class PretrainedSupernet(PretrainedNetwork, Supernet):
    """`sizes` lists the numbers of units that a sublayer may keep, from none to all.

    The candidates go from the widest to `i`. Narrowed ones run only once `terms` has been set.
    Each of `windows` adds a `w` for the attention slots.
    """

    terms: Callable[[int], Nested]  # reads a slot's

    def __init__(
        self,
        model: Any,
        sizes: Callable[[Sublayer], list[int]] = all_or_nothing,
        windows: Sequence[int] = (),
    ) -> None:
        super().__init__(model, slides=bool(windows))
        self.windows = tuple(dict.fromkeys(windows))
        self.sizes = list(map(sizes, self.sublayers))
        self.narrows = sizes is not all_or_nothing
        specs = [
            [spec_with(sublayer, units) for units in row]
            for sublayer, row in zip(self.sublayers, self.sizes, strict=True)
        ]
        for layer, window in enumerate(layer_windows(model.config) if windows else ()):
            specs[2 * layer][-1] = window_spec(window)
        widest_first = (spec for row in specs for spec in reversed(row[1:]))
        filled = dict.fromkeys([*widest_first, *map(window_spec, self.windows)])
        self.candidates = (*filled, BlockSpec("i"))
        self.empty = len(self.candidates) - 1
        # For each slot, the candidate of each of its `sizes`.
        self.choices = [list(map(self.candidates.index, row)) for row in specs]
        self.whole: SupernetPath = tuple(row[-1] for row in self.choices)
        self.grid = [self._candidates_of(slot) for slot in range(len(self.sublayers))]
        self.menu = [
            [k == self.empty or not block.skips for k, block in enumerate(row)] for row in self.grid
        ]
        self.sharing = "slot"
        self.logits = nn.Parameter(torch.zeros(len(self.grid), len(self.candidates)), False)

    def _candidates_of(self, slot: int) -> list[Block]:
        whole: Any = self.blocks[slot]
        row = [BlockSpec("i").build(self.config)] * len(self.candidates)
        for units, choice in zip(self.sizes[slot][1:-1], self.choices[slot][1:-1], strict=True):
            row[choice] = NarrowedBlock(whole, units, lambda: self.terms(slot))
        for window in self.windows if whole.letter == "s" else ():
            row[self.candidates.index(window_spec(window))] = self.windowed(slot, window)
        row[self.whole[slot]] = whole
        return row

    @property
    def full_layers(self) -> list[int]:
        """Those that have no window in the original."""
        return [k for k, window in enumerate(layer_windows(self.model.config)) if not window]

    def windowed(self, slot: int, window: int) -> WindowedAttention:
        """The slot's attention with a window. A full one keeps the row's first tokens too.

        That stands in for what healing brings about.
        """
        attentions: Any = self.blocks[::2]
        whole = attentions[self.layer_of(slot)]
        block = WindowedAttention.like(whole, window, 0 if whole.window else FIRST_TOKENS)
        # In Gemma 3, a layer with a window has another RoPE.
        block.arguments = next((each for each in attentions if each.window), whole).arguments
        return block

    def default_route(self) -> Route:
        return Network.default_route(self)

    @property
    def architecture(self) -> Architecture:
        return self.architecture_of(self.whole)

    def layer_of(self, slot: int) -> int:
        return slot // 2

    def architecture_of(self, path: SupernetPath) -> Architecture:
        return Architecture(self.candidates[choice] for choice in path)

    def without(self, path: SupernetPath, *slots: int) -> SupernetPath:
        return tuple(self.empty if slot in slots else choice for slot, choice in enumerate(path))

    def sliding_path(
        self, full: Collection[int], window: int, feed_forward: BlockSpec | None = None
    ) -> SupernetPath:
        """A window in all layers but those in `full`. By default the feed-forwards are whole."""
        mixers = (window_spec(None if k in full else window) for k in range(len(self.whole) // 2))
        specs = (spec for mixer in mixers for spec in (mixer, feed_forward or BlockSpec("f")))
        return tuple(map(self.candidates.index, specs))

    def size_indices(self, path: SupernetPath) -> list[int]:
        """For each slot, the index of its choice among its `sizes`."""
        return [row.index(choice) for row, choice in zip(self.choices, path, strict=True)]

    def units(self, path: SupernetPath) -> list[int]:
        return [row[k] for row, k in zip(self.sizes, self.size_indices(path), strict=True)]

    def each_hidden(
        self, tokens: Tensor, paths: Sequence[SupernetPath]
    ) -> Iterator[tuple[int, Tensor]]:
        """Each path's index and `hidden`, the whole one first. A shared prefix is computed once."""
        states = [self.embedding(tokens)]
        previous: SupernetPath = ()
        for index in sorted(range(len(paths)), key=lambda k: (paths[k] != self.whole, paths[k])):
            path = paths[index]
            shared = len(commonprefix([path, previous]))
            del states[shared + 1 :]
            for slot in range(shared, len(path)):
                states.append(self.grid[slot][path[slot]](states[-1], None))
            previous = path
            yield index, states[-1]

    def gated_hidden(self, tokens: Tensor, path: SupernetPath) -> tuple[Tensor, list[SizeGates]]:
        """What `hidden` returns for `path`, as a function of each slot's gates."""
        x, gates = self.embedding(tokens), []
        for slot, units in enumerate(self.units(path)):
            gates.append(SizeGates.at(units, self.sizes[slot], x))
            step = partial(self._run_gated, slot, path[slot])
            with self.autocast():
                x = checkpoint(step, x, *gates[-1], use_reentrant=True, preserve_rng_state=False)
        return x, gates

    def _run_gated(self, slot: int, choice: int, x: Tensor, *gates: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # The first of checkpointing's two passes needs no gates.
            return self.grid[slot][choice](x, None)
        whole: Any = self.blocks[slot]
        terms, is_empty = self.terms(slot), choice == self.empty
        return run_gated(whole, terms, self.sizes[slot], x, SizeGates(*gates), is_empty)
