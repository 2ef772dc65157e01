"""The stages of one seed's search: a race for the width, the supernets, and a race for the string.

The rule-made strings enter both races as controls. With `search.finish`, the recommended entrant
trains on to a finished model.
"""

import time
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from ...evaluate.runtime.progress import Bar, Stage
from ..config.schema import Config
from ..config.search import Limit
from ..costs.rules import race_rules
from ..costs.space import SupernetPath
from ..runs.run import Result
from ..trials.trial import Rung
from .halving import Entrant, race, rounds, run_rung, total_steps
from .rungs import Rungs
from .searcher import Searcher
from .standings import SUPERNET, ByWidth, Standings

_FIRST_OF_WIDTHS = 1 / 3  # the share of the race for the width in which all rules run


_RULES = 4  # about so many rule-made strings race at each width


class Found(NamedTuple):
    fields: Result
    last_trial: Rung | None  # which has finished the training of the recommendation


def expected_stages(config: Config) -> list[Stage]:
    """Those of `search_seed`, in training steps, before the cost table says what can enter."""
    settings, steps, widths = config.search, config.supernet_recipe.steps, len(config.widths)
    stages, budgets = [], len(settings.all_budgets)
    if settings.width_round and widths > 1:
        each = settings.width_round * steps * (1 + _FIRST_OF_WIDTHS * (_RULES - 1))
        stages, widths = [Stage("width", widths * each)] * budgets, 1
    blocks_at_once = len(settings.candidates) / 2 if settings.method == "par" else 1
    stages += [Stage("supernet", blocks_at_once * steps)] * widths
    finishing = settings.finish * config.train.steps
    if not (settings.race.first_round and (settings.method == "race" or settings.widths)):
        return [*stages, Stage("train", finishing)]
    entrants = settings.race.entrants // budgets + _RULES * widths
    raced = total_steps(entrants, max(1, round(settings.race.first_round * steps)))
    return [*stages, Stage("race", raced + finishing), *[Stage("race", raced)] * (budgets - 1)]


def search_seed(searchers: Sequence[Searcher]) -> Found:
    """Train one seed's supernets, and race their proposals within each budget."""
    settings, seed = searchers[0].config.search, searchers[0].seed
    names = {
        budget: f"{seed}-budget-{k}" if k else f"{seed}"
        for k, budget in enumerate(settings.all_budgets)
    }
    started = time.perf_counter()
    fields: Result = {}
    if settings.width_round and len(searchers) > 1:
        by_budget = [Race(searchers, b, f"widths-{name}").for_width() for b, name in names.items()]
        fields["width_race"] = by_budget[0][1]
        widths = {width for width, _ in by_budget}
        searchers = [searcher for searcher in searchers if searcher.width in widths]
    chose_width = time.perf_counter()
    proposals = {searcher.width: searcher.train_supernet() for searcher in searchers}
    trained, front = time.perf_counter(), []
    for budget, name in names.items():
        contest = Race(searchers, budget, f"race-{name}")
        by_width = {width: proposals[width][budget] for width in contest.searchers}
        standings = contest.run(by_width)
        front.append({"budget": budget} | standings.describe_race())
        if budget == settings.budget:
            fields |= standings.describe(by_width)
            last_trial = contest.last_trials.get(standings.recommended)
            fields["finalists"] = len(contest.last_trials)
    fields["times"] = {
        "width": chose_width - started,
        "supernet": trained - chose_width,
        "race": time.perf_counter() - trained,
    }
    return Found(fields | ({"front": front} if settings.budgets else {}), last_trial)


