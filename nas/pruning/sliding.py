"""Which layers keep full attention, how wide the others' window is, and the feed-forwards' width.

1. Every full attention mixes `s` and `w` by a Gumbel softmax over the choices with the budget's
   number of full layers. The logits learn from the divergence from the original, on short rows with
   planted copies. The weights stay frozen.
2. The ways to spend the budget race at the real context, each with its likeliest layers.
"""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.planted import QUARTERS, PlantedWindows
from ...evaluate.tasks.text_windows import EvenWindows
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ...supernet.network import Slot
from ...supernet.pretrained.families import own_window
from ...supernet.pretrained.sizes import window_spec
from ...supernet.pretrained.supernet import PretrainedSupernet
from ...supernet.supernet import gumbel_like
from ..config.schema import Config, PruneConfig
from ..config.search import ARCHITECTURE, Budget
from ..costs.space import Space
from ..costs.table import CostTable
from ..methods.gumbel import Marginals
from ..runs.run import Result
from .evaluator import Evaluator

_LONGEST_WINDOW = 1024  # tokens: it bounds healing's rows, and the scores in transformers' check
_HALVINGS = 3  # of the longest window, which give the others that are tried
SEARCH_LENGTH, _WINDOWS_IN_SEARCH = 512, 8  # tokens in a row, and windows in that
STEPS, _LR, _NOISE = 32, 0.25, 0.5
_TEMPERATURES = 2.0, 0.4  # the first and the last
_WIDTHS = 4  # of the feed-forwards: the widest that fit are tried
_FULL = 0  # the column of `s` in the logits


class Allocation(NamedTuple):
    """One way to spend the budgets."""

    full: int  # layers
    window: int
    feed_forward: BlockSpec


def window_sizes(settings: PruneConfig, model_config: Any) -> list[int]:
    """Those to choose among. None without a context, and none above the model's own window."""
    if settings.context is None:
        return []
    if settings.sliding_window:
        return [settings.sliding_window]
    longest = 2 ** int(np.log2(min(settings.context / 4, _LONGEST_WINDOW)))
    sizes = {max(2, longest >> k) for k in range(_HALVINGS + 1)}
    if own := own_window(model_config):
        sizes = {min(size, own) for size in sizes} | ({own} if own < settings.context else set())
    return sorted(sizes)


def allocations(supernet: PretrainedSupernet, table: CostTable, config: Config) -> list[Allocation]:
    """For each window and width with which anything fits the budgets, the most full layers."""
    whole, layers, search = supernet.architecture, supernet.full_layers, config.search
    prices = {"budget": table, "cache budget": table.of_cache}
    given = {"budget": search.budget, "cache budget": search.cache_budget}
    budgets = {name: budget for name, budget in given.items() if budget is not None}

    def built(full: int, window: int, feed_forward: BlockSpec) -> Architecture:
        return supernet.architecture_of(supernet.sliding_path(layers[:full], window, feed_forward))

    def exceeded(architecture: Architecture) -> list[str]:
        return [
            name
            for name, budget in budgets.items()
            if prices[name].ticks(architecture) > prices[name].limit(Budget.parse(budget), whole)
        ]

    if not exceeded(whole):
        raise InputError("The whole model fits the budget, so nothing need go. Give a lower one.")
    widths = [spec for spec in supernet.candidates if spec.letter == "f"]  # the widest first
    found: dict[tuple[int, int], Allocation] = {}
    for width, window in product(widths, supernet.windows):
        fitting = [k for k in range(1, len(layers) + 1) if not exceeded(built(k, window, width))]
        if fitting:  # A narrower width must gain a full layer.
            found.setdefault((fitting[-1], window), Allocation(fitting[-1], window, width))
    if not found:
        least = built(1, min(supernet.windows), widths[-1])
        name = exceeded(least)[0]
        could_narrow = name == "budget" and not supernet.narrows
        raise InputError(
            f"No model with one full layer and windows of {min(supernet.windows):,} fits the "
            f"{name} {budgets[name]}. The least possible one is "
            f"{np.ceil(1000 * prices[name].fraction(least, whole)) / 1000}."
            + (" With --method narrow, the feed-forwards may shrink too." if could_narrow else "")
        )
    widest = [*dict.fromkeys(each.feed_forward for each in found.values())][:_WIDTHS]
    return [each for each in found.values() if each.feed_forward in widest]


