"""Removes whole sublayers of a model by every method, at three budgets and with three seeds.

    python -m parsearch.experiments.benchmarks.pruning MODEL CORPUS --work DIR --out FILE

Choices are made on the corpus's first split and scored on its second. Every measurement is kept in
the work folder, so the run can be stopped, or given more seeds or healings later. Start on a quiet
machine: the latency table is measured first, and the speed-ups last.
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoConfig

from ... import nas
from ...evaluate.measure.latency import time_in_turn
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.device import hardware
from ...evaluate.runtime.files import write_text
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import Healing
from ...evaluate.training.checkpointer import Checkpointer
from ...nas.costs.table import CostTable
from ...nas.pruning.budget import PruningBudget
from ...nas.pruning.choosing import choose_sublayers
from ...nas.pruning.evaluator import Evaluator
from ...nas.pruning.pricing import make_table
from ...nas.pruning.scoring import window_losses
from ...nas.pruning.texts import open_texts
from ...search_spaces.architecture import parse_blocks
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import FAMILIES
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.saving import build_pruned
from ...supernet.pretrained.supernet import PretrainedSupernet
from .harness import SEEDS, Record

BUDGETS = 0.9, 0.8, 0.7
METHODS = "gates", "greedy", "cosine", "last"


class Benchmark:
    def __init__(self, name: str, corpus: str, work: Path, scored_windows: int) -> None:
        self.work = work
        self.checkpointer = Checkpointer(work, every=25)
        self.scored = scored_windows
        self.family = FAMILIES[AutoConfig.from_pretrained(name).model_type]
        self.tokenizer = loading.load_tokenizer(name)
        model = loading.cast(loading.load_original(name), torch.float32)
        self.supernet = PretrainedSupernet(model)
        self.config = nas.load_config("tiny", {"data.source": corpus})
        self.layers = model.config.num_hidden_layers
        self.scoring = open_texts(self.config, self.tokenizer, self.family)[1]
        priced = self.checkpointer.once(
            "costs", lambda: make_table(self.supernet, self.config).model_dump()
        )
        self.table = CostTable.model_validate(priced)

    def choose(self, method: str, budget: float, seed: int) -> Record:
        given = {"prune.method": method, "search.budget": budget, "seed": seed}
        config = nas.load_config(self.config, given)
        choosing = open_texts(config, self.tokenizer, self.family)[0]
        # Greedy's steps for one budget begin those for the next. Each is charged for all it uses.
        evaluator = Evaluator(
            self.supernet, choosing, config.prune.windows, Checkpointer(self.work / str(seed))
        )
        limit = PruningBudget.of(self.supernet, self.table, config)
        choice, _ = choose_sublayers(evaluator, limit, config)
        architecture = self.supernet.architecture_of(choice["path"])
        return {
            "method": method,
            "budget": budget,
            "seed": seed,
            "kept": "".join("sf-"[candidate] for candidate in choice["path"]),
            "cost": self.table.fraction(architecture, self.supernet.architecture),
            "cache": architecture.attention_count / self.layers,
            "search_seconds": choice["search_seconds"],
        }

    def perplexity(self, kept: str) -> float:
        return self.checkpointer.once(
            f"score-{self.scored}-{kept}", lambda: self._score(self._pruned(kept))
        )

    def heal(self, row: Record, steps: int) -> Record:
        name = f"healing-{steps}-{row['seed']}-{row['kept']}"

        def compute() -> Record:
            config = nas.load_config(self.config, {"seed": row["seed"], "prune.heal.steps": steps})
            choosing = open_texts(config, self.tokenizer, self.family)[0]
            healing = Healing(self.supernet, self._pruned(row["kept"]), choosing, config.prune.heal)
            with Bar("healing", steps) as bar:
                self.checkpointer.run_loop(name, healing, bar)
            return {
                "steps": steps,
                "seconds": healing.seconds,
                "threads": torch.get_num_threads(),
                "parameters": sum(weight.numel() for weight in healing.model.parameters()),
                "perplexity": self._score(healing.model.merged()),
            }

        healed = self.checkpointer.once(f"{name}-{self.scored}", compute)
        lost = np.log(row["perplexity"] / self.perplexity("sf" * self.layers))
        return healed | {"won_back": np.log(row["perplexity"] / healed["perplexity"]) / lost}

    def speed_ups(self, rows: list[Record]) -> list[float]:
        """Choices with as many sublayers of each kind take as long, so one stands for them."""
        sizes = ["".join(sorted(row["kept"])) for row in rows]
        kinds = {size: row["kept"] for size, row in zip(sizes, rows, strict=True)}
        models = [
            self.supernet.model,
            *(self._pruned(kept).model for kept in kinds.values()),
        ]
        calls = [partial(model, self.scoring.get([0]).tokens) for model in models]
        with torch.inference_mode():
            whole, *timings = time_in_turn(
                calls, self.config.prune.repeats, self.supernet.model.device
            )
        found = dict(zip(kinds, map(whole.relative_to, timings), strict=True))
        return [found[size] for size in sizes]

    def _pruned(self, kept: str) -> PretrainedNetwork:
        return build_pruned(self.supernet, parse_blocks(kept.replace("-", "i")))

    def _score(self, network: PretrainedNetwork) -> float:
        return window_losses(network, self.scoring, self.scored).perplexity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("--work", type=Path, required=True, help="keeps the finished results")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--budgets", type=float, nargs="+", default=BUDGETS)
    parser.add_argument("--scored-windows", type=int, default=32)
    parser.add_argument(
        "--heal", nargs="*", default=[], metavar="METHOD:BUDGET:SEED", help="or all"
    )
    parser.add_argument("--heal-steps", type=int, default=200)
    arguments = parser.parse_args()
    keep_freed_memory()
    benchmark = Benchmark(
        arguments.model, arguments.corpus, arguments.work, arguments.scored_windows
    )
    rows: list[dict[str, Any]] = []
    for seed, budget, method in product(arguments.seeds, arguments.budgets, METHODS):
        rows.append(row := benchmark.choose(method, budget, seed))
        row["perplexity"] = benchmark.perplexity(row["kept"])
        if {"all", f"{method}:{budget}:{seed}"} & set(arguments.heal):
            row["healed"] = benchmark.heal(row, arguments.heal_steps)
        print(json.dumps(row), flush=True)
    for row, speed_up in zip(rows, benchmark.speed_ups(rows), strict=True):
        row["speed_up"] = speed_up
    result = {
        "model": arguments.model,
        "perplexity": benchmark.perplexity("sf" * benchmark.layers),
        "scored_windows": arguments.scored_windows,
        "table": benchmark.table.model_dump(),
        "hardware": hardware(benchmark.supernet.model.device),
        "rows": rows,
    }
    write_text(arguments.out, json.dumps(result, indent=1) + "\n")
    means = pd.DataFrame(rows).groupby(["budget", "method"], sort=False).mean(numeric_only=True)
    print(means.drop(columns="seed").round(2).to_string())


if __name__ == "__main__":
    main()
