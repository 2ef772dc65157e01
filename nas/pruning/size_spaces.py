"""The sizes that the budgets allow, and the choice among them that does the least damage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ...search_spaces import Architecture, InputError
from ...supernet.pretrained.modeling_pruned import Sublayer
from ...supernet.pretrained.older_keys import Pattern
from ...supernet.pretrained.sizes import architecture_with, block, ladder
from ...supernet.pretrained.supernet import Kept
from ..config.search import Budget, SearchConfig
from ..costs.layered import LayeredSpace
from ..costs.space import Space, SupernetPath
from ..costs.table import CostTable
from .budget import limit_within

Damage = Sequence[np.ndarray]  # for each slot, that of each size of its ladder

_GRAINS = 4000  # at most, in the whole model: each sum of them is a node of the space
_BISECTIONS = 12


class SizeSpace(ABC):
    """The first attention always stays: llama.cpp needs it, and a cache needs some attention."""

    def __init__(self, whole: Sequence[Sublayer], table: CostTable, settings: SearchConfig) -> None:
        self.sublayers, self.table = whole, table
        self.ladders = [ladder(own) for own in whole]
        self.anchor = [own.letter for own in whole].index("s")
        self.baseline = self.architecture(tuple(sizes[-1] for sizes in self.ladders))
        self.blocks = [[block(own, n) for n in ladder(own)] for own in whole]
        listed = (spec for own in self.blocks for spec in own[:0:-1])
        self.candidates = [*dict.fromkeys(listed), self.blocks[0][0]]
        least = self.architecture(self.least())
        assert settings.budget is not None
        self.limit = limit_within(table, settings.budget, least, self.baseline)
        self.cache_limit = None
        if settings.cache_budget is not None:
            budget = Budget.parse(settings.cache_budget)
            self.cache_limit = table.of_cache.limit(budget, self.baseline)
            if not self.fits(self.least()):
                raise InputError(
                    f"No pruned model fits the cache budget {settings.cache_budget}. The least "
                    f"possible one is {table.of_cache.describe(self._cache(least))}."
                )

    @abstractmethod
    def best(self, damage: Damage) -> Kept:
        """The sizes within the budgets whose damages have the least sum."""

    @abstractmethod
    def least(self) -> Kept: ...

    def architecture(self, kept: Kept) -> Architecture:
        return architecture_with(self.sublayers, kept)

    def rungs(self, kept: Kept) -> list[int]:
        """Each slot's place in its ladder."""
        return [sizes.index(units) for sizes, units in zip(self.ladders, kept, strict=True)]

    def total(self, damage: Damage, kept: Kept) -> float:
        return sum(own[rung] for own, rung in zip(damage, self.rungs(kept), strict=True))

    def path(self, kept: Kept) -> SupernetPath:
        specs = (own[rung] for own, rung in zip(self.blocks, self.rungs(kept), strict=True))
        return tuple(map(self.candidates.index, specs))

    def fits(self, kept: Kept) -> bool:
        string = self.architecture(kept)
        return self.table.ticks(string) <= self.limit and (
            self.cache_limit is None or self._cache(string) <= self.cache_limit
        )

    def _cache(self, string: Architecture) -> int:
        return sum(self.table.cache[str(spec)] for spec in string)


