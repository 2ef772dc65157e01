"""Successive halving, which the settings and reports call the race.

It runs in rungs. In a rung, every entrant that is left gets one trial and a loss. The better half
is promoted to the next rung, which has twice the resource. In `search` the resource is training
steps, and in `prune` it is windows of text to evaluate on.

Jamieson and Talwalkar, "Non-stochastic Best Arm Identification and Hyperparameter Optimization"
(2016), arXiv:1502.07943.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..costs.space import SupernetPath


@dataclass(eq=False)
class Entrant:
    """An architecture in successive halving, with the results of its trials so far."""

    path: SupernetPath
    origin: str  # what proposed it
    losses: list[float | None] = field(default_factory=list)  # by rung; None if it diverged
    steps: int = 0  # the resource that it has had in all
    width: int = 0  # of the model, in a search
    control: bool = False  # The best control always reaches the last rung, as a reference.

    def standing(self) -> tuple[int, float]:
        """A sort key: the higher rung first, then the lower loss. A diverged trial is the worst."""
        return -len(self.losses), math.inf if self.losses[-1] is None else self.losses[-1]


# Runs a trial up to the given step for each entrant, and returns the losses.
Trials = Callable[[list[Entrant], int], list[float | None]]


def run_rung(running: list[Entrant], steps: int, trials: Trials) -> None:
    """Record each entrant's loss after `steps`, and sort `running` by it."""
    for entrant, loss in zip(running, trials(running, steps), strict=True):
        entrant.losses.append(loss)
        entrant.steps = steps
    running.sort(key=Entrant.standing)


def rounds(entrants: int, first: int) -> list[tuple[int, int]]:
    """For each rung, its number of trials and the step that they reach.

    The first rung ends at step `first`. Each later one has half the trials and goes twice as far.
    """
    return [(entrants >> k, first << k) for k in range(entrants.bit_length() - 1)]


def total_steps(entrants: int, first: int) -> int:
    """The steps of all trials in all rungs. A promoted entrant goes on from where it stopped."""
    return sum(count * max(first, until // 2) for count, until in rounds(entrants, first))


def race(
    entrants: Sequence[Entrant],
    first: int,
    trials: Trials,
    retire: Callable[[Entrant], None],
) -> list[Entrant]:
    """Run successive halving. Returns all the entrants, winner first.

    `retire` is called once for each entrant that is not promoted.
    """
    rungs = rounds(len(entrants), first)
    running = list(entrants)
    for count, steps in rungs:
        run_rung(running, steps, trials)
        best_control = next((entrant for entrant in running if entrant.control), None)
        if best_control in running[count // 2 :] and count >= 4:
            running.insert(count // 2 - 1, running.pop(running.index(best_control)))
        while len(running) > count // 2:
            retire(running.pop())
    return sorted(entrants, key=Entrant.standing) if rungs else running
