"""Runs the method that the config names, and describes its choice as a search's."""

import time

import numpy as np

from ...supernet.pretrained.supernet import Kept
from ..config.schema import Config
from ..runs.run import Result
from .budget import CANDIDATES, Limit, as_path
from .evaluator import Judge
from .gates import Gates
from .heuristics import RULES


def choose(judge: Judge, limit: Limit, config: Config) -> tuple[Kept, Result, list[Result]]:
    """The choice, what the heatmap and the report need of it, and the log."""
    started = time.perf_counter()
    if config.prune.method == "gates":
        gates = Gates(judge, limit, config.prune, config.seed)
        kept = gates.run()
        probabilities, race, metrics = gates.probabilities, gates.standings, gates.metrics
    else:
        kept = RULES[config.prune.method](judge, limit)
        probabilities, race, metrics = np.eye(len(CANDIDATES))[list(as_path(kept))], [], []
    description = {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in CANDIDATES],
        "path": list(as_path(kept)),
        "probabilities": probabilities.tolist(),
        "finalists": race,
        # Measurements count for what they took, also in an earlier sitting.
        "search_seconds": time.perf_counter() - started + judge.seconds_recalled,
    }
    return kept, description, metrics
