"""The sizes that the budgets allow, and the choice among them that does the least damage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ...search_spaces import InputError
from ...supernet.pretrained.older_keys import pattern_of
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import Config
from ..config.search import Budget, SearchConfig
from ..costs.space import LayeredSpace, Space, SupernetPath
from ..costs.table import CostTable
from .budget import limit_within

Damage = Sequence[np.ndarray]  # for each slot, that of each of its sizes

_GRAINS = 4000  # at most, in the whole model: each sum of them is a node of the space
_BISECTIONS = 12
_NONE, _LEAST, _WHOLE = 0, 1, -1  # indices among a slot's sizes


def size_space(supernet: PretrainedSupernet, table: CostTable, config: Config) -> "SizeSpace":
    """A runtime that pads every feed-forward to the widest gains nothing from uneven ones."""
    fillers = config.timer().pretrained_fillers(supernet.model.config)
    if not (config.prune.stock or (fillers and fillers.feed_forward == "f")):
        return AnySizes(supernet, table, config.search)
    is_patterned = pattern_of(supernet.model.config)
    return (PatternSizes if is_patterned else StockSizes)(supernet, table, config.search)


class SizeSpace(ABC):
    """The first attention always stays: llama.cpp needs it, and a cache needs some attention."""

    def __init__(
        self, supernet: PretrainedSupernet, table: CostTable, settings: SearchConfig
    ) -> None:
        self.supernet, self.table, self.baseline = supernet, table, supernet.architecture
        self.anchor = [sublayer.letter for sublayer in supernet.sublayers].index("s")
        least = supernet.architecture_of(self.least())
        assert settings.budget is not None
        self.limit = limit_within(table, settings.budget, least, self.baseline)
        self.cache_limit = None
        if settings.cache_budget is not None:
            budget = Budget.parse(settings.cache_budget)
            self.cache_limit = table.of_cache.limit(budget, self.baseline)
            if not self.fits(self.least()):
                raise InputError(
                    f"No pruned model fits the cache budget {settings.cache_budget}. The least "
                    f"possible one is {table.of_cache.describe(self._cache(self.least()))}."
                )

    @abstractmethod
    def best(self, damage: Damage) -> SupernetPath:
        """The path within the budgets whose damages have the least sum."""

    @abstractmethod
    def least(self) -> SupernetPath: ...

    def total(self, damage: Damage, path: SupernetPath) -> float:
        return sum(row[k] for row, k in zip(damage, self.supernet.size_indices(path), strict=True))

    def fits(self, path: SupernetPath) -> bool:
        return self.table.ticks(self.supernet.architecture_of(path)) <= self.limit and (
            self.cache_limit is None or self._cache(path) <= self.cache_limit
        )

    def _cache(self, path: SupernetPath) -> int:
        return sum(self.table.cache[str(spec)] for spec in self.supernet.architecture_of(path))

    def _path(self, size_indices: dict[int, int]) -> SupernetPath:
        """The slots that are not given are empty."""
        slots = enumerate(self.supernet.choices)
        return tuple(choices[size_indices.get(slot, _NONE)] for slot, choices in slots)


class AnySizes(SizeSpace):
    """Each slot has a size of its own."""

    def __init__(
        self, supernet: PretrainedSupernet, table: CostTable, settings: SearchConfig
    ) -> None:
        super().__init__(supernet, table, settings)
        menu = np.array(supernet.menu)
        menu[self.anchor, supernet.empty] = False
        space_class = LayeredSpace if table.fillers else Space
        self.space = space_class(supernet.candidates, len(menu), *self._coarse(), False, menu)

    def best(self, damage: Damage) -> SupernetPath:
        """A cache budget is met by putting a price on the cache, the lowest that suffices."""
        if self.fits(path := self._best(damage, 0)):
            return path
        scale = sum(row.max() for row in damage) / max(1, self._cache(self.supernet.whole))
        best, low, high = self.least(), -16.0, 16.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if self.fits(path := self._best(damage, scale * math.exp(middle))):
                best, high = path, middle
            else:
                low = middle
        return best

    def _best(self, damage: Damage, cache_price: float) -> SupernetPath:
        cache = np.array([self.table.cache.get(str(spec), 0) for spec in self.space.candidates])
        logits = self.space.uniform - cache_price * cache
        for slot, choices in enumerate(self.supernet.choices):
            logits[slot, choices] -= damage[slot]
        return self.space.best(logits)[0]

    def least(self) -> SupernetPath:
        return self._path({self.anchor: _LEAST})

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
        return coarse, max(limit, coarse.ticks(self.supernet.architecture_of(self.least())))


class StockSizes(SizeSpace):
    """Whole layers, with one feed-forward width. Layer k has the slots 2k and 2k + 1."""

    def best(self, damage: Damage) -> SupernetPath:
        widths = range(_LEAST, len(self.supernet.sizes[1]))
        paths = (path for width in widths for path in self._with_width(width, damage))
        return min(filter(self.fits, paths), key=partial(self.total, damage), default=self.least())

    def least(self) -> SupernetPath:
        return self._of_layers([self.supernet.layer_of(self.anchor)], _LEAST)

    def _of_layers(self, layers: Sequence[int], width: int) -> SupernetPath:
        """`width` is the index of the feed-forwards' size."""
        return self._path({2 * k: _WHOLE for k in layers} | {2 * k + 1: width for k in layers})

    def _gains(self, width: int, damage: Damage) -> list[float]:
        """For each layer, how much less damage it does at this width than when it is gone."""
        pairs = zip(damage[::2], damage[1::2], strict=True)
        return [mixer[_NONE] - mixer[_WHOLE] + mlp[_NONE] - mlp[width] for mixer, mlp in pairs]

    def _with_width(self, width: int, damage: Damage) -> Iterator[SupernetPath]:
        """Layers go until the rest fits, those first that gain the least for their price."""
        gains = self._gains(width, damage)
        layers, first = list(range(len(gains))), self.supernet.layer_of(self.anchor)

        def gain_per_tick(layer: int) -> float:
            blocks = self.supernet.architecture_of(self._of_layers([layer], width))
            return gains[layer] / max(1, sum(self.table.blocks[str(spec)] for spec in blocks))

        for layer in sorted(layers, key=gain_per_tick):
            if layer != first and not self.fits(self._of_layers(layers, width)):
                layers.remove(layer)
        yield self._of_layers(layers, width)


class PatternSizes(StockSizes):
    """The same, where full attention must come in every so many layers, whatever that period."""

    def _with_width(self, width: int, damage: Damage) -> Iterator[SupernetPath]:
        """For each period and each depth, the layers that do the least damage."""
        config = self.supernet.model.config
        pattern, gains, count = (
            pattern_of(config),
            self._gains(width, damage),
            len(config.layer_types),
        )
        assert pattern
        for period in range(1, count + 2):
            wanted = pattern.layer_types(period, count)
            # By dynamic programming: for each depth, the highest gain so far, and its layers.
            best: dict[int, tuple[float, list[int]]] = {1: (0, [0])}
            for layer in range(1, count):
                for depth, (gain, layers) in list(best.items()):
                    if wanted[depth] == config.layer_types[layer]:
                        longer = gain + gains[layer], [*layers, layer]
                        best[depth + 1] = max(best.get(depth + 1, longer), longer)
            if wanted[0] == config.layer_types[0]:
                yield from (self._of_layers(layers, width) for _, layers in best.values())
