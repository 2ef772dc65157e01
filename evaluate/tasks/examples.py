"""The examples that a model is fine-tuned and scored on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ...search_spaces.errors import InputError
from ..config import FinetuneConfig
from ..data import cache
from ..data.config import SPLITS, DataConfig
from ..data.files import Input
from ..data.notes import Notes, excerpt, listing
from ..data.sources import Source, open_source, show_files
from ..data.tables.base import Record
from ..data.tables.reader import open_table
from ..runtime.progress import show_note, show_warning

_SPLIT_NAMES = "train", "dev", "valid", "validation", "test"


@dataclass(frozen=True)
class Dataset:
    """Each split's examples. Those of "train" are shuffled, the same way for every seed."""

    source: str
    splits: dict[str, list[Any]]
    read: dict[str, int]  # how many each split has, of which only a subset may be used
    notes: list[str]
    settings: dict[str, Any]  # those that were detected while reading, for the run's config
    # For a split of queries: the passages among which they search.
    passages: dict[str, list[str]] = field(default_factory=dict)

    def fingerprint(self, split: str) -> str:
        return cache.digest([*self.splits[split], *self.passages.get(split, ())])

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "examples": self.read,
            "used": {split: len(examples) for split, examples in self.splits.items()},
            "fingerprints": {split: self.fingerprint(split) for split in self.splits},
            "notes": self.notes,
        }


