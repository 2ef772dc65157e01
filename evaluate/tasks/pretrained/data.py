"""Examples for a model that is trained already, in which labels are optional."""

import re
from typing import Any

from ....search_spaces.errors import InputError
from ...data.decoding import read_lines
from ...data.files import Input
from ...data.notes import Notes, excerpt
from ...data.tables.base import Record
from ...data.tables.columns import plain
from ...data.tables.literals import unpack
from ...data.tables.reader import is_table, open_table
from ..classify.data import Example, LabelReader, as_label, read_examples
from ..examples import ExampleReader
from ..span.data import Question, QuestionReader, read_questions
from . import conll
from .conll import Sentence

_WORDS = "tokens", "words"
_TAGS = "ner_tags", "tags", "labels", "ner", "label"
_FASTTEXT = "__label__"
_SAMPLE_LINES, _FEWEST_LINES, _MOST_LABELS = 2000, 8, 30
# As in "great;joy", "joy,great", "1 great" and "great 1".
_LABEL_PLACES = [
    re.compile(pattern)
    for pattern in (r"[,;|@]([\w+-]{1,30})$", r"^([\w+-]{1,30})[,;|]\S", r"^(\d) ", r" ([01])$")
]


class TextReader(LabelReader):
    """A table, or a text on each line. Only a column with a usual or a given name has labels."""

    needs_labels = False

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Example]:
        if not is_table(file):
            found = self._of_lines(file, notes)
        elif records := self._records(file, notes):
            optional = None if labelled else False
            found = read_examples(file.name, records, self.columns, notes, optional)
        else:
            found = []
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

    def _of_lines(self, file: Input, notes: Notes) -> list[Example]:
        lines = enumerate(map(str.strip, read_lines(file, self.data.encoding, notes)), 1)
        texts = {str(number): text for number, text in lines if text}
        if any(text.startswith(_FASTTEXT) for text in texts.values()):
            notes.add(f"Read as one text on each line, behind its {_FASTTEXT}", file.name)
            return [_as_fasttext(name, text) for name, text in texts.items()]
        if self.data.column != "line":
            _require_plain(list(texts.values())[:_SAMPLE_LINES], file.name)
        notes.add("Read as one text on each line", file.name)
        return [Example(name, (text,)) for name, text in texts.items()]


def _as_fasttext(name: str, line: str) -> Example:
    label = re.compile(rf"{_FASTTEXT}(\S+)\s*(?:,\s+)?")
    labels = [str(as_label(each)) for each in label.findall(line)]
    return Example(name, (label.sub("", line).strip(),), ",".join(labels) or None)


def _require_plain(lines: list[str], file: str) -> None:
    """Refuse lines that may hold more than a text: tabs, or one of a few values at either end."""
    has_columns = 2 * sum("\t" in line for line in lines) > len(lines)
    for pattern in _LABEL_PLACES:
        labels = [found[1] for line in lines if (found := pattern.search(line))]
        is_everywhere = len(labels) >= max(_FEWEST_LINES, 0.95 * len(lines))
        has_columns |= is_everywhere and 1 < len(set(labels)) <= min(_MOST_LABELS, len(labels) / 4)
    if has_columns:
        raise InputError(
            f"The lines of {file} seem to hold a label or a second text, as in "
            f"{excerpt(lines[0], 80)}. "
            "Save it as a table (.tsv or .csv) with a header, such as 'text' and 'label'. If each "
            "line is one text, set data.column=line."
        )


class TagReader(TextReader):
    """CoNLL's columns, a table with lists of words and tags, or any texts without tags."""

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Any]:
        if not is_table(file) or file.plain_name.suffix == ".tsv":
            lines, comments = conll.split_lines(read_lines(file, self.data.encoding, notes))
            if file.plain_name.suffix in conll.ENDINGS or conll.is_conll(lines):
                if comments:
                    notes.add("Comments left out", f"{file.name} ({comments:,})")
                columns = self.data.column, self.settings.label_column
                return list(conll.read_sentences(lines, file.name, *columns, notes))
        records = self._records(file, notes) if is_table(file) else []
        if records and any(name in records[0].cells for name in _WORDS):
            notes.add("Read as lists of words", file.name)
            return [each for row in records if (each := self._sentence(row, notes)).texts]
        examples = super().read_file(file, False, notes)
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

    def _sentence(self, row: Record, notes: Notes) -> Sentence:
        named = self.settings.label_column
        if named and plain(named) not in row.cells:
            raise InputError(f"{row.place} has no column '{named}'.")
        choices = _WORDS, [plain(named)] if named else _TAGS
        columns = [next((name for name in own if name in row.cells), None) for own in choices]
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


class OpenQuestionReader(QuestionReader):
    """The answers may be missing."""

    needs_labels = False

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Question]:
        records = list(open_table(file, self.data.encoding, "question", notes).records())
        notes.add("Read as questions, with their contexts", file.name)
        return read_questions(records, None, notes)


READERS: dict[str, type[ExampleReader]] = {
    "classify": TextReader,
    "tag": TagReader,
    "span": OpenQuestionReader,
    "embed": TextReader,
}
