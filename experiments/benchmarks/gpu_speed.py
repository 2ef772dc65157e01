"""Training speed on one GPU with the default settings, against eager steps and transformers' Qwen3.

    python -m parsearch.experiments.benchmarks.gpu_speed --device cuda --out FILE

Each part first checks that its steps give the eager ones' losses, and lists what is wrong under
`faults`. On a CPU every part runs at one tiny size, which only tests the benchmark.
"""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from ... import nas
from ...evaluate.runtime.progress import Bar
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.trainer import Trainer
from ...nas.config.schema import Config
from ...nas.methods.searcher import build_supernet
from ...nas.trials.trial import WeightAveraging
from ...supernet import Model
from .harness import SEEDS, Calls, Record, main, side_by_side
from .ledger import scratch_workspace
from .qwen3 import Qwen3Step

_CHECKED_STEPS = 6
_TOLERANCE = 0.02  # of the loss, relative
_ENTRANTS = 8


def _sizes(width: int, heads: int, vocabulary: int, rows: int, segment: int) -> Record:
    model = {"d_model": width, "n_heads": heads, "vocabulary": vocabulary}
    return {"model": model, "train": {"batch_size": rows, "segment": segment}}


# The preset, the layers of `(sf)`, the settings, and the steps of one timing.
_SHAPES: dict[str, tuple[str, int, Record, int]] = {
    "125m": ("modern-125m", 16, {"train.batch_size": 64}, 1),
    "width-384": ("modern", 6, _sizes(384, 6, 65, 32, 512), 10),
    "width-512": ("modern", 8, _sizes(512, 4, 8192, 64, 2048), 2),
    "width-64": ("modern", 6, _sizes(64, 2, 65, 16, 64), 300),
}
_ON_A_CPU = "modern", 2, _sizes(16, 2, 30, 4, 8) | {"train.compile": True}, 2


