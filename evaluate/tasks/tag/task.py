"""Tagging. A word has the tag of its first token, and entities are counted as by CoNLL's scorer."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy.special import softmax
from torch import Tensor

from ..base import Record
from ..classify.pretrained import by_number, matched, names_of, set_metrics
from ..pretrained.base import Comparison, EncoderTask
from ..rows import Row
from .data import Sentence

Entity = tuple[str, int, int]  # its type, its first word and its last

_POSITION = "(?P<position>[BIMESLU])"
_SCHEMES = [
    re.compile(pattern)
    for pattern in (f"{_POSITION}(?:[-_](?P<kind>.+))?", f"(?P<kind>.+)-{_POSITION}")
]


def entities(tags: Sequence[str], has_outside: bool = False) -> frozenset[Entity]:
    """From IOB1, IOB2, IOE1, IOE2, IOBES, BMES or BILOU, with the position before or behind.

    Tags without a position make runs, as in IO, if the tag set `has_outside`, the tag O. Otherwise
    each is an entity of one word, as a part of speech is.
    """
    spans: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        position, kind = "I" if has_outside else "S", tag
        if parts := next(filter(None, (scheme.fullmatch(tag) for scheme in _SCHEMES)), None):
            position, kind = parts["position"], parts["kind"] or "_"
        if is_open and position in "IMEL" and spans[-1][0] == kind:
            spans[-1] = kind, spans[-1][1], place
        elif tag != "O":
            spans.append((kind, place, place))
        is_open = position in "BIM" and tag != "O"
    return frozenset(spans)


def _word_numbers(example: Sentence, encoding: Any) -> list[int | None]:
    """Each token's word. Words that came as a list are tokenized as the text that they make.

    Given one by one, they would lose their spaces in a byte-level tokenizer such as RoBERTa's.
    """
    if not example.tags:
        return encoding.word_ids
    stops = list(accumulate(len(word) + 1 for word in example.texts))
    pairs = zip(encoding.word_ids, encoding.offsets, strict=True)
    # A token that is only a space belongs to the word behind it.
    return [None if word is None else bisect_right(stops, end) for word, (_, end) in pairs]


class Tags(EncoderTask):
    def encode(self, examples: Sequence[Sentence]) -> list[Row]:
        rows = []
        for number, example in enumerate(examples):
            [encoding] = self.tokenized([" ".join(example.texts)])
            pairs = pairwise([None, *_word_numbers(example, encoding)])
            starts = [word if word != last else None for last, word in pairs]
            scored = [word is not None for word in starts]
            if any(scored):
                words = [word for word in starts if word is not None]
                rows.append(self.row_of(encoding, number, scored, words))
        return rows

    def targets(self, outputs: Tensor, scored: Tensor) -> Tensor:
        return outputs[scored]

    def answers(
        self, examples: Sequence[Sentence], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Any]:
        names, answers = np.array(names_of(self.config), object), [entities([])] * len(examples)
        for row, logits in zip(rows, outputs, strict=True):
            tags = np.full(row.places[-1] + 1, "O", object)  # A word may have no token.
            tags[row.places] = names[logits[row.scored].argmax(1)]
            answers[row.example] = entities(tags.tolist(), "O" in names)
        return answers

    def label_pairs(
        self, examples: Sequence[Sentence], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[tuple[str, str]]:
        given, names = {tag for e in examples for tag in e.tags or ()}, names_of(self.config)
        if not by_number(given, self.config):
            return []
        return [
            (names[int(tags[place])], names[answer])
            for row, logits in zip(rows, outputs, strict=True)
            if (tags := examples[row.example].tags)
            for place, answer in zip(row.places, logits[row.scored].argmax(1), strict=True)
        ]

    def predictions(
        self, examples: Sequence[Sentence], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Record]:
        answers = self.answers(examples, rows, outputs)
        return [{"prediction": list(located)} for located in map(self._located, examples, answers)]

    def _located(self, example: Sentence, answer: frozenset[Entity]) -> Iterator[Record]:
        """The entities with character offsets. Words that came as a list are joined by spaces."""
        text = " ".join(example.texts)
        starts = [0, *accumulate(len(word) + 1 for word in example.texts)]
        [encoding] = self.tokenized([text])
        for kind, first, last in sorted(answer, key=lambda entity: entity[1]):
            if example.tags:
                start, end = starts[first], starts[last + 1] - 1
            else:
                start, end = encoding.word_to_chars(first)[0], encoding.word_to_chars(last)[1]
            words = text[start:end].lstrip()  # SentencePiece counts the space before a word.
            yield {"type": kind, "text": words, "start": end - len(words), "end": end}

    def truths(self, examples: Sequence[Sentence]) -> list[Any]:
        names = matched({tag for example in examples for tag in example.tags or ()}, self.config)
        has_outside = "O" in names_of(self.config)
        return [e.tags and entities([names[tag] for tag in e.tags], has_outside) for e in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        return set_metrics(truths, answers)

    def hits(self, truth: Any, answer: Any) -> Iterator[tuple[str, bool]]:
        return ((entity[0], entity in answer) for entity in truth)

    def beside_library(self, model: Any, examples: Any, rows: Any, ours: Any) -> Comparison:
        """The probability of each token's likeliest tag."""
        tag = self.pipeline("token-classification", model)
        for row, logits in zip(rows, ours, strict=True):
            if not row.cut:
                tokens = tag(" ".join(examples[row.example].texts), ignore_labels=[])
                probabilities = softmax(logits, 1).max(1)[[token["index"] for token in tokens]]
                yield examples[row.example], probabilities, [token["score"] for token in tokens]
