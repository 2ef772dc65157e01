"""A search's race within one budget: who enters, their short trainings, and what is reported."""

import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from ...evaluate.runtime.files import atomic
from ...evaluate.runtime.progress import Bar
from ...supernet.weights import write_network
from ..config.search import Limit
from ..costs.budgets import PLAIN, deepest_plain, price, rule_made
from ..costs.space import SupernetPath
from ..reporting.statistics import race_noise, race_weights
from ..reporting.tables import beats_plain
from ..runs.run import Result
from ..trials.pool import TrialRunner
from ..trials.trial import Rung
from .gumbel import SoftMixture
from .halving import Entrant, race, total_steps
from .searcher import Searcher

_SUPERNET = "supernet"  # the origin of an entrant that a supernet proposed

ByWidth = Mapping[int, Sequence[SupernetPath]]


def search_seed(searchers: Sequence[Searcher]) -> Result:
    """Train one seed's supernets, and race their proposals within each budget."""
    settings, seed = searchers[0].config.search, searchers[0].seed
    started = time.perf_counter()
    proposals = {searcher.width: searcher.train_supernet() for searcher in searchers}
    trained = time.perf_counter()
    front = []
    for k, budget in enumerate(settings.all_budgets):
        race = Race(searchers, budget, f"race-{seed}-budget-{k}" if k else f"race-{seed}")
        by_width = {width: proposals[width][budget] for width in race.spaces}
        standings = race.run(by_width)
        front.append({"budget": budget} | race.describe_race(standings))
        if not k:
            result = race.describe(by_width, standings)
    times = {"supernet": trained - started, "race": time.perf_counter() - trained}
    return result | ({"front": front} if settings.budgets else {}) | {"times": times}


