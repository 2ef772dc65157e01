"""LAMBADA and PIQA in lm-evaluation-harness, which opens a folder as it would any other model."""

import json
from pathlib import Path

from ...evaluate.runtime.files import write_text
from .harness import Record

FILES = "a folder with lambada/lambada_test.jsonl, piqa/valid.jsonl and its labels"
_EXAMPLES = 300  # of each task
_PROMPT = "Question: {{goal}}\nAnswer:"


def accuracies(model: str, files: str, kept: Path) -> Record:
    """They are read from `kept` if that is there."""
    if not kept.exists():
        import lm_eval

        found = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": model, "trust_remote_code": True, "dtype": "float32"},
            _tasks(Path(files), kept.parent),
            limit=_EXAMPLES,
            batch_size=8,
            device="cpu",
            bootstrap_iters=1000,
        )
        write_text(kept, json.dumps(found["results"]))
    return json.loads(kept.read_text())


def _tasks(folder: Path, work: Path) -> list[Record]:
    labels = (folder / "piqa" / "valid-labels.lst").read_text().split()
    rows = map(json.loads, (folder / "piqa" / "valid.jsonl").read_text().splitlines())
    labelled = [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
    (piqa := work / "piqa.json").write_text(json.dumps(labelled))
    lambada: Record = {
        "output_type": "loglikelihood",
        "doc_to_text": lambda row: row["text"].rpartition(" ")[0],
        "doc_to_target": lambda row: " " + row["text"].rpartition(" ")[2],
    }
    choice: Record = {"output_type": "multiple_choice", "doc_to_text": _PROMPT}
    choice |= {"doc_to_target": "label", "doc_to_choice": "{{[sol1, sol2]}}"}
    return [
        own
        | {"task": name, "dataset_path": "json", "test_split": "test"}
        | {"dataset_kwargs": {"data_files": {"test": str(file)}}}
        | {"metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]}
        for name, own, file in [
            ("lambada_file", lambada, folder / "lambada" / "lambada_test.jsonl"),
            ("piqa_file", choice, piqa),
        ]
    ]
