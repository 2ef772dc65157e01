"""Examples for a model that is trained already, in which labels are optional."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ...data.decoding import read_lines
from ...data.files import Input
from ...data.notes import Notes
from ...data.tables.base import Record
from ...data.tables.literals import unpack
from ...data.tables.reader import is_table, open_table
from ..classify.data import Columns, Example, LabelReader, as_label, label_column, read_examples
from ..examples import ExampleReader
from ..span.data import Question, QuestionReader, read_questions

_WORDS = "tokens", "words"
_TAGS = "ner_tags", "tags", "labels", "ner", "label"
_SAMPLE_LINES, _KINDS_OF_LINE = 2000, 3
_DOCUMENT = "-DOCSTART-"
_CONLL = ".conll", ".conll03", ".iob", ".iob2", ".bio"


class TextReader(LabelReader):
    """A table, or a text on each line. Only a column with a usual or a given name has labels."""

    needs_labels = False

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Example]:
        if is_table(file):
            found = self._of_table(file.name, self._records(file, notes), notes)
        else:
            notes.add("Read as one text on each line", file.name)
            lines = enumerate(read_lines(file, self.data.encoding, notes), 1)
            return [Example(str(number), (line.strip(),)) for number, line in lines if line.strip()]
        whole = [example for example in found if any(example.texts)]
        if lacking := len(found) - len(whole):
            notes.add("Rows without text left out", f"{file.name} ({lacking:,})")
        return whole

    def without_unlabelled(
        self, found: dict[str, list[Any]], names: dict[str, str]
    ) -> dict[str, list[Any]]:
        """Every row stays. It only loses a label that means none."""
        labelled = {split: [e for e in part if e.label] for split, part in found.items()}
        kept = super().without_unlabelled(labelled, names)
        real = {split: {example.label for example in part} for split, part in kept.items()}
        return {
            split: [e if e.label in real[split] else e._replace(label=None) for e in part]
            for split, part in found.items()
        }

    def _records(self, file: Input, notes: Notes) -> list[Record]:
        return list(open_table(file, self.data.encoding, self.data.column, notes).records())

    def _of_table(self, file: str, records: list[Record], notes: Notes) -> list[Example]:
        named = Columns(self.data.column, self.settings.pair_column, self.settings.label_column)
        examples = read_examples(file, records, named, notes, labelled=False) if records else []
        if not (column := records and label_column(file, records, named)):
            return examples
        notes.add(f"Labels taken from {column!r}", file)
        pairs = zip(examples, records, strict=True)
        return [example._replace(label=_label(record, column)) for example, record in pairs]


def _label(record: Record, column: str) -> str | None:
    """Several labels are joined by commas. An empty list is a lone comma: none of them."""
    if isinstance(cell := unpack(record.cells.get(column)), list):
        return ",".join(str(as_label(str(each))) for each in cell) or ","
    return as_label(record.text(column))


class Sentence(NamedTuple):
    id: str
    texts: tuple[str, ...]  # the words, or without tags one whole text
    tags: tuple[str, ...] | None = None


class TagReader(TextReader):
    """CoNLL's columns, a table with lists of words and tags, or any texts without tags."""

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Any]:
        if not is_table(file) or file.plain_name.suffix == ".tsv":
            lines = [line.split() for line in read_lines(file, self.data.encoding, notes)]
            if file.plain_name.suffix in _CONLL or _is_conll(lines):
                notes.add("Read as a word on each line, with its tag last", file.name)
                return list(_sentences(lines, file.name))
        records = self._records(file, notes) if is_table(file) else []
        if records and any(name in records[0].cells for name in _WORDS):
            notes.add("Read as lists of words", file.name)
            return [each for row in records if (each := self._sentence(row)).texts]
        examples = super().read_file(file, labelled, notes)
        return [Sentence(example.id, (" ".join(example.texts),)) for example in examples]

    def without_unlabelled(
        self, found: dict[str, list[Any]], names: dict[str, str]
    ) -> dict[str, list[Any]]:
        return found

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Any:
        if len(texts) != 1:
            raise InputError("A tagger takes single texts: leave --pair out.")
        return Sentence(name, texts)

    @staticmethod
    def texts(example: Any) -> tuple[str, ...]:
        return (" ".join(example.texts),)

    def _sentence(self, row: Record) -> Sentence:
        def listed(*names: str | None) -> tuple[str, ...] | None:
            cell = next((unpack(row.cells[name]) for name in names if name in row.cells), None)
            parts = cell.split() if isinstance(cell, str) else cell
            if not isinstance(parts, list | None):
                raise InputError(f"{row.place} has {cell!r:.40} where a list is needed.")
            return tuple(map(str, parts)) if parts else None

        words, tags = listed(*_WORDS) or (), listed(self.settings.label_column, *_TAGS)
        if tags and len(tags) != len(words):
            raise InputError(f"{row.place} has {len(words)} words, but {len(tags)} tags.")
        return Sentence(row.place, words if tags or not words else (" ".join(words),), tags)


def _is_conll(lines: list[list[str]]) -> bool:
    """Whether the lines are alike in their fields, of which the last is often the tag O."""
    filled = [fields for fields in lines[:_SAMPLE_LINES] if fields and fields[0] != _DOCUMENT]
    outside = sum(len(fields) > 1 and fields[-1] == "O" for fields in filled)
    return 4 * outside > len(filled) and len({len(fields) for fields in filled}) <= _KINDS_OF_LINE


def _sentences(lines: list[list[str]], file: str) -> Iterator[Sentence]:
    numbered = enumerate(lines, 1)
    for is_word, group in groupby(numbered, lambda line: line[1][:1] not in ([], [_DOCUMENT])):
        if is_word:
            numbers, rows = zip(*group, strict=True)
            for number, fields in zip(numbers, rows, strict=True):
                if len(fields) < 2:
                    raise InputError(f"Line {number} of {file} has a word without a tag.")
            words, tags = (tuple(fields[k] for fields in rows) for k in (0, -1))
            yield Sentence(f"Line {numbers[0]} of {file}", words, tags)


class OpenQuestionReader(QuestionReader):
    """The answers may be missing."""

    needs_labels = False

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Question]:
        records = list(open_table(file, self.data.encoding, "question", notes).records())
        notes.add("Read as questions, with their contexts", file.name)
        return read_questions(records, labelled=None)


READERS: dict[str, type[ExampleReader]] = {
    "classify": TextReader,
    "tag": TagReader,
    "span": OpenQuestionReader,
    "embed": TextReader,
}