class Race:
    """Short trainings of paths of one seed's supernets. `name` names their checkpoints."""

    def __init__(self, searchers: Sequence[Searcher], budget: Limit, name: str) -> None:
        self.searchers = {each.width: each for each in searchers if budget in each.spaces}
        self.spaces = {width: each.spaces[budget] for width, each in self.searchers.items()}
        self.budget, self.name = budget, name
        widest = self.searchers[max(self.searchers)]
        self.config, self.settings = widest.config, widest.config.search
        self.supernet_steps = widest.alternation.steps
        self.last_trials: dict[Entrant, Rung] = {}  # of the entrants that are finished models

    def for_width(self) -> tuple[int, list[Result]]:
        """Train the rule-made strings from scratch, and then the best of each width for longer.

        Untrained supernets give the weights. Trained ones could not be compared by their losses: a
        wider one has shorter paths, whose blocks disturb each other more. Returns the width to
        search at, and the entrants' rows.
        """
        entrants = self._entrants([]) or [  # The candidates may be too few for any rule.
            Entrant(space.argmax(space.marginals(space.even_blocks)), "prior", width=width)
            for width, space in self.spaces.items()
        ]
        last = max(2, round(self.settings.width_round * self.supernet_steps))
        first = max(1, round(_FIRST_OF_WIDTHS * last))
        widths = {entrant.width for entrant in entrants}
        bar = Bar("width", first * len(entrants) + (last - first) * len(widths))
        with Rungs(self.searchers, entrants, self.name, first, bar) as rungs:
            run_rung(entrants, first, rungs.run)
            best = list({entrant.width: entrant for entrant in reversed(entrants)}.values())
            run_rung(best, last, rungs.run)
            for entrant in entrants:
                rungs.retire(entrant)

        def loss(entrant: Entrant) -> float:
            """So short a training flatters shallow models, so the given width wins a close call."""
            is_given = self.spaces[entrant.width].table.reference is None
            return entrant.standing()[1] * (1 - is_given * self.settings.race.least_lead)

        return min(best, key=loss).width, Standings(entrants, self.searchers, self.budget).rows()

    def run(self, proposals: ByWidth) -> Standings:
        """Successive halving of the best proposals and the rule-made strings."""
        settings, proposed = self.settings, self._round_robin(proposals)
        if settings.race.first_round and (settings.method == "race" or settings.widths):
            entrants = self._entrants(proposed)
            self._successive_halving(entrants)
        else:
            width, path = proposed[0]
            entrants = [Entrant(path, SUPERNET, width=width)]
        if self._final_step and not entrants[0].losses:
            self._finish_unopposed(entrants[0])
        return Standings(entrants, self.searchers, self.budget)

    @property
    def _final_step(self) -> int:
        """The steps of a finished model. 0 if this race finishes none."""
        if self.budget != self.settings.budget or not self.settings.finish:
            return 0
        return max(1, round(self.settings.finish * self.config.train.steps))

    def _round_robin(self, proposals: ByWidth) -> list[tuple[int, SupernetPath]]:
        """Pick entrants round-robin from the widths: the baseline's first, then from the widest.

        Several budgets share the entrants.
        """
        widths = sorted(proposals, key=lambda w: (self.spaces[w].table.reference is not None, -w))
        turns = zip_longest(*([(width, path) for path in proposals[width]] for width in widths))
        count = max(len(widths), self.settings.race.entrants // len(self.settings.all_budgets))
        return [entry for turn in turns for entry in turn if entry][:count]

    def _entrants(self, proposed: Sequence[tuple[int, SupernetPath]]) -> list[Entrant]:
        """The `proposed` paths with their widths, and then the rule-made ones."""
        origins = {key: [SUPERNET] for key in proposed}
        for width, space in self.spaces.items():
            for path, names in race_rules(space, self.settings).items():
                origins.setdefault((width, path), []).extend(names)
        return [
            Entrant(path, " and ".join(names), width=width, control=names != [SUPERNET])
            for (width, path), names in origins.items()
        ]

    def _successive_halving(self, entrants: list[Entrant]) -> None:
        first = max(1, round(self.settings.race.first_round * self.supernet_steps))
        if not (plan := rounds(len(entrants), first)):
            return
        raced = plan[-1][1]
        last = max(self._final_step, raced + first) if self._final_step else raced
        bar = Bar("race", total_steps(len(entrants), first) + last - raced)
        with Rungs(self.searchers, entrants, self.name, first, bar) as rungs:

            def retire(entrant: Entrant) -> None:
                if not (self._final_step and entrant.steps == raced):  # It may be a finalist.
                    rungs.retire(entrant)

            race(entrants, first, rungs.run, retire)
            if not self._final_step:
                return
            finalists = Standings(entrants, self.searchers, self.budget).finalists
            self.last_trials = {e: rungs.trial(e, last, final=True) for e in finalists}
            bar.extend((len(finalists) - 1) * (last - raced))
            if len(finalists) > 1:
                run_rung(finalists, last, partial(rungs.run, final=True))
            else:
                rungs.run(finalists, last, final=True)

    def _finish_unopposed(self, entrant: Entrant) -> None:
        last = self._final_step
        with Rungs(self.searchers, [entrant], self.name, last, Bar("train", last)) as rungs:
            self.last_trials[entrant] = rungs.trial(entrant, last, final=True)
            rungs.run([entrant], last, final=True)
