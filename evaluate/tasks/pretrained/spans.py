"""Extractive answers."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from ..span.data import Question
from ..span.task import best_span, squad_metrics
from .base import EncoderTask, Row

_NEVER = -1e4  # a logit


class Answers(EncoderTask):
    """A row is the question and one window of its context. Its first token stands for no answer."""

    def encode(self, examples: Sequence[Question]) -> list[Row]:
        inner = self.tokenizer.backend_tokenizer
        inner.no_truncation()
        inner.no_padding()
        plain = lru_cache(64)(lambda text: inner.encode(text, add_special_tokens=False))
        room = self.longest - inner.num_special_tokens_to_add(is_pair=True)
        rows = []
        for number, example in enumerate(examples):
            question = _windows(plain(self.shortened(example.question)), room // 2, room // 2)[0]
            size = room - len(question)
            stride = min(self.settings.stride, max(1, size // 2))
            for context in _windows(plain(example.context), size, stride):
                row = inner.post_process(question, context)
                # The context is the last run of ordinary tokens.
                ordinary = np.flatnonzero(np.array(row.special_tokens_mask) == 0)
                scored = np.isin(range(len(row)), [0, *ordinary[len(question) :]])
                rows.append(self.row_of(row, number, scored, np.array(context.offsets)))
        return [row._replace(cut=False) for row in rows]

    def targets(self, outputs: Tensor, scored: Tensor) -> Tensor:
        return outputs.masked_fill(~scored[..., None], _NEVER).mT.flatten(0, 1)

    def answers(
        self, examples: Sequence[Question], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Any]:
        """No answer is given only where the examples have such questions."""
        abstains, found = any(example.answers == () for example in examples), []
        for number, group in groupby(zip(rows, outputs, strict=True), lambda pair: pair[0].example):
            windows = [(row.places, logits[row.scored]) for row, logits in group]
            longest = self.settings.max_answer
            best, start, end = max(best_span(own[1:], places, longest) for places, own in windows)
            is_none = abstains and best < min(own[0].sum() for _, own in windows)
            found.append("" if is_none else examples[number].context[start:end].strip())
        return found

    def truths(self, examples: Sequence[Question]) -> list[Any]:
        return [example.answers for example in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        found = squad_metrics(truths, answers)
        return {"f1": found["f1"]} | found

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        return {"agreement": _each_f1([[answer] for answer in before], after)}

    def first_metric(
        self, truths: Sequence[Any], answers: Sequence[Any]
    ) -> Callable[[np.ndarray], float]:
        scores = _each_f1(truths, answers)
        return lambda sample: scores[sample].mean()


def _each_f1(truths: Sequence[Any], answers: Sequence[str]) -> np.ndarray:
    pairs = zip(truths, answers, strict=True)
    return np.array([squad_metrics([truth], [answer])["f1"] for truth, answer in pairs])


def _windows(encoding: Any, size: int, stride: int) -> list[Any]:
    """New encodings of `size` tokens, `stride` apart, the last of which reaches the end."""
    cut, first = (type(encoding).merge([encoding]) for _ in range(2))
    cut.truncate(size, size - stride)
    # An encoding keeps what its last cut removed, and every pair made from it would copy that.
    first.truncate(size + 1)
    first.truncate(size)
    return [first, *cut.overflowing]
