"""The method `narrow`: a size for every slot, chosen with an eye on how the cuts interact.

To second order, a choice's KL divergence is the sum of its slots' own damages, and of a term for
each pair of cuts. The gradient at a choice holds all of the pair terms that any one slot would have
with the others' cuts, so each step needs one backward pass:

1. Take the best choice under the damages so far, and estimate those terms there.
2. For each slot, take them as one multiple of its own damage, and average that over the steps.
   One term for each size would be mostly noise.
3. Race the best choices under bootstrap samples of the steps, and the best without pair terms.
"""

from collections import Counter
from functools import partial

import numpy as np
import torch
from scipy.stats import median_abs_deviation

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import predict
from ...supernet.pretrained.nested import lost_by_size
from ...supernet.pretrained.supernet import Kept
from ..config.search import ARCHITECTURE
from ..runs.run import Result
from .calibration import Calibration
from .evaluator import Evaluator, standings
from .size_spaces import Damage, SizeSpace

_STEPS = 8
_LEAST_FACTOR = 0.25  # Other cuts never make one nearly free.
_DRAWS, _ENTRANTS = 40, 8
_TIE = 1e-12  # Of two sizes that do the same damage, the larger is taken.


class Narrowing:
    def __init__(self, calibration: Calibration, space: SizeSpace, seed: int) -> None:
        self.space, self.settings = space, calibration.settings
        self.supernet, self.alone = calibration.supernet, calibration.alone
        self.evaluator = Evaluator(
            self.supernet, calibration.windows, self.settings.windows, calibration.checkpointer
        )
        self.evaluator.fresh(self.settings.calibration)  # The terms are fitted to these.
        self.random = np.random.default_rng(seed)
        self.excess: list[list[float]] = []  # (steps, slots): pair terms over own damage
        self.probabilities = np.zeros((len(self.supernet), len(space.candidates)))
        self.metrics: list[Result] = []
        self.standings: list[Result] = []

    def run(self) -> Kept:
        self._learn()
        count = len(self.excess)
        weights = self.random.dirichlet(np.ones(count), _DRAWS)
        drawn = [self.space.best(self.damage(own)) for own in weights]
        paths = np.array([self.space.path(kept) for kept in drawn])
        self.probabilities = np.eye(len(self.space.candidates))[paths].mean(0)
        likeliest = [kept for kept, _ in Counter(drawn).most_common()]
        first = self.space.best(self.damage()), self.space.best(_falling(self.alone))
        entrants = list(dict.fromkeys([*first, *likeliest]))[:_ENTRANTS]
        order = self.evaluator.race(entrants, max(1, self.evaluator.windows // 2))
        self.standings = standings(order, self.space.architecture)
        return order[0].path

    def damage(self, weights: np.ndarray | None = None) -> Damage:
        """Each slot's own, times the factor that the other cuts put on it."""
        factors = 1 + shrunk_means(np.array(self.excess), weights) if self.excess else 1
        scales = np.broadcast_to(factors, len(self.alone)).clip(min=_LEAST_FACTOR)
        return _falling([scale * own for scale, own in zip(scales, self.alone, strict=True)])

    def _learn(self) -> None:
        steps = self.settings.steps or _STEPS
        with Bar("sizes", steps) as bar:
            for step in range(1, steps + 1):
                kept = self.space.best(self.damage())
                numbers = self.evaluator.fresh(self.evaluator.text_windows.at_once)
                key = ["gradient", kept, numbers.start]
                divergence, *lost = self.evaluator.once(key, partial(self._gradient, kept, numbers))
                self.excess.append(self._excess(kept, np.array(lost)))
                self.metrics.append({"step": step, "phase": ARCHITECTURE, "loss": divergence})
                bar.status = f"divergence {divergence:.3f}"
                bar.advance()

    def _excess(self, kept: Kept, lost: np.ndarray) -> list[float]:
        """`lost` has all slots' sizes in one row."""
        slots, found = np.split(lost, np.cumsum([len(own) for own in self.alone])[:-1]), []
        for own, gradient, rung in zip(self.alone, slots, self.space.rungs(kept), strict=True):
            # The gradient also has the slot's own cut, which shares the terms that both lack.
            pairs = gradient - 2 * own[np.arange(len(own)).clip(min=rung)]
            narrower = slice(len(own) > 2, None)  # Emptying is too large a step for a gradient.
            found.append(pairs[narrower].sum() / max(own[narrower].sum(), _TIE))
        return found

    def _gradient(self, kept: Kept, numbers: range) -> list[float]:
        """The divergence, and behind it what each size of each slot adds to it, to first order."""
        supernet, batch = self.supernet, self.evaluator.text_windows.get(numbers)
        objective = self.evaluator.text_windows.objective
        with torch.no_grad():
            wanted = predict(supernet, supernet.whole, batch, objective)
        hidden, gates = supernet.gated(batch.tokens, kept)
        found = objective.predict(supernet.head, hidden, batch.scored)
        divergence = objective.divergence(found, wanted)
        divergence.backward()
        lost = torch.cat([lost_by_size(own).sum((0, 1)) for own in gates])
        return [divergence.item(), *lost.tolist()]


def shrunk_means(samples: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Each column's mean, drawn to the median of all as far as it is noise (empirical Bayes)."""
    means = samples.mean(0)
    centre = np.median(means)
    if len(samples) < 2:
        return np.full_like(means, centre)
    noise = samples.var(0, ddof=1) / len(samples)
    signal = max(0.0, (median_abs_deviation(means, scale="normal") ** 2 - np.median(noise)).item())
    trust = signal / (signal + noise + _TIE)
    return centre + trust * (np.average(samples, 0, weights) - centre)


def _falling(damage: Damage) -> Damage:
    """A cut never counts as a gain."""
    return [(np.maximum.accumulate(own[::-1]) + _TIE * np.arange(len(own)))[::-1] for own in damage]
