"""The paths within a budget, for a translator: slots for the encoder, and then for the decoder."""

from functools import cached_property

import numpy as np

from ...search_spaces import Architecture, InputError
from .grid import NO_SCORES
from .space import Space

# Bits of a node's state: this stack has had an empty slot; the encoder had one; there is an `x`.
_ENDED, _ENCODER_ENDED, _CROSSES = 1, 2, 4


class TwoStackSpace(Space):
    """Every path has cross-attention, and one budget covers both stacks.

    A node holds its state where a plain space has the price of the scores. In a packed space each
    stack's identities stand at its end, and only if none of its candidates would still fit.
    """

    def moves(self, slot: int, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        skips, crosses = self._flags[0], np.array([spec.kind.crosses for spec in self.candidates])
        state = nodes[:, 1:2] - NO_SCORES
        if slot == self._encoder_slots:
            state = np.where(state & _ENDED, _ENCODER_ENDED, 0)
        spent = nodes[:, :1] + self.prices[:, 0]
        allowed = self.menu[slot] & (spent <= self._room) & (skips | (state & _ENDED == 0))
        state = state | _CROSSES * crosses | _ENDED * (skips & self.packed)
        if slot == self.slots - 1:
            allowed &= state & _CROSSES > 0
            for bit, menu in (_ENCODER_ENDED, self.menu[0]), (_ENDED, self.menu[-1]):
                cheapest = self.prices[menu & ~skips, 0].min()
                allowed &= (state & bit == 0) | (spent + cheapest > self._room)
        return np.stack([spent, state + NO_SCORES, np.zeros_like(spent)], -1), allowed

    @property
    def _room(self) -> float:
        return np.inf if self.limit is None else self.limit - self.table.base

    @cached_property
    def _encoder_slots(self) -> int:
        return int(self.menu[:, [spec.encodes for spec in self.candidates]].any(1).sum())

    def _least_ticks(self) -> int:
        crossing = (spec for spec in self.candidates if spec.kind.crosses)
        return min(self.table.ticks(Architecture([spec])) for spec in crossing)

    def _connect(self) -> list[np.ndarray]:
        if not (edges := super()._connect()):
            raise InputError(
                "These blocks make too many different sums. Give fewer in search.blocks, or lower "
                "search.slots."
            )
        return edges
