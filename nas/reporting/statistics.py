"""Whether differences between trainings exceed the noise between seeds, and the Pareto front."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax, stdtrit

Losses = Sequence[Sequence[float | None]]  # of a race, by entrant and rung; None if it diverged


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


def paired_margin(losses: np.ndarray, others: np.ndarray, sizes: np.ndarray) -> float | None:
    """`noise_margin` for two models' losses on the same windows, which have `sizes` tokens."""
    if (count := len(sizes)) < 2:
        return None
    differences, shares = losses - others, sizes / sizes.sum()
    deviations = shares * (differences - shares @ differences)
    return t_critical(count - 1) * math.sqrt(deviations @ deviations * count / (count - 1))


def race_noise(losses: Losses) -> float | None:
    """The least lead in a race that counts at 95%. None if there was only one rung.

    Every entrant has one seed. So the noise is how far their leads move from rung to rung.
    """
    spread, freedom = _shifts(losses)
    return t_critical(freedom) * spread if freedom else None


def beaten(rival: Mapping[str, Any]) -> bool:
    """Whether the `lead` over a race's rival exceeds the `noise`. It has none if one diverged."""
    lead, noise = rival["lead"], rival["noise"]
    return rival["loss"] is None if lead is None else noise is not None and lead > noise


def race_weights(losses: Losses) -> np.ndarray:
    """How likely each entrant is to be the best: a softmax of its gap to its last rung's leader.

    The unit is the noise of one loss. With one rung only, the entrants' spread stands in for it.
    """
    gaps = np.full(len(losses), np.inf)
    for k, by_rung in enumerate(losses):
        if by_rung and by_rung[-1] is not None:
            gaps[k] = by_rung[-1] - min(_at_rung(losses, len(by_rung) - 1).values())
    if np.isinf(gaps).all():
        return np.eye(len(losses))[0]
    spread, freedom = _shifts(losses)
    noise = spread / math.sqrt(2) if freedom else gaps[np.isfinite(gaps)].std()
    return softmax(-gaps / max(noise, 1e-9))


def _at_rung(losses: Losses, rung: int) -> dict[int, float]:
    """By entrant, the losses of those that ran in `rung` and did not diverge."""
    reached = {k: by_rung[rung] for k, by_rung in enumerate(losses) if rung < len(by_rung)}
    return {k: loss for k, loss in reached.items() if loss is not None}


def _shifts(losses: Losses) -> tuple[float, int]:
    """The pooled sd of the entrants' gains from rung to rung, and its degrees of freedom."""
    squares, freedom = 0.0, 0
    for rung in range(1, max(map(len, losses))):
        before, after = _at_rung(losses, rung - 1), _at_rung(losses, rung)
        if gains := [before[k] - after[k] for k in after if k in before]:
            squares += float(np.var(gains)) * len(gains)
            freedom += len(gains) - 1
    return math.sqrt(squares / max(1, freedom)), freedom


def compare_losses(difference: float, margin: float | None) -> str:
    """The verdict on a loss that is higher by `difference`, given the noise's `margin`."""
    if margin is None:
        return "noise unknown"
    if abs(difference) <= margin:
        return "within noise"
    return "worse" if difference > 0 else "better"


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each point, whether no other is as low in both coordinates and lower in one."""
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]
