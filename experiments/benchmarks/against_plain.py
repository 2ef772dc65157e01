"""Does the search of `modern` beat the best plain Transformer, at half the full model's latency?

    python -m parsearch.experiments.benchmarks.against_plain CORPUS [STAGE...] --work DIR --out FILE

`costs` and `report` take times, and so need a quiet machine. Every training has one thread.
`report` covers the stages that have run. It picks the best of a group of rivals on the validation
text, and gives losses on the test text. `stdlib` and `wikitext-2` are read in BPE tokens.
The stage `restore` fills a new work folder from FILE, so that rivals can be added to its results.
`rivals` does so without the searches, so that those can be run again.
"""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise, permutations
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from ... import nas
from ...evaluate.runtime.files import write_text
from ...nas.config.loading import read_settings
from ...nas.costs.budgets import budget_limit
from ...nas.costs.rules import RULES, Rule
from ...nas.costs.table import CostTable
from ...nas.reporting.statistics import t_critical
from ...nas.reporting.tables import with_width
from ...search_spaces import Architecture, interleaved
from ...search_spaces.patterns import hybrid, repeated
from .harness import SEEDS, Record
from .ledger import Ledger
from .modern_quality import CODE
from .other_searches import random_race, tpe
from .stages import Experiment, Rivals, run_stages

_WORDS: Record = {"data": {"tokenizer": "bpe", "max_vocabulary": 8192}}
_CORPORA = {"stdlib": CODE, "wikitext-2": _WORDS}
_RULES: list[Rule] = [
    RULES["sandwich"],
    RULES["PAR rule"],
    partial(hybrid, mixer="c"),
]
# The plain models also get widths that the search has not, which may fill the budget better.
_BETWEEN = {"search.blocks": "sfi", "search.widths": ["0.875x", "1.125x", "1.25x"]}
_FINALISTS = 3  # of a group of rivals, which are trained with the other seeds too
_SLACK = 1.5  # A race's judging does not grow with its rungs, so they must grow the more.
_MORE_SEEDS = 4
_FRONT = 0.4, 0.6, 0.8
_KEPT = (
    *("architecture", "d_model", "cost", "origin", "argmax", "width_race", "race", "rivals"),
    *("path", "probabilities", "heatmap", "times", "seconds"),
)
_RIVALS = "full", "plain", "rules", "random", "optuna"
_ONE_SEED = "argmax", "par"  # the groups whose models are retrained once
_BINS = 0.05, 0.2, 0.4, 0.6, 0.8, 1.01  # of the heatmap's probabilities


