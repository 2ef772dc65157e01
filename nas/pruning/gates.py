"""The default method: a Gumbel gate on every slot, drawn only as choices within the budget.

A gate's logit is the damage that emptying its slot does. The damage is measured as the divergence
from the whole model's predictions, which is never negative, and less noisy than the loss.
"""

import numpy as np

from ...evaluate.progress import Bar
from ...supernet.pretrained.slots import Kept
from ..config import ARCHITECTURE, WARM_UP, PruneConfig
from ..race import Entrant, race, rounds
from ..runs import Result
from ..space import Path
from .judge import Judge
from .limits import CANDIDATES, EMPTY, Limit, as_kept, without

_SURVEY_WINDOWS = 2
_PATHS = 6  # on each window
_TEMPERATURES = 0.15, 0.03  # first and last, as shares of a good choice's damage
_PRIOR_ERROR = 0.5  # of a slot's damage alone as a guess at its damage in company
_NOISE = 0.15  # of one measurement
_ITERATIONS = 6
_ENTRANTS = 16
_WINDOWS_TO_TRUST_THE_LOSS = 8
_LEAST = 1e-9


class Gates:
    def __init__(self, judge: Judge, limit: Limit, settings: PruneConfig, seed: int) -> None:
        self.judge, self.limit, self.settings = judge, limit, settings
        self.random = np.random.default_rng(seed)
        self.windows_used = 0
        self.alone = self.damage = self._survey()
        self.space = limit.space(anchor=2 * int(self.alone[::2].argmax()))
        self.temperature = _TEMPERATURES[0]
        self.metrics: list[Result] = []
        self.standings: list[Result] = []

    def run(self) -> Kept:
        self._learn()
        return self._race()

    def logits(self) -> np.ndarray:
        logits = np.zeros((len(self.damage), len(CANDIDATES)))
        logits[:, EMPTY] = -self.damage
        best = np.array(self.space.best(logits)[0]) == EMPTY
        return logits / (self.temperature * self.damage[best].sum())

    def probabilities(self) -> np.ndarray:
        return self.space.marginals(self.logits())

    def _fresh(self, count: int) -> range:
        self.windows_used += count
        return range(self.windows_used - count, self.windows_used)

    def _survey(self) -> np.ndarray:
        """Each slot's damage when it alone is empty."""
        whole, damage = self.judge.slots.whole, np.zeros(self.limit.slots)
        free = self.limit.removable(whole)
        found = self.judge.damage([without(whole, k) for k in free], self._fresh(_SURVEY_WINDOWS))
        damage[free] = found[:, 1]
        return damage.clip(min=_LEAST)

    def _learn(self) -> None:
        """Draw paths, measure them on a new window, and fit the damages to all paths so far."""
        steps, (first, last) = self.settings.steps or self._usual_steps(), _TEMPERATURES
        trials: list[tuple[np.ndarray, np.ndarray]] = []
        self._log(WARM_UP, float(self.alone.mean()))
        with Bar("gates", steps) as bar:
            for step in range(steps):
                self.temperature = first * (last / first) ** (step / max(1, steps - 1))
                paths = self.space.draw_distinct(_PATHS, self.random, self.logits())
                found = self.judge.damage(list(map(as_kept, paths)), self._fresh(1))[:, 1]
                trials.append((np.array(paths) == EMPTY, found))
                self.damage = fit_damage(self.alone, trials)
                self._log(ARCHITECTURE, float(found.mean()))
                bar.status = "divergence {loss:.3f}  {architecture}".format(**self.metrics[-1])
                bar.advance()

    def _usual_steps(self) -> int:
        """About a quarter of the measurements that greedy removal would take."""
        free, gone = (
            np.count_nonzero(self.alone > _LEAST),
            self.space.best(self.logits())[0].count(EMPTY),
        )
        return max(1, round(gone * (free - gone / 2) * self.judge.windows / (6 * _PATHS)))

    def _race(self) -> Kept:
        """Successive halving among the likeliest paths, on more windows each round."""
        entrants = [Entrant(path, "gates") for path in self.space.best(self.logits(), _ENTRANTS)]
        sums = dict.fromkeys(entrants, np.zeros(2))
        first = max(1, self.judge.windows // 8)

        def measure(running: list[Entrant], windows: int) -> list[float | None]:
            added = windows - running[0].steps
            found = self.judge.damage([as_kept(e.path) for e in running], self._fresh(added))
            for entrant, pair in zip(running, found, strict=True):
                sums[entrant] = sums[entrant] + added * pair
                bar.advance(added)
            # The loss is what counts, but on few windows the divergence is the better guide to it.
            trust = windows / (windows + _WINDOWS_TO_TRUST_THE_LOSS)
            return [float(sums[entrant] @ [trust, 1 - trust]) / windows for entrant in running]

        total = sum(n * max(first, windows // 2) for n, windows in rounds(len(entrants), first))
        with Bar("race", total) as bar:
            order = race(entrants, first, measure, retire=lambda entrant: None)
        self.standings = [
            {"architecture": str(self.space.architecture(e.path)), "empty": _empty(e.path)}
            | {"windows": e.steps, "damage": e.losses}
            for e in order
            if e.losses
        ]
        return as_kept(order[0].path)

    def _log(self, phase: str, divergence: float) -> None:
        self.metrics.append(
            {
                "step": len(self.metrics) + 1,
                "phase": phase,
                "loss": divergence,
                "temperature": self.temperature,
                "architecture": str(self.space.architecture(self.space.best(self.logits())[0])),
                "probabilities": self.probabilities().round(4).tolist(),
            }
        )


def fit_damage(alone: np.ndarray, trials: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The damages (slots,) whose sums best explain how the paths on each window differed.

    A trial is the empty slots (paths, slots) and the divergences (paths,) on one window. Windows
    differ by a factor, so logarithms are compared within each. This is Gauss-Newton on the
    damages' logarithms, which the damages `alone` hold in place where the trials say little.
    """
    shift = np.zeros(len(alone))
    for _ in range(_ITERATIONS):
        damage = alone * np.exp(shift)
        curvature, slope = np.eye(len(alone)) / _PRIOR_ERROR**2, -shift / _PRIOR_ERROR**2
        for empty, found in trials:
            predicted = empty @ damage
            shares = empty * damage / predicted[:, None]
            shares -= shares.mean(0)
            curvature += shares.T @ shares / _NOISE**2
            slope += shares.T @ np.log(found.clip(min=_LEAST) / predicted) / _NOISE**2
        shift += np.linalg.solve(curvature, slope).clip(-0.5, 0.5)
    return alone * np.exp(shift)


def _empty(path: Path) -> list[int]:
    """Counted from 1, as in the heatmap."""
    return [slot for slot, choice in enumerate(path, 1) if choice == EMPTY]
