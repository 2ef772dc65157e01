"""Translators: the preset, the search at half its time, and three kinds of post-norm stack.

    python -m parsearch.experiments.benchmarks.translation PAIRS [STAGE...] --seeds 3 \\
        --work DIR --out FILE

All are scored on the test split. `costs` and `times` need a quiet machine.
"""

from argparse import Namespace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ... import nas
from ...nas.costs.budgets import search_space
from ...nas.costs.rules import DEEP_ENCODER, rule_made
from ...nas.costs.table import CostTable
from .harness import Record
from .stages import Experiment, Rivals, run_stages, speed

_REALFORMER = "(r[mean]f)x3|(r[mean]x[residual,mean]f)x3"
_NORM_STEPS = 400


class Translation(Experiment):
    preset = "tiny-translate"
    settings: ClassVar[Record] = {"search.budget": 0.5}
    stages = "full", "costs", "search", "times", "norms"
    options: ClassVar[dict[str, str]] = {"--seeds": "how many trainings of each model"}

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.trainings = range(int(arguments.seeds))
        self.baseline = str(self.config.search.baseline)

    def full(self) -> Record:
        return self._rows({"full": (self.baseline, {})})

    def search(self) -> Record:
        found = {key: self._search()[key] for key in ("cost", "race", "times", "table_check")}
        return found | self._rows({name: (own, {}) for name, own in self._cheaper().items()})

    def times(self) -> Record:
        models = {"full": self.baseline} | self._cheaper()
        timed = nas.profile(list(models.values()), self.work / "search")
        rows = dict(zip(models, map(speed, timed["results"]), strict=True))
        return rows | {"hardware": timed["hardware"]}

    def norms(self) -> Record:
        post: Record = {"model.norm": "post", "train.steps": _NORM_STEPS}
        admin = post | {"model.admin": True}
        rivals = {"post-norm": (self.baseline, post), "ADMIN": (self.baseline, admin)}
        return self._rows(rivals | {"RealFormer": (_REALFORMER, admin)})

    def _search(self) -> Record:
        return nas.search(self.config, costs=self.table, out=self.work / "search", resume=True)

    def _cheaper(self) -> dict[str, str]:
        """The search's winner, and the deepest encoder with a one-layer decoder, if another."""
        settings = self.config.search
        space = search_space(CostTable.load(self.table), settings)
        rules = rule_made(space.slots, space.allows, source_slots=settings.source_slots)
        searched, deep = self._search()["architecture"], str(rules[DEEP_ENCODER])
        return {"searched": searched} | ({} if deep == searched else {"deep": deep})

    def _rows(self, rivals: Rivals) -> Record:
        runs = self.retrain(rivals, self.trainings)
        return {name: self._row(own) for name, own in runs.items()}

    def _row(self, runs: list[Path]) -> Record:
        tested, trained = list(map(self.tested, runs)), list(map(self.result, runs))
        bleus = [each["bleu"] for each in tested]
        return (
            {key: tested[0][key] for key in ("architecture", "signatures", "sentences")}
            | {key: [each[key] for each in tested] for key in ("bleu", "chrf", "loss")}
            | {"bleu_sd": np.std(bleus, ddof=1) if len(runs) > 1 else None}
            | {"valid_bleu": [each["bleu"] for each in trained]}
            | {"seconds": [each["seconds"] for each in trained]}
            | {key: trained[0][key] for key in ("parameters", "hardware")}
        )


if __name__ == "__main__":
    run_stages(Translation, __doc__)
