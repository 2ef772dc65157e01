"""A corpus: the token ids of each split, prepared when first asked for and then kept on disk."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ...search_spaces.errors import InputError, suggest
from ..progress import Bar
from . import cache
from .config import SPLITS, DataConfig
from .notes import listing
from .passage import Passage, plan_splits
from .sources import Source, find_source
from .tables import FORMATS
from .tokenizer import Tokenizer
from .vocabulary import LEARNED, existing_tokenizer, learn, load_tokenizer


@dataclass(frozen=True)
class _Prepared:
    tokens: np.ndarray
    fingerprint: str
    notes: list[str]


class Corpus:
    """A source and its tokenizer. A split's files stay unopened until its tokens are asked for."""

    def __init__(self, config: DataConfig, source: Source, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.source = source.name
        self._config = config
        self._source = source
        self._passages = plan_splits(source, config)
        self._prepared: dict[str, _Prepared] = {}

    def tokens(self, split: str) -> np.ndarray:
        """The ids of "train", "valid" or "test": a read-only memory map of the narrowest type."""
        return self._split(split).tokens

    def whole(self) -> np.ndarray:
        """The ids of all the source's text, uncut and in the order of the splits."""
        return self._prepare("whole", Passage(self._source.all_files)).tokens

    @property
    def comes_in_splits(self) -> bool:
        """Whether the source itself says what is held out, by file names or a published layout."""
        return "valid" in self._source.files or self._source.layout is not None

    @property
    def splits(self) -> list[str]:
        """Those of "train", "valid" and "test" that there are."""
        return list(self._passages)

    def fingerprint(self, split: str) -> str:
        """A hash of the split's ids and of what they stand for."""
        return self._split(split).fingerprint

    @property
    def notes(self) -> list[str]:
        """How the source was read, as far as it has been."""
        notes = list(self._source.notes)
        if cuts := [
            f"{split} {part.share}" for split, part in self._passages.items() if part.is_cut
        ]:
            notes.append(f"Cut from one text, by its length: {', '.join(cuts)}.")
        suffixes = {file.plain_name.suffix for file in self._source.all_files}
        if self._config.column is not None and suffixes.isdisjoint(FORMATS):
            notes.append(f"data.column is not used: no file ends in {', '.join(FORMATS)}.")
        for name in (*SPLITS, "whole"):
            notes += self._prepared[name].notes if name in self._prepared else []
        return list(dict.fromkeys(notes))

    def describe(self, splits: Sequence[str] = SPLITS) -> dict[str, Any]:
        """Prepare `splits` and report on them. One that the source lacks has 0 tokens."""
        present = [split for split in splits if split in self._passages or split not in SPLITS]
        return {
            "source": self.source,
            "tokenizer": self.tokenizer.kind,
            "vocabulary": self.tokenizer.size,
            "tokens": {
                split: len(self.tokens(split)) if split in present else 0 for split in splits
            },
            "splits": {split: str(self._passages[split]) for split in present},
            "fingerprints": {split: self.fingerprint(split) for split in present},
            "notes": self.notes,
        }

    def _split(self, split: str) -> _Prepared:
        if split not in SPLITS:
            raise InputError(f"There is no split '{split}'. {suggest(split, SPLITS)}")
        if split not in self._passages:
            raise _no_split(self._source, split)
        return self._prepare(split, self._passages[split])

    def _prepare(self, name: str, passage: Passage) -> _Prepared:
        if name in self._prepared:
            return self._prepared[name]
        tokenizer = self.tokenizer
        key = [passage.key(self._config, tokenizer.unit), tokenizer.fingerprint]
        path = cache.entry("tokens", key).with_suffix(".bin")
        dtype = _narrowest(tokenizer.size)
        record = cache.remember(
            "tokens",
            key,
            lambda: self._encode(passage, path, dtype),
            intact=lambda record: path.stat().st_size == record["count"] * dtype.itemsize,
        )
        count, unknown, notes = record["count"], record["unknown"], record["notes"]
        if not count:
            raise passage.lacks_text()
        if unknown:
            notes.append(f"Unknown tokens in {name}: {unknown:,} of {count:,}.")
        fingerprint = cache.digest([record["hash"], tokenizer.fingerprint])
        self._prepared[name] = _Prepared(np.memmap(path, dtype, "r"), fingerprint, notes)
        return self._prepared[name]

    def _encode(self, passage: Passage, path: Path, dtype: np.dtype) -> cache.Record:
        tokenizer = self.tokenizer
        record: cache.Record = {"unknown": 0, "notes": []}

        def arrays(chunks: Iterator[str]) -> Iterator[np.ndarray]:
            for ids in tokenizer.encode_corpus(chunks, ends=passage.stop == 1):
                if tokenizer.unknown is not None:
                    record["unknown"] += int(np.count_nonzero(ids == tokenizer.unknown))
                yield ids

        with Bar("tokenize", None) as bar:
            chunks = bar.reading(passage.read(self._config, tokenizer.unit, record["notes"]))
            return cache.write_tokens(path, arrays(chunks), dtype) | record


def load_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Find `config.source`, and use `tokenizer` or else the one that `config` describes."""
    source = find_source(config.source)
    return Corpus(config, source, tokenizer or _tokenizer_for(source, config))


def _tokenizer_for(source: Source, config: DataConfig) -> Tokenizer:
    kind, limit, layout = config.tokenizer, config.max_vocabulary, source.layout
    if kind == "auto":
        kind = layout.tokenizer if layout else "char"
    training = plan_splits(source, config).get("train")
    if training is None:
        raise _no_split(source, "train")
    if kind not in LEARNED:
        tokenizer = existing_tokenizer(kind)
        if limit is not None and tokenizer.size > limit:
            raise InputError(
                f"The tokenizer {kind} has a fixed {tokenizer.size:,} ids, more than "
                f"data.max_vocabulary={limit}. Unset that, or use char, word or bpe."
            )
        return tokenizer
    unit, lowercase = LEARNED[kind], bool(layout and layout.lowercase)
    folder = cache.entry("tokenizers", [training.key(config, unit), kind, limit, lowercase])
    with suppress(InputError):  # Missing or damaged: learn it again.
        return load_tokenizer(folder)
    chunks = training.read(config, unit, [])
    # Read the start here, so that an empty corpus is refused before anything is learned.
    first = next(chunks, None)
    if first is None:
        raise training.lacks_text()
    with Bar("vocabulary", None) as bar:
        tokenizer = learn(kind, bar.reading(chain([first], chunks)), limit, lowercase)
    with cache.writing():
        tokenizer.save(folder)
    return tokenizer


def _narrowest(size: int) -> np.dtype:
    return np.dtype("u1" if size <= 2**8 else "<u2" if size <= 2**16 else "<i4")


def _no_split(source: Source, split: str) -> InputError:
    found = listing(file.name for file in source.all_files)
    mend = "set data.test_fraction above 0" if "train" in source.files else "give a single file"
    return InputError(
        f"{source.name} has no {split} split, only {found}. "
        f"Add a file with '{split}' in its name, or {mend}."
    )
