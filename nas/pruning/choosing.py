"""Runs the method that the settings name, and says what it chose."""

import time

import numpy as np

from ...search_spaces import Architecture
from ...supernet.pretrained.older_keys import pattern_of
from ...supernet.pretrained.sizes import architecture_with
from ...supernet.pretrained.supernet import Kept
from ..config.schema import Config
from ..costs.table import CostTable
from ..runs.run import Result
from .budget import CANDIDATES, PruningBudget, as_path
from .calibration import Calibration
from .evaluator import Evaluator
from .gates import Gates
from .heuristics import HEURISTICS
from .narrowing import Narrowing
from .size_spaces import AnySizes, PatternSizes, SizeSpace, StockSizes

Choice = tuple[Kept, Result, list[Result]]  # with what the report needs of it, and the log


def choose(evaluator: Evaluator, budget: PruningBudget, config: Config) -> Choice:
    """Which whole sublayers stay."""
    started = time.perf_counter()
    if config.prune.method == "gates":
        gates = Gates(evaluator, budget, config.prune, config.seed)
        kept = budget.refill(gates.run())
        probabilities, finalists, metrics = gates.probabilities, gates.standings, gates.metrics
    else:
        kept = budget.refill(HEURISTICS[config.prune.method](evaluator, budget))
        probabilities, finalists, metrics = np.eye(len(CANDIDATES))[list(as_path(kept))], [], []
    description = {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in CANDIDATES],
        "path": list(as_path(kept)),
        "probabilities": probabilities.tolist(),
        "finalists": finalists,
        # Includes the time of the measurements that were made before a resume.
        "search_seconds": time.perf_counter() - started + evaluator.seconds_recalled,
    }
    return kept, description, metrics


def choose_sizes(calibration: Calibration, space: SizeSpace, seed: int) -> Choice:
    """How many units of each sublayer stay."""
    started = time.perf_counter()
    search = Narrowing(calibration, space, seed)
    kept = search.run()
    description = {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in space.candidates],
        "path": list(space.path(kept)),
        "probabilities": search.probabilities.tolist(),
        "finalists": search.standings,
        "search_seconds": time.perf_counter() - started + search.evaluator.seconds_recalled,
    }
    return kept, description, search.metrics


def size_space(calibration: Calibration, table: CostTable, config: Config) -> SizeSpace:
    """A runtime that pads every feed-forward to the widest gains nothing from uneven ones."""
    own = calibration.original.model.config
    given = calibration.original.sublayers, table, config.search
    fillers = config.timer().pretrained_fillers(own)
    if not (config.prune.stock or (fillers and fillers.feed_forward == "f")):
        return AnySizes(*given)
    pattern = pattern_of(own)
    return PatternSizes(*given, pattern, own.layer_types) if pattern else StockSizes(*given)


def describe_cuts(calibration: Calibration, kept: Kept, table: CostTable, config: Config) -> Result:
    """`kept` is in units, or for whole sublayers true and false."""
    whole = calibration.original.sublayers
    units = [
        own.units if stays is True else int(stays) for own, stays in zip(whole, kept, strict=True)
    ]
    architecture = architecture_with(whole, units)
    baseline = Architecture("".join(own.letter for own in whole))
    removed: Result = {"attention": [], "feed_forward": []}
    narrowed: Result = {"attention": [], "feed_forward": []}
    for slot, (own, left) in enumerate(zip(whole, units, strict=True)):
        kind = {"s": "attention", "f": "feed_forward", "c": "convolution"}[own.letter]
        if left < own.units:
            (narrowed if left else removed).setdefault(kind, []).append(slot // 2)
    return {
        "architecture": str(architecture),
        "baseline": str(baseline),
        "removed": removed,
        "narrowed": narrowed,
        "method": config.prune.method,
        "budget": config.search.budget,
        "metric": table.metric,
        "runtime": config.runtime,
        "cost": table.fraction(architecture, baseline),
    }
