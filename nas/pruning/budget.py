"""Which choices of whole sublayers the budget allows."""

from dataclasses import dataclass

import numpy as np

from ...search_spaces import Architecture, InputError
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import Config
from ..config.search import Budget
from ..costs.space import LayeredSpace, Space, SupernetPath
from ..costs.table import CostTable


def limit_within(
    table: CostTable, budget: float | str, least: Architecture, whole: Architecture
) -> int:
    """The budget in ticks, if it lies between the `least` that pruning leaves and the `whole`."""
    ticks = table.limit(Budget.parse(budget), whole)
    lowest, highest = table.ticks(least), table.ticks(whole)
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
    """A path fits if it costs `ticks` at most, and keeps an attention."""

    supernet: PretrainedSupernet
    table: CostTable
    ticks: int

    @classmethod
    def of(cls, supernet: PretrainedSupernet, table: CostTable, config: Config) -> "PruningBudget":
        whole, count = supernet.architecture, config.prune.drop_attention
        if count is not None:  # A table that prices only attention, at 1, counts those sublayers.
            counter = CostTable(metric="cache", tick=1, base=0, blocks={"s": 1, "f": 0})
            return cls(supernet, counter, whole.attention_count - count)
        assert config.search.budget is not None
        ticks = limit_within(table, config.search.budget, Architecture("s"), whole)
        return cls(supernet, table, ticks)

    def price(self, slot: int) -> int:
        return self.table.blocks[self.supernet.sublayers[slot].letter]

    def fits(self, path: SupernetPath) -> bool:
        return self._ticks(path) <= self.ticks

    def removable(self, path: SupernetPath) -> list[int]:
        """The slots that would save something, and are not the last attention."""
        filled = [slot for slot, choice in enumerate(path) if choice != self.supernet.empty]
        attention = [slot for slot in filled if self.supernet.blocks[slot].attends]
        return [slot for slot in filled if self.price(slot) and attention != [slot]]

    def space(self, anchor: int) -> Space:
        """The paths that keep the attention in slot `anchor`, and leave little of the budget."""
        menu = np.array(self.supernet.menu)
        slots = range(len(menu))
        menu[:, self.supernet.empty] = [slot != anchor and self.price(slot) > 0 for slot in slots]
        # With zero sublayers, the smallest saving may be that of a whole layer.
        space_class, step = (LayeredSpace, sum) if self.table.fillers else (Space, max)
        floor = self.ticks - step([self.table.blocks["s"], self.table.blocks["f"]]) + 1
        candidates = self.supernet.candidates
        return space_class(candidates, len(slots), self.table, self.ticks, False, menu, floor)

    def refill(self, path: SupernetPath) -> SupernetPath:
        """Put back each sublayer whose place a zero one of the same cost would take."""
        for slot, whole in enumerate(self.supernet.whole) if self.table.fillers else ():
            fuller = (*path[:slot], whole, *path[slot + 1 :])
            if self._ticks(fuller) <= self._ticks(path):
                path = fuller
        return path

    def _ticks(self, path: SupernetPath) -> int:
        return self.table.ticks(self.supernet.architecture_of(path))
