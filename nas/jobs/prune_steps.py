"""The steps of a pruning, from the original in memory to the smaller model and its figures.

1. Price the sublayers, and choose their sizes within the budget.
2. Refit and score the choice, and heal it if asked: distil from the original into LoRA adapters.
3. Time the smaller model.

To `keep` a share of a metric, they first run for several budgets, of which the lowest that does is
taken. With an earlier pruning to go on from, step 1 starts from its measurements or is skipped.
"""

import shutil
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import Healing
from ...evaluate.tasks.examples import Dataset
from ...evaluate.training.checkpointer import Checkpointer
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import Family
from ...supernet.pretrained.onednn import fast_products, usual_products
from ...supernet.pretrained.placement import Rooms, place
from ...supernet.pretrained.saving import build_pruned, is_stock
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config.loading import load_config
from ..config.schema import Config
from ..costs.table import CostTable
from ..pruning import pricing
from ..pruning.assessment import Assessment
from ..pruning.budget import PruningBudget
from ..pruning.calibration import Calibration
from ..pruning.choosing import choose, choose_sizes, describe_cuts, size_space
from ..pruning.evaluator import Evaluator
from ..pruning.front import search_front
from ..pruning.scoring import held_out_loss
from ..pruning.task_metrics import TaskMetrics, as_point
from ..reporting import model_card, task_card
from ..runs.manifest import CHECKPOINT
from ..runs.run import Result, Run

_NEARLY_WHOLE = 0.999  # a budget

# The model that has the chosen sizes, its slots that stay, their description, and the log.
_Cut = tuple[PretrainedSupernet, Kept, Result, list[Result]]


class Start(NamedTuple):
    """What a pruning starts from."""

    name: str  # of the original model
    family: Family
    costs: Path | None = None
    earlier: Run | None = None  # another pruning of it
    heals_on: bool = False  # whether that one's model is healed further, with no new choice
    dataset: Dataset | None = None  # the examples, if the model has a task


class Outcome(NamedTuple):
    """What is saved beside the pruned model. It holds no weights, so that they can be freed."""

    result: Result
    metrics: list[Result]
    table: CostTable
    measurements: list[Path]  # that stay with the run
    sample: torch.Tensor  # one window of tokens
    expected: torch.Tensor  # the logits that the saved model must give for it


