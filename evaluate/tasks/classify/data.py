"""Single texts or pairs with a label each, from GLUE's files or a user's own table."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ...data.decoding import read_lines
from ...data.files import Input
from ...data.notes import Notes, excerpt
from ...data.tables.base import LINE_END, Record
from ...data.tables.columns import (
    ID_COLUMNS,
    SAMPLE_ROWS,
    holds_identifiers,
    is_prose,
    listed,
    named_columns,
    plain,
    text_columns,
)
from ...data.tables.literals import unpack
from ...data.tables.reader import is_table
from ..examples import ExampleReader

_PAIRS = (
    ("sentence1", "sentence2"),
    ("#1 string", "#2 string"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("anchor", "positive"),
    *product(["query", "question"], ["document", "doc", "passage", "positive", "text", "content"]),
)
# In order of preference: MNLI has a "label" column beside its "gold_label".
LABELS = (
    *("gold_label", "label", "labels", "is_duplicate", "quality", "class", "category"),
    *("sentiment", "target", "score", "rating"),
)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")

# Labels that may mean "no label".
_MARKERS = {
    *("-", "--", "?", "\\n", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"),
    *("unlabeled", "unlabelled"),
}
# Among numbers these mean "no label", but among names they may be a class.
_WORDS = {"none", "nil", "unknown", "missing"}
_NUMBERS = {-1, -99, -100, -999}

_FASTTEXT = "__label__"
_SAMPLE_LINES, _FEWEST_LINES, _MOST_LABELS = 2000, 8, 30
# As in "great;joy", "joy,great", "1 great" and "great 1".
_LABEL_PLACES = [
    re.compile(pattern)
    for pattern in (r"[,;|@]([\w+-]{1,30})$", r"^([\w+-]{1,30})[,;|]\S", r"^(\d) ", r" ([01])$")
]


class Example(NamedTuple):
    id: str
    texts: tuple[str, ...]  # one or two
    label: str | None = None


def as_number(label: str) -> float | None:
    try:
        number = float(label.replace(",", ".") if _DECIMAL_COMMA.fullmatch(label) else label)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in label else None


def _label(record: Record, column: str, several: bool) -> str | None:
    """Several labels are joined by commas. An empty list is a lone comma: none of them."""
    if several and isinstance(cell := unpack(record.cells.get(column)), list):
        return ",".join(str(as_label(str(each))) for each in cell) or ","
    return as_label(record.text(column))


def _text_columns(
    file: str, names: list[str], sample: Sequence[Record], second: list[str]
) -> list[str]:
    """Two columns with the usual names of a pair, or else the one with text, and then `second`."""
    cells = {name: _cells(sample, name) for name in names if name not in second}
    texts = [name for name in cells if not holds_identifiers("text", cells[name])]
    for pair in () if second else _PAIRS:
        if set(pair) <= set(texts):
            return list(pair)
    chosen = [list(cells)[k] for k in text_columns(list(cells), list(cells.values()))]
    # Beside a column called "text", other prose is only named. Any other name is too weak for that.
    rivals = [name for name in texts if _is_mostly_prose(cells[name]) and name not in chosen]
    if len(chosen) != 1 or (rivals and chosen != ["text"]):
        choices = [*chosen, *rivals, "a", "b"]
        raise InputError(
            f"Cannot tell which column of {file} holds the text. {listed(list(sample[0].cells))} "
            f"Name it with data.column, or a pair as in data.column={choices[0]},{choices[1]}."
        )
    return [*chosen, *second]


def _is_mostly_prose(cells: Sequence[object]) -> bool:
    return 2 * sum(map(is_prose, cells)) > len(cells)


def _cells(sample: Sequence[Record], name: str) -> list[object]:
    return [record.cells.get(name) for record in sample]


def as_label(cell: str) -> str | None:
    """1 and 1.0 are one label: programs differ in how they save it."""
    label = re.sub(r"^\u2212(?=\d)", "-", cell.strip())  # a typeset minus sign
    return re.sub(r"^([+-]?\d+)\.0+$", r"\1", label) if label and label != "nan" else None


class Verdict(NamedTuple):
    absent: set[str]  # the labels whose rows are left out
    doubtful: set[str]  # the labels that are kept, though they may mean "no label"


def may_be_absent(label: str) -> bool:
    return label.casefold() in _MARKERS | _WORDS or as_number(label) in _NUMBERS


def judge_labels(training: Collection[str], held_out: Collection[str]) -> Verdict:
    """Decide which labels mean "no label", from the distinct labels of each side."""
    verdict = Verdict(set(), set())
    labels = {*training, *held_out}
    others = {label for label in labels if not may_be_absent(label)}
    for label in labels - others:
        # A label that the training files lack cannot be one of their classes.
        absent = True if training and label not in training else _is_absent(label, others)
        if absent is None:
            verdict.doubtful.add(label)
        elif absent:
            verdict.absent.add(label)
    return verdict


def _is_absent(label: str, others: set[str]) -> bool | None:
    """Whether `label` means "no label" beside the real labels `others`. None if that is unclear."""
    numbers = {number for other in others if (number := as_number(other)) is not None}
    names = {other for other in others if as_number(other) is None}
    if (number := as_number(label)) is not None:
        if not numbers or (number != -1 and min(numbers) > number / 2):
            return True
        if min(numbers) < 0 or numbers in ({0}, {1}):
            return False
        return True if max(numbers) > 1 else None  # Three classes, or two and no label?
    if label == "-" and "+" in others:
        return False
    if not names:
        return True
    if label.casefold() in _WORDS or len(others) < 2:
        return None
    if label == "NA" and all(name.isupper() and len(name) <= 5 for name in names):
        return None  # North America, beside EU and APAC
    return True


class LabelReader(ExampleReader):
    batch_size, segment = 32, 128

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Example]:
        return self._read_table(file, labelled, notes)

    def _read_table(self, file: Input, labelled: bool | None, notes: Notes) -> list[Example]:
        """With `labelled`, rows that lack their label or their text are left out.

        With None, the rows have labels if a column with a usual or a given name holds them.
        """
        if not (records := self.records(file, self.data.column, notes)):
            return []
        id_column, text_names, label_column = self._columns(file.name, records, labelled)
        source = f"Text taken from {' and '.join(map(repr, text_names))}"
        source += f", and the label from {label_column!r}" if label_column else ""
        notes.add(source, file.name)
        examples = []
        for number, record in enumerate(records, 1):
            notes.account_for(record.cells, (id_column, label_column, *text_names))
            texts = tuple(LINE_END.sub("\n", record.text(name)).strip() for name in text_names)
            label = None if label_column is None else _label(record, label_column, labelled is None)
            examples.append(Example(record.text(id_column).strip() or str(number), texts, label))
        kept = [e for e in examples if not labelled or (e.label is not None and any(e.texts))]
        if lacking := len(examples) - len(kept):
            notes.add("Rows without text or label left out", f"{file.name} ({lacking:,})")
        return kept

    def _columns(
        self, file: str, records: Sequence[Record], labelled: bool | None
    ) -> tuple[str, list[str], str | None]:
        """The names of the columns with the id, the texts and the label."""
        sample = records[:SAMPLE_ROWS]
        names = list(dict.fromkeys(name for record in sample for name in record.cells))
        asked = named_columns(self.data.column, names)
        asked = [*asked, self.settings.pair_column] if self.settings.pair_column else asked
        wanted = list(map(plain, asked))
        label = self.settings.label_column and plain(self.settings.label_column)
        for name in [*wanted, label] if label and labelled is not False else wanted:
            if name not in names:
                raise InputError(f"{file} has no column '{name}'. {listed(names)}")
        if len(wanted) > 2:
            raise InputError(f"An example has one text or two, not {', '.join(asked)}.")
        usual = (name for name in LABELS if name in names and name not in wanted)
        label = label or next(usual, None)
        others = [name for name in names if name != label and name not in (*ID_COLUMNS, "")]
        texts = wanted if self.data.column else _text_columns(file, others, sample, wanted)
        if label is None and labelled:
            rest = [name for name in others if name not in texts]
            if len(rest) > 1:
                rest = [name for name in rest if not holds_identifiers(name, _cells(sample, name))]
            if len(rest) != 1:
                raise InputError(
                    f"Cannot tell which column of {file} holds the label. {listed(names)} "
                    "Name one with finetune.label_column."
                )
            [label] = rest
        id_column = next((name for name in ID_COLUMNS if name in names), "id")
        return id_column, texts, None if labelled is False else label

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Example:
        return Example(name, tuple(text.strip() for text in texts))

    def without_unlabelled(
        self, splits: dict[str, list[Example]], names: dict[str, str]
    ) -> dict[str, list[Example]]:
        labels = {split: Counter(str(e.label) for e in part) for split, part in splits.items()}
        verdict = self._verdict(labels)
        kept = {}
        for split, counts in labels.items():
            absent = verdict.absent & counts.keys()
            # Hugging Face hides the labels of a test split, whatever -1 means in the others.
            if split == "test" and self.data.unlabelled is None and counts.keys() == {"-1"}:
                absent = {"-1"}
            for label in sorted(absent):
                remark = f"Rows with the label {label!r} left out as unlabelled (data.unlabelled)"
                self.notes.add(remark, f"{names[split]} ({counts[label]:,})")
            kept[split] = [example for example in splits[split] if example.label not in absent]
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

    def _verdict(self, labels: dict[str, Counter[str]]) -> Verdict:
        seen = {label for counts in labels.values() for label in counts}
        if self.data.unlabelled is not None:
            stated = {str(as_label(label)).casefold() for label in self.data.unlabelled}
            return Verdict({label for label in seen if label.casefold() in stated}, set())
        training = set(labels.get("train", ()))
        # A held-out split that is read alone must get the same verdict as it did in training.
        if not training and "train" in self.source.files and any(map(may_be_absent, seen)):
            training = {e.label for e in self._read(self._files("train"), True, Notes())}
        return judge_labels(training, seen)


class TextReader(LabelReader):
    """For a model that is trained already, so labels are optional: a table, or a text on each line.

    Only a column with a usual or a given name has labels.
    """

    needs_labels = False

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Example]:
        if is_table(file):
            examples = self._read_table(file, None if labelled else False, notes)
        else:
            examples = self._of_lines(file, notes)
        whole = [example for example in examples if any(example.texts)]
        if lacking := len(examples) - len(whole):
            notes.add("Rows without text left out", f"{file.name} ({lacking:,})")
        return whole

    def without_unlabelled(
        self, splits: dict[str, list[Any]], names: dict[str, str]
    ) -> dict[str, list[Any]]:
        """Keep every row, but drop a label that means "no label" from it."""
        labelled = {split: [e for e in part if e.label] for split, part in splits.items()}
        kept = super().without_unlabelled(labelled, names)
        real = {split: {example.label for example in part} for split, part in kept.items()}
        return {
            split: [e if e.label in real[split] else e._replace(label=None) for e in part]
            for split, part in splits.items()
        }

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
        labels = [match[1] for line in lines if (match := pattern.search(line))]
        is_everywhere = len(labels) >= max(_FEWEST_LINES, 0.95 * len(lines))
        has_columns |= is_everywhere and 1 < len(set(labels)) <= min(_MOST_LABELS, len(labels) / 4)
    if has_columns:
        raise InputError(
            f"The lines of {file} seem to hold a label or a second text, as in "
            f"{excerpt(lines[0], 80)}. "
            "Save it as a table (.tsv or .csv) with a header, such as 'text' and 'label'. If each "
            "line is one text, set data.column=line."
        )
