"""Labels that mean "no label", told from real classes by the other labels of a data set."""

from collections.abc import Collection
from typing import NamedTuple

from .data import as_number

_MARKERS = {
    *("-", "--", "?", "\\n", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"),
    *("unlabeled", "unlabelled"),
}
# Among numbers these mean nothing, but among names they may be a class.
_WORDS = {"none", "nil", "unknown", "missing"}
_NUMBERS = {-1, -99, -100, -999}


class Verdict(NamedTuple):
    absent: set[str]  # the labels whose rows are left out
    doubtful: set[str]  # those that are kept, though they may mean the same


def may_be_absent(label: str) -> bool:
    return label.casefold() in _MARKERS | _WORDS or as_number(label) in _NUMBERS


def judge_labels(training: Collection[str], held_out: Collection[str]) -> Verdict:
    """By the distinct labels of the training files, and of the others."""
    verdict, labels = Verdict(set(), set()), {*training, *held_out}
    others = {label for label in labels if not may_be_absent(label)}
    for label in labels - others:
        # What training never shows cannot be one of its classes.
        absent = True if training and label not in training else _is_absent(label, others)
        if absent is None:
            verdict.doubtful.add(label)
        elif absent:
            verdict.absent.add(label)
    return verdict


def _is_absent(label: str, others: set[str]) -> bool | None:
    """None where it cannot be told."""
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
