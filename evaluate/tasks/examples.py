"""The examples that a model is fine-tuned and scored on."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...search_spaces.errors import InputError
from ..config import FinetuneConfig
from ..data import cache
from ..data.config import SPLITS, DataConfig
from ..data.files import Input
from ..data.notes import Notes, excerpt, listing
from ..data.preview import show_files
from ..data.sources import open_source
from ..data.tables.reader import open_table
from ..runtime.progress import show_note, show_warning
from .classify.data import (
    Columns,
    Example,
    Verdict,
    as_label,
    judge_labels,
    may_be_absent,
    read_examples,
)
from .span.data import read_questions

_OWN_NAMES = "train", "dev", "valid", "validation", "test"
_SQUAD_VERSION = re.compile(r"v[12]\.[01]")


@dataclass(frozen=True)
class Dataset:
    """`Example`s or `Question`s. Those of "train" are shuffled, the same way for every seed."""

    source: str
    splits: dict[str, list[Any]]
    read: dict[str, int]  # how many each split has, of which only a subset may be used
    notes: list[str]

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "examples": self.read,
            "used": {split: len(examples) for split, examples in self.splits.items()},
            "fingerprints": {split: cache.digest(rows) for split, rows in self.splits.items()},
            "notes": self.notes,
        }


class ExampleReader:
    """Reads the source of `data` for `task`, which is "classify" or "span"."""

    def __init__(self, task: str, data: DataConfig, settings: FinetuneConfig) -> None:
        if data.source is None:
            raise InputError(f"The task {task} needs labelled examples. Name them with --data.")
        self.task, self.data, self.settings, self.notes = task, data, settings, Notes()
        self.source = open_source(data.source, data, labelled=True)
        self.warnings: list[str] = []

    def dataset(self) -> Dataset:
        """For training. Without validation files, `data.valid_fraction` is cut off."""
        files = {"train": self._files("train")}
        if self.settings.valid is not None:
            other = open_source(self.settings.valid, self.data, labelled=True)
            files["valid"] = other.all_files
        elif "valid" in self.source.files:
            files["valid"] = self._files("valid")
        found = self._examples(files)
        train, valid = found.values() if "valid" in found else self._cut(found["train"])
        order = np.random.default_rng(0).permutation(len(train))[: self.settings.max_examples]
        splits = {"train": [train[k] for k in order], "valid": self._scored(valid)}
        return self._dataset(splits, {"train": len(train), "valid": len(valid)})

    def split(self, name: str, labelled: bool = True) -> Dataset:
        """One split, or "all". Without `labelled` every row is kept, in the files' order."""
        own_files = name == "valid" and name in self.source.files and not self.settings.valid
        if name in ("train", "valid") and not own_files:
            whole = self.dataset()
            return self._dataset({name: whole.splits[name]}, {name: whole.read[name]})
        if name == "all":
            files = {s: self.source.files[s] for s in SPLITS if s in self.source.files}
        else:
            files = {name: self._files(name)}
        parts = self._examples(files, labelled, each=False)
        found = [example for part in parts.values() for example in part]
        return self._dataset({name: self._scored(found) if labelled else found}, {name: len(found)})

    def _dataset(self, splits: dict[str, list[Any]], read: dict[str, int]) -> Dataset:
        notes = self.source.notes + self.notes.lines()
        for note in notes:
            show_note(note)
        for warning in self.warnings:
            show_warning(warning)
        return Dataset(self.source.name, splits, read, notes + self.warnings)

    def _files(self, split: str) -> list[Input]:
        files = self.source.files.get(split)
        if not files:
            found = listing(file.name for file in self.source.all_files)
            raise InputError(f"{self.source.name} has no {split} split, only {found}.")
        # GLUE's folders also hold what their files were made from, and SQuAD's both versions.
        kept = [file for file in files if file.plain_name.stem in _OWN_NAMES] or files
        versions = {v for f in self.source.files.get("train", []) for v in _versions(f)}
        if self.task == "span" and len(versions) > 1:
            raise InputError(
                f"{self.source.name} holds two versions of SQuAD. Give the training file of one "
                "with --data, and its development file with --valid."
            )
        kept = [file for file in kept if versions & _versions(file)] or kept
        for file in files:
            if file not in kept:
                self.notes.add(f"Left out, as no part of the {split} split", file.name)
        return kept

    def _examples(
        self, files: dict[str, list[Input]], labelled: bool = True, each: bool = True
    ) -> dict[str, list[Any]]:
        """Those of each split. With `each`, every split must have some, and else any one."""
        names = {split: listing(file.name for file in part) for split, part in files.items()}
        show_files(files)
        found = {split: self._read(part, labelled, self.notes) for split, part in files.items()}
        filled = [split for split in found if found[split]]
        if filled:
            first = found[filled[0]][0]
            texts = (first.question, first.context) if self.task == "span" else first.texts
            show_note(f"The first example: {' and '.join(map(excerpt, texts))}")
        if labelled and self.task != "span":
            found = self._without_unlabelled(found, names)
        empty = [split for split in found if not found[split]]
        if empty and (each or len(empty) == len(found)):
            what = "labelled examples" if labelled else "examples"
            mend = " If its labels are real classes, set data.unlabelled=[]."
            raise InputError(
                f"{names[empty[0]]} holds no {what}." + (mend if empty[0] in filled else "")
            )
        return found

    def _read(self, files: Sequence[Input], labelled: bool, notes: Notes) -> list[Any]:
        data, settings, found = self.data, self.settings, list[Any]()
        for file in files:
            hint = "question" if self.task == "span" else data.column
            records = list(open_table(file, data.encoding, hint, notes).records())
            if self.task == "span":
                found += read_questions(records, labelled)
                notes.add("Read as questions, with their contexts and answers", file.name)
            elif records:
                named = Columns(data.column, settings.pair_column, settings.label_column)
                found += read_examples(file.name, records, named, notes, labelled)
        return found

    def _without_unlabelled(
        self, found: dict[str, list[Example]], names: dict[str, str]
    ) -> dict[str, list[Example]]:
        labels = {split: Counter(str(e.label) for e in part) for split, part in found.items()}
        verdict, kept = self._judge(labels), {}
        for split, counts in labels.items():
            absent = verdict.absent & counts.keys()
            # Hugging Face hides the labels of a test split, whatever -1 means in the others.
            if split == "test" and self.data.unlabelled is None and counts.keys() == {"-1"}:
                absent = {"-1"}
            for label in sorted(absent):
                remark = f"Rows with the label {label!r} left out as unlabelled (data.unlabelled)"
                self.notes.add(remark, f"{names[split]} ({counts[label]:,})")
            kept[split] = [example for example in found[split] if example.label not in absent]
        for label in sorted(verdict.doubtful):
            count = sum(example.label == label for part in kept.values() for example in part)
            warning = (
                f"The label {label!r} of {count:,} rows is taken as real, but may mean 'no label'. "
                f"To leave them out, set data.unlabelled=[{label}]; to keep them without this "
                "warning, data.unlabelled=[]."
            )
            if count and warning not in self.warnings:
                self.warnings.append(warning)
        return kept

    def _judge(self, labels: dict[str, Counter[str]]) -> Verdict:
        seen = {label for counts in labels.values() for label in counts}
        if self.data.unlabelled is not None:
            stated = {str(as_label(label)).casefold() for label in self.data.unlabelled}
            return Verdict({label for label in seen if label.casefold() in stated}, set())
        training = set(labels.get("train", ()))
        # A held-out split that is read alone must be judged as it was in training.
        if not training and "train" in self.source.files and any(map(may_be_absent, seen)):
            training = {e.label for e in self._read(self._files("train"), True, Notes())}
        return judge_labels(training, seen)

    def _cut(self, examples: list[Any]) -> tuple[list[Any], list[Any]]:
        """Repeated texts, and the questions on one context, all fall on the same side."""
        keys = [e.context if self.task == "span" else e.texts for e in examples]
        groups = list(dict.fromkeys(keys))
        if len(groups) < 2:
            raise InputError("One text is too few to train and score on. Give more, or --valid.")
        count = min(math.ceil(self.data.valid_fraction * len(groups)), len(groups) - 1)
        held = {groups[k] for k in np.random.default_rng(1).permutation(len(groups))[:count]}
        self.notes.add(f"Held out {self.data.valid_fraction:.0%} for validation", self.source.name)
        parts: tuple[list[Any], list[Any]] = [], []
        for key, example in zip(keys, examples, strict=True):
            parts[key in held].append(example)
        return parts

    def _scored(self, examples: list[Any]) -> list[Any]:
        chosen = np.random.default_rng(0).permutation(len(examples))[: self.settings.max_scored]
        return [examples[k] for k in sorted(chosen)]


def _versions(file: Input) -> set[str]:
    return set(_SQUAD_VERSION.findall(file.plain_name.name))