class SlidingSearch:
    def __init__(
        self,
        supernet: PretrainedSupernet,
        text: EvenWindows,
        allocations: list[Allocation],
        settings: PruneConfig,
        checkpointer: Checkpointer,
    ) -> None:
        self.supernet, self.allocations = supernet, allocations
        self.layers, self.steps = supernet.full_layers, settings.steps or STEPS
        # The copies must lie beyond the windows that the model has already.
        own = own_window(supernet.model.config) or 0
        self.short_rows = PlantedWindows(text, max(SEARCH_LENGTH, QUARTERS * own))
        self.short_window = (
            min(own, text.length // QUARTERS) or self.short_rows.length // _WINDOWS_IN_SEARCH
        )
        long_rows = PlantedWindows(text, text.length)
        self.evaluator = Evaluator(supernet, long_rows, settings.windows, checkpointer)
        self.logits = torch.zeros(len(self.layers), 2, requires_grad=True)
        self.generator = torch.Generator().manual_seed(text.seed)
        self.metrics: list[Result] = []

    def run(self) -> Result:
        """The result's fields on the choice. Its candidates are `s`, and the chosen `w` and `f`."""
        if counts := [each.full for each in self.allocations if each.full < len(self.layers)]:
            self._learn(self._space(int(np.median(counts))))
        entrants = {
            self.supernet.sliding_path(self.likeliest(each.full), *each[1:]): each
            for each in self.allocations
        }
        self.evaluator.unused_windows(self.steps)  # The logits are fitted to these.
        first = max(1, self.evaluator.window_count // 8)
        # On so few rows the loss is noise.
        winner, finalists = self.evaluator.race(list(entrants), first, counts_loss=False)
        full, window, feed_forward = entrants[winner]
        candidates = BlockSpec("s"), window_spec(window), feed_forward
        return {
            "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in candidates],
            "path": list(map(candidates.index, self.supernet.architecture_of(winner))),
            "probabilities": self._probabilities(self._space(full)),
            "finalists": finalists,
        }

    def likeliest(self, count: int) -> list[int]:
        """The argmax among the choices with so many full layers."""
        [choice] = self._space(count).best(self.logits.detach().double().numpy())
        return [layer for layer, index in zip(self.layers, choice, strict=True) if index == _FULL]

    def _space(self, count: int) -> Space:
        """The choices for the full attentions alone, in which exactly `count` stay so."""
        candidates = BlockSpec("s"), BlockSpec("w")
        counter = CostTable(metric="cache", tick=1, base=0, blocks={"s": 1, "w": 0})
        return Space(candidates, len(self.layers), counter, count, packed=False, floor=count)

    def _probabilities(self, space: Space) -> list[list[float]]:
        """(slots, 3), with the slots that have no choice among the others."""
        rows = np.tile([[0.0, 1, 0], [0, 0, 1]], (len(self.supernet.blocks) // 2, 1))
        rows[::2][self.layers, :2] = space.marginals(self.logits.detach().double().numpy())
        return rows.round(4).tolist()

    def _learn(self, space: Space) -> None:
        optimizer = torch.optim.Adam([self.logits], _LR)
        with Bar("search", self.steps) as bar:
            for step, temperature in enumerate(np.geomspace(*_TEMPERATURES, self.steps)):
                noisy = self.logits + _NOISE * gumbel_like(self.logits, self.generator)
                weights = Marginals.apply(noisy / temperature, space)
                measure = partial(self._gradient, weights.detach(), step)
                divergence, *gradient = self.evaluator.once(["gates", step], measure)
                optimizer.zero_grad()
                # That of the divergence's logarithm, so that every row counts alike.
                weights.backward(torch.tensor(gradient).view_as(weights) / max(divergence, 1e-9))
                optimizer.step()
                entry = {"step": step + 1, "phase": ARCHITECTURE, "loss": divergence}
                self.metrics.append(entry | {"probabilities": self._probabilities(space)})
                bar.status = f"divergence from the original {divergence:.3f}"
                bar.advance()

    def _gradient(self, weights: Tensor, step: int) -> list[float]:
        """The mixture's divergence on one row, and behind it its gradient in `weights`."""
        supernet, rows = self.supernet, self.short_rows
        mix = weights.to(supernet.device).requires_grad_()
        tokens, scored, _, positions = rows.get([step])
        whole = supernet.route_at(positions)
        route = list(whole)
        for layer, shares in zip(self.layers, mix.to(supernet.dtype), strict=True):
            sliding = supernet.windowed(2 * layer, self.short_window).at(positions)
            route[2 * layer] = Slot([*whole[2 * layer].blocks, sliding], shares)
        with torch.no_grad():
            original = supernet.hidden(tokens, route=whole)
            wanted = rows.objective.predict(supernet.head, original, scored)
        hidden = supernet.hidden(tokens, route=route)
        predicted = rows.objective.predict(supernet.head, hidden, scored)
        divergence = rows.objective.divergence(predicted, wanted)
        [gradient] = torch.autograd.grad(divergence, mix)
        return [divergence.item(), *gradient.flatten().tolist()]
