"""The steps of a pruning, from the original in memory to the smaller model and its figures.

1. Price the sublayers, and choose their sizes within the budget.
2. Refit and score the choice, and heal it if asked: distil from the original into LoRA adapters.
3. Time the smaller model.

To `keep` a share of a metric, they first run for several budgets, of which the lowest that does is
taken. With an earlier pruning to go on from, step 1 starts from its measurements or is skipped.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ...evaluate.measure.memory import size_of
from ...evaluate.runtime.stored import upgrade_choice
from ...evaluate.tasks.text_windows import EvenWindows
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import Architecture, InputError
from ...supernet.network import Slot
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.onednn import fast_products
from ...supernet.pretrained.saving import build_pruned, is_stock
from ...supernet.pretrained.supernet import PretrainedSupernet
from ...supernet.pretrained.windowed import build_windowed
from ..config.loading import load_config
from ..config.schema import Config
from ..costs.table import CostTable
from ..runs.manifest import CHECKPOINT
from ..runs.results import PruneResult
from ..runs.run import Result, Run
from . import pricing
from .assessment import Assessment
from .budget import PruningBudget
from .calibration import Calibration
from .choosing import (
    Choice,
    choose_sizes,
    choose_sublayers,
    choose_windows,
    chosen_blocks,
    describe_cuts,
    describe_windows,
)
from .evaluator import Evaluator
from .front import search_front
from .healing import Healer, Pruned
from .size_spaces import size_space
from .sliding import SlidingSearch, allocations
from .task_metrics import TaskMetrics, as_point

_NEARLY_WHOLE = 0.999  # a budget
_SINK_ROWS = 2  # to which the sinks are fitted


@dataclass
class Pruning:
    config: Config
    calibration: Calibration
    assessment: Assessment
    stored_dtype: torch.dtype
    earlier: Run[PruneResult] | None  # another pruning of this model
    suffix: str = ""  # of the names under which the work for one of several budgets is stored

    @property
    def original(self) -> PretrainedSupernet:
        return self.calibration.original

    @property
    def checkpointer(self) -> Checkpointer:
        return self.calibration.checkpointer

    def price(self, given: CostTable | None) -> CostTable:
        """The given cost table, the earlier pruning's if it holds here, or a new one."""

        def table() -> CostTable:
            if given is None and self.earlier:
                theirs = CostTable.load(self.earlier.folder / "costs.json")
                is_here = theirs.hardware in (None, self.config.timer().hardware())
                if is_here and not pricing.mismatch(theirs, self.original, self.config):
                    return theirs
            return given or pricing.make_table(self.original, self.config)

        stored = self.checkpointer.once("setup-costs", lambda: table().model_dump(mode="json"))
        return CostTable.model_validate(stored)

    def prune(self, table: CostTable) -> Pruned:
        """All the steps."""
        if self.original.windows:
            allocations(self.original, table, self.config)  # It may refuse the budget.
            self.assessment.check_retrieval(self.original, self.checkpointer)
        pruning, front = self._for_keep(table) if self.config.prune.keep else (self, {})
        network, fields, log = pruning._cut(table)
        fields |= front | self._score(network) | {"healing": None}
        return pruning._finish(Pruned(network, fields, log))

    def heal_further(self, network: PretrainedNetwork) -> Pruned:
        """`network` is the model of the earlier pruning."""
        assert self.earlier
        earlier, scores = self.earlier.result, self._score(network)
        fields = (
            earlier.as_dict(exclude={"kind", "files", "format_version", "original_weights"})
            | scores
        )
        fields |= self.assessment.before_any_healing(earlier, scores)
        return self._finish(Pruned(network, fields, self.earlier.metrics()))

    def _for_keep(self, table: CostTable) -> tuple["Pruning", Result]:
        """This pruning with the budget that `keep` asks for, and the front on which that lies."""
        assessment, keep = self.assessment, self.config.prune.keep
        assert isinstance(assessment, TaskMetrics) and keep

        def within(budget: float) -> "Pruning":
            config = load_config(self.config, {"search.budget": budget})
            return replace(self, config=config, suffix=f"-{round(1000 * budget)}")

        def measure(pruning: "Pruning") -> Result:
            network, fields, _ = pruning._heal(pruning._cut(table))
            with fast_products(network.device):
                point = as_point(assessment.selecting.compare(self.original, network))
            point |= {"architecture": fields["architecture"], "cost": fields["cost"]}
            return point | self._time(network)

        def stored_point(budget: float) -> Result:
            pruning = within(budget)
            return self.checkpointer.once(f"prune-front{pruning.suffix}", partial(measure, pruning))

        space = size_space(self.original, table, within(_NEARLY_WHOLE).config)
        least = table.fraction(self.original.architecture_of(space.least()), space.baseline)
        # All at once, or a budget's rounding would depend on those that this process has tried.
        self._inherit_measurements()
        with fast_products(self.original.device):
            self.calibration.sort_units(range(len(self.original.sublayers)))
        chosen, front = search_front(stored_point, least, keep, len(assessment.scored.examples))
        return within(chosen["budget"]), {"keep": keep, "front": front}

    def _cut(self, table: CostTable) -> Pruned:
        config, calibration, original = self.config, self.calibration, self.original
        choose = self._method(table)
        with fast_products(original.device):
            choice = self.checkpointer.once(f"prune-choice{self.suffix}", choose)
            fields, log = upgrade_choice(choice)
            blocks, started = chosen_blocks(fields), time.perf_counter()
            refitted = calibration.refitted(blocks) if original.narrows else original
            fields["search_seconds"] += time.perf_counter() - started
        pruned = build_pruned(self._as_stored(refitted), blocks)
        if original.windows:
            rows = (calibration.text.get([number]).tokens for number in range(_SINK_ROWS))
            refitted = pruned = build_windowed(pruned, blocks, rows)
            cache = table.of_cache.fraction(Architecture(blocks), original.architecture)
            fields |= describe_windows(blocks) | {"context": config.prune.context, "cache": cache}
        kept = zip(refitted.each_block(), blocks, strict=True)
        route = [Slot([block]) for block, spec in kept if not spec.kind.skips]
        with torch.inference_mode():
            logits = refitted.head.logits(refitted.hidden(self.assessment.sample, route=route))
        require_logits(pruned, self.assessment.sample, logits, "The pruned model")
        fields |= describe_cuts(original, blocks) | {
            "method": config.prune.method,
            "budget": config.search.budget,
            "metric": table.metric,
            "runtime": config.runtime,
            "cost": table.fraction(Architecture(blocks), original.architecture),
        }
        return Pruned(pruned, fields, log)

    def _method(self, table: CostTable) -> Callable[[], Choice]:
        """The search, ready to run. A budget that it cannot meet is refused here."""
        config, original, text = self.config, self.original, self.calibration.text
        if original.windows:
            assert isinstance(text, EvenWindows)
            fitting = allocations(original, table, config)
            if original.narrows:
                self._inherit_measurements()
                original = self.calibration.supernet
            search = SlidingSearch(original, text, fitting, config.prune, self.checkpointer)
            return partial(choose_windows, search)
        if original.narrows:
            space = size_space(original, table, config)
            self._inherit_measurements()
            return partial(choose_sizes, self.calibration, space, config.seed)
        budget = PruningBudget.of(original, table, config)
        evaluator = Evaluator(original, text, config.prune.windows, self.checkpointer)
        return partial(choose_sublayers, evaluator, budget, config)

    def _inherit_measurements(self) -> None:
        if self.earlier:
            for file in (self.earlier.folder / CHECKPOINT).glob(f"{self.calibration.name}-*"):
                if not self.checkpointer.path(file.name).exists():
                    shutil.copyfile(file, self.checkpointer.claim(file.name))

    def _as_stored(self, network: PretrainedNetwork) -> PretrainedNetwork:
        """What is scored must be what is saved, and the original may be stored in 16 bits."""
        for weight in network.model.parameters() if network is not self.original else ():
            weight.copy_(weight.to(self.stored_dtype))
        return network

    def _score(self, network: PretrainedNetwork) -> Result:
        with fast_products(network.device):
            return self.assessment.before_healing(self.original, network, self.checkpointer)

    def _heal(self, pruned: Pruned) -> Pruned:
        name, held_out = f"prune-healing{self.suffix}", self.assessment.held_out
        healer = Healer(self.calibration, held_out, name, self._as_stored, self.config.train.shard)
        return healer.heal(pruned)

    def _finish(self, pruned: Pruned) -> Pruned:
        """Heal it, score it again, time it and count its size."""
        network, fields, log = self._heal(pruned)
        with fast_products(network.device):
            fields |= self.assessment.at_the_end(self.original, network, bool(fields["healing"]))
        fields |= {"timing": self._time(network), "stock": is_stock(network.model)}
        for when, each in ("before", self.original), ("after", network):
            size = size_of(each, self.config.pruned_workload.lengths, self.config.eval.precision)
            fields |= {
                f"parameters_{when}": size.parameters,
                f"cache_bytes_{when}": size.cache_bytes,
            }
        if lengths := self.config.prune.lengths:
            fields["timed"] = {"batch_size": self.config.profile.rows(), "lengths": [*lengths]}
        return Pruned(network, fields, log)

    def _time(self, network: PretrainedNetwork) -> Result:
        """Beside the original, in the runtime: on one window, or on one token behind it."""
        repeats, workload = self.config.prune.repeats, self.config.pruned_workload

        def time_both() -> Result:
            runtime = self.config.timer()
            timing, whole = runtime.time_with_bar([network, self.original], workload, repeats)
            return timing.with_baseline(whole)

        return self.checkpointer.world.on_rank0(time_both)


@torch.inference_mode()
def require_logits(
    network: PretrainedNetwork, tokens: torch.Tensor, expected: torch.Tensor, what: str
) -> None:
    """The search runs transformers' modules one by one, and their internals change."""
    logits = network.library_output(tokens)
    if not logits.isfinite().all():
        raise InputError("The model's outputs are not finite. Check that its weights are whole.")
    error = (logits - expected).norm().item() / max(expected.norm().item(), 1e-12)
    if not error < (1e-3 if expected.dtype == torch.float32 else 0.05):
        raise InputError(
            f"{what} has logits that are off by {error:.1%}, so nothing was kept. This version of "
            "transformers may not be supported."
        )
