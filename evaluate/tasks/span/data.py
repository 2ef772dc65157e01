"""Questions on a context, from SQuAD's JSON or from a table with a row for each."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ...data.files import Input
from ...data.notes import Notes
from ...data.tables.base import Record
from ...data.tables.literals import unpack
from ..examples import ExampleReader

_SQUAD_VERSION = re.compile(r"v[12]\.[01]")
_LONGEST_CONTEXT = 2**20
_ASKED = "id", "question", "context"
_ANSWERED = *_ASKED, "answer_start", "is_impossible"
_NESTING = "data", "paragraphs", "qas"


class Question(NamedTuple):
    id: str
    question: str
    context: str
    answers: tuple[str, ...] | None = None  # empty if the context holds none; None if not known
    start: int = 0  # the first answer's first character


class QuestionReader(ExampleReader):
    batch_size, segment = 12, 384

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Question]:
        questions = read_questions(self.records(file, "question", notes), labelled, notes)
        notes.add("Read as questions, with their contexts and answers", file.name)
        return questions

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> Question:
        if len(texts) != 2 or not all(text.strip() for text in texts):
            raise InputError("This model answers questions: give --question and --context.")
        return Question(name, texts[0], texts[1])

    @staticmethod
    def texts(example: Question) -> tuple[str, ...]:
        return example.question, example.context

    @classmethod
    def group(cls, example: Question) -> str:
        return example.context

    def files_to_read(self, files: list[Input]) -> list[Input]:
        """A folder may hold both versions of SQuAD. Keep the training file's version."""
        versions = {v for file in self.source.files.get("train", []) for v in _versions(file)}
        if len(versions) > 1:
            raise InputError(
                f"{self.source.name} holds two versions of SQuAD. Give the training file of one "
                "with --data, and its development file with --valid."
            )
        files = super().files_to_read(files)
        return [file for file in files if versions & _versions(file)] or files


class OpenQuestionReader(QuestionReader):
    """For a model that is trained already, so the answers may be missing."""

    needs_labels = False

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Question]:
        records = self.records(file, "question", notes)
        notes.add("Read as questions, with their contexts", file.name)
        return read_questions(records, None, notes)


def _versions(file: Input) -> set[str]:
    return set(_SQUAD_VERSION.findall(file.plain_name.name))


def read_questions(
    records: Sequence[Record], labelled: bool | None, notes: Notes
) -> list[Question]:
    """If `labelled` is None, a question has answers if its row has a column for them."""
    rows = [row for record in records for row in unfold(record)]
    for row in rows:
        answers = "answers" if "answers" in row.cells else "answer"
        notes.account_for(row.cells, _ASKED if labelled is False else (*_ANSWERED, answers))
    return [_question(row, number, labelled) for number, row in enumerate(rows, 1)]


def unfold(record: Record) -> Iterator[Record]:
    """SQuAD nests questions in paragraphs, and those in articles."""
    if "data" not in record.cells or "question" in record.cells:
        yield record
        return
    file = record.place.partition(" of ")[2]
    try:
        for article in record.cells["data"]:
            for paragraph in article.get("paragraphs", [{"qas": [article]} | article]):
                for asked in paragraph["qas"]:
                    place = f"Question {asked.get('id', '')} of {file}"
                    # Only a question's own id will do: an article's would repeat.
                    cells = record.cells | article | paragraph | {"id": None} | asked
                    yield Record(place, {k: v for k, v in cells.items() if k not in _NESTING})
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{file} is not in SQuAD's format, in which 'data' lists articles, their "
            "'paragraphs' have a 'context' and 'qas', and those a 'question' and 'answers'."
        ) from None


def _question(row: Record, number: int, labelled: bool | None) -> Question:
    for name in "question", "context":
        if not row.text(name).strip():
            raise InputError(f"{row.place} has no '{name}'. Give a question, context and answer.")
    if len(row.text("context")) > _LONGEST_CONTEXT:
        raise InputError(f"{row.place} has a context of over {_LONGEST_CONTEXT:,} characters.")
    asked = Question(
        row.text("id") or str(number), row.text("question").strip(), row.text("context")
    )
    if labelled is None:
        labelled = not row.cells.keys().isdisjoint(["answer", "answers"])
    if not labelled:
        return asked
    try:
        answers = _answers(row)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            f"{row.place} needs an 'answer', or 'answers' with a 'text' and an 'answer_start' "
            "that is a number. Leave it empty where the context holds none."
        ) from None
    if not answers:
        return asked._replace(answers=())
    # Offsets go wrong when line ends are converted, so the nearest occurrence counts.
    text, stated = answers[0]
    places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", asked.context)]
    if not places:
        raise InputError(f"{row.place}: the answer {text[:60]!r} does not occur in its context.")
    start = min(places, key=lambda place: abs(place - stated))
    return asked._replace(answers=tuple(text for text, _ in answers), start=start)


def _answers(row: Record) -> list[tuple[str, int]]:
    """Each answer's text, and where it is said to start."""
    given: Any = row.cells["answers"] if "answers" in row.cells else row.cells["answer"]
    if row.cells.get("is_impossible") is True:
        return []
    if isinstance(given, str) and (given.strip() == "[]" or given not in row.text("context")):
        given = unpack(given)  # A list or an object in a cell of a CSV file
    if isinstance(given, dict):  # Hugging Face keeps two lists.
        texts, starts = given["text"], given.get("answer_start")
        if isinstance(texts, str):
            given = [given]
        else:
            pairs = zip(texts, starts or [0] * len(texts), strict=True)
            given = [{"text": text, "answer_start": start} for text, start in pairs]
    elif not isinstance(given, list):
        given = [{"text": given, "answer_start": row.cells.get("answer_start")}]
    answers = []
    for answer in (each if isinstance(each, dict) else {"text": each} for each in given):
        if text := Record(row.place, {"text": answer["text"]}).text("text").strip():
            answers.append((text, int(float(answer.get("answer_start") or 0))))
    return answers
