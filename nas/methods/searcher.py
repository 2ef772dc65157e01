"""Trains one supernet, for one seed and one model width, and ranks its paths."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...evaluate.measure.memory import Footprint, training_footprint
from ...evaluate.measure.perplexity import sample_loss
from ...evaluate.runtime.progress import Bar
from ...search_spaces import Architecture
from ...supernet import Supernet
from ...supernet.network import Route
from ...supernet.weights import inherit
from ..config.schema import Config
from ..config.search import Limit
from ..costs.rules import race_rules
from ..costs.space import Space, SupernetPath
from ..runs.pretrained import PretrainedEncoder
from ..trials.trial import TrialContext
from .gumbel import BudgetedMixture, SoftMixture
from .phases import Alternation, Method
from .single_path import SinglePaths

Spaces = Mapping[int, Mapping[Limit, Space]]  # by model width, then by budget
Proposals = dict[Limit, list[SupernetPath]]  # for each budget, the supernet's first choice first


def build_supernet(config: Config, vocabulary: int) -> Supernet:
    settings = config.search
    model = config.model.model_copy(update={"norm": settings.norm or config.model.norm})
    sharing: Any = "slot" if settings.method == "par" or settings.menu else "role"
    candidates, slots = settings.candidates, settings.slots
    return Supernet(candidates, slots, model, vocabulary, sharing, settings.menu, settings.nested)


def search_footprint(config: Config, vocabulary: int, ranks: int) -> Footprint:
    with torch.device("meta"):
        supernet = build_supernet(config, vocabulary)
    if config.search.method == "par":
        route = supernet.mixture(supernet.logits)
    elif config.search.within:
        route = supernet.single([supernet.candidates.index(s) for s in config.search.baseline])
    else:  # Paths differ in size. One that cycles through the candidates is about average.
        blocks = [k for k, spec in enumerate(supernet.candidates) if not spec.kind.skips]
        menus = ([k for k in blocks if menu[k]] for menu in supernet.menu)
        route = supernet.single([row[slot % len(row)] for slot, row in enumerate(menus)])
    return training_footprint(supernet, route, config.supernet_recipe, ranks)


class Searcher:
    """One supernet and its training. It reads only the training text, and holds out a part of it.

    `spaces` has one for each budget within which anything fits at the width of the context's model.
    """

    def __init__(
        self,
        context: TrialContext,
        spaces: Mapping[Limit, Space],
        seed: int,
        pretrained: PretrainedEncoder | None = None,
    ) -> None:
        self.context, self.config, self.spaces, self.seed = context, context.config, spaces, seed
        self.checkpointer, self.world = context.checkpointer, context.checkpointer.world
        self.width = self.config.model.d_model
        self.fitted, self.held_out = context.split(seed)
        torch.manual_seed(seed)
        self.supernet = build_supernet(self.config, context.vocabulary).to(context.device)
        if pretrained:
            sources = ((block, k) for k, row in enumerate(self.supernet.grid) for block in row)
            inherit(self.supernet, sources, pretrained.body())
        self.method = self._method()
        rules = [path for each in spaces.values() for path in race_rules(each, self.config.search)]
        self.alternation = Alternation(self.method, self.fitted, self.held_out, self.world, rules)

    def _method(self) -> Method:
        settings = self.config.search
        space, *others = self.spaces.values()
        if settings.method == "race":
            return SinglePaths(self.supernet, space, settings.race, self.seed, others)
        mixture = BudgetedMixture if settings.par.within_budget else SoftMixture
        return mixture(self.supernet, space, settings.par, self.seed)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The supernet's log. It ends before the planned last step if the method converged."""
        return self.alternation.metrics

    def train_supernet(self) -> Proposals:
        name, title = f"search-{self.seed}", "supernet"
        if self.config.search.widths:
            name, title = f"{name}-width-{self.width}", f"supernet of width {self.width}"
        with Bar(title, self.alternation.steps, "supernet") as bar:
            self.checkpointer.run_loop(name, self.alternation, bar)
        self.alternation.trainer.optimizer.state.clear()  # It is twice the size of the supernet.
        proposals = {}
        for k, (budget, space) in enumerate(self.spaces.items()):
            stored_as = f"{name}-budget-{k}" if k else name
            paths = self.checkpointer.once(stored_as, partial(self._rank, space))
            proposals[budget] = [tuple(path) for path in paths]
        return proposals

    def _rank(self, space: Space) -> list[SupernetPath]:
        """A mixture's one path, or the single-path shortlist by held-out loss."""
        if isinstance(self.method, BudgetedMixture):
            return [space.argmax(self.method.probabilities())]
        if not isinstance(self.method, SinglePaths):
            return space.best(self.method.logits())
        ranked = sorted(self.method.shortlist(space), key=self.path_loss)
        # Paths that use the same weights in the same order hardly differ, so only the best stays.
        kinds: dict[object, SupernetPath] = {}
        for path in ranked:
            kinds.setdefault(tuple(self.supernet.hosts[choice] for choice in path), path)
        return list(kinds.values())

    def architecture(self, path: SupernetPath) -> Architecture:
        return self.method.space.architecture(path)

    def path_loss(self, path: SupernetPath) -> float:
        """The held-out loss of `path` with the supernet's weights."""
        return self.held_out_loss(self.supernet.single(path))

    def held_out_loss(self, route: Route) -> float:
        count = self.config.search.judging_batches
        return sample_loss(self.supernet, self.held_out, count, route, self.world)


def build_searchers(
    context: TrialContext, spaces: Spaces, seed: int, pretrained: PretrainedEncoder | None = None
) -> list[Searcher]:
    steps = {"steps": supernet_steps(context.config, spaces)}
    settings = context.config.search.model_copy(update=steps)
    config = context.config.model_copy(update={"search": settings})
    return [
        Searcher(replace(context, config=config.at_width(width)), by_budget, seed, pretrained)
        for width, by_budget in spaces.items()
    ]


def supernet_steps(config: Config, spaces: Spaces) -> int:
    """The supernet's training steps. A looser budget makes each slower, so it gets fewer."""
    settings, steps = config.search, config.supernet_recipe.steps
    if settings.steps:
        return steps
    lowest = min(
        1 if space.limit is None else min(1, space.limit / space.table.whole(settings.baseline))
        for by_budget in spaces.values()
        for space in by_budget.values()
    )
    # In tenths, so that a budget in milliseconds hardly moves them with the noise of the table.
    share = round(settings.steps_budget / max(lowest, settings.steps_budget), 1)
    return max(2, round(share * steps))
