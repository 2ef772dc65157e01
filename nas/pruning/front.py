"""The budgets that `prune --keep` tries, on its way to the lowest that keeps enough."""

from collections.abc import Callable

import numpy as np
from scipy.stats import norm

from ..runs.run import Result

_SPREAD = 0.25, 0.5, 0.75  # of the way from the least possible cost to the whole
_BISECTIONS = 3
_CLOSEST = 0.01  # Budgets that are nearer to each other than this give the same.


def search_front(
    measure: Callable[[float], Result], least: float, keep: float, scored: int
) -> tuple[Result, list[Result]]:
    """The fastest point that surely keeps enough, or else that which keeps most; and all of them.

    `measure` prunes to a budget, and gives the share of the metric that is `kept` on its
    `examples`, with an `interval`. The result will be judged on `scored` other examples.
    """
    points: dict[float, Result] = {}

    def visit(wanted: float) -> None:
        budget = float(np.ceil(1000 * wanted) / 1000)
        if budget < 1 and all(abs(budget - other) >= _CLOSEST for other in points):
            points[budget] = {"budget": budget} | measure(budget)

    def enough() -> list[float]:
        return sorted(budget for budget, own in points.items() if surely_kept(own, scored) >= keep)

    for share in _SPREAD:
        visit(least + share * (1 - least))
    for _ in range(_BISECTIONS):
        high = min(enough(), default=1)
        visit((high + max((budget for budget in points if budget < high), default=least)) / 2)
    most = max(points, key=lambda budget: (points[budget]["kept"], budget))
    return points[min(enough(), default=most)], [points[budget] for budget in sorted(points)]


def surely_kept(point: Result, scored: int) -> float:
    """The share that `scored` other examples will reach 19 times in 20: a prediction bound.

    Both samples have an error. Where no answer has changed, a bootstrap finds none, so the standard
    error is at least that of one example.
    """
    low, high = point["interval"]
    error = max((high - low) / (2 * norm.ppf(0.975)), 1 / point["examples"])
    return point["kept"] - norm.ppf(0.95) * error * np.sqrt(1 + point["examples"] / scored)
