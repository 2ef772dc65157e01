"""Word models on WikiText-2: a small search with its test perplexity, or steps of `wt103-base`.

python -m parsearch.experiments.benchmarks.wikitext2 small CORPUS --work DIR --out FILE
python -m parsearch.experiments.benchmarks.wikitext2 base CORPUS --work DIR --out FILE
"""

import argparse
import json
from pathlib import Path
from typing import Any

from ... import nas
from ...evaluate.runtime.files import write_text
from ...nas.runs.run import Run


def small(corpus: str, work: Path, costs: Path | None) -> dict[str, Any]:
    # Embedding and head are two thirds of this model, so this leaves about 0.65 of the blocks.
    settings = {"data.source": corpus, "search.budget": 0.88}
    found = nas.search("tiny-word", settings, costs=costs, out=work / "search", resume=True)
    models = []
    for name in "architecture", "baseline":
        trained = nas.train(
            found[name], work / "search", {"seed": 101}, out=work / name, resume=True
        )
        tested = nas.evaluate(work / name, split="test")
        models.append(
            {key: trained[key] for key in ("architecture", "parameters", "perplexity")}
            | {"test_perplexity": tested["perplexity"], "test_tokens": tested["tokens"]}
        )
    kept = "architecture", "origin", "cost", "table_check", "hardware"
    return {key: found[key] for key in kept} | {"models": models}


def base(corpus: str, work: Path, costs: Path | None) -> dict[str, Any]:
    """The preset's own sizes and lengths; only the batch and the schedule are cut down."""
    settings = {
        "data.source": corpus,
        "train": {"steps": 6, "batch_size": 1, "warmup": 0},
        "eval": {"max_tokens": 768},
        "profile": {"repeats": 3},
        "search": {"steps": 6, "cost": "flops", "judging_batches": 1, "recipe": {"batch_size": 1}},
    }
    trained = nas.train("(sfff)x6(f)x8", "wt103-base", settings, out=work / "train")
    found = nas.search("wt103-base", settings, costs=costs, out=work / "search")
    logs = {kind: Run.open(work / kind, kind).metrics() for kind in ("train", "search")}
    return {
        "train": {key: trained[key] for key in ("parameters", "loss", "tokens", "settings")},
        "train_losses": [entry["loss"] for entry in logs["train"]],
        "search": {key: found[key] for key in ("architecture", "undecided", "steps")},
        "search_losses": [[entry["phase"], entry["loss"]] for entry in logs["search"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["small", "base"])
    parser.add_argument("corpus")
    parser.add_argument("--work", type=Path, required=True, help="the folder for the runs")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--costs", type=Path, help="a cost table, if the machine is not quiet now")
    arguments = parser.parse_args()
    measure = small if arguments.which == "small" else base
    with nas.show_progress():
        result = measure(arguments.corpus, arguments.work, arguments.costs)
    write_text(arguments.out, text := json.dumps(result, indent=1) + "\n")
    print(text)


if __name__ == "__main__":
    main()