class ExampleReader(ABC):
    """Reads the source of `data`. Each fine-tuning task has a subclass."""

    batch_size: ClassVar[int]  # this and `segment` are BERT's defaults for the task
    segment: ClassVar[int]
    needs_labels: ClassVar[bool] = True

    def __init__(self, data: DataConfig, settings: FinetuneConfig) -> None:
        if data.source is None:
            raise InputError("This task needs labelled examples. Name them with --data.")
        self.data = data
        self.settings = settings
        self.notes = Notes()
        self.source = self.open(data.source)
        self.warnings: list[str] = []

    def open(self, name: str) -> Source:
        return open_source(name, self.data, labelled=True)

    @property
    def detected_settings(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Any:
        """An example without a label, from what `predict` is given."""

    @staticmethod
    def texts(example: Any) -> tuple[str, ...]:
        return example.texts

    @classmethod
    def group(cls, example: Any) -> Hashable:
        """Examples of one group fall on the same side when a validation split is cut off."""
        return cls.texts(example)

    @classmethod
    def within(cls, examples: Sequence[Any], most: int | None) -> int:
        """How many of the first examples a limit of `most` admits."""
        return len(examples[:most])

    def records(self, file: Input, column: str | None, notes: Notes) -> list[Record]:
        """The rows of a table. `column` is a name that its header has, if one is known."""
        return list(open_table(file, self.data.encoding, column, notes).records())

    def files_to_read(self, files: list[Input]) -> list[Input]:
        """Filter a split's files, since GLUE's folders also hold the raw source files."""
        return [file for file in files if file.plain_name.stem in _SPLIT_NAMES] or files

    def without_unlabelled(
        self, splits: dict[str, list[Any]], names: dict[str, str]
    ) -> dict[str, list[Any]]:
        """Drop unlabelled examples. `splits` has each split's examples, and `names` its files."""
        return splits

    def dataset(self) -> Dataset:
        """The splits for training. Without validation files, `data.valid_fraction` is held out."""
        files = {"train": self._files("train")}
        if self.settings.valid is not None:
            files["valid"] = self.open(self.settings.valid).all_files
        elif "valid" in self.source.files:
            files["valid"] = self._files("valid")
        examples = self._examples(files)
        train, valid = (
            examples.values() if "valid" in examples else self._hold_out(examples["train"])
        )
        order = self._subset(train, self.settings.max_examples)
        splits = {"train": [train[k] for k in order], "valid": self._scored(valid)}
        return self._dataset(splits, {"train": len(train), "valid": len(valid)})

    def split(self, name: str, labelled: bool = True) -> Dataset:
        """One split, or "all". Without `labelled` every row is kept, in the files' order."""
        has_valid_files = name == "valid" and name in self.source.files and not self.settings.valid
        if name in ("train", "valid") and not has_valid_files:
            whole = self.dataset()
            return self._dataset({name: whole.splits[name]}, {name: whole.read[name]})
        if name == "all":
            files = {s: self.source.files[s] for s in SPLITS if s in self.source.files}
        else:
            files = {name: self._files(name)}
        parts = self._examples(files, labelled, each=False)
        examples = [example for part in parts.values() for example in part]
        return self._dataset(
            {name: self._scored(examples) if labelled else examples}, {name: len(examples)}
        )

    def _dataset(self, splits: dict[str, list[Any]], read: dict[str, int]) -> Dataset:
        notes = self.source.notes + self.notes.lines()
        for note in notes:
            show_note(note)
        for warning in self.warnings:
            show_warning(warning)
        return Dataset(
            self.source.name, splits, read, notes + self.warnings, self.detected_settings
        )

    def _files(self, split: str) -> list[Input]:
        files = self.source.files.get(split)
        if not files:
            names = listing(file.name for file in self.source.all_files)
            raise InputError(f"{self.source.name} has no {split} split, only {names}.")
        kept = self.files_to_read(files)
        for file in files:
            if file not in kept:
                self.notes.add(f"Left out, as no part of the {split} split", file.name)
        return kept

    def _examples(
        self, files: dict[str, list[Input]], labelled: bool = True, each: bool = True
    ) -> dict[str, list[Any]]:
        """Each split's examples. With `each`, no split may be empty; otherwise, not all may be."""
        names = {split: listing(file.name for file in part) for split, part in files.items()}
        show_files(files)
        splits = {split: self._read(part, labelled, self.notes) for split, part in files.items()}
        filled = [split for split in splits if splits[split]]
        if filled:
            texts = self.texts(splits[filled[0]][0])[:2]
            show_note(f"The first example: {' and '.join(map(excerpt, texts))}")
        if labelled:
            splits = self.without_unlabelled(splits, names)
        empty = [split for split in splits if not splits[split]]
        if empty and (each or len(empty) == len(splits)):
            what = "labelled examples" if labelled and self.needs_labels else "examples"
            message = f"{names[empty[0]]} holds no {what}."
            if empty[0] in filled:
                message += " If its labels are real classes, set data.unlabelled=[]."
            raise InputError(message)
        return splits

    def _read(self, files: Sequence[Input], labelled: bool, notes: Notes) -> list[Any]:
        return [example for file in files for example in self.read_file(file, labelled, notes)]

    def _hold_out(self, examples: list[Any]) -> tuple[list[Any], list[Any]]:
        """Split into training and validation examples, keeping each group together."""
        keys = list(map(self.group, examples))
        groups = list(dict.fromkeys(keys))
        if len(groups) < 2:
            raise InputError("One text is too few to train and score on. Give more, or --valid.")
        count = min(math.ceil(self.data.valid_fraction * len(groups)), len(groups) - 1)
        held = {groups[k] for k in np.random.default_rng(1).permutation(len(groups))[:count]}
        self.notes.add(f"Held out {self.data.valid_fraction:.0%} for validation", self.source.name)
        train = [example for key, example in zip(keys, examples, strict=True) if key not in held]
        valid = [example for key, example in zip(keys, examples, strict=True) if key in held]
        return train, valid

    def _scored(self, examples: list[Any]) -> list[Any]:
        """A fixed random subset of at most `finetune.max_scored`, in the original order."""
        return [examples[k] for k in sorted(self._subset(examples, self.settings.max_scored))]

    def _subset(self, examples: list[Any], most: int | None) -> np.ndarray:
        order = np.random.default_rng(0).permutation(len(examples))
        return order[: self.within([examples[k] for k in order], most)]
