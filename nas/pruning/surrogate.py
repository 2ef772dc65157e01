"""A surrogate model of the damage that a choice of empty slots does, fitted to measurements.

Damages do not simply add up: a sublayer can cover for a missing neighbour of its kind, but not if
it is gone too. So each pair adds 2 c sqrt(own damage * own damage), with a coupling c for each
distance between slots.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# First guesses, by distance from 1. Even distances are between sublayers of one kind.
_COUPLINGS = 0.05, 0.5, 0.05, 0.25, 0.05, 0.1
# Errors, as logarithms: of a damage measured alone, of those guesses, and of one measurement.
_DAMAGE_ERROR, _COUPLING_ERROR, _NOISE = 0.4, 1.0, 0.15
_ENOUGH_TARGETS = 128  # in a window, for those errors; with fewer they grow
_ITERATIONS = 8

# On one window: the empty slots (paths, slots), and the damages (paths,).
Measurement = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Surrogate:
    alone: np.ndarray  # (slots,): the damage of emptying each slot alone
    couplings: np.ndarray  # (distances,)

    @classmethod
    def from_logarithms(cls, values: np.ndarray) -> "Surrogate":
        return cls(*np.split(np.exp(values), [-len(_COUPLINGS)]))

    @cached_property
    def pairs(self) -> np.ndarray:
        """(slots, slots): a choice's damage is the sum of this over its empty slots, both ways."""
        by_distance = np.concatenate([[1], self.couplings, np.zeros(len(self.alone))])
        return by_distance[_distances(len(self.alone))] * np.sqrt(np.outer(self.alone, self.alone))

    def of(self, empty: np.ndarray) -> np.ndarray:
        """The predicted damage: (paths, slots) to (paths,)."""
        return (empty @ self.pairs * empty).sum(-1)

    def slopes(self, empty: np.ndarray) -> np.ndarray:
        """(paths, slots + distances): the Jacobian of `of` in the parameters' logarithms."""
        by_coupling = [
            2 * (empty[:, k:] & empty[:, :-k]) @ self.pairs.diagonal(k)
            for k in range(1, len(self.couplings) + 1)
        ]
        return np.column_stack([empty @ self.pairs * empty, *by_coupling])

    def improve(self, empty: np.ndarray, movable: np.ndarray) -> np.ndarray:
        """Local search: swap an empty slot for another of its kind and cost, while it helps."""
        alike = _distances(len(empty)) % 2 == 0
        empty = empty.copy()
        while True:
            with_empty = 2 * self.pairs @ empty
            change = (self.alone - with_empty)[:, None] + (self.alone + with_empty) - 2 * self.pairs
            change[~(alike & empty[:, None] & ~empty & movable)] = 0
            back, away = np.unravel_index(change.argmin(), change.shape)
            if change[back, away] > -1e-9 * self.of(empty):
                return empty
            empty[back], empty[away] = False, True


class Posterior:
    """A Laplace approximation: a normal distribution of the logarithms of a surrogate's parameters.

    Windows differ by a factor, so paths are compared within each. The prior is centred on `alone`,
    each slot's damage when it alone is empty. `targets` are the tokens that a window scores.
    """

    def __init__(self, alone: np.ndarray, measurements: list[Measurement], targets: int) -> None:
        guess = np.log(np.concatenate([alone, _COUPLINGS]))
        growth = max(1, _ENOUGH_TARGETS / targets) ** 0.5
        noise = growth * _NOISE
        errors = np.repeat([growth * _DAMAGE_ERROR, _COUPLING_ERROR], [len(alone), len(_COUPLINGS)])
        self.mean = guess.copy()
        for _ in range(_ITERATIONS):  # Gauss-Newton
            curvature, slope = np.diag(errors**-2.0), (guess - self.mean) / errors**2
            model = Surrogate.from_logarithms(self.mean)
            for empty, measured in measurements:
                predicted = model.of(empty)
                slopes = model.slopes(empty) / predicted[:, None]
                slopes -= slopes.mean(0)
                curvature += slopes.T @ slopes / noise**2
                slope += slopes.T @ np.log(measured / predicted) / noise**2
            self.mean += np.linalg.solve(curvature, slope).clip(-0.5, 0.5)
        self.likeliest = Surrogate.from_logarithms(self.mean)
        self.spread = np.linalg.cholesky(np.linalg.inv(curvature))

    def draw(self, random: np.random.Generator) -> Surrogate:
        return Surrogate.from_logarithms(
            self.mean + self.spread @ random.normal(size=len(self.mean))
        )


def _distances(slots: int) -> np.ndarray:
    return np.abs(np.arange(slots)[:, None] - np.arange(slots))
