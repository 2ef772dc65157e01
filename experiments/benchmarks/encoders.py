"""Masked-LM accuracy of post-norm, pre-norm, RealFormer, PAR BERT and a searched string.

    python -m parsearch.experiments.benchmarks.encoders CORPUS [STAGE...] --work DIR --out FILE

Finished runs are kept in the work folder. The stages `costs` and `report` take times, and so need
a quiet machine. `admin` adds two stacks that start from weights too large for post-norm.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from ... import nas
from ...evaluate.measure.latency import Segments, time_in_turn
from ...evaluate.runtime.device import hardware
from ...evaluate.streams import DEFAULT
from ...nas.costs.rules import rule_made
from ...nas.costs.table import CostTable
from .harness import Record
from .stages import Experiment, run_stages

_RIVALS: dict[str, tuple[str, Record]] = {
    "post-norm": ("bert", {}),
    "pre-norm": ("bert", {"model.norm": "pre"}),
    "RealFormer": ("realformer", {}),
    "PAR BERT": ("par-bert", {}),
}
_BUDGET = 0.66  # what PAR BERT takes of BERT's time in its paper
_ROUNDS = 60


class Encoders(Experiment):
    preset = "tiny-mlm"
    stages = "costs", "train", "admin", "report"

    def train(self) -> None:
        self._models()

    def _models(self) -> dict[str, list[Path]]:
        budget = {"search.budget": _BUDGET}
        found = nas.search(
            self.config, budget, costs=self.table, out=self.work / "search", resume=True
        )
        table, whole = CostTable.load(self.table), self.config.search.baseline
        rules = rule_made(len(whole), lambda each: table.fraction(each, whole) <= _BUDGET)
        rivals: dict[str, tuple[str, Record]] = _RIVALS | {
            "searched": (found["architecture"], {}),
            "shallower": (str(rules["shallower interleaved"]), {}),
        }
        return self.retrain(rivals)

    def admin(self) -> Record:
        hard = {"model.init_std": None, "train.steps": 300, "eval.max_tokens": 40_000}
        rivals = {"without": ("bert", hard), "with": ("bert", hard | {"model.admin": True})}
        return {
            name: [self.tested(run)["accuracy"] for run in runs]
            for name, runs in self.retrain(rivals).items()
        }

    def report(self) -> Record:
        runs, lengths = self._models(), self.config.profile_lengths
        models = [DEFAULT.prepare(nas.load_model(each[0])[0]) for each in runs.values()]
        calls = [Segments(model, lengths, DEFAULT) for model in models]
        timings, rows = time_in_turn(calls, _ROUNDS, models[0].device), []
        for (name, own), model, timing in zip(runs.items(), models, timings, strict=True):
            measured = pd.DataFrame(map(self._measure, own))
            row = {"name": name, "architecture": str(model.architecture)}
            rows.append(row | timing.summary(timings[0]) | measured.to_dict("list"))
        search = json.loads((self.work / "search" / "result.json").read_text())
        return {
            "rows": rows,
            "search": {key: search[key] for key in ("origin", "cost", "race", "table_check")},
            "hardware": hardware(models[0].device),
        }

    def _measure(self, run: Path) -> Record:
        """On the test text, and the mean over the heads of their medians on the validation text."""
        tested, maps = self.tested(run), nas.analyze(run)
        scores = "loss", "accuracy", "mask_accuracy", "commonest_accuracy"
        return {key: tested[key] for key in scores} | {
            key: float(np.mean([head["median"] for head in maps[key]]))
            for key in ("entropy", "divergence")
        }


if __name__ == "__main__":
    run_stages(Encoders, __doc__)