class _Case:
    def __init__(self, name: str, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        preset, self.layers, settings, self.steps = _SHAPES[name] if self.on_gpu else _ON_A_CPU
        rates = {"train.lr": 1e-3, "train.muon_lr": 2e-3, "train.warmup": 2, "train.steps": 10**5}
        self.config: Config = nas.load_config(preset, settings | rates)
        self.vocabulary = self.config.model.vocabulary or 0
        # Zipf's law, so that a few steps lower the loss.
        ranks = np.random.default_rng(0).random(2_000_000)
        self.text = ((self.vocabulary + 1) ** ranks - 1).astype(np.int64)
        self.tokens = self.steps * self.config.train.batch_size * self.config.train.segment

    def batches(self, seed: int, eager: bool = False) -> TextBatches:
        recipe = self.config.train.model_copy(update={"compile": False} if eager else {})
        return TextBatches(self.text, recipe, seed)

    def trainer(self, seed: int, eager: bool = False) -> Trainer[Model]:
        torch.manual_seed(seed)
        with self.device:
            model = Model(f"(sf)x{self.layers}", self.config.model, self.vocabulary)
        return Trainer(model, self.batches(seed, eager))

    def repeated(self, step: Callable[[], object]) -> Callable[[], object]:
        return lambda: [step() for _ in range(self.steps)]

    def timed(self, build: Callable[[int], Calls], tokens: int, rounds: int = 3) -> Record:
        found = side_by_side(build, rounds, self.device, seeds=SEEDS if self.on_gpu else SEEDS[:1])
        for row in found["rows"].values():
            row["tokens_a_second"] = 1000 * tokens / row["median_ms"]
        return found


@contextmanager
def _checking() -> Iterator[Record]:
    """Yields a record for the `losses`, and adds the `faults`: a fallback or another loss."""
    found: Record = {}
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    ours, eager = (np.array(losses, float) for losses in found["losses"])
    found["loss_difference"] = np.abs(ours / eager - 1).max()
    found["faults"] = [str(each.message) for each in caught if "failed" in str(each.message)]
    if not found["loss_difference"] < _TOLERANCE:
        found["faults"].append("The losses differ from those of eager steps.")
    found["warm_up_seconds"] = time.perf_counter() - started


def _losses(step: Callable[[], torch.Tensor]) -> list[float]:
    return [step().item() for _ in range(_CHECKED_STEPS)]


def model(arguments: Namespace, name: str, rival: bool = False) -> Record:
    """A plain model. The first row is Qwen3 if there is a `rival`, and else the eager step."""
    case = _Case(name, arguments.device)
    with _checking() as found:
        found["losses"] = [_losses(case.trainer(0, eager).step) for eager in (False, True)]

    def build(seed: int) -> Calls:
        steps: dict[str, Callable[[], object]] = {}
        if rival:
            sizes = case.config.model, case.layers, case.vocabulary
            with case.device:
                theirs = Qwen3Step(*sizes, case.batches(seed), case.device, compiled=case.on_gpu)
            steps["transformers, compiled"] = theirs
        steps |= {"eager": case.trainer(seed, eager=True).step, "default": case.trainer(seed).step}
        return {name: case.repeated(step) for name, step in steps.items()}

    return found | case.timed(build, case.tokens)


def supernet(arguments: Namespace) -> Record:
    """The weight step of `modern-125m`'s supernet on the plain model's path, against that model."""
    case = _Case("125m", arguments.device)
    config = nas.load_config(case.config, {"search.slots": 2 * case.layers})
    names = list(map(str, config.search.candidates))
    path = [names.index("s"), names.index("f")] * case.layers

    def stepping(seed: int, eager: bool = False) -> Callable[[], torch.Tensor]:
        torch.manual_seed(seed)
        with case.device:
            network = build_supernet(config, case.vocabulary)
        trainer = Trainer(network, case.batches(seed, eager), all_blocks=False)
        return lambda: trainer.step(network.single(path))

    def build(seed: int) -> Calls:
        steps = {"plain": case.trainer(seed).step, "supernet": stepping(seed)}
        return {name: case.repeated(step) for name, step in steps.items()}

    with _checking() as found:
        found["losses"] = [_losses(stepping(0, eager)) for eager in (False, True)]
    return found | case.timed(build, case.tokens)


def race(arguments: Namespace) -> Record:
    """Rungs of eight entrants at width 64, with their logs, averages and checkpoints."""
    case = _Case("width-64", arguments.device)

    def entrants(seed: int, eager: bool = False) -> list[WeightAveraging]:
        return [
            WeightAveraging(case.trainer(_ENTRANTS * seed + k, eager)) for k in range(_ENTRANTS)
        ]

    def rung(loops: list[WeightAveraging], steps: int, at_once: int = _ENTRANTS) -> list[float]:
        for loop in loops:
            loop.last_step = loop.steps_done + steps
        with scratch_workspace() as checkpointer:
            for start in range(0, _ENTRANTS, at_once):
                group = {f"entrant-{k}": loops[k] for k in range(start, start + at_once)}
                checkpointer.run_loops(group, Bar("race", None))
        return [loop.metrics[-1]["loss"] for loop in loops]

    def build(seed: int) -> Calls:
        ways = {"one after another": 1, "side by side": _ENTRANTS}
        return {name: partial(rung, entrants(seed), case.steps, n) for name, n in ways.items()}

    with _checking() as found:
        found["losses"] = [rung(entrants(0, eager), _CHECKED_STEPS) for eager in (False, True)]
    return found | case.timed(build, _ENTRANTS * case.tokens, rounds=1)


if __name__ == "__main__":
    parts: dict[str, Callable[[Namespace], Record]] = {
        "125m": partial(model, name="125m", rival=True),
        "supernet": supernet,
        "width-384": partial(model, name="width-384"),
        "width-512": partial(model, name="width-512"),
        "race": race,
    }
    main(parts, __doc__)
