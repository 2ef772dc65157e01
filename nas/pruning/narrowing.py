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
from ..config.search import ARCHITECTURE
from ..costs.space import SupernetPath
from ..runs.run import Result
from .calibration import Calibration
from .evaluator import Evaluator
from .size_spaces import Damage, SizeSpace

STEPS = 8
_LEAST_FACTOR = 0.25  # Other cuts never make one nearly free.
_DRAWS, ENTRANTS = 40, 8
_TIE = 1e-12  # Of two sizes that do the same damage, the larger is taken.


class Narrowing:
    def __init__(self, calibration: Calibration, space: SizeSpace, seed: int) -> None:
        self.space, self.settings = space, calibration.settings
        self.supernet, self.damage_alone = calibration.supernet, calibration.damage_alone
        self.evaluator = Evaluator(
            self.supernet, calibration.windows, self.settings.windows, calibration.checkpointer
        )
        self.evaluator.unused_windows(self.settings.calibration)  # The terms are fitted to these.
        self.random = np.random.default_rng(seed)
        self.interactions: list[list[float]] = []  # (steps, slots): pair terms over damage alone
        self.samples: list[SupernetPath] = []  # the best path under each bootstrap sample
        self.metrics: list[Result] = []
        self.finalists: list[Result] = []

    def run(self) -> SupernetPath:
        self._learn()
        bootstrap = self.random.dirichlet(np.ones(len(self.interactions)), _DRAWS)
        self.samples = [self.space.best(self.damage(weights)) for weights in bootstrap]
        likeliest = [path for path, _ in Counter(self.samples).most_common()]
        first = self.space.best(self.damage()), self.space.best(self._scaled(1))
        paths = list(dict.fromkeys([*first, *likeliest]))[:ENTRANTS]
        winner, self.finalists = self.evaluator.race(
            paths, max(1, self.evaluator.window_count // 2)
        )
        return winner

    def damage(self, weights: np.ndarray | None = None) -> Damage:
        """Each slot's damage alone, times the factor that the other cuts put on it."""
        factors = 1 + shrunk_means(np.array(self.interactions), weights) if self.interactions else 1
        return self._scaled(np.clip(factors, _LEAST_FACTOR, None))

    def _scaled(self, factors: np.ndarray | float) -> Damage:
        is_attention = [sublayer.letter == "s" for sublayer in self.supernet.sublayers]
        scales = factors * np.where(is_attention, self.settings.attention_weight, 1)
        return _monotone([k * alone for k, alone in zip(scales, self.damage_alone, strict=True)])

    def _learn(self) -> None:
        steps, evaluator = self.settings.steps or STEPS, self.evaluator
        with Bar("sizes", steps) as bar:
            for step in range(1, steps + 1):
                path = self.space.best(self.damage())
                numbers = evaluator.unused_windows(evaluator.windows.at_once)
                key = ["gradient", evaluator.key_of(path), numbers.start]
                divergence, *gradient = evaluator.once(key, partial(self._gradient, path, numbers))
                self.interactions.append(self._interactions(path, np.array(gradient)))
                self.metrics.append({"step": step, "phase": ARCHITECTURE, "loss": divergence})
                bar.status = f"divergence {divergence:.3f}"
                bar.advance()

    def _interactions(self, path: SupernetPath, gradient: np.ndarray) -> list[float]:
        """`gradient` has all slots' sizes in one row."""
        by_slot = np.split(gradient, np.cumsum(list(map(len, self.damage_alone)))[:-1])
        slots, ratios = (self.damage_alone, by_slot, self.supernet.size_indices(path)), []
        for alone, total, chosen in zip(*slots, strict=True):
            # The gradient also has the slot's own cut, which shares the terms that both lack.
            pairs = total - 2 * alone[np.arange(len(alone)).clip(min=chosen)]
            first = 1 if len(alone) > 2 else 0  # Emptying is too large a step for a gradient.
            ratios.append(pairs[first:].sum() / max(alone[first:].sum(), _TIE))
        return ratios

    def _gradient(self, path: SupernetPath, numbers: range) -> list[float]:
        """The divergence, and behind it what each size of each slot adds to it, to first order."""
        supernet, windows = self.supernet, self.evaluator.windows
        batch, objective = windows.get(numbers), windows.objective
        with torch.no_grad():
            wanted = objective.predict(supernet.head, supernet.hidden(batch.tokens), batch.scored)
        hidden, gates = supernet.gated_hidden(batch.tokens, path)
        predicted = objective.predict(supernet.head, hidden, batch.scored)
        divergence = objective.divergence(predicted, wanted)
        divergence.backward()
        by_size = torch.cat([slot.loss_by_size().sum((0, 1)) for slot in gates])
        return [divergence.item(), *by_size.tolist()]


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


def _monotone(damage: Damage) -> Damage:
    """A cut never counts as a gain."""
    return [(np.maximum.accumulate(row[::-1]) + _TIE * np.arange(len(row)))[::-1] for row in damage]
