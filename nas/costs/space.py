"""The paths within a budget, as a layered graph.

A node is all that the slots still to come need to know of those before: what they cost, and
the KV cache that they keep. Dynamic programming over the graph then gives exact samples, marginals
and best paths without listing any. Where the nodes are too many, a `Grid` gives estimates of them.

In a packed space each architecture has one path: identities stand only at the end, and a block
that reads attention scores never stands where there are none, since it would equal plain attention.
Such a path ends only when no further block fits. Otherwise any block may stand in any slot.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec, spell_blocks
from .grid import ENDED, NO_SCORES, START, Grid, Moves, SupernetPath, beam_search
from .table import CostTable

_MOST_NODES = 30_000  # in one layer
# Bits of a translator's state: this stack has an empty slot; the encoder has one; there is an `x`.
_STACK_ENDED, _ENCODER_ENDED, _CROSSES = 1, 2, 4


class OverBudgetError(InputError):
    def __init__(self, least: int | None) -> None:
        super().__init__("No architecture fits the budget.")
        self.least = least  # ticks; None if the limit on the cache may be the cause


class Space:
    """A path's probability is proportional to exp(the sum of its logits).

    `menu` (slots, candidates) says what each slot may hold, and `floor` the fewest ticks to spend.
    `limit` is in the table's ticks, and `cache_limit` in bytes.
    """

    def __init__(
        self,
        candidates: Sequence[BlockSpec],
        slots: int,
        table: CostTable,
        limit: int | None,
        packed: bool = True,
        menu: np.ndarray | None = None,
        floor: int = 0,
        cache_limit: int | None = None,
    ) -> None:
        self.candidates, self.slots, self.packed = tuple(candidates), slots, packed
        self.table, self.limit, self.cache_limit = table, limit, cache_limit
        self.menu = np.ones((slots, len(candidates)), bool) if menu is None else menu
        self.floor = floor
        self._room = math.inf if limit is None else limit - table.base  # ticks for the blocks
        self._skips = [k for k, spec in enumerate(candidates) if spec.kind.skips]
        if limit is not None and limit < (least := self._least_ticks()):
            raise OverBudgetError(least)
        kinds = [spec.kind for spec in candidates]
        self._flags = np.array([[k.skips, k.reads_scores, k.writes_scores] for k in kinds]).T
        # Whether a block that reads scores must stand behind one that writes them.
        self.needs_scores = packed and any(k.writes_scores and not k.reads_scores for k in kinds)
        # What no budget limits counts as free, so that it makes no nodes.
        ticks, cache = self._priced(table.blocks, limit), self._priced(table.cache, cache_limit)
        self.prices = np.column_stack([ticks, cache])
        self.handovers = self._priced(table.handover, limit)
        self.edges = self._connect()
        self.grid = None if self.edges else self._make_grid()
        self.grain, self.cache_grain = self.grid.steps if self.grid else (1, 1)
        self.size = math.exp(min(700, self._log_size()))
        if not self.size and cache_limit is not None:
            raise OverBudgetError(None)
        if not self.size:  # The handovers or the menu rule out what seemed the least possible.
            raise OverBudgetError(self._least_ticks() + slots)

    @property
    def uniform(self) -> np.ndarray:
        """Logits under which all paths are equally likely."""
        return np.zeros((self.slots, len(self.candidates)))

    @property
    def even_blocks(self) -> np.ndarray:
        """Logits that draw the next block's family evenly, and then a member of that family.

        `uniform` favours many small blocks instead, since those have the most orders.
        """
        families = [spec.kind.family or spec.letter for spec in self.candidates]
        count = len({name for k, name in enumerate(families) if k not in self._skips})
        row = -np.log([max(1, count) * families.count(name) for name in families])
        row[self._skips] = 0
        return self.uniform + row

    def architecture(self, path: Iterable[int]) -> Architecture:
        return Architecture(self.candidates[choice] for choice in path)

    def spell(self, path: Iterable[int]) -> str:
        """The path as a string with its identities left in, so that each block's slot shows."""
        return spell_blocks(self.candidates[choice] for choice in path)

    def allows(self, architecture: Architecture) -> bool:
        """Whether the slots and the budget can hold `architecture`, even with room to spare."""
        return (
            set(architecture) <= set(self.candidates)
            and bool(self.path(architecture))
            and self.table.within(architecture, self.limit, self.cache_limit)
        )

    def path(self, architecture: Architecture) -> SupernetPath:
        """Each block in the first slot that may hold it. Empty if the slots cannot hold them."""
        left = [self.candidates.index(spec) for spec in architecture][::-1]
        path = []
        for allowed in self.menu:
            path += [left.pop()] if left and allowed[left[-1]] else self._skips[:1]
        return tuple(path) if not left and len(path) == self.slots else ()

    def sampler(self, logits: np.ndarray) -> Callable[[np.random.Generator], SupernetPath]:
        """A function that draws one path, slot by slot, with the Gumbel-max trick."""
        if self.grid:
            return self.grid.sampler(logits)
        ahead = self._ahead(logits, np.logaddexp.reduce)
        logits = logits.copy()

        def draw(random: np.random.Generator) -> SupernetPath:
            node, path = 0, []
            for slot, noisy in enumerate(logits + random.gumbel(size=logits.shape)):
                targets = self.edges[slot][node]
                path.append(int((noisy + ahead[slot + 1][targets]).argmax()))
                node = targets[path[-1]]
            return tuple(path)

        return draw

    def draw_distinct(
        self, count: int, random: np.random.Generator, logits: np.ndarray | None = None
    ) -> list[SupernetPath]:
        """`count` different paths, or fewer if the distribution hardly gives that many."""
        draw = self.sampler(self.uniform if logits is None else logits)
        paths: dict[SupernetPath, None] = {}
        for _ in range(50 * count):
            if len(paths) < count:
                paths[draw(random)] = None
        return list(paths)

    def marginals(self, logits: np.ndarray) -> np.ndarray:
        """(slots, candidates): the probability of each block in each slot."""
        if self.grid:
            return self.grid.marginals(logits)
        ahead = self._ahead(logits, np.logaddexp.reduce)
        mass: np.ndarray = np.ones(1)  # the probability of reaching each node of a layer
        rows = []
        for slot, edges in enumerate(self.edges):
            here = np.nan_to_num(ahead[slot][:-1, None], neginf=0.0)
            flow = mass[:, None] * np.exp(logits[slot] + ahead[slot + 1][edges] - here)
            rows.append(flow.sum(0))
            mass = np.bincount(edges[edges >= 0], flow[edges >= 0], len(ahead[slot + 1]) - 1)
        return np.array(rows)

    def best(self, logits: np.ndarray, count: int = 1) -> list[SupernetPath]:
        """The most probable paths, best first. The beam is exact: it knows each best ending."""
        if self.grid:
            return self.grid.best(logits, count)
        ahead = self._ahead(logits, np.max)

        def expand(slot: int, nodes: np.ndarray) -> Moves:
            targets = self.edges[slot][nodes]
            return targets, ahead[slot + 1][targets]

        return beam_search(logits, np.zeros(1, int), expand, count)

    def argmax(self, probabilities: np.ndarray) -> SupernetPath:
        """The path whose blocks' `probabilities` (slots, candidates) have the highest sum.

        The most probable path is another: under `even_blocks` it has a few large blocks.
        Attention that is likely somewhere may lead in no slot. It then gets its likeliest one.
        """
        [path] = self.best(probabilities)
        attends = [spec.kind.attends and not spec.kind.recurrent for spec in self.candidates]
        attention = probabilities * attends
        if self.architecture(path).attention_count or attention.sum() < 0.5:
            return path
        likeliest = attention.argmax() == np.arange(attention.size).reshape(attention.shape)
        return self.best(probabilities + self.slots * likeliest)[0]

    def _least_ticks(self) -> int:
        """The cost of one cheapest block, or of one in every slot if none can be left empty."""
        blocks = [spec for spec in self.candidates if not spec.kind.skips]
        plain = [spec for spec in blocks if not spec.kind.reads_scores]
        if self.packed and any(spec.kind.writes_scores for spec in plain):
            blocks = plain
        count = 1 if self._skips else self.slots
        return min(self.table.ticks(Architecture([spec] * count)) for spec in blocks)

    def _ahead(self, logits: np.ndarray, combine: Callable[..., np.ndarray]) -> list[np.ndarray]:
        """For each layer's nodes, the combined logit sums of all ways to the end.

        Each array ends with minus infinity, which is what the missing edges' -1 picks.
        """
        layers = [np.append(np.zeros(self.edges[-1].max(initial=-1) + 1), -np.inf)]
        for edges, row in zip(self.edges[::-1], logits[::-1], strict=True):
            layers.append(np.append(combine(row + layers[-1][edges], axis=1), -np.inf))
        return layers[::-1]

    def _make_grid(self) -> Grid:
        """For a space whose nodes are too many to list."""
        return Grid(self)

    def _log_size(self) -> float:
        if self.grid:
            return -math.inf if self.grid.is_empty else self.grid.log_size()
        return self._ahead(self.uniform, np.logaddexp.reduce)[0][0]

    def _priced(self, by_name: dict[str, int], limit: int | None) -> np.ndarray:
        prices = [0 if limit is None else by_name.get(str(spec), 0) for spec in self.candidates]
        return np.array(prices)

    def _connect(self) -> list[np.ndarray]:
        """For each slot, (nodes, candidates): the next layer's node, or -1. Empty if too many."""
        nodes, layers = START, []
        for slot in range(self.slots):
            targets, allowed = self.moves(slot, nodes)
            nodes, index = np.unique(targets[allowed], axis=0, return_inverse=True)
            if len(nodes) > _MOST_NODES:
                return []
            layers.append(np.full(allowed.shape, -1, np.int32))
            layers[-1][allowed] = index.ravel()
        return layers

    def moves(self, slot: int, nodes: np.ndarray) -> Moves:
        """The moves of `follow` that the slot's menu and the floor also allow."""
        targets, allowed = self.follow(nodes, may_end=slot > 0)
        allowed &= self.menu[slot]
        if self.floor and slot == self.slots - 1:
            allowed &= targets[..., 0] >= self.floor - self.table.base
        return targets, allowed

    def follow(self, nodes: np.ndarray, may_end: bool) -> Moves:
        """Where each candidate leads (nodes, candidates, 3), and whether it may come next.

        A node is the ticks spent, the handover price of the scores, and the cache kept.
        """
        skips = self._flags[0]
        targets, is_canonical = self._advance(nodes)
        allowed = ~skips & (nodes[:, 1:2] != ENDED) & (targets[..., 2] <= (self.cache_limit or 0))
        allowed &= targets[..., 0] <= self._room
        if not self.packed:
            return targets, allowed | skips
        allowed &= is_canonical
        targets[:, skips] = 0, ENDED, 0
        return targets, allowed | (skips & may_end & ~allowed.any(1, keepdims=True))

    def _advance(self, nodes: np.ndarray) -> Moves:
        """Where each candidate leads, budgets aside, and whether a packed path may take it."""
        _, reads, writes = self._flags
        spent, pending, kept = nodes.T[..., None]
        spent = spent + self.prices[:, 0] + np.where(reads, pending.clip(min=0), 0)
        kept = kept + self.prices[:, 1]
        targets = np.stack([spent, np.where(writes, self.handovers, pending), kept], -1)
        lacks_scores = self.needs_scores & reads & (pending == NO_SCORES)
        return targets, ~lacks_scores


