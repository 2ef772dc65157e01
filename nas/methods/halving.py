"""Successive halving: short real trainings choose among a few architectures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..costs.space import SupernetPath


@dataclass(eq=False)
class Entrant:
    path: SupernetPath
    origin: str
    losses: list[float | None] = field(default_factory=list)  # by round; None if it diverged
    steps: int = 0

    def standing(self) -> tuple[int, float]:
        """Sorts the better first. One that diverged comes last in its round."""
        return -len(self.losses), math.inf if self.losses[-1] is None else self.losses[-1]


def rounds(entrants: int, first: int) -> list[tuple[int, int]]:
    """For each round, how many run and the step that they reach: half as many, twice as far."""
    return [(entrants >> k, first << k) for k in range(entrants.bit_length() - 1)]


def total_steps(entrants: int, first: int) -> int:
    """Of all entrants in all rounds."""
    return sum(count * max(first, until // 2) for count, until in rounds(entrants, first))


def race(
    entrants: Sequence[Entrant],
    first: int,
    train: Callable[[list[Entrant], int], list[float | None]],
    retire: Callable[[Entrant], None],
) -> list[Entrant]:
    """Returns the entrants, winner first. `train` takes some to a step, and gives their losses."""
    plan, running = rounds(len(entrants), first), list(entrants)
    for count, steps in plan:
        for entrant, loss in zip(running, train(running, steps), strict=True):
            entrant.losses.append(loss)
            entrant.steps = steps
        running.sort(key=Entrant.standing)
        while len(running) > count // 2:
            retire(running.pop())
    return sorted(entrants, key=Entrant.standing) if plan else running