class AgainstPlain(Experiment):
    preset = "modern"
    settings: ClassVar[Record] = {"workers": 1}
    seeds = 0, 1
    extra_stages = "restore", "rivals"
    stages = (
        "costs",
        "plain",
        "search",
        "argmax",
        "rules",
        "random",
        "optuna",
        "par",
        "report",
        "deeper",
        "front",
        "copying",
    )

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        torch.set_num_threads(1)
        self.config = nas.load_config(self.config, _CORPORA.get(Path(arguments.corpus).name))
        self.ledger = Ledger(self.work / "found", self.config)
        self.between = self.work / "between.json"
        self.full = f"{self.config.search.baseline}@{self.config.model.d_model}"

    @cached_property
    def prices(self) -> CostTable:
        return CostTable.load(self.table)

    @cached_property
    def budgeted(self) -> nas.Config:
        """Half of the latency, or half of the blocks' where embedding and head take most of it."""
        ends = self.prices.base / self.prices.ticks(self.config.search.baseline)
        budget = round((1 + ends) / 2, 3) if ends > 0.5 else 0.5
        return nas.load_config(self.config, {"search.budget": budget})

    def costs(self) -> None:
        super().costs()
        if not self.between.exists():
            nas.measure_costs(self.between, self.config, _BETWEEN)

    def rivals(self) -> None:
        """Take over the table and the rivals' losses, if the full model's comes out again."""
        report = json.loads(self.out.read_text())["report"]
        now, then = self.tested(self._full_run())["loss"], report["rows"][self.full]["losses"][0]
        # Another kind of CPU rounds otherwise, which moves a loss, though less than a seed does.
        if abs(now - then) > report["seed_sd"]:
            raise ValueError(f"the full model has the loss {now}, but {self.out} has {then}")
        CostTable.model_validate(report["table"]).save(self.table)
        for name, row in report["rows"].items():
            self.ledger.once(f"rows/{name}", row.copy)
        for name in report["means"].keys() & {*_RIVALS}:
            self.ledger.once(f"models/{name}", report["means"][name].copy)

    def restore(self) -> None:
        self.rivals()
        stored = json.loads(self.out.read_text())
        for seed, run in zip(SEEDS, stored["search"]["runs"], strict=True):
            self.ledger.once(f"race-{seed}", run.copy)
        for name, group in stored["report"]["means"].items():
            self.ledger.once(f"models/{name}", group.copy)

    def plain(self) -> None:
        self._retrain("full", [self.full])
        layers = range(1, self.config.search.slots // 2 + 1)
        models = [m for w in self.config.widths for m in self._fitting(map(interleaved, layers), w)]
        between = CostTable.load(self.between)
        for width in between.widths:
            models += self._fitting(map(interleaved, layers), width, between)[-1:]
        self._retrain("plain", self._finalists(models))

    def rules(self) -> None:
        depths = range(self.config.search.slots, 1, -1)
        deepest = [self._fitting(map(r, depths), w)[:1] for r in _RULES for w in self.config.widths]
        self._retrain("rules", self._finalists([model for found in deepest for model in found]))

    def search(self) -> Record:
        found = self._searches()
        self._retrain("search", map(with_width, found))
        return {"budget": self.budgeted.search.budget, "runs": found}

    def argmax(self) -> None:
        self._retrain("argmax", (f"{run['argmax']}@{run['d_model']}" for run in self._searches()))

    def par(self) -> Record:
        """The search of the preset `par`, without its last training, and its own plain rival."""
        preset = read_settings("par")
        given = {key: value for key, value in preset.items() if key.startswith("search.")}
        found = self._searches("par", given | {"search.finish": 0})
        self._retrain("par", map(with_width, found))
        layers, width = range(self.config.search.slots // 2, 0, -1), self.config.model.d_model
        self._retrain("plain at par's width", self._fitting(map(interleaved, layers), width)[:1])
        return {"runs": found} | self._in_trainings(found)

    def random(self) -> Record:
        times = [run["times"] for run in self._searches()]
        longer = [_SLACK * sum(own.values()) / own["race"] for own in times]
        return self._rival("random", random_race, longer)

    def optuna(self) -> Record:
        return self._rival("optuna", tpe, [run["seconds"] for run in self._searches()])

    def report(self) -> Record:
        groups = {p.stem: json.loads(p.read_text()) for p in self.ledger.folder.glob("models/*")}
        grouped = [model for group in groups.values() for model in group["models"]]
        names = list(dict.fromkeys([self.full, *grouped]))
        timed = nas.profile(names, self.config)
        rows = {
            name: self._row(name) | {"timed": timing["relative"]}
            for name, timing in zip(names, timed["results"], strict=True)
        }
        chosen = {name: group["models"] for name, group in sorted(groups.items())}
        for name in chosen.keys() & {"plain", "rules"}:
            chosen[name] = [min(chosen[name], key=lambda model: rows[model]["valid"])]
        repeated_rows = [row for row in rows.values() if len(row["losses"]) > 1]
        sd = np.sqrt(np.mean([row["loss_sd"] ** 2 for row in repeated_rows]))
        # A model that several searches found has been trained no more often for that.
        shares = np.unique(chosen["search"], return_counts=True)[1] / len(chosen["search"])
        error = sd * np.sqrt((1 + shares @ shares) / len(self.seeds))
        tables = self.prices, *self.prices.widths.values()
        table_seconds = sum((table.check or {}).get("seconds", 0) for table in tables)
        return {
            "means": {
                name: {"models": models, "loss": np.mean([rows[m]["loss"] for m in models])}
                for name, models in chosen.items()
            },
            "seed_sd": sd,
            "noise": t_critical(len(repeated_rows) * (len(self.seeds) - 1)) * error,
            "search_trainings": [
                (run["seconds"] + table_seconds) / self._training_seconds()
                for run in self._searches()
            ],
            "winners": [
                {"loss": run["winner"], "retrained": rows[with_width(run)]["loss"]}
                for run in self._searches()
            ],
            "calibration": calibration(self._searches()),
            "rows": rows,
            "table": self.prices.model_dump(mode="json"),
            "hardware": timed["hardware"],
        }

    def deeper(self) -> Record:
        """The first search's winner and the best plain model, twice as wide, deep and long."""
        means = json.loads(self.out.read_text())["report"]["means"]
        grown: dict[str, Path] = {}
        for name in "search", "plain":
            text, _, width = means[name]["models"][0].partition("@")
            blocks = Architecture(text)
            larger = f"{repeated(blocks, 2 * len(blocks))}@{2 * int(width)}"
            grown[larger] = self.work / f"deeper-{larger}"
        longer = {"train.steps": 2 * self.config.train.steps}
        self.each([partial(self._train, name, longer, folder) for name, folder in grown.items()])
        timed = nas.profile(list(grown), self.config)["results"]
        return {
            name: {"loss": self.tested(folder)["loss"], "median_ms": timing["median_ms"]}
            for (name, folder), timing in zip(grown.items(), timed, strict=True)
        }

    def front(self) -> Record:
        """One search for three budgets, beside a search for each."""
        asked: list[Record] = [{"search.budgets": _FRONT}, *({"search.budget": b} for b in _FRONT)]
        search = partial(nas.search, self.config, costs=self.table, resume=True)
        together, *apart = self.each(
            [partial(search, given, out=self.work / f"front-{k}") for k, given in enumerate(asked)]
        )
        groups = {"together": together["front"], "apart": apart}
        runs = self.retrain({m: (m, {}) for g in groups.values() for m in map(with_width, g)})
        return {
            name: [{"model": m} | self.losses(runs[m]) for m in map(with_width, group)]
            for name, group in groups.items()
        } | {"time_ratio": together["seconds"] / sum(run["seconds"] for run in apart)}

    def copying(self) -> Record:
        """Does the short race drop a model that learns to copy late, and do two seeds tell?

        Each entrant of the first search is trained in full once. Its winner, and at each width
        the model with the most attention, are trained with more seeds.
        """
        search = self._searches()[0]
        raced: Rivals = {m: (m, {}) for m in map(with_width, search["race"])}
        entrants = self.retrain(raced, self.seeds[:1])
        strings = [Architecture("s" * count + "f") for count in range(1, self.config.search.slots)]
        models = [m for w in self.config.widths for m in self._fitting(strings, w)[-1:]]
        seeds = range(_MORE_SEEDS)
        by_seed = self.retrain({m: (m, {}) for m in (with_width(search), *models)}, seeds)
        return {
            name: {
                model: {
                    "losses": [self.tested(run)["loss"] for run in runs],
                    "recall": [self._recall(run) for run in runs],
                }
                for model, runs in group.items()
            }
            for name, group in {"entrants": entrants, "more_seeds": by_seed}.items()
        }

    def _row(self, name: str, seeds: Sequence[int] = ()) -> Record:
        """A model's figures. It is trained unless they are there with as many `seeds`."""

        def compute() -> Record:
            runs = self.retrain({name: (name, {})}, seeds)[name]
            return self.losses(runs) | {
                "valid": np.mean([self.result(run)["loss"] for run in runs]),
                "recall": np.mean([self._recall(run) for run in runs]),
                "seconds": np.mean([self.result(run)["seconds"] for run in runs]),
                "parameters": nas.show(name, self.config)["parameters"],
            }

        if len(self.ledger.once(f"rows/{name}", compute)["losses"]) < len(seeds):
            (self.ledger.folder / f"rows/{name}.json").unlink()
        return self.ledger.once(f"rows/{name}", compute)

    def _in_trainings(self, runs: list[Record]) -> Record:
        return {"trainings": [run["seconds"] / self._training_seconds() for run in runs]}

    def _training_seconds(self) -> float:
        """Of the full model, on this machine."""
        return float(self.result(self._full_run())["seconds"])

    def _full_run(self) -> Path:
        return self.retrain({self.full: (self.full, {})}, self.seeds[:1])[self.full][0]

    def _recall(self, run: Path) -> float:
        return self.tested(run)["recall"]["loss"] or 0

    def _fitting(
        self, architectures: Iterable[Architecture], width: int, prices: CostTable | None = None
    ) -> list[str]:
        table = (prices or self.prices).at_width(width)
        limit = budget_limit(table, self.budgeted.search)
        return [f"{each}@{width}" for each in architectures if table.within(each, limit, None)]

    def _finalists(self, models: list[str]) -> list[str]:
        """Train each in full with the first seed, and keep the best on the validation text."""
        runs = self.retrain({name: (name, {}) for name in models}, self.seeds[:1])
        return sorted(runs, key=lambda name: self.result(runs[name][0])["loss"])[:_FINALISTS]

    def _retrain(self, group: str, models: Iterable[str]) -> None:
        names, seeds = list(models), self.seeds[:1] if group in _ONE_SEED else self.seeds
        self.each([partial(self._row, name, seeds) for name in dict.fromkeys(names)])
        write_text(self.ledger.folder / f"models/{group}.json", json.dumps({"models": names}))

    def _searches(self, name: str = "race", settings: Record | None = None) -> list[Record]:
        given = {f"{name}-{seed}": (settings or {}) | {"seed": seed} for seed in SEEDS}
        return self.each([partial(self._search, *each) for each in given.items()])

    def _search(self, name: str, given: Record) -> Record:
        def compute() -> Record:
            out = self.work / name
            found = nas.search(self.budgeted, given, costs=self.table, out=out, resume=True)
            kept = {key: found[key] for key in _KEPT if key in found}
            if "model" in found:
                kept["winner"] = nas.evaluate(found["model"], split="test")["loss"]
            return kept

        return self.ledger.once(name, compute)

    def _rival(self, name: str, search: Callable[..., Record], efforts: list[float]) -> Record:
        pairs = zip(SEEDS, efforts, strict=True)
        found = self.each([partial(self._run_rival, name, search, *pair) for pair in pairs])
        self._retrain(name, map(with_width, found))
        return {"runs": found} | self._in_trainings(found)

    def _run_rival(
        self, name: str, search: Callable[..., Record], seed: int, effort: float
    ) -> Record:
        def compute() -> Record:
            started = time.process_time()
            found = search(nas.load_config(self.budgeted, {"seed": seed}), self.prices, effort)
            return found | {"seconds": time.process_time() - started}

        return self.ledger.once(f"{name}-{seed}", compute)


def calibration(runs: Sequence[Record]) -> list[Record]:
    """By a heatmap cell's probability: how often each other search chose that block in that slot.

    Slots that all the searches leave empty would flatter it, and are left out.
    """
    tables, paths = (np.array([run[key] for run in runs]) for key in ("heatmap", "path"))
    used = max(len(Architecture(run["architecture"])) for run in runs)
    chosen = np.eye(tables.shape[2])[paths]
    ours, theirs = np.transpose(list(permutations(range(len(runs)), 2)))
    said, came = tables[ours, :used], chosen[theirs, :used]
    bins = {low: (low <= said) & (said < high) for low, high in pairwise(_BINS)}
    return [
        {"from": low, "cells": int(at.sum()), "said": said[at].sum(), "came": came[at].sum()}
        for low, at in bins.items()
    ]


if __name__ == "__main__":
    run_stages(AgainstPlain, __doc__)
