"""The paths within a budget, for a runtime that pads strings into layers with zero sublayers."""

from functools import cached_property

import numpy as np

from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from .grid import ENDED, NO_SCORES
from .space import Space


class LayeredSpace(Space):
    """What a block adds depends on whether the last one was a mixer, and whether any attended.

    A node holds that state where a plain space has the price of the scores, which no block reads
    here. Its sums are those of the padded string, so a feed-forward behind a mixer adds only what
    it costs more than the zero one that it replaces.

    A packed space leaves out the strings with a zero sublayer that a candidate could replace at
    the same cost.
    """

    def follow(self, nodes: np.ndarray, may_end: bool) -> tuple[np.ndarray, np.ndarray]:
        steps, useful = self._steps
        skips, states = self._flags[0], nodes[:, 1] - NO_SCORES
        targets = steps[states] + (nodes * [1, 0, 1])[:, None]
        allowed = ~skips & (nodes[:, 1:2] != ENDED) & (targets[..., 2] <= (self.cache_limit or 0))
        if self.limit is not None:
            allowed &= targets[..., 0] <= self.limit - self.table.base
        if not self.packed:
            return targets, allowed | skips
        allowed &= useful[states]
        targets[:, skips] = 0, ENDED, 0
        return targets, allowed | (skips & may_end & ~allowed.any(1, keepdims=True))

    def _connect(self) -> list[np.ndarray]:
        if not (edges := super()._connect()):
            raise InputError(
                f"These blocks make too many different sums for {self.table.runtime}. Leave "
                "search.cache_budget out, or lower search.slots."
            )
        return edges

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        """(states, candidates, 3): the added ticks, the next state and the added cache.

        Also (states, candidates): whether a packed path may take that step.
        """
        strings: list[list[BlockSpec]] = [[]]  # for each state, one that is in it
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
