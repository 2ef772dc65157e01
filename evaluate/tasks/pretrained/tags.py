"""Tagging. A word has the tag of its first token, and entities are counted as by CoNLL's scorer."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ..base import Record
from .base import EncoderTask, Row, row_of
from .data import Sentence
from .labels import matched, names_of, set_metrics

Entity = tuple[str, int, int]  # its type, its first word and its last

_TAG = re.compile(r"([BIESLU])-(.+)")


def entities(tags: Sequence[str]) -> frozenset[Entity]:
    """From IOB1, IOB2, IOBES or BILOU. A tag without such a prefix is an entity of one word."""
    found: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = parts.groups() if (parts := _TAG.fullmatch(tag)) else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = kind, found[-1][1], place
        elif tag != "O":
            found.append((kind, place, place))
        is_open = prefix in "BI"
    return frozenset(found)


class Tags(EncoderTask):
    def encode(self, examples: Sequence[Sentence]) -> list[Row]:
        rows = []
        for number, example in enumerate(examples):
            given = list(example.texts) if example.tags else example.texts[0]
            [encoding] = self.tokenized([given], is_split_into_words=bool(example.tags))
            pairs = pairwise([None, *encoding.word_ids])
            starts = [word if word != last else None for last, word in pairs]
            scored = [word is not None for word in starts]
            if any(scored):
                rows.append(row_of(encoding, number, scored, [w for w in starts if w is not None]))
        return rows

    def targets(self, outputs: Tensor, scored: Tensor) -> Tensor:
        return outputs[scored]

    def answers(
        self, examples: Sequence[Sentence], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Any]:
        names, found = np.array(names_of(self.config), object), [entities([])] * len(examples)
        for row, logits in zip(rows, outputs, strict=True):
            tags = np.full(row.places[-1] + 1, "O", object)  # A word may have no token.
            tags[row.places] = names[logits[row.scored].argmax(1)]
            found[row.example] = entities(tags.tolist())
        return found

    def predictions(
        self, examples: Sequence[Sentence], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Record]:
        answers = self.answers(examples, rows, outputs)
        return [{"prediction": list(own)} for own in map(self._located, examples, answers)]

    def _located(self, example: Sentence, found: frozenset[Entity]) -> Iterator[Record]:
        """By characters. Words that came as a list are joined by spaces."""
        text = " ".join(example.texts)
        starts = [0, *accumulate(len(word) + 1 for word in example.texts)]
        [encoding] = self.tokenized([text])
        for kind, first, last in sorted(found, key=lambda entity: entity[1]):
            if example.tags:
                start, end = starts[first], starts[last + 1] - 1
            else:
                start, end = encoding.word_to_chars(first)[0], encoding.word_to_chars(last)[1]
            words = text[start:end].lstrip()  # SentencePiece counts the space before a word.
            yield {"type": kind, "text": words, "start": end - len(words), "end": end}

    def truths(self, examples: Sequence[Sentence]) -> list[Any]:
        names = matched({tag for example in examples for tag in example.tags or ()}, self.config)
        return [e.tags and entities([names[tag] for tag in e.tags]) for e in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        return set_metrics(truths, answers)

    def hits(self, truth: Any, answer: Any) -> Iterator[tuple[str, bool]]:
        return ((entity[0], entity in answer) for entity in truth)
