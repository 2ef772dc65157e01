"""The method `sliding`: which layers keep full attention, and how wide the others' window is.

1. Every attention slot mixes `s` and `w` by a Gumbel softmax over the choices with the budget's
   number of full layers. The logits learn from the divergence from the original, on short rows with
   planted copies. The weights stay frozen.
2. For each window, the likeliest choices within the budget race at the real context.

Throughout, a window keeps the row's first tokens. That stands in for what healing brings about.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.planted import PlantedWindows
from ...evaluate.tasks.text_windows import EvenWindows
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ...supernet.network import Slot
from ...supernet.pretrained.blocks import FIRST_TOKENS, WindowedAttention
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

_WINDOWS_IN_CONTEXT = 32, 16, 8, 4  # of the windows that are tried
_SEARCH_LENGTH, _WINDOWS_IN_SEARCH = 512, 8  # tokens in a row, and windows in that
_STEPS, _LR, _NOISE = 32, 0.25, 0.5
_TEMPERATURES = 2.0, 0.4  # the first and the last
_ENTRANTS = 8
_FULL = 0  # the column of `s` in the logits


def window_sizes(settings: PruneConfig) -> list[int]:
    """Those to choose among: powers of two, unless one is given. None without a context."""
    if settings.context is None:
        return []
    if settings.sliding_window:
        return [settings.sliding_window]
    return [2 ** int(np.log2(max(2, settings.context / parts))) for parts in _WINDOWS_IN_CONTEXT]


def full_layers(supernet: PretrainedSupernet, table: CostTable, config: Config) -> dict[int, int]:
    """For each window with which anything fits the budgets, the most full layers that do."""
    whole, layers, search = supernet.architecture, len(supernet.blocks) // 2, config.search
    prices = {"budget": table, "cache budget": table.of_cache}
    given = {"budget": search.budget, "cache budget": search.cache_budget}
    budgets = {name: budget for name, budget in given.items() if budget is not None}

    def with_full(count: int, window: int) -> Architecture:
        return supernet.architecture_of(supernet.sliding_path(range(count), window))

    def exceeded(architecture: Architecture) -> list[str]:
        return [
            name
            for name, budget in budgets.items()
            if prices[name].ticks(architecture) > prices[name].limit(Budget.parse(budget), whole)
        ]

    if not exceeded(whole):
        raise InputError("The whole model fits the budget, so nothing need go. Give a lower one.")
    counts = {
        window: max(k for k in range(layers) if not k or not exceeded(with_full(k, window)))
        for window in supernet.windows
    }
    if not any(counts.values()):
        least = with_full(1, min(supernet.windows))
        name = exceeded(least)[0]
        raise InputError(
            f"No model with one full layer and windows of {min(supernet.windows):,} fits the "
            f"{name} {budgets[name]}. The least possible one is "
            f"{np.ceil(1000 * prices[name].fraction(least, whole)) / 1000}."
        )
    return {window: count for window, count in counts.items() if count}


class SlidingSearch:
    """`counts` is as `full_layers` returns it."""

    def __init__(
        self,
        supernet: PretrainedSupernet,
        text: EvenWindows,
        counts: dict[int, int],
        settings: PruneConfig,
        checkpointer: Checkpointer,
    ) -> None:
        self.supernet, self.counts, self.steps = supernet, counts, settings.steps or _STEPS
        self.short_rows = PlantedWindows(text, min(text.length, _SEARCH_LENGTH))
        long_rows = PlantedWindows(text, text.length)
        self.evaluator = Evaluator(supernet, long_rows, settings.windows, checkpointer)
        self.logits = torch.zeros(len(supernet.blocks) // 2, 2, requires_grad=True)
        self.generator = torch.Generator().manual_seed(text.seed)
        self.metrics: list[Result] = []

    def run(self) -> Result:
        """The result's fields on the choice. Its candidates are `s`, the chosen `w`, and `f`."""
        self._learn(self._space(int(np.median(list(self.counts.values())))))
        logits, entrants = self.logits.detach().double().numpy(), {}
        for window, count in self.counts.items():
            for choice in self._space(count).best(logits, _ENTRANTS // len(self.counts)):
                full = np.flatnonzero(np.array(choice) == _FULL).tolist()
                entrants[self.supernet.sliding_path(full, window)] = window, choice
        self.evaluator.unused_windows(self.steps)  # The logits are fitted to these.
        first = max(1, self.evaluator.window_count // 8)
        winner, finalists = self.evaluator.race(list(entrants), first)
        window, choice = entrants[winner]
        candidates = BlockSpec("s"), window_spec(window), BlockSpec("f")
        return {
            "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in candidates],
            "path": [index for mixer in choice for index in (mixer, len(candidates) - 1)],
            "probabilities": self._probabilities(self._space(self.counts[window])),
            "finalists": finalists,
        }

    def _space(self, count: int) -> Space:
        """The choices for the attention slots alone in which exactly `count` are full."""
        candidates = BlockSpec("s"), BlockSpec("w")
        counter = CostTable(metric="cache", tick=1, base=0, blocks={"s": 1, "w": 0})
        return Space(candidates, len(self.logits), counter, count, packed=False, floor=count)

    def _probabilities(self, space: Space) -> list[list[float]]:
        """(slots, 3), with the feed-forwards' slots between those of the attentions."""
        marginals = space.marginals(self.logits.detach().double().numpy()).round(4).tolist()
        return [row for mixer in marginals for row in ([*mixer, 0.0], [0.0, 0.0, 1.0])]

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
        window, route = max(1, rows.length // _WINDOWS_IN_SEARCH), []
        for slot, block in enumerate(supernet.each_block()):
            if block.attends:
                sliding = WindowedAttention.like(block, window, FIRST_TOKENS)
                route.append(
                    Slot([block, sliding], mix[supernet.layer_of(slot)].to(supernet.dtype))
                )
            else:
                route.append(Slot([block]))
        tokens, scored, _ = rows.get([step])
        with torch.no_grad():
            wanted = rows.objective.predict(supernet.head, supernet.hidden(tokens), scored)
        hidden = supernet.hidden(tokens, route=route)
        predicted = rows.objective.predict(supernet.head, hidden, scored)
        divergence = rows.objective.divergence(predicted, wanted)
        [gradient] = torch.autograd.grad(divergence, mix)
        return [divergence.item(), *gradient.flatten().tolist()]