class LayeredSpace(Space):
    """The space for a runtime that pads strings into whole layers with zero sublayers.

    What a block adds depends on whether the last one was a mixer, and whether any attended. A node
    holds that state in place of the price of the scores, which no block reads here. Its sums are
    those of the padded string, so a feed-forward behind a mixer adds only what it costs more than
    the zero one that it replaces.

    A packed space leaves out the strings with a zero sublayer that a candidate could replace at
    the same cost.
    """

    def _advance(self, nodes: np.ndarray) -> Moves:
        steps, useful = self._steps
        states = nodes[:, 1] - NO_SCORES
        return steps[states] + (nodes * [1, 0, 1])[:, None], useful[states]

    def _make_grid(self) -> Grid:
        raise InputError(
            f"These blocks make too many different sums for {self.table.runtime}. Leave "
            "search.cache_budget out, or lower search.slots."
        )

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        """(states, candidates, 3): the added ticks, the next state and the added cache.

        Also (states, candidates): whether a packed path may take that step.
        """
        strings: list[list[BlockSpec]] = [[]]  # for each state, an example string
        states = [(False, False, False)]
        steps, useful = [], []
        for string in strings:  # It grows as new states are found.
            for spec in self.candidates:
                longer = list(Architecture([*string, spec]))
                attention = Architecture(longer).attention_count
                state = bool(longer), bool(longer) and longer[-1].kind.attends, bool(attention)
                if state not in states:
                    states.append(state)
                    strings.append(longer)
                ticks, cache = self._sums(longer) - self._sums(string)
                steps.append([ticks, states.index(state) + NO_SCORES, cache])
                useful.append(self._is_useful(string, spec))
        shape = len(strings), len(self.candidates)
        return np.reshape(steps, (*shape, 3)), np.reshape(useful, shape)

    def _sums(self, blocks: list[BlockSpec]) -> np.ndarray:
        limited = (self.table, self.limit), (self.table.of_cache, self.cache_limit)
        string = Architecture(blocks)
        return np.array(
            [t.ticks(string) - t.base if blocks and most is not None else 0 for t, most in limited]
        )

    def _is_useful(self, string: list[BlockSpec], spec: BlockSpec) -> bool:
        """Whether `spec` can follow without a zero sublayer between that a candidate could be."""
        assert self.table.fillers is not None
        if string and string[-1].kind.attends:
            between = self.table.fillers.feed_forward if spec.kind.attends else None
        else:
            first = None if string else self.table.fillers.attention
            between = None if spec.kind.attends else self.table.fillers.mixer or first
        return between not in {str(spec) for spec in self.candidates}


