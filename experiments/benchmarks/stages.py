"""An experiment in stages, made of the commands' own runs, so that it can be resumed."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
import torch

from ... import nas
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.files import write_text
from .harness import SEEDS, Record, add_result

T = TypeVar("T")
_TASK_EXAMPLES = 300
Rivals = Mapping[str, tuple[str, Record]]  # by name: an architecture, and settings of its own


class Experiment:
    preset: ClassVar[str]
    settings: ClassVar[Record] = {}
    testing: ClassVar[Record] = {}  # settings for the test split alone
    seeds: ClassVar[tuple[int, ...]] = SEEDS  # of retraining
    stages: ClassVar[tuple[str, ...]]  # methods; what one returns goes into the results
    extra_stages: ClassVar[tuple[str, ...]] = ()  # which run only when they are named
    options: ClassVar[dict[str, str]] = {}  # further flags that it needs, with their help

    def __init__(self, arguments: argparse.Namespace) -> None:
        given = {"data.source": arguments.corpus, "device": arguments.device}
        self.config = nas.load_config(self.preset, self.settings | given)
        self.work, self.out, self.workers = arguments.work, arguments.out, arguments.workers
        self.table = self.work / "costs.json"

    def costs(self) -> Record | None:
        if not self.table.exists():
            nas.measure_costs(self.table, self.config)
        return None

    def each(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """With several workers, each has a process and one thread."""
        if self.workers == 1:
            return [call() for call in calls]
        with ProcessPoolExecutor(self.workers, get_context("spawn"), _start_worker) as pool:
            return [job.result() for job in [pool.submit(call) for call in calls]]

    def retrain(self, rivals: Rivals, seeds: Sequence[int] = ()) -> dict[str, list[Path]]:
        """For each rival a run with each seed, none of which a search has used."""
        seeds = seeds or self.seeds
        folders = {name: [self.work / f"{name}-{seed}" for seed in seeds] for name in rivals}
        self.each(
            [
                partial(self._train, architecture, settings | {"seed": 101 + seed}, folder)
                for name, (architecture, settings) in rivals.items()
                for seed, folder in zip(seeds, folders[name], strict=True)
            ]
        )
        return folders

    def tested(self, run: Path) -> Record:
        if not (kept := run / "test.json").exists():
            found = nas.evaluate(run, self.testing | {"device": self.config.device}, split="test")
            write_text(kept, json.dumps(found))
        return json.loads(kept.read_text())

    def on_tasks(self, runs: Mapping[str, Record], tasks: str) -> Record:
        """Each pruned run's scores in lm-evaluation-harness, and as "whole" their original's."""
        found: Record = {}
        for name, run in runs.items():
            if not (kept := Path(run["out"], "tasks.json")).exists():
                scores = nas.evaluate(run["out"], tasks=tasks, limit=_TASK_EXAMPLES)
                write_text(kept, json.dumps(scores))
            scores = json.loads(kept.read_text())
            found |= {"whole": scores["tasks_before"], name: scores["tasks"]}
        return found

    def result(self, run: Path) -> Record:
        return json.loads((run / "result.json").read_text())

    def losses(self, runs: Sequence[Path]) -> Record:
        """The runs' losses on the test text."""
        found = [self.tested(run)["loss"] for run in runs]
        spread = np.std(found, ddof=1) if len(found) > 1 else None
        return {"losses": found, "loss": np.mean(found), "loss_sd": spread}

    def _train(self, architecture: str, settings: Record, folder: Path) -> None:
        nas.train(architecture, self.config, settings, out=folder, resume=True)
        self.tested(folder)


def finished(run: Path) -> Record | None:
    """Without loading the model, as `resume` would."""
    if not (run / "result.json").exists():
        return None
    return json.loads((run / "result.json").read_text()) | {"out": str(run)}


def speed(timed: Record) -> Record:
    """The speed figures in a row of `profile`."""
    return {k: timed[k] for k in ("architecture", "median_ms", "spread", "relative", "cache_bytes")}


def run_stages(kind: type[Experiment], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus")
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(kind.stages)}; default: all")
    parser.add_argument("--work", type=Path, required=True, help="keeps the runs")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1, help="runs side by side")
    for flag, text in kind.options.items():
        parser.add_argument(flag, required=True, help=text)
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - {*kind.stages, *kind.extra_stages}:
        parser.error(f"there is no stage {min(unknown)}")
    keep_freed_memory()
    experiment = kind(arguments)
    for stage in arguments.stages or kind.stages:
        with nas.show_progress():
            found = getattr(experiment, stage)()
        if found is not None:
            add_result(arguments.out, stage, found)


def _start_worker() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
