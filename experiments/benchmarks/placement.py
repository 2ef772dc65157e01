"""Does the search beat a rule where the place of attention should matter: code, in long rows?

    python -m parsearch.experiments.benchmarks.placement stdlib [STAGE...] --work DIR --out FILE

Every model may have the full model's latency and a quarter of its KV cache. `costs` takes times,
and so needs a quiet machine. The best rule is chosen on the validation text.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from ... import nas
from ...nas.costs.budgets import search_space
from ...nas.costs.rules import hybrid_mixers, widened
from ...nas.costs.space import Space
from ...nas.costs.table import CostTable
from ...nas.reporting.statistics import t_critical
from ...search_spaces import Architecture
from ...search_spaces.patterns import alternating, hybrid
from .harness import SEEDS, Record
from .stages import Experiment, run_stages

_GROUPED = "s[kv_heads=1]"
_WIDENED = 3
_FINALISTS = 2  # of the rules, which are trained with the other seeds too
_KEPT = "architecture", "cost", "cache", "origin", "argmax", "race", "rivals", "loss", "seconds"


class Placement(Experiment):
    preset = "modern"
    settings: ClassVar[Record] = {
        "workers": 1,
        "data": {"tokenizer": "bpe", "max_vocabulary": 1024},
        "train": {"steps": 1200, "batch_size": 3, "segment": 512},
        "eval": {"batch_size": 4},
        "profile": {"batch_size": 3},
        "search": {
            "blocks": f"s s[heads=1] {_GROUPED} w[size=32] c d f f[scale=0.5] f[scale=2] i",
            "widths": [],
            "budget": 1,
            "cache_budget": 0.25,
        },
    }
    seeds = 0, 1
    stages = "costs", "rules", "search", "report"

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        torch.set_num_threads(1)

    def rules(self) -> Record:
        """Every pattern, and the best ones also with the widest feed-forwards that fit."""
        valid, space = self._valid(self._rule_made()), self._space()
        best = map(Architecture, sorted(valid, key=valid.__getitem__)[:_WIDENED])
        wide = (widened(each, space.table, self.config.search, space.allows) for each in best)
        valid |= self._valid(list(map(str, wide)))
        finalists = sorted(valid, key=valid.__getitem__)[:_FINALISTS]
        return {"valid": valid, "finalists": self._rows(finalists)}

    def search(self) -> Record:
        found = self.each([partial(self._search, seed) for seed in SEEDS])
        return {"runs": found, "rows": self._rows([run["architecture"] for run in found])}

    def report(self) -> Record:
        rules, searched = self.rules()["finalists"], self.search()
        best = min(rules, key=lambda name: rules[name]["valid"])
        names = [run["architecture"] for run in searched["runs"]]
        rows = rules | searched["rows"]
        # A model that several searches found has been trained no more often for that.
        weights = np.array([names.count(name) / len(names) - (name == best) for name in rows])
        report: Record = {"rule": best}
        for key in "losses", "recalls":
            by_seed = np.array([row[key] for row in rows.values()])
            error = np.sqrt(by_seed.var(1, ddof=1).mean() * (weights @ weights) / len(self.seeds))
            report[key] = {
                "rule": np.mean(rows[best][key]),
                "difference": weights @ by_seed.mean(1),
                "noise": t_critical(len(rows) * (len(self.seeds) - 1)) * error,
            }
        return report | {"table": CostTable.load(self.table).model_dump(mode="json")}

    def _rule_made(self) -> list[str]:
        """Grouped queries in every layer, and hybrids with them or with one full attention."""
        settings = self.config.search
        patterns = [partial(alternating, attention=_GROUPED)] + [
            partial(hybrid, mixer=str(mixer), period=period, attention=attention)
            for mixer in hybrid_mixers(settings)
            for period, attention in ((2, _GROUPED), (3, _GROUPED), (4, "s"))
        ]
        space, depths = self._space(), range(settings.slots)
        deepest = (
            next(filter(space.allows, (pattern(settings.slots - k) for k in depths)), None)
            for pattern in patterns
        )
        return [str(architecture) for architecture in deepest if architecture]

    def _space(self) -> Space:
        return search_space(CostTable.load(self.table), self.config.search)

    def _valid(self, names: list[str]) -> dict[str, float]:
        runs = self._train_all(names, self.seeds[:1])
        return {name: self.result(run)["loss"] for name, [run] in runs.items()}

    def _search(self, seed: int) -> Record:
        out = self.work / f"search-{seed}"
        found = nas.search(self.config, {"seed": seed}, costs=self.table, out=out, resume=True)
        return {key: found[key] for key in _KEPT}

    def _train_all(self, names: list[str], seeds: tuple[int, ...]) -> dict[str, list[Path]]:
        return self.retrain({name: (name, {}) for name in names}, seeds)

    def _rows(self, names: list[str]) -> Record:
        return {
            name: self.losses(runs)
            | {
                "valid": np.mean([self.result(run)["loss"] for run in runs]),
                "recalls": [self.tested(run)["recall"]["loss"] or 0 for run in runs],
            }
            for name, runs in self._train_all(names, self.seeds).items()
        }


if __name__ == "__main__":
    run_stages(Placement, __doc__)
