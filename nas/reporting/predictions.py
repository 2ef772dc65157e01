"""Writes a model's predictions."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...evaluate.runtime.files import atomic, write_lines, write_text
from ...search_spaces import InputError

_FORMULA = "=", "+", "-", "@", "\t", "\r"


def require_format(path: Path, of_vectors: bool = False) -> None:
    endings = [".npy"] * of_vectors + [".jsonl", ".json", ".csv"]
    if path.suffix.lower() not in endings:
        choices = f"{', '.join(endings[:-1])} or {endings[-1]}"
        raise InputError(f"Cannot write to {path}: its name must end in {choices}.")


def write_predictions(path: Path, answers: Sequence[Mapping[str, Any]]) -> None:
    """A .json file maps each id to its prediction, as the data sets' own scorers read it."""
    if path.suffix.lower() == ".jsonl":
        write_lines(path, answers)
    elif path.suffix.lower() == ".npy":
        vectors = [answer["prediction"] for answer in answers]
        if len(set(map(np.shape, vectors))) > 1:
            raise InputError(f"{path} cannot hold both single texts and pairs. Use .jsonl.")
        with atomic(path) as draft, draft.open("wb") as binary:
            np.save(binary, np.array(vectors, np.float32))
    elif path.suffix.lower() == ".json":
        by_id = {answer["id"]: answer["prediction"] for answer in answers}
        if len(by_id) < len(answers):
            raise InputError(f"Some examples share an id, so {path} would lose them. Use .jsonl.")
        if answers and "supporting_facts" in answers[0]:  # HotpotQA's
            by_id = {"answer": by_id, "sp": {row["id"]: row["supporting_facts"] for row in answers}}
        write_text(path, json.dumps(by_id, indent=0) + "\n")
    else:
        # With the byte-order mark, spreadsheets read it as UTF-8.
        with (
            atomic(path) as draft,
            draft.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            writer = csv.DictWriter(file, list({key: 0 for row in answers for key in row}))
            writer.writeheader()
            writer.writerows({key: inert(cell) for key, cell in row.items()} for row in answers)


def inert(cell: Any) -> Any:
    """Escape text that a spreadsheet would run as a formula (CSV injection). Lists are JSON."""
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    risky = isinstance(cell, str) and cell.startswith(_FORMULA) and not cell[1:].isdecimal()
    return f"'{cell}" if risky else cell
