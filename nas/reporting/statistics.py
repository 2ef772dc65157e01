"""Whether differences between trainings are more than the luck of a seed."""

import math
from collections.abc import Sequence

import numpy as np

# Student's t, two-sided at 95%, for 1 to 9 degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def t_critical(freedom: int) -> float:
    return _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.37 / freedom + 3.1 / freedom**2


def noise_margin(losses: np.ndarray) -> float | None:
    """The least difference of two means that counts at 95%. `losses` is (architectures, seeds).

    The spread between seeds is pooled over the architectures, since each has so few.
    """
    architectures, seeds = losses.shape
    if seeds < 2:
        return None
    variance = losses.var(axis=1, ddof=1).mean()
    return t_critical(architectures * (seeds - 1)) * math.sqrt(2 * variance / seeds)


def compare_losses(difference: float, margin: float | None) -> str:
    """How a loss that is higher by `difference` compares."""
    if margin is None:
        return "noise unknown"
    if abs(difference) <= margin:
        return "within noise"
    return "worse" if difference > 0 else "better"


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each point, whether no other is as low in both coordinates and lower in one."""
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]
