"""A corpus of separate examples, such as sentence pairs or images.

A split is still one array of ids, in which a marker begins each example. So it is cached, cut,
memory-mapped and shared with workers as a text is.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...search_spaces.errors import InputError
from . import cache
from .config import DataConfig
from .corpus import Corpus
from .files import Input
from .notes import Notes
from .ranges import SplitRange, plan_splits
from .sources import Source, show_files, show_source
from .tokenization.tokenizer import Tokenizer
from .tokenization.vocabulary import load_tokenizer


class ExampleFormat(ABC):
    """Finds the files of `data.source`, and reads them."""

    examples: ClassVar[str]  # what messages call them
    markers: ClassVar[int]  # the ids that a model needs beyond the tokenizer's
    source: Source

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        """`tokenizer` is that of a trained model."""
        if data.source is None:
            raise InputError(f"This task needs {self.examples}. Name them with --data.")
        self.data = data

    @staticmethod
    def row_length(data: DataConfig) -> int | None:
        """The number of tokens in an example, if it is the same for all."""
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that were detected while reading, for the run's config."""
        return {}

    @property
    @abstractmethod
    def key(self) -> object:
        """All that the examples depend on, besides their files."""

    @abstractmethod
    def read(self, files: Sequence[Input], notes: Notes) -> list[Any]: ...

    def group(self, example: Any) -> Hashable:
        """Examples of one group fall on the same side of a cut. By default none share one."""
        return id(example)

    @abstractmethod
    def learn(self, examples: Sequence[Any]) -> Tokenizer: ...

    @abstractmethod
    def encode(self, examples: Sequence[Any], tokenizer: Tokenizer) -> Iterator[np.ndarray]: ...

    def id_count(self, tokenizer: Tokenizer) -> int:
        """The number of distinct ids that `encode` may give."""
        return tokenizer.size + self.markers


class ExampleCorpus(Corpus):
    def __init__(self, form: ExampleFormat, tokenizer: Tokenizer | None = None) -> None:
        source = form.source
        if form.data.splits == "cut":
            source = replace(source, files={"train": source.all_files})
        show_source(source)
        show_files(source.files)
        self.form, self._source = form, source
        self._read: dict[str, tuple[list[Any], list[str]]] = {}  # the latest files' examples
        super().__init__(form.data, source, tokenizer or self._learn(source))
        self._show(self._source_notes())

    @property
    def vocabulary(self) -> int:
        return self.tokenizer.size + self.form.markers

    @property
    def settings(self) -> dict[str, Any]:
        return self.form.settings

    def _learn(self, source: Source) -> Tokenizer:
        data = self.form.data
        if (training := plan_splits(source, data).get("train")) is None:
            raise InputError(f"{source.name} has no {self.form.examples} to train on.")
        key = [self._content(training), data.tokenizer, data.max_vocabulary]
        folder = cache.entry("tokenizers", key)
        with suppress(InputError):  # Missing or damaged: learn it again.
            return load_tokenizer(folder)
        tokenizer = self.form.learn(self._examples(training)[0])
        with cache.writing():
            tokenizer.save(folder)
        return tokenizer

    def _plan(self) -> dict[str, SplitRange]:
        return plan_splits(self._source, self._config)

    def _content(self, part: SplitRange) -> list[object]:
        files = [(file.name, file.digest) for file in part.files]
        cut = part.start, part.stop, self.form.data.keep_groups
        return [self.form.examples, self.form.key, files, cut]

    def _examples(self, part: SplitRange) -> tuple[list[Any], list[str]]:
        """The split's examples and notes. They are shuffled, since files are often sorted."""
        if (names := cache.digest([file.name for file in part.files])) not in self._read:
            notes = Notes()
            self._read = {names: (self.form.read(part.files, notes), notes.lines())}
        every, remarks = self._read[names]
        order = np.random.default_rng(0).permutation(len(every)).tolist()
        keys = [self.form.group(every[k]) for k in order] if self.form.data.keep_groups else order
        groups = list(dict.fromkeys(keys))
        start, stop = (self._cut_index(share, len(groups)) for share in (part.start, part.stop))
        inside = set(groups[start:stop])
        if not (chosen := [every[k] for k, key in zip(order, keys, strict=True) if key in inside]):
            problem = f"There are no {self.form.examples} in {part}. Give more."
            raise InputError(" ".join([problem, *remarks]))
        return chosen, remarks

    def _cut_index(self, share: float, groups: int) -> int:
        """The index of the group at which to cut, leaving a group for each later split."""
        data = self.form.data
        later = sum(0 < share <= part.start for part in plan_splits(self._source, data).values())
        return min(round(share * groups), max(1, groups - later * data.keep_groups))

    def _id_count(self) -> int:
        return self.form.id_count(self.tokenizer)

    def _preview(self, part: SplitRange) -> None:
        pass

    def _encode(self, part: SplitRange, path: Path, dtype: np.dtype) -> cache.Record:
        examples, notes = self._examples(part)
        written = cache.write_tokens(path, self.form.encode(examples, self.tokenizer), dtype)
        return written | {"unknown": 0, "notes": list(notes)}

    def _source_notes(self) -> list[str]:
        cuts = [f"{split} {part.share}" for split, part in self._ranges.items() if part.is_cut]
        cut = f"Cut from the shuffled {self.form.examples}: {', '.join(cuts)}."
        return [*self._source.notes, *([cut] if cuts else [])]
