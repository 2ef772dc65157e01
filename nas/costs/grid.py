"""The paths within a budget where their sums are too many to list: approximate dynamic programming.

A path always carries its exact sums, and the exact rules say which block may come next, so no
error adds up over the slots. Only the value function of what is left of the budgets is an
estimate: it is computed at the points of a grid, and interpolated between them.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .space import Space

SupernetPath = tuple[int, ...]  # for each slot, the index of a candidate
# Each is (states, candidates): the next state, and whether that move is allowed or its value.
Moves = tuple[np.ndarray, np.ndarray]

# A state is the ticks spent, the handover price of the scores or one of these, and the cache kept.
NO_SCORES, ENDED = -1, -2
START = np.array([[0, NO_SCORES, 0]])

_WORK = 1 << 22  # slots times candidates times points: what one pass may take
_FEWEST_POINTS, _MOST_POINTS = 256, 4096
_MOST_ENDINGS = 256
_BEAM = 64
_WALKS = 512  # sampled paths, from which the marginals are estimated
_SUMS = [0, 2]  # the columns of a state that the budgets limit
_NEVER = -1e12  # for a logit of minus infinity, which cannot be interpolated


class Grid:
    """Its axes are the ticks and the cache left over, if the cheapest blocks fill the rest."""

    def __init__(self, space: "Space") -> None:
        self.space, self.slots = space, space.slots
        ticks = 0 if space.limit is None else space.limit - space.table.base
        self.room = np.array([ticks, space.cache_limit or 0])
        self.least = space.prices.min(0)
        self.endings = _cheapest_endings(space)
        most_expensive = np.where(space.menu, space.prices[:, 0], 0).max(1)
        self.most_ticks = np.append(most_expensive[::-1].cumsum()[::-1], 0)  # from each slot on

        # The handovers are small, so all scores share one plane of the grid, at their mean price.
        kinds = [spec.kind for spec in space.candidates]
        handovers = space.handovers[[kind.writes_scores for kind in kinds]]
        self.planes = [NO_SCORES]
        if len(handovers) and any(kind.reads_scores for kind in kinds):
            self.planes.append(int(handovers.mean()))
        self.axes = self._axes()
        self.nodes = np.array(list(product(self.planes, *self.axes)))
        self.allowed = [self._moves(slot, self._states(slot))[1] for slot in range(self.slots)]
        self.targets = self._locate(1, space.follow(self._states(0), True)[0])

    @property
    def is_empty(self) -> bool:
        return not self._within(0, START)[1].any()

    @property
    def steps(self) -> list[int]:
        """The widest gap between two points, on each axis."""
        return [int(np.diff(axis).max(initial=1)) for axis in self.axes]

    def log_size(self) -> float:
        ahead = self._ahead(self.space.uniform, _log_sum)
        return float(_interpolate(ahead[0], self._locate(0, START))[0])

    def sampler(self, logits: np.ndarray) -> Callable[[np.random.Generator], SupernetPath]:
        logits = np.maximum(logits, _NEVER)
        ahead = self._ahead(logits, _log_sum)
        return lambda random: tuple(self._walk(logits, ahead, random, 1)[0][0].tolist())

    def marginals(self, logits: np.ndarray) -> np.ndarray:
        """The sampler's marginals, by Monte Carlo with a fixed seed."""
        logits = np.maximum(logits, _NEVER)
        ahead = self._ahead(logits, _log_sum)
        return self._walk(logits, ahead, np.random.default_rng(0), _WALKS)[1]

    def best(self, logits: np.ndarray, count: int) -> list[SupernetPath]:
        """A beam search, wider than `count` because it only estimates each best ending."""
        logits = np.maximum(logits, _NEVER)
        ahead = self._ahead(logits, lambda values: values.max(1))
        return beam_search(logits, START, partial(self._expand, ahead), count + _BEAM)[:count]

    def _walk(
        self, logits: np.ndarray, ahead: list[np.ndarray], random: np.random.Generator, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """`count` paths by the Gumbel-max trick, and each slot's mean probabilities on the way."""
        states = START.repeat(count, 0)
        paths, shares = [], []
        for slot, row in enumerate(logits):
            targets, values = self._expand(ahead, slot, states)
            values += row
            shares.append(np.exp(values - _log_sum(values)[:, None]).mean(0))
            paths.append((values + random.gumbel(size=values.shape)).argmax(1))
            states = targets[np.arange(count), paths[-1]]
        return np.column_stack(paths), np.array(shares)

    def _expand(self, ahead: list[np.ndarray], slot: int, states: np.ndarray) -> Moves:
        """The state that each candidate leads to, and the value of the remaining slots there."""
        targets, allowed = self._moves(slot, states)
        values = _interpolate(ahead[slot + 1], self._locate(slot + 1, targets))
        return targets, np.where(allowed, values, -np.inf)

    def _ahead(
        self, logits: np.ndarray, combine: Callable[[np.ndarray], np.ndarray]
    ) -> list[np.ndarray]:
        """For each layer's points, the combined logit sums of all ways to the end."""
        layers = [np.zeros(len(self.nodes) + 1)]
        for allowed, row in zip(self.allowed[::-1], logits[::-1], strict=True):
            values = row + _interpolate(layers[-1], self.targets)
            layers.append(combine(np.where(allowed, values, -np.inf)))
        return layers[::-1]

    def _within(self, slot: int, states: np.ndarray) -> Moves:
        """The moves that the rules allow, and behind which some ending is known to fit."""
        targets, allowed = self.space.follow(states, may_end=slot > 0)
        ticks, cache = self.endings[slot + 1].T
        last = np.searchsorted(ticks, self.room[0] - targets[..., 0], "right") - 1
        fits = (last >= 0) & (cache[last] <= self.room[1] - targets[..., 2])
        return targets, allowed & fits & self.space.menu[slot]

    def _moves(self, slot: int, states: np.ndarray) -> Moves:
        """The allowed moves. Each state gets one at least, so that every point has a value."""
        space = self.space
        targets, allowed = self._within(slot, states)
        # No path is ever where nothing fits, but a point of the grid may be.
        shares = (space.prices / np.maximum(self.room, 1)).sum(1)
        allowed[~allowed.any(1), np.where(space.menu[slot], shares, np.inf).argmin()] = True
        if space.floor:  # Stay able to reach it, or else come as near as can be.
            reach = np.where(allowed, targets[..., 0] + self.most_ticks[slot + 1], -np.inf)
            allowed &= reach >= np.minimum(space.floor - space.table.base, reach.max(1))[:, None]
        return targets, allowed

    def _axes(self) -> list[np.ndarray]:
        """The grid's coordinates. They are denser towards 0, where one block decides what fits."""
        most = self.space.prices.max(0) + np.array([self.space.handovers.max(), 0])
        extents = np.minimum(self.room, self.slots * most) - self.slots * self.least
        if self.space.floor:
            extents[0] = self.room[0] - self.slots * self.least[0]
        points = min(max(_WORK // self.space.menu.size, _FEWEST_POINTS), _MOST_POINTS)
        count = round(points ** (1 / max(1, (extents > 0).sum())))
        spacing = np.linspace(0, 1, count) ** 2
        return [np.unique((spacing * max(0, extent)).round().astype(int)) for extent in extents]

    def _states(self, slot: int) -> np.ndarray:
        """The state at each point of the grid before `slot`, and last that of an ended path."""
        spent, kept = (self._spare(slot) - self.nodes[:, 1:]).T
        return np.vstack([np.column_stack([spent, self.nodes[:, 0], kept]), [0, ENDED, 0]])

    def _spare(self, slot: int) -> np.ndarray:
        return self.room - (self.slots - slot) * self.least

    def _locate(self, slot: int, states: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The points round each state, and their weights in a bilinear interpolation."""
        pending = states[..., 1]
        left = self._spare(slot) - states[..., _SUMS]
        corners = [(np.where(pending >= 0, len(self.planes) - 1, 0), np.ones(pending.shape))]
        for k, axis in enumerate(self.axes):
            if len(axis) > 1:
                place = np.interp(left[..., k], axis, np.arange(len(axis)))
                low = np.minimum(place.astype(int), len(axis) - 2)
                sides = (low, low + 1 - place), (low + 1, place - low)
                corners = [
                    (index * len(axis) + side, weight * share)
                    for (index, weight), (side, share) in product(corners, sides)
                ]
        return [(np.where(pending == ENDED, len(self.nodes), at), w) for at, w in corners]


def beam_search(
    logits: np.ndarray, start: np.ndarray, expand: Callable[[int, np.ndarray], Moves], width: int
) -> list[SupernetPath]:
    """The `width` best paths, best first. `expand(slot, states)` gives the moves, with values."""
    states, sums, paths = start, np.zeros(1), np.zeros((1, 0), int)
    for slot, row in enumerate(logits):
        targets, values = expand(slot, states)
        longer = sums[:, None] + row
        totals = (longer + values).ravel()
        order = np.argsort(-totals, kind="stable")[:width]
        rows, choices = np.divmod(order[np.isfinite(totals[order])], len(row))
        states, sums = targets[rows, choices], longer[rows, choices]
        paths = np.column_stack([paths[rows], choices])
    return [tuple(path) for path in paths.tolist()]


def _cheapest_endings(space: "Space") -> list[np.ndarray]:
    """From each slot on, the ticks and cache of ways to the end: a Pareto front, by rising ticks.

    It is thinned, but each is one candidate and an ending of the next slot, so no path gets stuck.
    """
    reads = np.array([spec.kind.reads_scores for spec in space.candidates])
    prices = space.prices + np.outer(reads, [space.handovers.max(), 0])
    usable = space.menu & ~reads if space.needs_scores else space.menu
    fronts = [np.zeros((1, 2), int)]
    for row in usable[::-1]:
        sums = (fronts[-1][:, None] + prices[row]).reshape(-1, 2)
        sums = sums[np.lexsort(sums.T[::-1])]
        front = sums[np.append(True, sums[1:, 1] < np.minimum.accumulate(sums[:-1, 1]))]
        chosen = np.linspace(0, len(front) - 1, min(len(front), _MOST_ENDINGS))
        fronts.append(front[chosen.round().astype(int)])
    return fronts[::-1]


def _interpolate(values: np.ndarray, corners: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    return reduce(np.add, (values[index] * weight for index, weight in corners))


def _log_sum(values: np.ndarray) -> np.ndarray:
    top = values.max(1)
    return top + np.log(np.exp(values - top[:, None]).sum(1))
