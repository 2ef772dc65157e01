"""A query with its passages, and how the rows of a table become such queries."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ....search_spaces.errors import InputError
from ...data.tables.base import LINE_END, Record
from ...data.tables.literals import unpack
from ..classify.data import Example, as_label, as_number, may_be_absent

_QUERIES = "query", "question", "anchor"
_POSITIVES = "positive", "positives", "pos"
_PASSAGES = "passage", "document", "doc", "context", "paragraph", "text", "content", "answer"
_TRUTH_VALUES = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NEGATIVES = re.compile(r"(hard_)?neg(atives?)?(_?\d+)?")


class Query(NamedTuple):
    id: str
    texts: tuple[str, ...]  # the query, and then its passages
    grades: tuple[int, ...] | None  # of each passage: above 0 if it is relevant

    @property
    def passages(self) -> tuple[str, ...]:
        return self.texts[1:]

    @property
    def relevant(self) -> frozenset[str]:
        graded = zip(self.passages, self.grades or (), strict=False)
        return frozenset(passage for passage, grade in graded if grade > 0)

    def pairs(self) -> list[Example]:
        return [Example(self.id, (self.texts[0], passage)) for passage in self.passages]


class Judgement(NamedTuple):
    query: str
    passage: str
    grade: int | None = None


class Columns(NamedTuple):
    query: str
    passage: str
    negatives: list[str]

    @classmethod
    def among(cls, names: Collection[str], asked: Sequence[str]) -> "Columns | None":
        """None unless the table has queries and passages. `asked` are the user's columns."""
        query = next((name for name in _QUERIES if name in names), None)
        passage = next((name for name in (*_POSITIVES, *_PASSAGES) if name in names), None)
        if asked:
            is_pair = len(asked) == 2 and set(asked) <= set(names)
            is_named = asked[0] in _QUERIES or asked[-1] in (*_POSITIVES, *_PASSAGES)
            query, passage = asked if is_pair and is_named else (None, None)
        if not (query and passage):
            return None
        return cls(query, passage, [name for name in names if _NEGATIVES.fullmatch(name)])

    def judgements(self, record: Record, grade: int | None) -> list[Judgement]:
        """`grade` is the row's label. Without one, the columns' names may tell."""
        if grade is None and (self.negatives or self.passage in _POSITIVES):
            grade = 1
        grades = {self.passage: grade} | dict.fromkeys(self.negatives, 0)
        query = tidy(record.text(self.query))
        return [
            Judgement(query, passage, own)
            for column, own in grades.items()
            for passage in _passages(record, column)
            if query and passage
        ]


def read_grades(records: Sequence[Record], column: str) -> list[int | None] | None:
    """Each row's grade, if it has one. None if the labels are scores of pairs, or names."""
    labels = [
        (as_label(record.text(column)) or "").casefold() if column else "" for record in records
    ]
    numbers = {
        label: as_number(_TRUTH_VALUES.get(label, label))
        for label in set(labels)
        if label and (as_number(label) is not None or not may_be_absent(label))
    }
    known = {number for number in numbers.values() if number is not None}
    words = [pair for pair in zip(records, labels, strict=True) if numbers.get(pair[1], 0) is None]
    # Without a 0, grades such as 1 to 5 do not say where relevance begins.
    are_grades = known == {1} or (0 in known and len(known) > 1)
    if numbers and not (are_grades and all(n >= 0 and n.is_integer() for n in known)):
        return None
    if 2 * len(words) > len(records):
        return None
    for record, label in words:
        raise InputError(
            f"{record.place} has {label[:40]!r} as '{column}'. Give a number, or none."
        )
    return [None if (number := numbers.get(label)) is None else int(number) for label in labels]


def tidy(text: str) -> str:
    return LINE_END.sub("\n", text).strip()


def _passages(record: Record, column: str) -> list[str]:
    """A cell holds one, or a list of them."""
    cell = unpack(record.cells.get(column))
    if not (isinstance(cell, list) and all(isinstance(each, str) for each in cell)):
        return [tidy(record.text(column))]  # It refuses any other list, but not a text like one.
    return [tidy(Record(record.place, {column: each}).text(column)) for each in cell]


def by_query(judgements: Iterable[Judgement]) -> list[Query]:
    """A passage that is graded twice keeps its higher grade, and one without a grade gets 0."""
    found: dict[str, dict[str, int]] = {}
    graded = set()
    for query, passage, grade in judgements:
        grades = found.setdefault(query, {})
        grades[passage] = max(grade or 0, grades.get(passage, 0))
        if grade is not None:
            graded.add(query)
    return [
        Query(str(number), (query, *grades), tuple(grades.values()) if query in graded else None)
        for number, (query, grades) in enumerate(found.items(), 1)
    ]
