"""From a search's budgets to the space that they allow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...search_spaces import Architecture, InputError
from ..config.search import Budget, Limit, SearchConfig
from .space import LayeredSpace, OverBudgetError, Space, TwoStackSpace
from .table import CostTable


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
