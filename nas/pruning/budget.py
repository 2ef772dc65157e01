"""Which choices of whole sublayers the budget allows."""

from dataclasses import dataclass

import numpy as np

from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import parse_blocks
from ...supernet.pretrained.saving import letters
from ...supernet.pretrained.supernet import Kept
from ..config.schema import Config
from ..config.search import Budget
from ..costs.layered import LayeredSpace
from ..costs.space import Space, SupernetPath
from ..costs.table import CostTable

CANDIDATES = parse_blocks("sfi")
EMPTY = 2  # the index of the identity


def limit_within(
    table: CostTable, budget: float | str, least: Architecture, whole: Architecture
) -> int:
    """The budget in ticks, if it lies between the `least` that pruning leaves and the `whole`."""
    ticks, lowest, highest = (
        table.limit(Budget.parse(budget), whole),
        *map(table.ticks, (least, whole)),
    )
    if ticks < lowest:
        raise InputError(
            f"No pruned model fits the budget {budget}. The least possible one is "
            f"{np.ceil(1000 * lowest / highest) / 1000}, or {table.describe(lowest)}; embedding "
            f"and head alone take {table.base / highest:.3f} of the model."
        )
    if ticks >= highest:
        raise InputError(
            f"The whole model, at {table.describe(highest)}, fits the budget {budget}, so nothing "
            "need go. Give a lower one, such as 0.8."
        )
    return ticks


@dataclass(frozen=True)
class PruningBudget:
    """A choice fits if it costs `ticks` at most, and keeps an attention."""

    table: CostTable
    ticks: int
    slots: int

    @classmethod
    def of(cls, table: CostTable, config: Config) -> "PruningBudget":
        slots = config.search.slots
        count = config.prune.drop_attention
        if count is not None:  # A table that prices only attention, at 1, counts those sublayers.
            counter = CostTable(metric="cache", tick=1, base=0, blocks={"s": 1, "f": 0})
            return cls(counter, slots // 2 - count, slots)
        assert config.search.budget is not None
        ticks = limit_within(table, config.search.budget, Architecture("s"), config.search.baseline)
        return cls(table, ticks, slots)

    def price(self, slot: int) -> int:
        return self.table.blocks["sf"[slot % 2]]

    def fits(self, kept: Kept) -> bool:
        return self._ticks(kept) <= self.ticks

    def removable(self, kept: Kept) -> list[int]:
        """The slots that would save something, and are not the last attention."""
        last = sum(kept[::2]) == 1
        return [
            k for k, stays in enumerate(kept) if stays and self.price(k) and (k % 2 or not last)
        ]

    def space(self, anchor: int) -> Space:
        """The choices that keep the attention in slot `anchor`, and leave little of the budget."""
        menu = np.zeros((self.slots, len(CANDIDATES)), bool)
        for slot, row in enumerate(menu):
            row[slot % 2] = True
            row[EMPTY] = slot != anchor and self.price(slot) > 0
        # With zero sublayers, the smallest saving may be that of a whole layer.
        kind, step = (LayeredSpace, sum) if self.table.fillers else (Space, max)
        floor = self.ticks - step([self.price(0), self.price(1)]) + 1
        return kind(CANDIDATES, self.slots, self.table, self.ticks, False, menu, floor)

    def refill(self, kept: Kept) -> Kept:
        """Put back each sublayer whose place a zero one of the same cost would take."""
        for slot in range(self.slots) if self.table.fillers else ():
            fuller = (*kept[:slot], True, *kept[slot + 1 :])
            if self._ticks(fuller) <= self._ticks(kept):
                kept = fuller
        return kept

    def _ticks(self, kept: Kept) -> int:
        return self.table.ticks(Architecture(letters(kept)))


def as_kept(path: SupernetPath) -> Kept:
    return tuple(choice != EMPTY for choice in path)


def as_path(kept: Kept) -> SupernetPath:
    return tuple(slot % 2 if stays else EMPTY for slot, stays in enumerate(kept))


def without(kept: Kept, *slots: int) -> Kept:
    return tuple(stays and slot not in slots for slot, stays in enumerate(kept))
