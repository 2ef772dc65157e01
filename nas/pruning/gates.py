"""The method `gates`: a Gumbel gate on every slot, drawn only as choices within the budget.

1. Measure the damage of emptying each slot alone.
2. Propose choices by Thompson sampling from a surrogate of the damage, measure them, and refit it.
3. Choose among the best proposals by successive halving.

A gate's logit is minus the damage that emptying its slot does. What is measured is a blend of the
rise in loss and the KL divergence from the whole model, which is never negative and less noisy.
"""

import numpy as np

from ...evaluate.runtime.progress import Bar
from ...supernet.pretrained.supernet import Kept
from ..config.schema import PruneConfig
from ..config.search import ARCHITECTURE
from ..costs.space import SupernetPath
from ..runs.run import Result
from .budget import CANDIDATES, EMPTY, PruningBudget, as_kept, as_path, without
from .evaluator import Evaluator, standings
from .surrogate import Measurement, Posterior

_SURVEY_WINDOWS = 2
_PATHS = 6  # measured on each window
_ENTRANTS = 16
_TEMPERATURE = 0.1  # as a share of the least damage that fills the budget
_STARTS, _IMPROVED = 40, 3  # Gumbel draws, and how many of them are improved for each proposal
_LEAST = 1e-9


class Gates:
    def __init__(
        self, evaluator: Evaluator, budget: PruningBudget, settings: PruneConfig, seed: int
    ) -> None:
        self.evaluator, self.budget, self.settings = evaluator, budget, settings
        self.random = np.random.default_rng(seed)
        self.alone = self._survey()
        self.space = budget.space(anchor=2 * int(self.alone[::2].argmax()))
        self.posterior = Posterior(self.alone, [], evaluator.text_windows.targets)
        self.probabilities = np.zeros((budget.slots, len(CANDIDATES)))  # among the last proposals
        self.metrics: list[Result] = []
        self.standings: list[Result] = []

    def run(self) -> Kept:
        self._learn()
        proposals = self._propose(20 * _ENTRANTS)
        damage = self.posterior.likeliest.of(np.array(proposals) == EMPTY)
        best = [as_kept(proposals[k]) for k in damage.argsort(kind="stable")[:_ENTRANTS]]
        order = self.evaluator.race(best, max(1, self.evaluator.windows // 8))
        self.standings = standings(order, lambda kept: self.space.architecture(as_path(kept)))
        return order[0].path

    def _measure(self, paths: list[Kept], windows: int) -> np.ndarray:
        rise, divergence = self.evaluator.damage(paths, self.evaluator.fresh(windows)).T
        return np.maximum((rise + divergence) / 2, divergence / 4).clip(min=_LEAST)

    def _survey(self) -> np.ndarray:
        """Each slot's damage when it alone is empty."""
        whole = self.evaluator.supernet.whole
        damage = np.full(self.budget.slots, _LEAST)
        free = self.budget.removable(whole)
        damage[free] = self._measure([without(whole, slot) for slot in free], _SURVEY_WINDOWS)
        return damage

    def _logits(self) -> np.ndarray:
        logits = self.space.uniform
        own = self.posterior.likeliest.own
        logits[:, EMPTY] = -own
        least = own[np.array(self.space.best(logits)[0]) == EMPTY].sum()
        return logits / (_TEMPERATURE * least)

    def _propose(self, count: int) -> list[SupernetPath]:
        """Thompson sampling: the best path under each of `count` posterior draws, without repeats.

        Logits miss how slots interact, so the gates' draws are only where a local search starts.
        """
        logits = self._logits()
        proposals = []
        drawn = self.space.best(logits) + self.space.draw_distinct(_STARTS, self.random, logits)
        starts = np.array(drawn) == EMPTY
        movable = self.space.menu[:, EMPTY]
        for _ in range(count):
            damage = self.posterior.draw(self.random)
            nearest = starts[damage.of(starts).argsort()[:_IMPROVED]]
            best = min((damage.improve(start, movable) for start in nearest), key=damage.of)
            proposals.append(as_path(tuple(~best)))
        self.probabilities = np.eye(len(CANDIDATES))[np.array(proposals)].mean(0)
        return list(dict.fromkeys(proposals))

    def _learn(self) -> None:
        """Measure some proposals on a new window, refit the surrogate to all so far, and repeat."""
        steps = self.settings.steps or self._usual_steps()
        measurements: list[Measurement] = []
        with Bar("gates", steps) as bar:
            for step in range(1, steps + 1):
                paths = self._propose(4 * _PATHS)[:_PATHS]
                found = self._measure(list(map(as_kept, paths)), 1)
                measurements.append((np.array(paths) == EMPTY, found))
                self.posterior = Posterior(
                    self.alone, measurements, self.evaluator.text_windows.targets
                )
                self.metrics.append(
                    {
                        "step": step,
                        "phase": ARCHITECTURE,
                        "loss": float(found.mean()),
                        "probabilities": self.probabilities.round(4).tolist(),
                    }
                )
                bar.status = f"damage {found.min():.3f}"
                bar.advance()

    def _usual_steps(self) -> int:
        """A sixth of the measurements that greedy removal takes, which share more of their work."""
        free = self.space.menu[:, EMPTY].sum()
        gone = self.space.best(self._logits())[0].count(EMPTY)
        return max(2, round(gone * (free - gone / 2) * self.evaluator.windows / (6 * _PATHS)))