class AnySizes(SizeSpace):
    """Each slot has a size of its own."""

    def __init__(self, whole: Sequence[Sublayer], table: CostTable, settings: SearchConfig) -> None:
        super().__init__(whole, table, settings)
        self.columns = [list(map(self.candidates.index, own)) for own in self.blocks]
        menu = np.zeros((len(whole), len(self.candidates)), bool)
        for row, columns in zip(menu, self.columns, strict=True):
            row[columns] = True
        menu[self.anchor, -1] = False
        coarse, limit = self._coarse()
        kind = LayeredSpace if table.fillers else Space
        self.space = kind(self.candidates, len(whole), coarse, limit, False, menu)

    def best(self, damage: Damage) -> Kept:
        """A cache budget is met by putting a price on the cache, the lowest that suffices."""
        if self.fits(found := self._best(damage, 0)):
            return found
        usual = sum(own.max() for own in damage) / max(1, self._cache(self.baseline))
        found, low, high = self.least(), -16.0, 16.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if self.fits(kept := self._best(damage, usual * math.exp(middle))):
                found, high = kept, middle
            else:
                low = middle
        return found

    def _best(self, damage: Damage, cache_price: float) -> Kept:
        cache = np.array([self.table.cache.get(str(spec), 0) for spec in self.candidates])
        logits = self.space.uniform - cache_price * cache
        for row, columns, own in zip(logits, self.columns, damage, strict=True):
            row[columns] -= own
        [path] = self.space.best(logits)
        slots = zip(self.ladders, self.columns, path, strict=True)
        return tuple(sizes[columns.index(choice)] for sizes, columns, choice in slots)

    def least(self) -> Kept:
        return tuple(sizes[slot == self.anchor] for slot, sizes in enumerate(self.ladders))

    def _coarse(self) -> tuple[CostTable, int]:
        """A table in larger ticks, and its limit. Savings are rounded down, so its choices fit."""
        prices, whole = self.table.blocks, self.table.ticks(self.baseline)
        savings = {name: prices[name[0]] - price for name, price in prices.items()}
        amounts = np.array([*savings.values(), *(prices[s.letter] for s in self.baseline)][:64])
        least = math.ceil((whole - self.table.base) / _GRAINS)
        grains = np.unique(np.linspace(least, 2 * least - 1, 5000).astype(int))
        grain = int(grains[(amounts % grains[:, None]).sum(1).argmin()])
        blocks = {
            name: prices[name[0]] // grain - saved // grain for name, saved in savings.items()
        }
        coarse = self.table.model_copy(update={"blocks": blocks, "base": 0})
        limit = coarse.ticks(self.baseline) - math.ceil((whole - self.limit) / grain)
        return coarse, max(limit, coarse.ticks(self.architecture(self.least())))


class StockSizes(SizeSpace):
    """Whole layers, with one feed-forward width."""

    def best(self, damage: Damage) -> Kept:
        rungs = range(1, len(self.ladders[1]))
        choices = (kept for rung in rungs for kept in self._with_width(rung, damage))
        return min(
            filter(self.fits, choices), key=partial(self.total, damage), default=self.least()
        )

    def _all_layers(self, rung: int) -> list[int]:
        return [sizes[rung if slot % 2 else -1] for slot, sizes in enumerate(self.ladders)]

    def _with_width(self, rung: int, damage: Damage) -> Iterator[Kept]:
        """Layers go until the rest fits, those first that do the least damage for their price."""
        kept = self._all_layers(rung)

        def damage_per_tick(slot: int) -> float:
            specs = self.blocks[slot][-1], self.blocks[slot + 1][rung]
            price = sum(self.table.blocks[str(spec)] for spec in specs)
            return (damage[slot][0] + damage[slot + 1][0] - damage[slot + 1][rung]) / max(1, price)

        for slot in sorted(range(0, len(kept), 2), key=damage_per_tick):
            if slot != self.anchor and not self.fits(tuple(kept)):
                kept[slot : slot + 2] = 0, 0
        yield tuple(kept)

    def least(self) -> Kept:
        rungs = {self.anchor: -1, self.anchor + 1: 1}
        return tuple(sizes[rungs.get(slot, 0)] for slot, sizes in enumerate(self.ladders))


class PatternSizes(StockSizes):
    """The same, where full attention must come in every so many layers, whatever that period."""

    def __init__(
        self,
        whole: Sequence[Sublayer],
        table: CostTable,
        settings: SearchConfig,
        pattern: Pattern,
        layer_types: Sequence[str],
    ) -> None:
        super().__init__(whole, table, settings)
        self.pattern, self.layer_types = pattern, layer_types

    def _with_width(self, rung: int, damage: Damage) -> Iterator[Kept]:
        """For each period and each depth, the layers that do the least damage."""
        sizes, count = self._all_layers(rung), len(self.layer_types)
        pairs = zip(damage[::2], damage[1::2], strict=True)
        gains = [mixer[0] - mixer[-1] + own[0] - own[rung] for mixer, own in pairs]
        for period in range(1, count + 2):
            wanted = self.pattern.layer_types(period, count)
            # By dynamic programming: for each depth, the highest gain so far, and its layers.
            best: dict[int, tuple[float, list[int]]] = {1: (0, [0])}
            for layer in range(1, count):
                for depth, (gain, layers) in list(best.items()):
                    if wanted[depth] == self.layer_types[layer]:
                        longer = gain + gains[layer], [*layers, layer]
                        best[depth + 1] = max(best.get(depth + 1, longer), longer)
            for _, layers in best.values() if wanted[0] == self.layer_types[0] else ():
                yield tuple(size * (slot // 2 in layers) for slot, size in enumerate(sizes))
