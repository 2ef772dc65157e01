"""Single texts or pairs with a label each, from GLUE's files or a user's own table."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ....search_spaces.errors import InputError
from ...data.files import Input
from ...data.notes import Notes
from ...data.tables.base import LINE_END, Record
from ...data.tables.columns import SAMPLE_ROWS, holds_identifiers, listed, plain, text_columns
from ...data.tables.reader import open_table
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
)
# In order of preference: MNLI has a "label" column beside its "gold_label".
_LABELS = (
    *("gold_label", "label", "labels", "is_duplicate", "quality", "class", "category"),
    *("sentiment", "target", "score", "rating"),
)
_IDS = "id", "idx", "index", ""
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")

# Labels that may mean "no label".
_MARKERS = {
    *("-", "--", "?", "\\n", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"),
    *("unlabeled", "unlabelled"),
}
# Among numbers these mean "no label", but among names they may be a class.
_WORDS = {"none", "nil", "unknown", "missing"}
_NUMBERS = {-1, -99, -100, -999}


class Example(NamedTuple):
    id: str
    texts: tuple[str, ...]  # one or two
    label: str | None = None


class Columns(NamedTuple):
    """The columns that the user has named."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None


def as_number(label: str) -> float | None:
    try:
        number = float(label.replace(",", ".") if _DECIMAL_COMMA.fullmatch(label) else label)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in label else None


def read_examples(
    file: str, records: Sequence[Record], named: Columns, notes: Notes, labelled: bool
) -> list[Example]:
    """With `labelled`, rows that lack their label or their text are left out."""
    sample = records[:SAMPLE_ROWS]
    names = list(dict.fromkeys(name for record in sample for name in record.cells))
    wanted = Columns(*(name and plain(name) for name in named))
    required = wanted if labelled else (wanted.text, wanted.pair)
    for name in filter(None, required):
        if name not in names:
            raise InputError(f"{file} has no column '{name}'. {listed(names)}")
    label = _usual_label(names, wanted)
    others = [name for name in names if name != label and name not in _IDS]
    texts = _text_columns(file, others, sample, wanted)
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
    source = f"Text taken from {' and '.join(map(repr, texts))}"
    if labelled:
        source += f", and the label from {label!r}"
    notes.add(source, file)
    own_id = next((name for name in _IDS[:-1] if name in names), "id")
    examples = [
        Example(
            record.text(own_id).strip() or str(number),
            tuple(LINE_END.sub("\n", record.text(name)).strip() for name in texts),
            as_label(record.text(label)) if label and labelled else None,
        )
        for number, record in enumerate(records, 1)
    ]
    whole = [e for e in examples if e.label is not None and any(e.texts)] if labelled else examples
    if lacking := len(examples) - len(whole):
        notes.add("Rows without text or label left out", f"{file} ({lacking:,})")
    return whole


def label_column(file: str, records: Sequence[Record], named: Columns) -> str | None:
    """The one that the user has named, or else one with a usual name."""
    names = list(dict.fromkeys(name for record in records[:SAMPLE_ROWS] for name in record.cells))
    label = _usual_label(names, Columns(*(name and plain(name) for name in named)))
    if label and label not in names:
        raise InputError(f"{file} has no column '{label}'. {listed(names)}")
    return label


def _usual_label(names: list[str], wanted: Columns) -> str | None:
    return wanted.label or next((n for n in _LABELS if n in names and n not in wanted), None)


def _text_columns(
    file: str, names: list[str], sample: Sequence[Record], wanted: Columns
) -> Sequence[str]:
    if wanted.text:
        return [wanted.text, *filter(None, [wanted.pair])]
    pairs = (pair for pair in _PAIRS if set(pair) <= set(names) and not wanted.pair)
    for pair in pairs:
        if not any(holds_identifiers("text", _cells(sample, name)) for name in pair):
            return pair
    everything = list(sample[0].cells)
    names = [name for name in names if name != wanted.pair]
    found = text_columns(names, [_cells(sample, name) for name in names])
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which column of {file} holds the text. {listed(everything)} Name it "
            "with data.column, and the second of a pair with finetune.pair_column."
        )
    return [names[found[0]], *filter(None, [wanted.pair])]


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
        records = list(open_table(file, self.data.encoding, self.data.column, notes).records())
        named = Columns(self.data.column, self.settings.pair_column, self.settings.label_column)
        return read_examples(file.name, records, named, notes, labelled) if records else []

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Example:
        return Example(name, tuple(text.strip() for text in texts))

    @staticmethod
    def texts(example: Example) -> tuple[str, ...]:
        return example.texts

    def without_unlabelled(
        self, found: dict[str, list[Example]], names: dict[str, str]
    ) -> dict[str, list[Example]]:
        labels = {split: Counter(str(e.label) for e in part) for split, part in found.items()}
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