@dataclass
class Pruning:
    start: Start
    config: Config
    calibration: Calibration
    assessment: Assessment
    stored_dtype: torch.dtype
    rooms: Rooms
    suffix: str = ""  # of the names under which the work for one of several budgets is stored

    @property
    def original(self) -> PretrainedSupernet:
        return self.calibration.original

    @property
    def checkpointer(self) -> Checkpointer:
        return self.calibration.checkpointer

    def run(self, table: CostTable | None) -> tuple[Any, Outcome]:
        """Returns the smaller transformers model first."""
        earlier, original, assessment = self.start.earlier, self.original.model, self.assessment
        within, front = self, Result()
        if earlier and self.start.heals_on:
            table = CostTable.load(earlier.folder / "costs.json")
        else:
            table = self._price(table)
            if self.config.prune.keep:
                within, front = self._within_keep(table)
        with fast_products(original.device):
            student, kept, result, metrics = within._make(table)
            pruned = build_pruned(student, kept)
            result |= front | assessment.at_the_end(original, pruned, bool(result["healing"]))
        result |= {
            "model": self.start.name,
            "masked": self.original.family.masked,
            "timing": self._time(pruned),
            **self._sizes(pruned),
            "stock": is_stock(pruned),
            "data": assessment.data,
        }
        if self.config.prune.lengths:
            result["timed"] = {"batch_size": self.config.profile.batch_size}
            result["timed"] |= {"lengths": list(self.config.prune.lengths)}
        result["verdict"] = model_card.verdict(result)
        result["notes"] = task_card.notes(result) if "task" in result else []
        result["warnings"] = model_card.warnings(result) + self.checkpointer.warnings

        sample = assessment.sample
        with torch.inference_mode():
            expected = student.head(student.hidden(sample, kept))
        return pruned, Outcome(result, metrics, table, self.calibration.files(), sample, expected)

    def _make(self, table: CostTable) -> _Cut:
        """Cut the model or open the earlier one, score it, and heal it."""
        earlier = self.start.earlier if self.start.heals_on else None
        if earlier:
            student = self._opened(earlier.folder)
            kept, result, metrics = student.whole, _inherited(earlier.result), earlier.metrics()
        else:
            student, kept, result, metrics = self._cut(table)
        scores = self.assessment.before_healing(
            self.original.model, build_pruned(student, kept), self.checkpointer
        )
        result |= scores | (self.assessment.healed_before(result, scores) if earlier else {})
        result.setdefault("healing", None)
        if self.config.prune.heal.steps:
            student, result["healing"], log = self._heal(student, kept, result["healing"])
            metrics = metrics + log
        return student, kept, result, metrics

    def _within_keep(self, table: CostTable) -> tuple["Pruning", Result]:
        """This pruning with the budget that `keep` asks for, and the front on which that lies."""
        assessment, keep, original = self.assessment, self.config.prune.keep, self.original.model
        assert isinstance(assessment, TaskMetrics) and keep

        def within(budget: float) -> "Pruning":
            config = load_config(self.config, {"search.budget": budget})
            return replace(self, config=config, suffix=f"-{round(1000 * budget)}")

        def measure(own: "Pruning") -> Result:
            with fast_products(original.device):
                student, kept, result, _ = own._cut(table)
                if self.config.prune.heal.steps:
                    student = own._heal(student, kept, None)[0]
                pruned = build_pruned(student, kept)
                found = as_point(assessment.selecting.compare(original, pruned))
            return (
                {key: result[key] for key in ("architecture", "cost")} | found | own._time(pruned)
            )

        def remembered(budget: float) -> Result:
            own = within(budget)
            return self.checkpointer.once(f"prune-front{own.suffix}", partial(measure, own))

        space = size_space(self.calibration, table, within(_NEARLY_WHOLE).config)
        least = table.fraction(space.architecture(space.least()), space.baseline)
        # All at once, or a budget's rounding would depend on those that this process has tried.
        self._inherit_measurements()
        self.calibration.sort(range(len(self.original)))
        chosen, front = search_front(remembered, least, keep, len(assessment.scored.examples))
        return within(chosen["budget"]), {"keep": keep, "front": front}

    def _time(self, pruned: Any) -> Result:
        time_both = partial(time_pair, pruned, self.original.model, self.config)
        return self.checkpointer.world.on_rank0(time_both)

    def _price(self, given: CostTable | None) -> CostTable:
        """A resumed run keeps the cost table that it began with."""

        def table() -> CostTable:
            if given is None and self.start.earlier:
                theirs = CostTable.load(self.start.earlier.folder / "costs.json")
                is_here = theirs.hardware in (None, self.config.timer().hardware())
                if is_here and not pricing.misfit(theirs, self.original, self.config):
                    return theirs
            return given or pricing.make_table(self.original, self.config)

        stored = self.checkpointer.once("setup-costs", lambda: table().model_dump(mode="json"))
        return CostTable.model_validate(stored)

    def _cut(self, table: CostTable) -> _Cut:
        config, calibration, once = self.config, self.calibration, self.checkpointer.once
        if config.prune.method != "narrow":
            budget = PruningBudget.of(table, config)
            text, windows = calibration.text, config.prune.windows
            evaluator = Evaluator(self.original, text, windows, self.checkpointer)
            kept, result, metrics = once("prune-choice", lambda: choose(evaluator, budget, config))
            result |= describe_cuts(calibration, kept, table, config)
            return self.original, tuple(kept), result, metrics
        space = size_space(calibration, table, config)
        self._inherit_measurements()
        kept, result, metrics = once(
            f"prune-choice{self.suffix}", lambda: choose_sizes(calibration, space, config.seed)
        )
        started = time.perf_counter()
        student = self._as_stored(calibration.narrowed(kept))
        result["search_seconds"] += time.perf_counter() - started
        return student, kept, result | describe_cuts(calibration, kept, table, config), metrics

    def _inherit_measurements(self) -> None:
        if self.start.earlier:
            folder = self.start.earlier.folder / CHECKPOINT
            for file in folder.glob(f"{self.calibration.name}-*"):
                if not self.checkpointer.path(file.name).exists():
                    shutil.copyfile(file, self.checkpointer.claim(file.name))

    def _opened(self, folder: Path) -> PretrainedSupernet:
        pruned = loading.cast(loading.load_pruned(folder, mapped=False), self.original.model.dtype)
        return PretrainedSupernet(place(pruned, self.rooms), self.original.length)

    def _as_stored(self, student: PretrainedSupernet) -> PretrainedSupernet:
        """What is scored must be what is saved, and the original may be stored in 16 bits."""
        for weight in student.model.parameters():
            weight.copy_(weight.to(self.stored_dtype))
        return student

    def _heal(
        self, student: PretrainedSupernet, kept: Kept, before: Result | None
    ) -> tuple[PretrainedSupernet, Result, list[Result]]:
        """The better of the student and its healed copy, a summary with `before`, and the log."""
        settings = self.config.prune.heal
        if self.config.prune.method != "narrow":  # Only a refit makes the two streams comparable.
            settings = settings.model_copy(update={"hidden": 0})
        done, seconds = (before["steps"], before["seconds"]) if before else (0, 0)
        text = self.calibration.healing_text(done)
        healing = Healing(self.original, kept, text, settings, student, self.checkpointer.world)
        products = usual_products() if self.original.autocasts else nullcontext()
        with Bar("healing", settings.steps) as bar, products:
            self.checkpointer.run_loop(f"prune-healing{self.suffix}", healing, bar)
        facts: Result = {
            "steps": done + settings.steps,
            "parameters": sum(weight.numel() for weight in healing.model.parameters()),
            "seconds": seconds + healing.seconds,
            "kept": True,
        }
        healed, judging = self._as_stored(healing.model.merged()), self.assessment.judging
        if judging.count:
            old, new = (held_out_loss(self.original, s, kept, judging) for s in (student, healed))
            facts |= {"kept": new <= old, "held_out_loss": {"before": old, "after": new}}
        adapts = facts["kept"] and settings.cross_entropy
        facts["adapted"] = bool(adapts or (before and before.get("adapted")))
        log = [entry | {"step": done + entry["step"]} for entry in healing.metrics]
        return healed if facts["kept"] else student, facts, log

    def _sizes(self, pruned: Any) -> Result:
        """The parameters and the KV cache, before and after."""
        both = {"before": self.original, "after": PretrainedSupernet(pruned, self.original.length)}
        return {
            f"{name}_{when}": pricing.total(supernet, name.removesuffix("_bytes"))
            for name in ("parameters", "cache_bytes")
            for when, supernet in both.items()
        }


def _inherited(earlier: Result) -> Result:
    """The result's fields, without the run's metadata."""
    own = {"kind", "files", "format_version", "timed_in"}
    return {key: value for key, value in earlier.items() if key not in own}


def time_pair(pruned: Any, original: Any, config: Config) -> Result:
    """Time both models in the runtime: on one window, or on one token behind it."""
    repeats = config.prune.repeats
    with Bar("timing", repeats) as bar:
        timing, whole = config.timer().time(
            [pruned, original], pricing.workload(config), repeats, bar.advance
        )
    return timing.beside(whole)