class TwoStackSpace(Space):
    """A translator's space: the encoder's slots and then the decoder's, within one budget.

    Every path has cross-attention. A node holds its state in place of the price of the scores. In a
    packed space each stack's identities stand at its end, and only if no candidate would still fit.
    """

    def moves(self, slot: int, nodes: np.ndarray) -> Moves:
        skips, crosses = self._flags[0], np.array([spec.kind.crosses for spec in self.candidates])
        state = nodes[:, 1:2] - NO_SCORES
        if slot == self._encoder_slots:
            state = np.where(state & _STACK_ENDED, _ENCODER_ENDED, 0)
        spent = nodes[:, :1] + self.prices[:, 0]
        allowed = self.menu[slot] & (spent <= self._room) & (skips | (state & _STACK_ENDED == 0))
        state = state | _CROSSES * crosses | _STACK_ENDED * (skips & self.packed)
        if slot == self.slots - 1:
            allowed &= state & _CROSSES > 0
            for bit, menu in (_ENCODER_ENDED, self.menu[0]), (_STACK_ENDED, self.menu[-1]):
                cheapest = self.prices[menu & ~skips, 0].min()
                allowed &= (state & bit == 0) | (spent + cheapest > self._room)
        return np.stack([spent, state + NO_SCORES, np.zeros_like(spent)], -1), allowed

    @cached_property
    def _encoder_slots(self) -> int:
        return int(self.menu[:, [spec.encodes for spec in self.candidates]].any(1).sum())

    def _least_ticks(self) -> int:
        crossing = (spec for spec in self.candidates if spec.kind.crosses)
        return min(self.table.ticks(Architecture([spec])) for spec in crossing)

    def _make_grid(self) -> Grid:
        raise InputError(
            "These blocks make too many different sums. Give fewer in search.blocks, or lower "
            "search.slots."
        )
