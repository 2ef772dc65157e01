"""The method `gates`: a Gumbel gate on every slot, drawn only as choices within the budget.

1. Measure the damage of emptying each slot alone.
2. Propose choices by Thompson sampling from a surrogate of the damage, measure them, and refit it.
3. Choose among the best proposals by successive halving.

A gate's logit is minus the damage that emptying its slot does. What is measured is a blend of the
rise in loss and the KL divergence from the whole model, which is never negative and less noisy.
"""

import numpy as np

from ...evaluate.runtime.progress import Bar
from ..config.schema import PruneConfig
from ..config.search import ARCHITECTURE
from ..costs.space import SupernetPath
from ..runs.run import Result
from .budget import PruningBudget
from .evaluator import Evaluator, Paths
from .surrogate import Measurement, Posterior

_SURVEY_WINDOWS = 2
PATHS = 6  # measured on each window
ENTRANTS = 16
_TEMPERATURE = 0.1  # as a share of the least damage that fills the budget
_STARTS, _IMPROVED = 40, 3  # Gumbel draws, and how many of them are improved for each proposal
_LEAST = 1e-9


class Gates:
    def __init__(
        self, evaluator: Evaluator, budget: PruningBudget, settings: PruneConfig, seed: int
    ) -> None:
        self.evaluator, self.budget, self.settings = evaluator, budget, settings
        self.supernet, self.empty = evaluator.supernet, evaluator.supernet.empty
        self.random = np.random.default_rng(seed)
        self.damage_alone = self._survey()
        attends = [block.attends for block in self.supernet.each_block()]
        self.space = budget.space(anchor=int((self.damage_alone * attends).argmax()))
        self.posterior = Posterior(self.damage_alone, [], evaluator.windows.targets)
        self.samples: list[SupernetPath] = []  # the last proposals, with their repeats
        self.metrics: list[Result] = []
        self.finalists: list[Result] = []

    def run(self) -> SupernetPath:
        self._learn()
        proposals = self._propose(20 * ENTRANTS)
        damage = self.posterior.likeliest.of(np.array(proposals) == self.empty)
        best = [proposals[k] for k in damage.argsort(kind="stable")[:ENTRANTS]]
        winner, self.finalists = self.evaluator.race(best, max(1, self.evaluator.window_count // 8))
        return winner

    def _measure(self, paths: Paths, windows: int) -> np.ndarray:
        rise, divergence = self.evaluator.damage(paths, self.evaluator.unused_windows(windows)).T
        return np.maximum((rise + divergence) / 2, divergence / 4).clip(min=_LEAST)

    def _survey(self) -> np.ndarray:
        """Each slot's damage when it alone is empty."""
        whole = self.supernet.whole
        damage, slots = np.full(len(whole), _LEAST), self.budget.removable(whole)
        paths = [self.supernet.without(whole, slot) for slot in slots]
        damage[slots] = self._measure(paths, _SURVEY_WINDOWS)
        return damage

    def _logits(self) -> np.ndarray:
        logits, damage = self.space.uniform, self.posterior.likeliest.alone
        logits[:, self.empty] = -damage
        least = damage[np.array(self.space.best(logits)[0]) == self.empty].sum()
        return logits / (_TEMPERATURE * least)

    def _propose(self, count: int) -> list[SupernetPath]:
        """Thompson sampling: the best path under each of `count` posterior draws, without repeats.

        Logits miss how slots interact, so the gates' draws are only where a local search starts.
        """
        logits, self.samples = self._logits(), []
        drawn = self.space.best(logits) + self.space.draw_distinct(_STARTS, self.random, logits)
        starts, movable = np.array(drawn) == self.empty, self.space.menu[:, self.empty]
        for _ in range(count):
            damage = self.posterior.draw(self.random)
            nearest = starts[damage.of(starts).argsort()[:_IMPROVED]]
            best = min((damage.improve(start, movable) for start in nearest), key=damage.of)
            self.samples.append(self.supernet.without(self.supernet.whole, *np.flatnonzero(best)))
        return list(dict.fromkeys(self.samples))

    def _learn(self) -> None:
        """Measure some proposals on a new window, refit the surrogate to all so far, and repeat."""
        steps, targets = (
            self.settings.steps or self._default_steps(),
            self.evaluator.windows.targets,
        )
        measurements: list[Measurement] = []
        with Bar("gates", steps) as bar:
            for step in range(1, steps + 1):
                paths = self._propose(4 * PATHS)[:PATHS]
                damage = self._measure(paths, 1)
                measurements.append((np.array(paths) == self.empty, damage))
                self.posterior = Posterior(self.damage_alone, measurements, targets)
                shares = np.eye(len(self.supernet.candidates))[np.array(self.samples)].mean(0)
                entry = {"step": step, "phase": ARCHITECTURE, "loss": float(damage.mean())}
                self.metrics.append(entry | {"probabilities": shares.round(4).tolist()})
                bar.status = f"damage {damage.min():.3f}"
                bar.advance()

    def _default_steps(self) -> int:
        """A sixth of the measurements that greedy removal takes, which share more of their work."""
        removable = self.space.menu[:, self.empty].sum()
        removed = self.space.best(self._logits())[0].count(self.empty)
        greedy = removed * (removable - removed / 2) * self.evaluator.window_count
        return max(2, round(greedy / (6 * PATHS)))
