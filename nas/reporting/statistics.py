"""Whether differences between trainings exceed the noise between seeds, and the Pareto front."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def t_critical(freedom: int) -> float:
    """Student's t, two-sided at 95%, to the three decimals of a printed table."""
    return round(float(stdtrit(freedom, 0.975)), 3)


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
