"""Imports BERT, fine-tunes on SST-2, MRPC and SQuAD, and searches on SST-2.

    python -m parsearch.experiments.benchmarks.finetuning DATA [PART...] --work DIR --out FILE

DATA holds the folders SST-2, MRPC and squad. Finished runs are kept in the work folder.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from ... import nas
from ...evaluate.runtime.allocator import keep_freed_memory
from ...nas.costs.table import CostTable
from ...search_spaces import Architecture, Arrangement
from ...search_spaces.patterns import alternating
from .harness import SEEDS, Record, add_result

BERT = "google-bert/bert-base-uncased"
MINI = "sentence-transformers/all-MiniLM-L6-v2"  # a BERT with an eighth of Base's arithmetic
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"  # the same size, and it has seen pairs of texts
_BUDGET = 0.6
_QUESTIONS = {"max_examples": 3200, "epochs": 1, "max_scored": 1500}
_KEPT = "architecture", "metrics", "baseline", "examples", "steps", "seconds"


def fidelity(data: Path, work: Path) -> Record:
    """The largest difference from transformers, on padded pairs from MRPC."""
    nas.import_checkpoint(BERT, out=work / "bert", overwrite=True)
    ours, theirs = nas.load_model(work / "bert")[0], AutoModelForMaskedLM.from_pretrained(BERT)
    lines = (data / "MRPC" / "dev.tsv").read_text("utf-8").splitlines()[1:17]
    pairs = [tuple(line.split("\t")[3:]) for line in lines]
    given = AutoTokenizer.from_pretrained(BERT)(pairs, padding=True, return_tensors="pt")
    real = given["attention_mask"].bool()
    with torch.inference_mode():
        arrangement = Arrangement(real, given["token_type_ids"])
        hidden = ours.hidden(given["input_ids"], arrangement=arrangement)
        head: Any = ours.head  # Its `forward` would normalise the logits.
        logits = head.transform(hidden) @ ours.embedding.tables[0].T + head.bias
        difference = (logits - theirs(**given).logits)[real].abs().max().item()
    return {"architecture": str(ours.architecture), "tokens": int(real.sum()), "logits": difference}


def _tune(start: str | Path, settings: Record, out: Path) -> Record:
    result = nas.finetune(start, None, settings, out=out, resume=True)
    return {key: result[key] for key in _KEPT} | {"used": result["data"]["used"]}


def _on(name: str, model: str, task: str, subset: Record, data: Path, work: Path) -> Record:
    settings = {"task": task, "data.source": str(data / name), "finetune": subset}
    return {"model": model} | _tune(model, settings, work / f"{name}-{Path(model).name}")


def search(data: Path, work: Path) -> Record:
    """The search's choice against the whole model and its first blocks, with equal fine-tuning."""
    settings: Record = {"task": "classify", "data.source": str(data / "SST-2")}
    settings |= {"finetune": {"max_examples": 3200, "epochs": 1}}
    # FLOPs, which a busy machine cannot disturb.
    asked = {
        "pretrained": MINI,
        "search": {"budget": _BUDGET, "cost": "flops", "judging_batches": 8},
    }
    found = nas.search(None, settings | asked, out=work / "search", resume=True)
    table, whole = CostTable.load(work / "search" / "costs.json"), alternating(len(found["path"]))
    cost = partial(table.fraction, baseline=whole)
    first = next(a for a in map(alternating, range(len(whole), 0, -1)) if cost(a) <= _BUDGET)
    rows = []
    for role, keep in {"searched": found["kept"], "first": str(first), "whole": str(whole)}.items():
        runs = [
            _tune(
                MINI,
                settings | {"finetune.keep": keep, "seed": 101 + seed},
                work / f"{keep}-{seed}",
            )
            for seed in SEEDS
        ]
        accuracies = [run["metrics"]["accuracy"] for run in runs]
        rows.append({"role": role, "keep": keep, "accuracies": accuracies})
        rows[-1] |= {"accuracy": np.mean(accuracies), "cost": cost(Architecture(keep))}
    return {"model": MINI, "rows": rows} | {k: found[k] for k in ("origin", "race", "seconds")}


PARTS: dict[str, Any] = {
    "fidelity": fidelity,
    "sst2": partial(_on, "SST-2", BERT, "classify", {"max_examples": 3200, "epochs": 1}),
    "mrpc": partial(_on, "MRPC", MINI, "classify", {"epochs": 2}),
    "squad": partial(_on, "squad", MINI, "span", _QUESTIONS),
    "squad-ranker": partial(_on, "squad", RANKER, "span", _QUESTIONS | {"max_examples": 2400}),
    "search": search,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--work", type=Path, required=True, help="keeps the runs")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.parts or PARTS:
        with nas.show_progress():
            found = PARTS[name](arguments.data, arguments.work)
        add_result(arguments.out, name, found)
        print(name, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
