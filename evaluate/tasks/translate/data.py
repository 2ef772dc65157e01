"""Pairs of sentences: from one line file for each language, or from a table."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....search_spaces.errors import InputError
from ...data.config import DataConfig
from ...data.decoding import read_lines
from ...data.example_corpus import ExampleFormat
from ...data.files import Input
from ...data.notes import Notes, listing
from ...data.sources import find_source
from ...data.tables.base import Record
from ...data.tables.columns import has_letters, holds_identifiers, plain
from ...data.tables.literals import unpack
from ...data.tables.reader import is_table, open_table
from ...data.tokenization.tokenizer import ByteTokenizer, Tokenizer
from ...data.tokenization.vocabulary import learn
from ...runtime.extras import require_installed

Pair = tuple[str, str]

LONGEST_SENTENCE = 4096  # in characters
_ROLES = (
    *(("source", "target"), ("src", "tgt"), ("src", "trg"), ("input", "output")),
    ("source_text", "target_text"),
)
_COLUMN_NAME = re.compile(r"([A-Za-z_][\w-]*( \w+)?)?")
_QUOTED = re.compile(r'"([^"]|"")*"')
_MOST_LANGUAGES = 16  # that a message lists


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
        self.languages = _direction(_languages_of(first, data), data, source.name)
        files = {split: self._own(part, notes) for split, part in source.files.items()}
        direction = "Translating from '{}' to '{}'. For the reverse, set data.languages={},{}."
        remarks = [*source.notes, direction.format(*self.languages, *self.languages[::-1])]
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
        for group in _line_files(files, self.languages).values():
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
            for record in _records(file, self.data, notes):
                source, target = (_cell(record, name) for name in self.languages)
                yield record.place, (source, target)
        for group in _line_files(files, self.languages).values():
            sides = [group[name] for name in self.languages]
            sources, targets = (_lines(file, self.data, notes) for file in sides)
            if len(sources) != len(targets):
                raise InputError(
                    f"{sides[0].name} has {len(sources):,} lines, and {sides[1].name} has "
                    f"{len(targets):,}. Each line must translate the same line of the other."
                )
            for number, pair in enumerate(zip(sources, targets, strict=True), 1):
                yield f"Line {number:,} of {sides[0].name}", pair


def read_sources(data: DataConfig, notes: Notes) -> list[str]:
    """The sentences to translate: a file's lines, a table's column, or a folder's test split."""
    source = find_source(data.source)
    files = source.files.get("test", source.all_files)
    language = data.languages[0] if data.languages else ""
    if len(files) > 1:
        groups = _line_files(files, data.languages).values()
        files = [*filter(is_table, files), *(g[language] for g in groups if language in g)]
    if not files:
        raise InputError(f"{source.name} has no table, and no file for '{language}'.")
    found = []
    for file in files:
        if is_table(file):
            records = list(_records(file, data, notes))
            names = _text_columns(records)
            column = names[0] if len(names) == 1 else _direction(names, data, file.name)[0]
            found += [sentence(_cell(record, column), record.place) for record in records]
        else:
            lines = enumerate(_lines(file, data, notes), 1)
            found += [sentence(line, f"Line {k:,} of {file.name}") for k, line in lines]
    return found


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


def _lines(file: Input, data: DataConfig, notes: Notes) -> list[str]:
    lines = list(read_lines(file, data.encoding, notes))
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def _line_files(files: Sequence[Input], named: Pair | None) -> dict[str, dict[str, Input]]:
    """By the name without the language, and then by language: `val.de`, `val_de.txt`, `de.txt`.

    A language is a name's last word, or one of `named`, such as zh-cn.
    """
    languages = "|".join([*map(re.escape, named or ()), "[a-z]+"])
    groups: dict[str, dict[str, Input]] = defaultdict(dict)
    for file in files:
        name = str(file.plain_name).removesuffix(".txt")
        if not is_table(file) and (found := re.fullmatch(f"(.*?)({languages})", name)):
            other = groups[found[1]].setdefault(found[2], file)
            if other is not file:
                raise InputError(f"{other.name} and {file.name} seem to be copies. Remove one.")
    return groups


def _languages_of(files: Sequence[Input], data: DataConfig) -> list[str]:
    """Those of the line files that have a partner, or else the first table's."""
    groups = [group for group in _line_files(files, data.languages).values() if len(group) > 1]
    if groups:
        names = {name for group in groups for name in group}
        return sorted(names - {"readme", "license", "licence"})
    for file in filter(is_table, files):
        records = _records(file, data, Notes())
        return _text_columns([record for _, record in zip(range(100), records, strict=False)])
    return []


def _direction(found: list[str], data: DataConfig, name: str) -> Pair:
    for pair in data.languages or (), *_ROLES:
        if pair and set(pair) <= set(found):
            return pair[0], pair[1]
    if len(found) < 2:
        raise InputError(
            f"{name} has no pairs of sentences. Give a folder with a file for each language, such "
            "as train.de and train.en, or a table with a column for each."
        )
    if len(found) > 2 or data.languages:
        wanted = f", and not {' and '.join(data.languages)}" if data.languages else ""
        raise InputError(
            f"{name} has {listing(map(repr, found), _MOST_LANGUAGES)}{wanted}. Name the source "
            f"and the target, as in data.languages={found[0]},{found[1]}."
        )
    return found[0], found[1]


def _records(file: Input, data: DataConfig, notes: Notes) -> Iterator[Record]:
    """With Hugging Face's `translation` unfolded. A TSV without a header has columns 1, 2, …"""
    if file.plain_name.suffix == ".tsv" and (first := _first_pair(file, data)):
        notes.add("Read without a header", file.name)
        all_quoted = all(map(_QUOTED.fullmatch, first))
        for number, line in enumerate(read_lines(file, data.encoding, notes), 1):
            if line.strip():
                cells = (_unquoted(cell.strip(), all_quoted) for cell in line.split("\t"))
                place = f"Line {number:,} of {file.name}"
                yield Record(place, {str(k): cell for k, cell in enumerate(cells, 1)})
        return
    for record in open_table(file, data.encoding, None, notes).records():
        if isinstance(nested := unpack(record.cells.get("translation")), dict):
            record = Record(record.place, {plain(str(k)): cell for k, cell in nested.items()})
        yield record


def _first_pair(file: Input, data: DataConfig) -> list[str]:
    """The first line's cells, unless it is a header or a title."""
    line = next(filter(str.strip, read_lines(file, data.encoding, Notes())), "")
    cells = [cell for cell in map(str.strip, line.split("\t")) if cell]
    is_header = all(_COLUMN_NAME.fullmatch(cell.strip('"')) for cell in cells)
    return [] if is_header or len(cells) < 2 else cells


def _unquoted(cell: str, all_quoted: bool) -> str:
    """A sentence may stand in quotation marks of its own, but then has no doubled ones."""
    quoted = _QUOTED.fullmatch(cell) and (all_quoted or '""' in cell)
    return cell[1:-1].replace('""', '"') if quoted else cell


def _text_columns(records: Sequence[Record]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record.cells)
    columns = {name: [record.cells.get(name) for record in records] for name in names}
    return [
        name
        for name, cells in columns.items()
        if any(map(has_letters, cells)) and not holds_identifiers(name, cells)
    ]


def _cell(record: Record, name: str) -> str:
    if name not in record.cells:
        raise InputError(
            f"{record.place} has no '{name}', only {listing(map(repr, record.cells))}."
        )
    return record.text(name)
