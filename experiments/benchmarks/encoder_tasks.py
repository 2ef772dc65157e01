"""Narrows a classifier, answerer or embedder, beside other ways to make it cheaper.

    python -m parsearch.experiments.benchmarks.encoder_tasks DATA [STAGE...] --model MODEL \\
        --budgets 0.4,0.2 --seeds 3 --scored 2000 --healing 1000 --work DIR --out FILE

`narrow` takes the first budget of time, `heal` the last, and `front` those between. `rivals`
and `healed_rivals` set dropping the top layers and even narrowing beside them.
All stages take times.
"""

import json
from argparse import Namespace
from typing import ClassVar
from unittest.mock import patch

import torch

from ... import nas
from ...evaluate.measure.latency import time_in_turn
from ...evaluate.measure.runtimes.pytorch import PyTorch
from ...nas.models.pruned import PrunedModel
from ...nas.runs.run import Run
from .harness import Record
from .other_prunings import choose_evenly
from .stages import Experiment, run_stages

_ROUNDS = 15
_KEPT = "seed architecture cost timing timed kept intervals hardware"
_KEPT += " metrics_before metrics_unhealed metrics_after scored classes parameters_after"


class EncoderTasks(Experiment):
    preset = "tiny"
    stages = "narrow", "front", "rivals", "heal", "healed_rivals", "int8"
    options: ClassVar[dict[str, str]] = {
        "--model": "a Hugging Face model's name or folder",
        "--budgets": "shares of its time",
        "--seeds": "how many",
        "--scored": "how many examples at most",
        "--healing": "its steps",
    }

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.name, self.searches = arguments.model, range(int(arguments.seeds))
        self.given = {"data.source": arguments.corpus, "device": arguments.device}
        self.given["finetune.max_scored"] = int(arguments.scored)
        budgets = list(map(float, arguments.budgets.split(",")))
        self.plain = {"search.budget": budgets[0]}
        self.healed = {"search.budget": budgets[-1], "prune.heal.steps": int(arguments.healing)}
        self.between = budgets[1:-1]

    def narrow(self) -> Record:
        """`seconds` is the first seed's whole command, with its timing and scoring."""
        runs = list(map(self._first, self.searches))
        return {"runs": list(map(_row, runs)), "seconds": runs[0]["seconds"]}

    def front(self) -> Record:
        return {
            str(b): [_row(self._from(s, f"at-{b}", {"search.budget": b})) for s in self.searches]
            for b in self.between
        }

    def heal(self) -> Record:
        is_cut = self.healed["search.budget"] == self.plain["search.budget"]
        given = {"prune.heal.steps": self.healed["prune.heal.steps"]} if is_cut else self.healed
        return {"runs": [_row(self._from(s, "healed", given)) for s in self.searches]}

    def rivals(self) -> Record:
        return self._rivals("", self.plain)

    def healed_rivals(self) -> Record:
        return self._rivals("healed-", self.healed)

    def int8(self) -> Record:
        """The original and the first pruned model in PyTorch, each in both precisions."""
        run, rows, calls = Run.open(self._first(0)["out"], "prune"), {}, {}
        work, device = run.config().pruned_workload, torch.device("cpu")
        for precision in "float32", "int8":
            given = {"eval.precision": precision}
            scored = nas.evaluate(run.folder, given)
            runtime = PyTorch(nas.load_config("tiny", given).eval, "cpu")
            for name, when in ("whole", "before"), ("pruned", "after"):
                model = PrunedModel(run, name == "whole").load(run.config())[0]
                rows[f"{name}, {precision}"] = scored[f"metrics_{when}"]
                calls[f"{name}, {precision}"] = runtime.call(model, work)
        timings = time_in_turn(list(calls.values()), _ROUNDS, device, in_a_row=work.in_a_row)
        return {k: rows[k] | t.summary(timings[0]) for k, t in zip(calls, timings, strict=True)}

    def _rivals(self, prefix: str, given: Record) -> Record:
        """Without healing, no seed changes what `last` gives."""
        seeds, by_layers = self.searches if prefix else [0], given | {"prune.method": "last"}
        last = [self._from(seed, f"{prefix}last", by_layers) for seed in seeds]
        with patch("parsearch.nas.pruning.steps.choose_sizes", choose_evenly):
            even = [self._from(seed, f"{prefix}even", given) for seed in self.searches]
        return {"last": list(map(_scores, last)), "even": list(map(_scores, even))}

    def _first(self, seed: int) -> Record:
        given = self.given | self.plain | {"seed": seed}
        return self._prune(self.name, f"narrow-{seed}", given) | {"seed": seed}

    def _from(self, seed: int, name: str, given: Record) -> Record:
        return self._prune(self._first(seed)["out"], f"{name}-{seed}", given) | {"seed": seed}

    def _prune(self, model: str, name: str, given: Record) -> Record:
        if (result := self.work / name / "result.json").exists():
            return json.loads(result.read_text()) | {"out": str(result.parent)}
        return nas.prune(model, None, given, out=result.parent, resume=True)


def _scores(run: Record) -> Record:
    return {key: run[key] for key in _KEPT.split()}


def _row(run: Record) -> Record:
    return _scores(run) | {key: run[key] for key in ("search_seconds", "healing")}


if __name__ == "__main__":
    run_stages(EncoderTasks, __doc__)
