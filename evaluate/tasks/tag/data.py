"""Sentences with a tag for each word, or texts without tags.

CoNLL's format has a word on each line with its tags, and a blank line after each sentence.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import mode
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ...data.decoding import read_lines
from ...data.files import Input
from ...data.notes import Notes
from ...data.tables.base import Record
from ...data.tables.columns import plain
from ...data.tables.literals import unpack
from ...data.tables.reader import is_table
from ..classify.data import TextReader

_WORDS = "tokens", "words"
_TAGS = "ner_tags", "tags", "labels", "ner", "label"
ENDINGS = ".conll", ".conll03", ".conllu", ".iob", ".iob2", ".bio"
_SAMPLE_LINES, _KINDS_OF_LINE = 2000, 3
_DOCUMENT = "-DOCSTART-"
_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U numbers contractions 1-2, and empty nodes 1.1.
_METADATA = re.compile(r"#\s*[\w.-]+\s*=")


class Sentence(NamedTuple):
    id: str
    texts: tuple[str, ...]  # the words, or without tags one whole text
    tags: tuple[str, ...] | None = None


class TagReader(TextReader):
    """CoNLL's columns, a table with lists of words and tags, or any texts without tags."""

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Any]:
        if not is_table(file) or file.plain_name.suffix == ".tsv":
            lines, comments = split_lines(read_lines(file, self.data.encoding, notes))
            if file.plain_name.suffix in ENDINGS or is_conll(lines):
                if comments:
                    notes.add("Comments left out", f"{file.name} ({comments:,})")
                columns = self.data.column, self.settings.label_column
                return list(read_sentences(lines, file.name, *columns, notes))
        records = self.records(file, self.data.column, notes) if is_table(file) else []
        if records and any(name in records[0].cells for name in _WORDS):
            notes.add("Read as lists of words", file.name)
            return [each for row in records if (each := self._sentence(row, notes)).texts]
        examples = super().read_file(file, False, notes)
        return [Sentence(example.id, (" ".join(example.texts),)) for example in examples]

    def without_unlabelled(
        self, splits: dict[str, list[Any]], names: dict[str, str]
    ) -> dict[str, list[Any]]:
        return splits

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Any:
        if len(texts) != 1:
            raise InputError("A tagger takes single texts: leave --pair out.")
        return Sentence(name, texts)

    @staticmethod
    def texts(example: Any) -> tuple[str, ...]:
        return (" ".join(example.texts),)

    def _sentence(self, row: Record, notes: Notes) -> Sentence:
        named = self.settings.label_column
        if named and plain(named) not in row.cells:
            raise InputError(f"{row.place} has no column '{named}'.")
        choices = _WORDS, [plain(named)] if named else _TAGS
        columns = [next((name for name in usual if name in row.cells), None) for usual in choices]
        notes.account_for(row.cells, columns)

        def listed(name: str | None) -> tuple[str, ...] | None:
            cell = unpack(row.cells[name]) if name else None
            parts = cell.split() if isinstance(cell, str) else cell
            if not isinstance(parts, list | None):
                raise InputError(f"{row.place} has {cell!r:.40} where a list is needed.")
            return tuple(map(str, parts)) if parts else None

        words, tags = listed(columns[0]) or (), listed(columns[1])
        if tags and len(tags) != len(words):
            raise InputError(f"{row.place} has {len(words)} words, but {len(tags)} tags.")
        return Sentence(row.place, words if tags or not words else (" ".join(words),), tags)


class Line(NamedTuple):
    number: int
    fields: list[str]  # none between sentences


def split_lines(texts: Iterable[str]) -> tuple[list[Line], int]:
    """The lines but the comments, and how many those are. "# O" is a word with its tag."""
    texts = [text.strip() for text in texts]
    lines = [Line(number, _fields(text)) for number, text in enumerate(texts, 1)]
    tags = {fields[-1] for _, fields in lines if fields and not fields[0].startswith("#")}

    def is_comment(text: str, fields: list[str]) -> bool:
        return text.startswith("#") and bool(_METADATA.match(text) or fields[-1] not in tags)

    kept = [line for text, line in zip(texts, lines, strict=True) if not is_comment(text, line[1])]
    return kept, len(lines) - len(kept)


def _fields(text: str) -> list[str]:
    """Between tabs, a word may hold a space."""
    if text.startswith(_DOCUMENT):
        return []
    return list(filter(None, map(str.strip, text.split("\t")))) if "\t" in text else text.split()


def is_conll(lines: Sequence[Line]) -> bool:
    """Whether the lines are alike in their fields, and often end in O or come in paragraphs."""
    sample = [fields for _, fields in lines[:_SAMPLE_LINES]]
    filled = list(filter(None, sample))
    widths = set(map(len, filled))
    if 4 * sum(len(fields) > 1 and fields[-1] == "O" for fields in filled) > len(filled):
        return len(widths) <= _KINDS_OF_LINE
    return len(widths) == 1 and widths != {1} and 0 < len(sample) - len(filled) < len(filled) / 2


def read_sentences(
    lines: Sequence[Line], file: str, word_column: str | None, tag_column: str | None, notes: Notes
) -> Iterator[Sentence]:
    """The columns count from 1. By default the tag is last, and the word first behind any ids."""
    groups = groupby(lines, lambda line: bool(line.fields))
    sentences = [list(group) for is_word, group in groups if is_word]
    if not sentences:
        return
    words = [line for sentence in sentences for line in sentence]
    width = max(2, mode(len(line.fields) for line in words))
    tag = _index(tag_column, width, file, "finetune.label_column") if tag_column else width - 1
    if word_column:
        word = _index(word_column, width, file, "data.column")
    else:
        word = next((k for k in range(width - 2) if not _holds_ids(sentences, k)), width - 2)
    needed = max(word, tag) + 1 if tag_column else word + 2
    if short := next((line for line in words if len(line.fields) < needed), None):
        raise InputError(f"Line {short.number} of {file} has a word without a tag.")
    others = ", ".join(str(k + 1) for k in range(width) if k not in (word, tag))
    remark = (
        f"Read as a word on each line, from column {word + 1}, with its tag in column {tag + 1}"
    )
    notes.add(f"{remark}, and without the columns {others}" if others else remark, file)
    for sentence in sentences:
        rows = [line.fields for line in sentence]
        if word and _NUMBER.fullmatch(rows[0][0]):  # A contraction's words follow it.
            rows = [fields for fields in rows if "-" not in fields[0]] or rows
        texts = tuple(fields[word] for fields in rows)
        tags = tuple(fields[tag if tag_column else -1] for fields in rows)
        yield Sentence(f"Line {sentence[0].number} of {file}", texts, tags)


def _holds_ids(sentences: list[list[Line]], column: int) -> bool:
    """Whether it numbers the words, or names the sentence or the document."""
    cells = [
        [line.fields[column] for line in sentence if column < len(line.fields)]
        for sentence in sentences
    ]
    numbers = [bool(_NUMBER.fullmatch(cell)) for sentence in cells for cell in sentence]
    if 2 * sum(numbers) > len(numbers):
        return True
    return max(len(set(sentence)) for sentence in cells) == 1 < max(map(len, sentences))


def _index(column: str, width: int, file: str, setting: str) -> int:
    if not (column.isdecimal() and len(column) < 4 and 1 <= int(column) <= width):
        raise InputError(f"The columns of {file} have no names. Set {setting} to 1 to {width}.")
    return int(column) - 1
