"""The budgets that `prune --keep` tries, on its way to the lowest that keeps enough."""

from collections.abc import Callable

import numpy as np

from ..runs.run import Result

_SPREAD = 0.25, 0.5, 0.75  # of the way from the least possible cost to the whole
_BISECTIONS = 3
_CLOSEST = 0.01  # Budgets that are nearer to each other than this give the same.


def search_front(
    measure: Callable[[float], Result], least: float, keep: float
) -> tuple[Result, list[Result]]:
    """The fastest point that keeps enough, or else that which keeps most; and all of them.

    `measure` prunes to a budget, and gives the share of the metric that is `kept`.
    """
    points: dict[float, Result] = {}

    def visit(wanted: float) -> None:
        budget = float(np.ceil(1000 * wanted) / 1000)
        if budget < 1 and all(abs(budget - other) >= _CLOSEST for other in points):
            points[budget] = {"budget": budget} | measure(budget)

    for share in _SPREAD:
        visit(least + share * (1 - least))
    for _ in range(_BISECTIONS):
        high = min((budget for budget, own in points.items() if own["kept"] >= keep), default=1)
        visit((high + max((budget for budget in points if budget < high), default=least)) / 2)
    front = [points[budget] for budget in sorted(points)]
    enough = [point for point in front if point["kept"] >= keep]
    return enough[0] if enough else max(front, key=lambda point: point["kept"]), front
