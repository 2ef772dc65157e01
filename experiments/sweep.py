"""The PAR paper's sweep on WikiText-103 Base: how little attention is enough?

    python -m parsearch.experiments.sweep --out runs/sweep

That is ten full trainings. `--config`, `--data` and `--set` scale it down. Each is a run
inside `--out`, so the same command goes on after a stop.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import nas
from ..evaluate.data import load_corpus
from ..evaluate.runtime.files import write_text
from ..nas.cli.options import overrides
from ..nas.commands.common import join_world
from ..search_spaces import Architecture, InputError

# Test perplexities from Mandava, Migacz and Fit Florea (2020). The baseline comes first.
PUBLISHED = {
    "(sf)x16": 22.7,
    "(f)x32": 252.9,
    "(sfff)x1(f)x28": 31.5,
    "(sfff)x3(f)x20": 23.9,
    "(sfff)x4(f)x16": 23.4,
    "(sfff)x5(f)x12": 23.0,
    "(sff)x6(f)x14": 22.9,
    "(sfff)x6(f)x8": 22.7,
    "(sff)x7(f)x11": 22.7,
    "(sfff)x7(f)x4": 22.6,
}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="wt103-base")
    parser.add_argument("--data")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default="runs/sweep")
    arguments = parser.parse_args(words)
    try:
        given = overrides(arguments.set, {"data.source": arguments.data})
        config = nas.load_config(arguments.config, given)
        with nas.show_progress():
            sweep(config, arguments.seeds, arguments.out)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")


def sweep(config: nas.Config, seeds: int, out: Path) -> None:
    if seeds < 1:
        raise InputError("Give at least one seed.")
    if (table := out / "results.csv").exists():
        raise InputError(f"{table} exists already. Choose another --out.")
    if "test" not in (corpus := load_corpus(config.data)).splits:
        raise InputError(f"The paper scores the test split, and {corpus.source} has none.")
    runs: dict[str, list[str]] = {text: [] for text in PUBLISHED}
    for number, text in enumerate(PUBLISHED, 1):
        for seed in range(config.seed, config.seed + seeds):
            folder = out / f"string-{number}-seed-{seed}"
            trained = nas.train(text, config, {"seed": seed}, out=folder, resume=True)
            runs[text].append(trained["out"])
    if not join_world().is_rank0:
        return
    timed = nas.profile(list(PUBLISHED), config)
    rows: list[dict[str, Any]] = []
    for (text, published), timing in zip(PUBLISHED.items(), timed["results"], strict=True):
        scores = [nas.evaluate(run, {"device": config.device}, split="test") for run in runs[text]]
        rows.append(
            {
                "architecture": text,
                "attention": Architecture(text).attention_count,
                "test perplexity": np.exp(np.mean([score["loss"] for score in scores])),
                "paper's test perplexity": published,
                "median ms": timing["median_ms"],
            }
        )
    write_text(table, pd.DataFrame(rows).to_csv(index=False, lineterminator="\n"))
    print(pd.DataFrame(rows).round(2).to_string(index=False))
    print("", *timed["warnings"], f"Table: {table}", sep="\n")


if __name__ == "__main__":
    main()
