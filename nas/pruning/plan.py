"""The stages of a pruning, and how long each takes: for its progress bar, and for `--dry-run`.

A pruning's stages feed each other, so they cannot be cut short as a training's steps can. Each is
counted instead, in a few kinds of work whose pace is guessed, or for a dry run timed.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...evaluate.runtime.progress import Stage
from ...evaluate.tasks.planted import PlantedWindows
from ...evaluate.tasks.text_windows import EvenWindows
from ...evaluate.tasks.writing import ANSWER_TOKENS
from ..config.search import TIMED, Budget
from ..methods.halving import total_steps
from . import gates, narrowing, pricing, sliding
from .assessment import Perplexities
from .healing import SHORTEST_ROW
from .memory import SAMPLED_AT_ONCE
from .paces import Paces
from .task_metrics import TaskMetrics
from .texts import general_windows

_USUAL_COST = 0.7  # of the result, where no budget says it
_BUDGETS = 6  # that `keep` tries
_GRADIENT = 6  # forward passes: the gates double one, and checkpointing repeats it
_WITH_HELD_OUT = 1.5  # times the calibration windows
_UNCUT = 0.15  # of a model's time, which no pruning saves
_SAVING_PASSES = 50
_SAVING_SECONDS, _SAVED_A_SECOND = 4, 5e7  # for the report, and in weights


class Plan:
    def __init__(self, paces: Paces, only_heals: bool, inherits: bool, has_table: bool) -> None:
        """With `inherits`, an earlier pruning has the table and the measurements."""
        self.paces, self.original, self.assessment = paces, paces.original, paces.assessment
        self.config, self.settings = paces.assessment.config, paces.assessment.config.prune
        self.only_heals, self.inherits, self.has_table = only_heals, inherits, has_table
        self.slots, self.cost = len(self.original.blocks), self._cost()
        self.windows = 0.0  # that are measured on, fitted to, healed on or scored
        self.stages = list(self._stages())

    @property
    def tokens(self) -> int:
        return round(self.windows * self.paces.window_tokens)

    def _cost(self) -> float:
        """The result's time, as a share of the original's."""
        if self.settings.context:
            return 1
        if self.config.search.budget is None:
            return _USUAL_COST if self.settings.keep else 0.9
        budget = Budget.parse(self.config.search.budget)
        return _USUAL_COST if budget.metric else min(1, float(budget.amount))

    def _stages(self) -> Iterator[Stage]:
        """Stages with one label are in the order in which they run."""
        paces, assessment, chooses = self.paces, self.assessment, not self.only_heals
        if pricing.metric_of(self.config) in TIMED and not (self.has_table or self.inherits):
            yield self._table()
        if self.original.narrows and not self.inherits:
            yield from self._measurements()
        if isinstance(assessment, TaskMetrics):
            scoring = paces.scoring(assessment.scored)
            self.windows += sum(len(r.tokens) for r in assessment.scored.rows) / paces.window_tokens
            yield Stage("score", scoring)
            scores = [Stage("score", self.cost * scoring)] * (1 + bool(self.settings.heal.steps))
        else:
            assert isinstance(assessment, Perplexities)
            scores = list(self._scores(assessment))
        if chooses and self.settings.keep:
            yield from self._front()
        else:
            yield from (*(self._choice() if chooses else ()), *self._healing())
        yield from (*scores, self._last_timing())
        saving = _SAVING_SECONDS + self.original.model.num_parameters() / _SAVED_A_SECOND
        yield Stage("saving", saving if paces.timed else _SAVING_PASSES)

    def _table(self) -> Stage:
        units = np.array([self.original.units(p) for p in pricing.probe_paths(self.original)])
        shares = _UNCUT + (1 - _UNCUT) * (units / units[0]).mean(1)
        return Stage("latency table", self._timing(shares.sum()))

    def _front(self) -> Iterator[Stage]:
        """The chosen budget's search and healing are stored, so only its refit comes again."""
        assert isinstance(self.assessment, TaskMetrics)
        selecting = self.paces.scoring(self.assessment.selecting)
        yield Stage("score", selecting)
        before, each = self.windows, [*self._choice(), *self._healing()]
        self.windows += (_BUDGETS - 1) * (self.windows - before)
        yield from [*each, Stage("score", self.cost * selecting), self._last_timing()] * _BUDGETS
        yield from (stage for stage in each if stage.label == "refit")

    def _timing(self, models: float) -> float:
        ready, each = self.paces.timing
        return models * (ready + self.settings.repeats * each)

    def _last_timing(self) -> Stage:
        return Stage("timing", self._timing(1 + self.cost))

    def _own_text(self, windows: float) -> Iterator[Stage]:
        if not self.original.family.masked and (count := self.settings.own_text * windows):
            batches = max(3, math.ceil(count / SAMPLED_AT_ONCE))  # Each kind of opening has one.
            token = self.paces.token(math.ceil(count / batches))
            yield Stage("own text", batches * self.paces.text.length * token)

    @property
    def _gradient(self) -> float:
        return _GRADIENT * self.paces.blocks + 2 * self.paces.head

    def _measurements(self) -> Iterator[Stage]:
        paces, wanted = self.paces, self.settings.calibration
        count = min(wanted, paces.text.count) if self.original.family.masked else wanted
        self.windows += count
        yield from self._own_text(_WITH_HELD_OUT * wanted)
        if self.original.family.task:
            yield Stage("gradients", 2.3 * count * paces.blocks)
        yield Stage("calibration", paces.calibration(count))
        if not self.settings.context:
            yield Stage("sensitivity", wanted / 4 * self._gradient)
            windows = max(2, min(math.ceil(256 / paces.text.targets), math.ceil(wanted / 4)))
            yield Stage("survey", windows * self.slots * (paces.blocks / 2 + paces.head))

    def _choice(self) -> Iterator[Stage]:
        settings, paces = self.settings, self.paces
        if settings.context:
            row = paces.row(min(settings.context, sliding.SEARCH_LENGTH))
            step = (_GRADIENT - 1) * (row + paces.head)
            yield Stage("search", (settings.steps or sliding.STEPS) * step)
            yield Stage("race", 8 * max(1, settings.windows // 8) * paces.row(settings.context))
        elif self.original.narrows:
            whole, first = paces.blocks + paces.head, max(1, settings.windows // 2)
            windows = (settings.steps or narrowing.STEPS) * paces.text.at_once
            yield Stage("sizes", windows * (whole + self._gradient))
            yield Stage("race", total_steps(narrowing.ENTRANTS, first) * whole)
        else:
            yield from self._removal()
        if self.original.narrows:
            yield self._refit()

    def _removal(self) -> Iterator[Stage]:
        """Of whole sublayers. `last` and `cosine` take no time to speak of."""
        settings, paces = self.settings, self.paces
        path = self.cost * paces.blocks * 2 / 3 + paces.head  # Paths share their first slots.
        removed = settings.drop_attention or self.slots * (1 - self.cost)
        greedy = removed * (self.slots - removed / 2) * settings.windows
        if settings.method == "greedy":
            yield Stage("greedy", greedy * path)
        elif settings.method == "gates":
            paths = settings.steps * gates.PATHS if settings.steps else greedy / gates.PATHS
            yield Stage("gates", (paths + 2 * self.slots) * path)
            yield Stage("race", total_steps(gates.ENTRANTS, max(1, settings.windows // 8)) * path)

    def _refit(self) -> Stage:
        settings, count = self.settings, self.paces.text.count
        if not self.original.family.masked:
            count += round(settings.own_text * _WITH_HELD_OUT * settings.calibration)
        self.windows += min(settings.refit, count)
        return Stage("refit", self.paces.refit(min(settings.refit, count), self.cost))

    def _healing(self) -> Iterator[Stage]:
        heal, paces, text = self.settings.heal, self.paces, self.assessment.choosing
        if not heal.steps:
            return
        judged = self.assessment.held_out.count * (paces.blocks + paces.head)
        if self.settings.context and isinstance(text, EvenWindows) and heal.cross_entropy < 1:
            # The rows double from round to round, for as long as that pays: here, once.
            lengths = [SHORTEST_ROW << k for k in range(min(2, heal.rounds))]
            step = paces.healing_step(PlantedWindows(text, SHORTEST_ROW, throughout=True))
            lengths += [min(text.length, 2048) // 6] * (heal.rounds > 1)
            rounds = [
                heal.steps * step * min(n, text.length) / min(SHORTEST_ROW, text.length)
                for n in lengths
            ]
            judged = 2 * self.assessment.held_out.count * paces.row(text.length)
            self.windows += heal.steps * heal.batch_size * sum(lengths) / paces.window_tokens
        else:
            if self.original.narrows and heal.cross_entropy < 1:
                yield from self._own_text(heal.steps * heal.batch_size / 4)
            rounds = [heal.steps * paces.healing_step(text) * (0.3 + 0.7 * self.cost)]
            judged *= self.cost + bool(self.original.family.task)
            self.windows += heal.steps * heal.batch_size
        yield Stage("held-out loss", judged)
        for seconds in rounds:
            yield from (Stage("healing", seconds), Stage("held-out loss", judged))

    def _scores(self, assessment: Perplexities) -> Iterator[Stage]:
        paces, settings, family = self.paces, self.settings, self.original.family
        length, shares = assessment.scored.length, [1, self.cost]
        window = paces.row(length) if settings.context else paces.blocks
        window += paces.head * length / paces.window_tokens
        count = min(settings.scored_windows, assessment.scored.count)
        self.windows += count * length / paces.window_tokens
        scored = count * window
        general = general_windows(assessment.tokenizer, length, family)
        short = min(settings.scored_windows, general.count) * (paces.blocks + paces.head)
        shares += [self.cost] * bool(settings.heal.steps)
        yield from (Stage("score", share * scored) for share in shares)
        yield from (Stage("score", share * short) for share in shares[:2])
        if family.masked:
            return
        if settings.method == "narrow":  # In 8 bits, each batch rounds every matrix again.
            yield Stage("score", 1.5 * scored)
        rows = sum(len(row.tokens) for row in assessment.haystacks) / length
        yield from (Stage("retrieval", share * rows * paces.row(length)) for share in shares[:2])
        tokens = min(ANSWER_TOKENS, self.original.model.config.max_position_embeddings // 2)
        yield Stage("answers", 3 * tokens * (1 + self.cost) * paces.token(1))
