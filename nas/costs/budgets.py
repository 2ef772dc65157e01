"""From a search's budgets to the space that they allow, and the rule-made strings within them.

A rule-made string is what one would build without a search: a known pattern, as deep as fits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...search_spaces import Architecture, InputError, interleaved, par, sandwich
from ...search_spaces.architecture import BlockSpec
from ...search_spaces.patterns import alternating, translator
from ..config.search import Budget, Limit, SearchConfig
from .space import LayeredSpace, OverBudgetError, Space, TwoStackSpace
from .table import CostTable

Rule = Callable[[int], Architecture]  # from a number of sublayers

# The sandwich's 6 of 16 and PAR's 1 in 5 are their papers'.
RULES: dict[str, Rule] = {
    "shallower interleaved": alternating,
    "sandwich": lambda depth: sandwich(depth // 2, max(1, round(depth // 2 * 6 / 16))),
    "PAR rule": lambda depth: par(depth, min(5, depth)),
}
PLAIN = "plain"  # the deepest ordinary Transformer of a width, (sf)xN
DEEP_ENCODER = "deep encoder"  # a translator with one decoder layer (Kasai et al., 2020)
# What `compare` can add, by the names that it takes.
RIVALS = {
    "full": "full interleaved",
    "shallower": "shallower interleaved",
    "sandwich": "sandwich",
    "par": "PAR rule",
    "plain": PLAIN,
    "deep-encoder": DEEP_ENCODER,
}


def budget_limit(table: CostTable, settings: SearchConfig) -> int | None:
    """The budget in ticks. None if there is no budget."""
    if not table.whole(settings.baseline):
        raise InputError(f"The cost table gives the baseline {settings.baseline} no cost.")
    if settings.budget is None:
        return None
    return table.limit(Budget.parse(settings.budget), settings.baseline)


def cache_limit(table: CostTable, settings: SearchConfig) -> int | None:
    """The cache budget in bytes of KV cache. None if there is none."""
    if settings.cache_budget is None:
        return None
    return table.of_cache.limit(Budget.parse(settings.cache_budget), settings.baseline)


def price(table: CostTable, architecture: Architecture, settings: SearchConfig) -> dict[str, Any]:
    """Its `cost`, and its `cache` if the baseline has one, as fractions of the baseline's."""
    fractions = {"cost": table.fraction(architecture, settings.baseline)}
    if table.cache and table.of_cache.whole(settings.baseline):
        fractions["cache"] = table.of_cache.fraction(architecture, settings.baseline)
    return fractions


def space_within(
    table: CostTable, settings: SearchConfig, limit: int | None, packed: bool
) -> Space:
    menu = settings.menu
    most_cache = cache_limit(table, settings)
    floor = 0
    if settings.within and limit is not None and most_cache is None:
        # Paths leave less than one block's cost of the budget unused.
        most_expensive = max(table.blocks[str(spec)] for spec in settings.baseline)
        floor = max(table.base, min(limit, table.ticks(settings.baseline)) - most_expensive) + 1
    allowed = None if menu is None else np.array(menu)
    packed = packed and not settings.within
    kind = TwoStackSpace if settings.source_slots else LayeredSpace if table.fillers else Space
    try:
        return kind(
            settings.candidates, settings.slots, table, limit, packed, allowed, floor, most_cache
        )
    except OverBudgetError as error:
        if error.least is None:
            raise InputError(
                f"No architecture fits the cache budget {settings.cache_budget} as well. Raise "
                "it, or add a block that keeps less, such as w, f or i, to search.blocks."
            ) from None
        whole = table.whole(settings.baseline)
        raise InputError(
            f"No architecture fits the budget {settings.budget}. The least possible one is "
            f"{math.ceil(1000 * error.least / whole) / 1000}, or {table.describe(error.least)}; "
            f"embedding and head alone take {table.base / whole:.3f} of {settings.baseline}."
        ) from None


def search_space(table: CostTable, settings: SearchConfig) -> Space:
    packed = settings.method == "race" or settings.par.within_budget
    return space_within(table, settings, budget_limit(table, settings), packed)


def search_spaces(
    table: CostTable, settings: SearchConfig, widths: Sequence[int]
) -> dict[int, dict[Limit, Space]]:
    """The space of each width and budget in which anything fits. Each budget needs one."""
    spaces: dict[int, dict[Limit, Space]] = {width: {} for width in widths}
    for budget in settings.all_budgets:
        refusals = []
        for width in widths:
            prices = table.at_width(width)
            try:
                spaces[width][budget] = search_space(prices, settings.with_budget(budget))
            except InputError as error:
                refusals.append(error)
        if len(refusals) == len(widths):
            raise refusals[0]
    return {width: by_budget for width, by_budget in spaces.items() if by_budget}


def deepest_plain(
    slots: int, fits: Callable[[Architecture], bool], source_slots: int = 0
) -> Architecture | None:
    """The deepest `(sf)xN` that fits. `source_slots` are the slots of a translator's encoder."""
    if source_slots:
        most = min(source_slots // 2, (slots - source_slots) // 3)
        return next(filter(fits, (translator(n, n) for n in range(most, 0, -1))), None)
    return next(filter(fits, map(interleaved, range(slots // 2, 0, -1))), None)


def rule_made(
    slots: int,
    fits: Callable[[Architecture], bool],
    candidates: Iterable[BlockSpec] = (),
    source_slots: int = 0,
) -> dict[str, Architecture]:
    """For each rule, its deepest architecture of two or more blocks that fits, if one does."""
    if source_slots:
        deep = (translator(layers, 1) for layers in range(source_slots // 2, 0, -1))
        deepest = {
            RIVALS["shallower"]: deepest_plain(slots, fits, source_slots),
            DEEP_ENCODER: next(filter(fits, deep), None),
        }
    else:
        deepest = {
            name: next(filter(fits, map(rule, range(slots, 1, -1))), None)
            for name, rule in (RULES | replacements(candidates)).items()
        }
    return {name: architecture for name, architecture in deepest.items() if architecture}


def replacements(candidates: Iterable[BlockSpec]) -> dict[str, Rule]:
    """The interleaved model with another mixer in the place of every `s`."""
    return {
        f"interleaved {spec}": partial(alternating, attention=str(spec))
        for spec in candidates
        if spec.kind.attends and spec.letter != "r" and spec != BlockSpec("s")
    }
