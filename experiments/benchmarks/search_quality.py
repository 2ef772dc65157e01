"""Does the search beat random strings of equal cost, and what does it take?

    python -m parsearch.experiments.benchmarks.search_quality CORPUS --work DIR --out FILE

About 110 trainings of the tiny preset, one thread each. The searches read the training text alone;
the strings are then retrained with other seeds and scored on the test text. Start on a quiet
machine: the latency table is measured first.
"""

import argparse
import json
import time
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...evaluate.data import load_corpus
from ...evaluate.runtime.device import hardware
from ...evaluate.runtime.files import write_text
from ...evaluate.tasks.causal import CausalLM
from ...evaluate.training.checkpointer import Checkpointer
from ...nas.config.loading import load_config
from ...nas.costs.budgets import search_space
from ...nas.costs.pricing import make_table
from ...nas.costs.rules import rule_made
from ...nas.costs.table import CostTable
from ...nas.methods.racing import Race
from ...nas.methods.searcher import Searcher
from ...nas.trials.trial import TrialContext
from ...search_spaces import Architecture
from .ledger import CPU, Ledger, scratch_workspace

BUDGET = 0.65
RANDOM_STRINGS = 30
SEARCH_SEEDS = 0, 1, 2
RETRAINING_SEEDS = 101, 102


class Benchmark:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, config = ledger, ledger.config
        path = ledger.folder / "costs.json"
        if not path.exists():
            make_table(config, load_corpus(config.data).tokenizer.size, CPU).save(path)
        self.table = CostTable.load(path)
        self.space = space = search_space(self.table, config.search)
        self.paths = space.draw_distinct(RANDOM_STRINGS, np.random.default_rng(2024))
        self.random = [str(space.architecture(path)) for path in self.paths]
        self.full = str(config.search.baseline)
        self.shallower = str(rule_made(space.slots, space.allows)["shallower interleaved"])

    def search(self, method: str, seed: int) -> dict[str, Any]:
        with scratch_workspace() as checkpointer:
            name = f"searches/{method}-{seed}"
            return self.ledger.once(name, lambda: self._search(method, seed, checkpointer))

    def _search(self, method: str, seed: int, checkpointer: Checkpointer) -> dict[str, Any]:
        torch.set_num_threads(1)
        config = load_config(self.ledger.config, {"search.method": method})
        corpus, space = load_corpus(config.data), search_space(self.table, config.search)
        started = time.process_time()
        task = CausalLM(vocabulary=corpus.tokenizer.size)
        context = TrialContext(config, {"train": corpus.tokens("train")}, task, CPU, checkpointer)
        searcher = Searcher(context, {BUDGET: space}, seed)
        proposals = searcher.train_supernet()[BUDGET]
        trained = time.process_time()
        winner = Race([searcher], BUDGET, "race").run({searcher.width: proposals}).recommended
        result = {
            "seed": seed,
            "origin": winner.origin,
            "steps": searcher.metrics[-1]["step"],
            "supernet_seconds": trained - started,
            "race_seconds": time.process_time() - trained,
            "supernet_losses": [searcher.path_loss(path) for path in self.paths],
        }
        paths = {"recommended": winner.path}
        if method == "race":
            drawn = space.draw_distinct(
                config.search.race.entrants, np.random.default_rng([7, seed])
            )
            race = Race([searcher], BUDGET, "random")
            paths |= {
                "supernet's choice": proposals[0],
                "random race": race.run({searcher.width: drawn}).recommended.path,
            }
        return result | {"strings": {k: str(space.architecture(path)) for k, path in paths.items()}}

    def retrain(self, architecture: str) -> list[dict[str, Any]]:
        return [self.ledger.retrain(architecture, seed) for seed in RETRAINING_SEEDS]

    def search_and_retrain(self, method: str, seed: int) -> None:
        for architecture in self.search(method, seed)["strings"].values():
            self.retrain(architecture)

    def run(self, workers: int) -> None:
        with get_context("spawn").Pool(workers) as pool:
            jobs: list[Any] = [
                pool.apply_async(self.retrain, [a]) for a in (self.full, self.shallower)
            ]
            jobs += [pool.apply_async(self.search_and_retrain, ["race", s]) for s in SEARCH_SEEDS]
            jobs += [pool.apply_async(self.search_and_retrain, ["par", s]) for s in SEARCH_SEEDS]
            jobs += [pool.apply_async(self.retrain, [a]) for a in self.random]
            for job in jobs:
                job.get()

    def row(self, architecture: str) -> dict[str, Any]:
        """A string's test bits a token, and how many random strings do better."""
        bits = [training["test"] for training in self.retrain(architecture)]
        rivals = [np.mean([t["test"] for t in self.retrain(other)]) for other in self.random]
        return {
            "architecture": architecture,
            "cost": self.table.fraction(Architecture(architecture), Architecture(self.full)),
            "bits": float(np.mean(bits)),
            "bits_by_seed": bits,
            "random_better": int(np.sum(rivals < np.mean(bits))),
        }

    def summary(self) -> dict[str, Any]:
        random = [self.row(architecture) for architecture in self.random]
        unit = float(np.mean([training["cpu_seconds"] for training in self.retrain(self.full)]))
        table_seconds = (self.table.check or {})["seconds"]
        searches = []
        for method in "race", "par":
            for seed in SEARCH_SEEDS:
                found = self.search(method, seed)
                losses = pd.DataFrame([found["supernet_losses"], [row["bits"] for row in random]]).T
                whole = table_seconds + found["supernet_seconds"] + found["race_seconds"]
                searches.append(
                    {"method": method}
                    | {key: found[key] for key in ("seed", "origin", "steps")}
                    | {
                        "spearman": losses.corr("spearman").iloc[0, 1],
                        "supernet_trainings": found["supernet_seconds"] / unit,
                        "whole_trainings": whole / unit,
                        "strings": {name: self.row(a) for name, a in found["strings"].items()},
                    }
                )
        return {
            "hardware": hardware(CPU),
            "table": self.table.model_dump(mode="json"),
            "space": round(self.space.size),
            "baseline_cpu_seconds": unit,
            "seed_sd": float(np.sqrt(np.mean([np.var(r["bits_by_seed"], ddof=1) for r in random]))),
            "full": self.row(self.full),
            "shallower": self.row(self.shallower),
            "searches": searches,
            "random": sorted(random, key=lambda row: row["bits"]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--work", type=Path, required=True, help="keeps the finished results")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    config = load_config("tiny", {"data.source": arguments.corpus, "search.budget": BUDGET})
    benchmark = Benchmark(Ledger(arguments.work, config))
    benchmark.run(arguments.workers)
    summary = benchmark.summary()
    write_text(arguments.out, json.dumps(summary, indent=1) + "\n")
    rows = [{"what": name} | summary[name] for name in ("full", "shallower")]
    for search in summary["searches"]:
        label = f"{search['method']} {search['seed']}"
        rows += [{"what": f"{label}: {name}"} | row for name, row in search["strings"].items()]
    print(pd.DataFrame(rows).drop(columns="bits_by_seed").round(3).to_string(index=False))
    print(pd.DataFrame(summary["searches"]).drop(columns="strings").round(2).to_string(index=False))


if __name__ == "__main__":
    main()
