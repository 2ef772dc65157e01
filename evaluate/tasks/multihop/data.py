"""The records of WikiHop and HotpotQA, in their official layouts or in Hugging Face's."""

import re
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

from ....search_spaces.errors import InputError
from ...data.files import Input
from ...data.notes import Notes
from ...data.tables.base import Record
from ...data.tables.literals import unpack
from ...data.tables.reader import open_table
from ..examples import ExampleReader

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z])|\n+")

Fact = tuple[str, int]  # a paragraph's title, and a sentence's index in it


class Paragraph(NamedTuple):
    title: str
    sentences: tuple[str, ...]


class Hop(NamedTuple):
    """A question over several paragraphs."""

    id: str
    question: str
    paragraphs: tuple[Paragraph, ...]
    answer: str | None = None
    candidates: tuple[str, ...] = ()  # WikiHop's
    facts: tuple[Fact, ...] = ()  # HotpotQA's supporting sentences


class _HopReader(ExampleReader):
    batch_size, segment = 32, 4096
    layout: ClassVar[str]  # for messages
    columns: ClassVar[tuple[str, ...]]  # beside the id, the question and the answer

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Hop]:
        examples = []
        records = open_table(file, self.data.encoding, None, notes).records()
        for number, record in enumerate(records, 1):
            name = record.text("_id") or record.text("id") or str(number)
            question = (record.text("query") or record.text("question")).strip()
            answer = record.text("answer").strip() if labelled else None
            asked = "query" if record.text("query") else "question"
            notes.account_for(record.cells, ("_id", "id", asked, "answer", *self.columns))
            try:
                if not question or answer == "":
                    raise KeyError("answer" if question else "question")
                examples.append(self.complete(Hop(name, question, (), answer), record))
            except (KeyError, TypeError, ValueError) as error:
                fault = f"it has no {error}" if isinstance(error, KeyError) else error
                raise InputError(f"{record.place} is not {self.layout}: {fault}.") from None
        return examples

    @abstractmethod
    def complete(self, example: Hop, record: Record) -> Hop:
        """`example` with its paragraphs, and its candidates or supporting facts."""

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Hop:
        raise InputError("This model reads several documents: give a file of records with --data.")

    @staticmethod
    def texts(example: Hop) -> tuple[str, ...]:
        return (example.question,)


class WikiHopReader(_HopReader):
    layout = "a WikiHop record, with a query, lists of candidates and supports, and the answer"
    columns = "candidates", "supports"

    def complete(self, example: Hop, record: Record) -> Hop:
        candidates = tuple(dict.fromkeys(map(str.strip, _texts(record.cells["candidates"]))))
        if not candidates or not all(candidates):
            raise ValueError("a candidate is missing or empty")
        if example.answer not in (None, *candidates):
            raise ValueError(f"its answer {example.answer!r} is not among the candidates")
        paragraphs = (
            Paragraph("", tuple(filter(str.strip, _SENTENCE_END.split(text))))
            for text in _texts(record.cells["supports"])
        )
        return example._replace(paragraphs=tuple(paragraphs), candidates=candidates)


class HotpotReader(_HopReader):
    layout = "a HotpotQA record, with a question, a context, the answer and supporting_facts"
    columns = "context", "supporting_facts"

    def complete(self, example: Hop, record: Record) -> Hop:
        context = _pairs(record.cells["context"], "sentences")
        paragraphs = tuple(Paragraph(str(title), _texts(sentences)) for title, sentences in context)
        if example.answer is not None:
            facts = _pairs(record.cells["supporting_facts"], "sent_id")
            example = example._replace(facts=tuple((str(title), int(k)) for title, k in facts))
        return example._replace(paragraphs=paragraphs)

    def files_to_read(self, files: list[Input]) -> list[Input]:
        """The official folder has the same questions twice: with distractors, and as retrieved."""
        files = super().files_to_read(files)
        return [file for file in files if "fullwiki" not in file.plain_name.name] or files


def _texts(cell: Any) -> tuple[str, ...]:
    items = unpack(cell)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{str(cell)[:40]!r} is not a list of texts")
    return tuple(Record("", {"": item}).text("") for item in items)


def _pairs(cell: Any, second: str) -> list[Any]:
    """Titles, each with what goes with it. Hugging Face keeps two lists."""
    items = unpack(cell)
    if isinstance(items, dict):
        return list(zip(items["title"], items[second], strict=True))
    if not isinstance(items, list) or not all(isinstance(item, list) for item in items):
        raise TypeError(f"{str(cell)[:40]!r} is not a list of pairs")
    return items
