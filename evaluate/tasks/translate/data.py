"""Pairs of sentences: from one line file for each language, or from a table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....search_spaces.errors import InputError
from ...data.config import DataConfig
from ...data.example_corpus import ExampleFormat
from ...data.files import Input
from ...data.notes import Notes, listing
from ...data.sources import find_source
from ...data.tables.base import Record
from ...data.tables.columns import ID_COLUMNS, plain
from ...data.tables.reader import is_table
from ...data.tokenization.tokenizer import ByteTokenizer, Tokenizer
from ...data.tokenization.vocabulary import learn
from ...runtime.extras import require_installed
from .files import Pair, direction, languages_of, line_files, lines_of, records, text_columns

LONGEST_SENTENCE = 4096  # in characters


class Pairs(ExampleFormat):
    """A pair is stored as: start, the source's tokens, end, the target's tokens, end."""

    examples = "pairs of sentences"
    markers = 2  # start and end, in that order

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(data)
        if data.tokenizer not in ("auto", "bpe", "byte"):
            raise InputError(
                "A translator must be able to spell its references: set data.tokenizer to bpe or "
                "byte."
            )
        require_installed("sacrebleu", "translate", "Translation")
        source, notes = find_source(data.source), Notes()
        first = source.files.get("train", source.all_files)
        self.languages = direction(languages_of(first, data), data, source.name)
        files = {split: self._own(part, notes) for split, part in source.files.items()}
        way = "Translating from '{}' to '{}'. For the reverse, set data.languages={},{}."
        remarks = [*source.notes, way.format(*self.languages, *self.languages[::-1])]
        kept = {split: part for split, part in files.items() if part}
        self.source = replace(source, files=kept, layout=None, notes=remarks + notes.lines())

    @property
    def settings(self) -> dict[str, Any]:
        return {"data.languages": self.languages}

    @property
    def key(self) -> object:
        return self.languages, self.data.encoding

    def read(self, files: Sequence[Input], notes: Notes) -> list[Pair]:
        pairs = []
        for place, texts in self._rows(files, notes):
            source, target = (sentence(text, place) for text in texts)
            if source and target:
                pairs.append((source, target))
            elif source or target:
                notes.add("Left out, as empty in one language", place)
        return pairs

    def group(self, example: Pair) -> str:
        return example[0]

    def learn(self, examples: Sequence[Pair]) -> Tokenizer:
        """One vocabulary for both languages."""
        if self.data.tokenizer == "byte":
            return ByteTokenizer()
        texts = (f" {text}" for pair in examples for text in pair)
        return learn("bpe", texts, self.data.max_vocabulary, lowercase=False)

    def encode(self, examples: Sequence[Pair], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        start, end = [tokenizer.size], [tokenizer.size + 1]
        for pair in examples:
            source, target = (encode_sentence(text, tokenizer) for text in pair)
            yield np.concatenate([start, source, end, target, end])

    def _own(self, files: Sequence[Input], notes: Notes) -> list[Input]:
        """The tables, and each pair of line files with its source first."""
        kept = [file for file in files if is_table(file)]
        for group in line_files(files, self.languages).values():
            present = [group[name] for name in self.languages if name in group]
            if len(present) == 1:
                [missing] = set(self.languages) - group.keys()
                raise InputError(f"{present[0].name} has no file for '{missing}' beside it.")
            kept += present
        names = {file.name for file in kept}
        for file in files:
            if file.name not in names:
                notes.add("Left out, as neither a table nor in one of the languages", file.name)
        return kept

    def _rows(self, files: Sequence[Input], notes: Notes) -> Iterator[tuple[str, Pair]]:
        """Each pair with its place, for messages."""
        for file in filter(is_table, files):
            for record in records(file, self.data, notes):
                notes.account_for(record.cells, self.languages)
                source, target = (_cell(record, name) for name in self.languages)
                yield record.place, (source, target)
        for group in line_files(files, self.languages).values():
            sides = [group[name] for name in self.languages]
            sources, targets = (lines_of(file, self.data, notes) for file in sides)
            if len(sources) != len(targets):
                raise InputError(
                    f"{sides[0].name} has {len(sources):,} lines, and {sides[1].name} has "
                    f"{len(targets):,}. Each line must translate the same line of the other."
                )
            for number, pair in enumerate(zip(sources, targets, strict=True), 1):
                yield f"Line {number:,} of {sides[0].name}", pair


def read_sources(data: DataConfig, notes: Notes) -> list[tuple[str | None, str]]:
    """The sentences to translate: a file's lines, a table's column, or a folder's test split.

    Each comes behind its own id, if it has one.
    """
    source = find_source(data.source)
    files = source.files.get("test", source.all_files)
    language = data.languages[0] if data.languages else ""
    if len(files) > 1:
        groups = line_files(files, data.languages).values()
        files = [*filter(is_table, files), *(g[language] for g in groups if language in g)]
    if not files:
        raise InputError(f"{source.name} has no table, and no file for '{language}'.")
    for remark in source.notes:
        notes.tell(remark)
    for name in sorted({f.name for f in source.all_files} - {f.name for f in files}):
        notes.add("Not translated", name)
    found: list[tuple[str | None, str]] = []
    for file in files:
        if is_table(file):
            found += _column_of(file, data, notes)
        else:
            lines = enumerate(lines_of(file, data, notes), 1)
            found += [(None, sentence(line, f"Line {k:,} of {file.name}")) for k, line in lines]
    return found


def _column_of(file: Input, data: DataConfig, notes: Notes) -> Iterator[tuple[str | None, str]]:
    if data.column:
        data = data.model_copy(update={"languages": (plain(data.column), "")})
    rows = list(records(file, data, notes))
    names = text_columns(rows)
    if data.languages and (data.column or data.languages[0] in names):
        column = data.languages[0]
    else:
        column = names[0] if len(names) == 1 else direction(names, data, file.name)[0]
    for row in rows:
        own_id = next((name for name in ID_COLUMNS if name in row.cells), "id")
        notes.account_for(row.cells, (column, own_id))
        yield row.text(own_id).strip() or None, sentence(_cell(row, column), row.place)


def sentence(text: str, place: str) -> str:
    """With single spaces for all white space."""
    if len(text) > LONGEST_SENTENCE:
        raise InputError(
            f"{place} has {len(text):,} characters, and the limit for a sentence is "
            f"{LONGEST_SENTENCE:,}. Split it."
        )
    return " ".join(text.split())


def encode_sentence(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """The space gives its first word the tokens that it has elsewhere."""
    return tokenizer.encode(f" {text}")


def _cell(record: Record, name: str) -> str:
    if name not in record.cells:
        raise InputError(
            f"{record.place} has no '{name}', only {listing(map(repr, record.cells))}."
        )
    return record.text(name)
