"""Extractive question answering: the span of a context that answers a question.

Rajpurkar et al., "SQuAD: 100,000+ Questions for Machine Comprehension of Text", 2016.
"""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ....search_spaces import InputError
from ....search_spaces.transfer import to_device
from ....supernet.network import Network
from ...config import FinetuneConfig
from ...data import Tokenizer
from ...training.dataloader import Batch
from ..base import Record
from ..finetuning import FinetuningTask
from ..rows import Row, Template, by_example, fill_template
from .data import Question

_NO_ANSWER = 0, 0  # Start and end both point at [CLS], as in BERT.
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _SpanBatch(Batch):
    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = network.head(hidden, network.embedding)
        if (real := self.arrangement.real) is not None:
            logits = logits.where(to_device(real, logits)[..., None], -torch.inf)
        return cross_entropy(logits, to_device(targets, logits), reduction="none").mean(1)


class Spans(FinetuningTask):
    """A row is the question and one window of its context."""

    abstains: bool  # whether it was trained on questions without an answer
    stride: int
    max_answer: int
    adjustable = "stride", "max_answer"
    has_official_scorer = True

    @classmethod
    def fit(
        cls, examples: Sequence[Question], settings: FinetuneConfig, **shared: Any
    ) -> FinetuningTask:
        if not any(example.answers for example in examples):
            raise InputError("No training question has an answer.")
        abstains = not all(example.answers for example in examples)
        return super().fit(examples, settings, abstains=abstains, **shared)

    @property
    def predicts(self) -> str:
        return "spans"

    def encode(self, examples: Sequence[Question], tokenizer: Tokenizer, length: int) -> list[Row]:
        rows: list[Row] = []
        locate = lru_cache(maxsize=4096)(tokenizer.locate)  # Questions share contexts.
        template = self.template(paired=True)
        for number, example in enumerate(examples):
            ids = tokenizer.encode(example.question), *locate(example.context)
            rows += window_rows(example, number, *ids, template, length, self.stride)
        return rows

    def warnings(self, examples: Sequence[Question]) -> list[str]:
        count = sum(not example.answers for example in examples)
        text = f"{count:,} scored questions have no answer, but all those for training had one."
        return [text] if count and not self.abstains else []

    def batch(self, rows: Sequence[Row], share: float = 1.0) -> Batch:
        tokens, arrangement = self.pad(rows)
        return _SpanBatch(tokens, torch.tensor([row.target for row in rows]), share, arrangement)

    def answers(
        self, examples: Sequence[Question], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Record]:
        records = []
        for example, windows in zip(examples, by_example(rows, outputs), strict=True):
            record: Record = {"id": example.id, "question": example.question}
            record |= best_answer(example.context, windows, self.max_answer, self.abstains)
            if example.answers is not None:
                record["answers"] = list(example.answers)
            records.append(record)
        return records

    def metrics(self, examples: Sequence[Question], predictions: Sequence[Any]) -> dict[str, float]:
        return squad_metrics([example.answers or () for example in examples], predictions)

    def baseline(self, examples: Sequence[Question]) -> tuple[str, list[Any]]:
        if not all(example.answers for example in examples):
            return "never an answer", [""] * len(examples)
        return "the sentence most like the question", list(map(_nearest_sentence, examples))


def window_rows(
    example: Question,
    number: int,
    question: Any,
    context: Any,
    offsets: np.ndarray,
    template: Template,
    length: int,
    stride: int,
) -> Iterator[Row]:
    """A row for each window of the context. `question` and `context` are ids.

    The question gets half of a row at most. The first token and the context's are scored.
    """
    room = length - (len(template) - 2)  # without the special tokens
    cut = len(question) > room // 2
    question = question[: room // 2]
    size = room - len(question)
    # Windows overlap by half at least, so that no answer of that size is always cut.
    stride = min(stride, max(1, size // 2))
    _, slot = (k for k, (token, _) in enumerate(template) if token is None)
    first = slot - 1 + len(question)  # where the context begins in a row
    answer = answer_tokens(offsets, example.start, example.answers[0]) if example.answers else None
    for start in range(0, max(0, len(context) - size) + stride, stride):
        window = slice(start, start + size)
        tokens, types = fill_template(template, question, context[window])
        target = _NO_ANSWER
        if answer and start <= answer[0] and answer[1] < window.stop:
            target = answer[0] - start + first, answer[1] - start + first
        scored = np.zeros(len(tokens), bool)
        scored[0] = scored[first : first + len(offsets[window])] = True
        yield Row(tokens, number, types, target, cut, scored, offsets[window])


def best_answer(
    context: str, windows: Sequence[tuple[Row, np.ndarray]], max_answer: int, abstains: bool
) -> Record:
    """The best span over all windows, or no answer if [CLS] scores higher in every window."""
    best, start, end = max(
        best_span(logits[np.flatnonzero(row.scored)[1:]], row.places, max_answer)
        for row, logits in windows
    )
    margin = best - min(float(logits[0].sum()) for _, logits in windows)
    text = "" if abstains and margin < 0 else context[start:end]
    start += len(text) - len(text.lstrip())
    return {
        "prediction": text.strip(),
        "start": start if text else None,
        "margin": margin if best > -np.inf else None,
    }


def best_span(logits: np.ndarray, offsets: np.ndarray, most: int) -> tuple[float, int, int]:
    """Its score, and the characters at which it starts and ends. Both arrays are (tokens, 2)."""
    if not len(offsets):
        return -np.inf, 0, 0
    starts, ends = logits.T
    longest = min(most, len(offsets))
    padded = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
    scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, longest)
    first, further = divmod(int(scores.argmax()), longest)
    return float(scores.max()), int(offsets[first, 0]), int(offsets[first + further, 1])


def answer_tokens(offsets: np.ndarray, start: int, answer: str) -> tuple[int, int] | None:
    """The first and the last token that `answer` touches, if it begins at the character `start`."""
    inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(answer)))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None


def _nearest_sentence(example: Question) -> str:
    asked = set(answer_words(example.question))
    sentences = re.split(r"(?<=[.!?])\s+", example.context)
    return max(sentences, key=lambda sentence: len(asked & set(answer_words(sentence))))


def answer_words(text: str) -> list[str]:
    """As SQuAD compares answers: in lower case, without punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def squad_metrics(answers: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """Exact match and F1. Each prediction is scored against its best accepted answer."""
    rows = []
    for accepted, prediction in zip(answers, predictions, strict=True):
        predicted = answer_words(prediction)
        wanted = list(filter(None, map(answer_words, accepted)))
        rows.append(
            np.max([(predicted == w, _word_f1(predicted, w)) for w in wanted or [[]]], axis=0)
        )
    scores = np.array(rows)
    answerable = np.array([bool(accepted) for accepted in answers])
    groups = {"": scores}
    if 0 < answerable.sum() < len(answers):
        groups |= {"answerable_": scores[answerable], "unanswerable_": scores[~answerable]}
    return {
        prefix + name: float(mean)
        for prefix, part in groups.items()
        for name, mean in zip(("exact_match", "f1"), part.mean(0), strict=True)
    }


def _word_f1(predicted: list[str], wanted: list[str]) -> float:
    if not (predicted and wanted):
        return float(predicted == wanted)
    return 2 * (Counter(predicted) & Counter(wanted)).total() / (len(predicted) + len(wanted))
