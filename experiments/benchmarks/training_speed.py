"""How fast training, the search and the command line are. Run it on a quiet machine.

python -m parsearch.experiments.benchmarks.training_speed --out FILE
"""

import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ... import nas
from ...evaluate.measure.latency import TensorBytes
from ...evaluate.measure.memory import measure_size
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.trainer import Trainer
from ...nas.config.search import ARCHITECTURE, WEIGHTS
from ...search_spaces import Architecture
from ...supernet import Model
from .harness import SEEDS, Calls, Record, main, side_by_side
from .ledger import language_searcher, scratch_workspace
from .rival import VOCABULARY, x_transformer

_TEXT = np.random.default_rng(0).integers(VOCABULARY, size=200_000)
_WIDE = {"model": {"d_model": 256, "n_heads": 4}, "train": {"batch_size": 8, "segment": 256}}


def _rival_step(model: Any, batches: TextBatches, device: torch.device) -> Callable[[], None]:
    """With the same batches, clipping and fused optimizer."""
    weights, steps = list(model.parameters()), count()
    optimizer = torch.optim.AdamW(weights, 1e-3, fused=True)

    def step() -> None:
        text = torch.from_numpy(batches.get(next(steps))).to(device)
        cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def step(arguments: Namespace, settings: Record, rounds: int, compiled: bool = False) -> Record:
    config, device = nas.load_config("tiny", settings), arguments.device
    architecture, seconds = Architecture("(sf)x6"), dict[str, float]()

    def build(seed: int) -> Calls:
        def ours(compile: bool) -> Callable[[], object]:
            recipe = config.train.model_copy(update={"compile": compile, "lr": 1e-3})
            model = Model(architecture, config.model, VOCABULARY).to(device)
            return Trainer(model, TextBatches(_TEXT, recipe, seed)).step

        def theirs(wrap: Callable[[Any], Any]) -> Callable[[], object]:
            model = wrap(x_transformer(architecture, config.model).to(device))
            return _rival_step(model, TextBatches(_TEXT, config.train, seed), device)

        calls = {"x-transformers": theirs(lambda model: model), "parsearch": ours(False)}
        if compiled:
            more = {
                "parsearch, compiled": ours(True),
                "x-transformers, compiled": theirs(torch.compile),
            }
            for name, call in more.items():
                started = time.perf_counter()
                call()
                seconds.setdefault(name, time.perf_counter() - started)
            calls |= more
        return calls

    forward = measure_size(architecture, config.model, VOCABULARY, config.eval_lengths).flops
    flops = 3 * forward * config.train.batch_size * config.train.segment
    names = "x-transformers", "parsearch", "parsearch, compiled"
    timings = side_by_side(
        build, rounds, device, dict.fromkeys(names, flops), SEEDS[: 1 if compiled else 3]
    )
    return timings | {"first_step_seconds": seconds}


def slots(arguments: Namespace) -> Record:
    """A step on the weights and one on the logits, for 12 and for 120 slots."""

    def searcher(method: str, size: int, seed: int) -> Callable[[], object]:
        chosen = {"method": method, "slots": size, "cost": "flops", "budget": 0.65}
        config = nas.load_config("tiny", {"search": chosen, "train.lr": 1e-4, "seed": seed})
        built = language_searcher(config, _TEXT, VOCABULARY, arguments.device, checkpointer)
        update = built.alternation.update
        return lambda: (update(WEIGHTS), update(ARCHITECTURE))

    def peak(method: str, size: int) -> int:
        with TensorBytes() as tensors:
            call = searcher(method, size, 0)
            for _ in range(3):
                call()
        return tensors.peak

    def measure(method: str) -> Record:
        def build(seed: int) -> Calls:
            return {f"{size} slots": searcher(method, size, seed) for size in (120, 12)}

        times = side_by_side(build, 4, arguments.device)
        return times | {"peak_bytes": {size: peak(method, size) for size in (120, 12)}}

    with scratch_workspace() as checkpointer:
        return {method: measure(method) for method in ("race", "par")}


def workers(arguments: Namespace) -> Record:
    """Four trainings in one process with all threads, and side by side."""
    seconds: dict[str, list[float]] = {"one process": [], "side by side": []}
    settings = {"data.source": arguments.data, "device": str(arguments.device), "train.steps": 400}
    for seed in SEEDS:
        for name, number in zip(seconds, (1, None), strict=True):
            with TemporaryDirectory() as folder:
                given = settings | {"seed": seed, "workers": number}
                result = nas.compare(["(sf)x6", "(sff)x4"], None, given, seeds=2, out=folder)
            seconds[name].append(result["seconds"])
    ratios = np.divide(seconds["one process"], seconds["side by side"])
    return {"seconds": seconds, "speed_up": np.median(ratios), "by_seed": ratios.tolist()}


def startup(arguments: Namespace) -> Record:
    """The median and the longest of seven starts of a new process, in seconds."""

    def wall(words: list[str]) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "parsearch.nas", *words], capture_output=True)
        return time.perf_counter() - started

    with TemporaryDirectory() as run:
        nas.search("smoke", {"search.slots": 12, "search.budget": 0.65}, out=run)
        commands = {
            "--help": ["--help"],
            "export": ["export", run],
            "export with another budget": ["export", run, "--budget", "0.8"],
            "a bad string": ["train", "(sq)x2"],
            "a bad setting": ["search", "--set", "search.slot=3"],
            "missing data": ["search", "--data", "missing.txt", "--out", f"{run}/other"],
        }
        times = {name: [wall(words) for _ in range(7)] for name, words in commands.items()}
    return {
        name: {"median": np.median(seconds), "longest": max(seconds)}
        for name, seconds in times.items()
    }


if __name__ == "__main__":
    parts: dict[str, Callable[[Namespace], Record]] = {
        "narrow": partial(step, settings={}, rounds=40),
        "wide": partial(step, settings=_WIDE, rounds=8),
        "narrow-compiled": partial(step, settings={}, rounds=60, compiled=True),
        "wide-compiled": partial(step, settings=_WIDE, rounds=10, compiled=True),
        "slots": slots,
        "workers": workers,
        "startup": startup,
    }
    main(parts, __doc__)