class Race:
    """Successive halving among the paths of one seed's supernets. `name` names its checkpoints."""

    def __init__(self, searchers: Sequence[Searcher], budget: Limit, name: str) -> None:
        self.searchers = {each.width: each for each in searchers if budget in each.spaces}
        self.spaces = {width: each.spaces[budget] for width, each in self.searchers.items()}
        self.name = name
        self.widest = self.searchers[max(self.searchers)]
        self.settings = self.widest.config.search

    def run(self, proposals: ByWidth) -> list[Entrant]:
        """Successive halving of the best proposals and the rule-made strings. Winner first."""
        settings, source_slots = self.settings, self.settings.source_slots
        proposed = self._round_robin(proposals)
        if not settings.race.first_round or (settings.method == "par" and not settings.widths):
            width, path = proposed[0]
            return [Entrant(path, _SUPERNET, width=width)]
        origins = {key: [_SUPERNET] for key in proposed}
        for width, space in self.spaces.items():
            rules = {}
            if settings.race.rule_made:
                rules = rule_made(space.slots, space.allows, space.candidates, source_slots)
            with_plain = settings.widths or not settings.race.rule_made
            if with_plain and (plain := deepest_plain(space.slots, space.allows, source_slots)):
                rules[PLAIN] = plain
            for name, architecture in rules.items():
                origins.setdefault((width, space.path(architecture)), []).append(name)
        return self._successive_halving(
            [
                Entrant(path, " and ".join(names), width=width, control=PLAIN in names)
                for (width, path), names in origins.items()
            ]
        )

    def _round_robin(self, proposals: ByWidth) -> list[tuple[int, SupernetPath]]:
        """Pick entrants round-robin from the widths: the baseline's first, then from the widest.

        Supernets of different widths cannot be compared by their losses: a wider one has shorter
        paths, whose blocks disturb each other more. Several budgets share the entrants.
        """
        widths = sorted(proposals, key=lambda w: (self.spaces[w].table.reference is not None, -w))
        turns = zip_longest(*([(width, path) for path in proposals[width]] for width in widths))
        count = max(len(widths), self.settings.race.entrants // len(self.settings.all_budgets))
        return [entry for turn in turns for entry in turn if entry][:count]

    def _successive_halving(self, entrants: list[Entrant]) -> list[Entrant]:
        """Each rung runs one trial for every entrant that is left.

        All entrants start from their supernet's weights, and train on the same batches.
        """
        context = self.widest.context  # It sets the memory that each worker is allowed.
        checkpointer = context.checkpointer
        first = max(1, round(self.settings.race.first_round * self.widest.alternation.steps))
        names = {entrant: f"{self.name}-{k}" for k, entrant in enumerate(entrants, 1)}
        by_name = {name: entrant for entrant, name in names.items()}

        def trials(running: list[Entrant], until: int) -> list[Rung]:
            return [
                Rung(
                    name=f"{names[entrant]}-to-{until}",
                    entrant=names[entrant],
                    architecture=str(self.spaces[entrant.width].architecture(entrant.path)),
                    seed=self.widest.seed,
                    steps=until - entrant.steps,
                    first=first,
                    until=until,
                )
                for entrant in running
            ]

        def write_start_weights(trial: Any) -> None:
            entrant = by_name[trial.entrant]
            model = self.searchers[entrant.width].supernet.extract(entrant.path)
            with atomic(trial.start_file(checkpointer)) as temporary:
                write_network(model, temporary, architecture=trial.architecture)

        def run_rung(running: list[Entrant], until: int) -> list[float | None]:
            results = runner.run(trials(running, until), bar, write_start_weights)
            return [result["loss"] for result in results]

        def retire(entrant: Entrant) -> None:
            checkpointer.world.on_rank0(lambda: checkpointer.discard(names[entrant]))

        total = total_steps(len(entrants), first)
        with TrialRunner(context, trials(entrants, first)) as runner, Bar("race", total) as bar:
            return race(entrants, first, run_rung, retire)

    def describe_race(self, standings: list[Entrant]) -> Result:
        """The recommendation, every entrant that was trained, and the best plain one among them."""
        chosen = _recommended(standings)
        result = self._priced(chosen) | {"d_model": chosen.width, "origin": chosen.origin}
        result["race"] = [
            self._priced(e) | {"origin": e.origin, "steps": e.steps, "losses": e.losses}
            for e in standings
            if e.losses
        ]
        if plain := _best_plain(standings):
            result["plain"] = self._priced(plain) | _lead_over(plain, standings)
        return result

    def describe(self, proposals: ByWidth, standings: list[Entrant]) -> Result:
        """`describe_race`, with what the supernet of the recommended width has learned."""
        winner = _recommended(standings)
        searcher, space = self.searchers[winner.width], self.spaces[winner.width]
        method, metrics = searcher.method, searcher.metrics
        probabilities = method.probabilities()
        losses = {"discrete": searcher.path_loss(winner.path)}
        if isinstance(method, SoftMixture):
            weights = torch.from_numpy(probabilities).to(searcher.supernet.logits)
            losses["soft"] = searcher.held_out_loss(searcher.supernet.mixture(weights))
        result = self.describe_race(standings) | {
            "supernet_choice": str(space.architecture(proposals[winner.width][0])),
            "argmax": self._argmax(winner.width),
            "supernet_loss": losses,
            "seed": searcher.seed,
            "steps": metrics[-1]["step"],
            "converged": metrics[-1]["step"] < searcher.alternation.steps,
            "candidates": [{"block": str(s), "name": s.kind.name} for s in space.candidates],
            "path": list(winner.path),
            "probabilities": probabilities.tolist(),
            "logits": method.logits().tolist(),
        }
        weights_after = race_weights([entrant.losses for entrant in standings])
        if result["race"]:
            chosen = np.eye(len(space.candidates))[[list(e.path) for e in standings]]
            result["race_probabilities"] = np.tensordot(weights_after, chosen, 1).tolist()
        if self.settings.widths:
            result["widths"] = [
                {
                    "d_model": width,
                    "supernet_choice": str(self.spaces[width].architecture(paths[0])),
                    "argmax": self._argmax(width),
                    "supernet_loss": self.searchers[width].path_loss(paths[0]),
                    "probability": float(weights_after @ [e.width == width for e in standings]),
                }
                for width, paths in proposals.items()
            ]
        return result

    def _argmax(self, width: int) -> str:
        """Each slot's likeliest block. With widths, as far as the budget allows."""
        probabilities, space = self.searchers[width].method.probabilities(), self.spaces[width]
        path = space.argmax(probabilities) if self.settings.widths else probabilities.argmax(1)
        return str(space.architecture(path))

    def _priced(self, entrant: Entrant) -> Result:
        space = self.spaces[entrant.width]
        architecture = space.architecture(entrant.path)
        fields: Result = {"architecture": str(architecture)}
        if self.settings.widths:
            fields["d_model"] = entrant.width
        fields |= price(space.table, architecture, self.settings)
        return fields | ({"kept": space.spell(entrant.path)} if self.settings.within else {})


def _recommended(standings: list[Entrant]) -> Entrant:
    """The race's winner, unless its lead over the best plain model is within the noise."""
    plain = _best_plain(standings)
    return standings[0] if not plain or beats_plain(_lead_over(plain, standings)) else plain


def _best_plain(standings: list[Entrant]) -> Entrant | None:
    return next((entrant for entrant in standings if entrant.control and entrant.losses), None)


def _lead_over(plain: Entrant, standings: list[Entrant]) -> Result:
    """The plain model's loss in its last rung, the winner's lead there, and the race's noise."""
    loss, ours = plain.losses[-1], standings[0].losses[len(plain.losses) - 1]
    return {
        "loss": loss,
        "lead": None if loss is None or ours is None else loss - ours,
        "noise": race_noise([entrant.losses for entrant in standings if entrant.losses]),
    }
