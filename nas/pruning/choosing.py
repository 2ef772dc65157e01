"""Runs the method that the settings name, and says what it chose."""

import time
from collections.abc import Sequence

import numpy as np

from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec, parse_blocks
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import Config
from ..costs.space import SupernetPath
from ..runs.run import Result
from .budget import PruningBudget
from .calibration import Calibration
from .evaluator import Evaluator
from .gates import Gates
from .heuristics import HEURISTICS
from .narrowing import Narrowing
from .size_spaces import SizeSpace
from .sliding import SlidingSearch

Choice = tuple[Result, list[Result]]  # the result's fields, and the search's log

_KIND_NAMES = {"s": "attention", "f": "feed_forward", "c": "convolution"}


def choose_sublayers(evaluator: Evaluator, budget: PruningBudget, config: Config) -> Choice:
    """Which whole sublayers stay."""
    started = time.perf_counter()
    if config.prune.method != "gates":
        path = budget.refill(HEURISTICS[config.prune.method](evaluator, budget))
        return _describe(path, [path], [], evaluator, started), []
    gates = Gates(evaluator, budget, config.prune, config.seed)
    path = budget.refill(gates.run())
    return _describe(path, gates.samples, gates.finalists, evaluator, started), gates.metrics


def choose_sizes(calibration: Calibration, space: SizeSpace, seed: int) -> Choice:
    """How many units of each sublayer stay."""
    started = time.perf_counter()
    search = Narrowing(calibration, space, seed)
    path = search.run()
    fields = _describe(path, search.samples, search.finalists, search.evaluator, started)
    return fields, search.metrics


def choose_windows(search: SlidingSearch) -> Choice:
    """Which layers keep full attention."""
    started = time.perf_counter()
    fields = search.run()
    fields["search_seconds"] = time.perf_counter() - started + search.evaluator.seconds_recalled
    return fields, search.metrics


def _describe(
    path: SupernetPath,
    samples: Sequence[SupernetPath],
    finalists: list[Result],
    evaluator: Evaluator,
    started: float,
) -> Result:
    """The probabilities are how often `samples` have each candidate."""
    candidates = evaluator.supernet.candidates
    return {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in candidates],
        "path": list(path),
        "probabilities": np.eye(len(candidates))[np.array(samples)].mean(0).tolist(),
        "finalists": finalists,
        # Includes the time of the measurements that were made before a resume.
        "search_seconds": time.perf_counter() - started + evaluator.seconds_recalled,
    }


def chosen_blocks(fields: Result) -> list[BlockSpec]:
    """One for each slot, with `i` for an empty one."""
    return parse_blocks("".join(fields["candidates"][choice]["block"] for choice in fields["path"]))


def describe_cuts(supernet: PretrainedSupernet, blocks: Sequence[BlockSpec]) -> Result:
    """The architecture, and the layers whose sublayers were removed or narrowed."""
    removed: Result = {"attention": [], "feed_forward": []}
    narrowed: Result = {"attention": [], "feed_forward": []}
    for slot, (sublayer, spec) in enumerate(zip(supernet.sublayers, blocks, strict=True)):
        if spec != BlockSpec(sublayer.letter) and spec.letter != "w":
            cuts = removed if spec.kind.skips else narrowed
            cuts.setdefault(_KIND_NAMES[sublayer.letter], []).append(supernet.layer_of(slot))
    return {
        "architecture": str(Architecture(blocks)),
        "baseline": str(supernet.architecture),
        "removed": removed,
        "narrowed": narrowed,
    }


def describe_windows(blocks: Sequence[BlockSpec]) -> Result:
    mixers = blocks[::2]
    return {
        "full_attention": [layer for layer, spec in enumerate(mixers) if spec.letter == "s"],
        "sliding_window": next(spec.settings.size for spec in mixers if spec.letter == "w"),
    }
