"""HotpotQA: a span or yes or no, and the sentences that support it.

Yang et al., "HotpotQA: A Dataset for Diverse, Explainable Multi-hop Question Answering", 2018.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from ....search_spaces.transfer import to_device
from ...data import Tokenizer
from ..base import Record
from ..rows import Row
from ..span.task import answer_tokens, answer_words, best_span
from .base import Layout, LinkedBatch, MultiHop
from .data import Fact, Hop

_SUPPORT, _SPAN, _TYPE = 0, slice(1, 3), slice(3, 6)  # of the head's outputs
_TYPES = "", "yes", "no"  # the first is a span
_TITLE = -1  # in place of a sentence's index
_NO_SPAN = -100  # which `cross_entropy` ignores


class _Piece(NamedTuple):
    """A title or a sentence."""

    fact: Fact
    text: str
    offsets: np.ndarray  # (tokens, 2)
    summary: int  # its global token
    start: int  # its first long token


class _Answer(NamedTuple):
    pieces: list[_Piece]
    supporting: list[int]  # global tokens
    targets: tuple[int, int, int]  # the type, the start and the end


class HotpotQA(MultiHop):
    """Global tokens: [CLS], the question's pieces, and paragraphs, titles and sentences."""

    most_globals = 256
    outputs_per_token = 6
    max_answer: int
    adjustable = ("max_answer",)

    @property
    def predicts(self) -> str:
        return "spans and their support"

    def lay_out(self, example: Hop, tokenizer: Tokenizer, length: int) -> tuple[Layout, bool]:
        layout, marks = Layout(), self.marks
        question = np.append(marks.start, tokenizer.encode(example.question))
        layout.add_part(list(question[:, None]), marks.padding)
        layout.roles[0], layout.free[0] = marks.mask, True
        texts = [[title, *sentences] for title, sentences in example.paragraphs]
        located = [list(map(tokenizer.locate, paragraph)) for paragraph in texts]
        ids = [[tokens for tokens, _ in paragraph] for paragraph in located]
        counts = self.sentences_that_fit(example, layout, ids, length)
        pieces, supporting = [], []
        for k, count in enumerate(counts):
            if not count:
                continue
            title, parent = texts[k][0], layout.add_global(marks.separator)
            added = [
                _Piece((title, n - 1), texts[k][n], located[k][n][1], *place)
                for n, place in enumerate(layout.add_part(ids[k][:count], marks.start, parent))
            ]
            if gold := [piece.summary for piece in added if piece.fact in example.facts]:
                supporting += [parent, added[0].summary, *gold]
            pieces += added
        gold_pieces = [piece for piece in pieces if piece.summary in supporting]
        layout.answer = _Answer(pieces, supporting, _answer_targets(example.answer, gold_pieces))
        return layout, sum(counts) < sum(map(len, texts))

    def targets(self, layouts: Sequence[Layout], count: int) -> Tensor:
        """(B, 3 + G): the type, the start and the end, and then whether each global supports."""
        targets = torch.zeros(len(layouts), 3 + count, dtype=torch.long)
        for row, layout in zip(targets, layouts, strict=True):
            row[:3] = torch.tensor(layout.answer.targets)
            row[3:][layout.answer.supporting] = 1
        return targets

    @staticmethod
    def loss(batch: LinkedBatch, summaries: Tensor, long: Tensor) -> Tensor:
        assert batch.arrangement.real is not None
        targets, count = to_device(batch.targets, long), summaries.shape[1]
        real = to_device(batch.arrangement.real, long)
        support = binary_cross_entropy_with_logits(
            summaries[..., _SUPPORT], targets[:, 3:].to(long.dtype), reduction="none"
        )
        kind = cross_entropy(summaries[:, 0, _TYPE], targets[:, 0], reduction="none")
        logits = long[..., _SPAN].where(real[:, count:, None], -torch.inf)
        span = cross_entropy(logits, targets[:, 1:3], reduction="none")
        return ((support * real[:, :count]).sum(1) + kind + span.sum(1)) / 4

    def answers(
        self, examples: Sequence[Hop], rows: Sequence[Row], outputs: Sequence[Any]
    ) -> list[Record]:
        """A span lies within one sentence or title that is predicted to support it."""
        records = []
        for example, row, (summaries, long) in zip(examples, rows, outputs, strict=True):
            chosen = [p for p in row.target.answer.pieces if summaries[p.summary, _SUPPORT] >= 0]
            spans = [(-np.inf, "")]
            for piece in chosen:
                logits = long[piece.start : piece.start + len(piece.offsets), _SPAN]
                score, start, end = best_span(logits, piece.offsets, self.max_answer)
                spans.append((score, piece.text[start:end].strip()))
            record = {
                "id": example.id,
                "question": example.question,
                "prediction": _TYPES[summaries[0, _TYPE].argmax()] or max(spans)[1],
                "supporting_facts": [list(p.fact) for p in chosen if p.fact[1] != _TITLE],
            }
            records.append(record | ({"answer": example.answer} if example.answer else {}))
        return records

    def predicted(self, answer: Record) -> Any:
        return answer["prediction"], answer["supporting_facts"]

    def metrics(self, examples: Sequence[Hop], predictions: Sequence[Any]) -> dict[str, float]:
        scores = [
            hotpot_scores(answer, facts, str(example.answer), example.facts)
            for example, (answer, facts) in zip(examples, predictions, strict=True)
        ]
        return {name: float(np.mean([each[name] for each in scores])) for name in scores[0]}

    def baseline(self, examples: Sequence[Hop]) -> tuple[str, list[Any]]:
        """Two random sentences, and a random word of theirs."""
        random, guesses = np.random.default_rng(0), []
        for example in examples:
            every = [
                ((p.title, k), s) for p in example.paragraphs for k, s in enumerate(p.sentences)
            ]
            chosen = [every[k] for k in random.permutation(len(every))[:2]]
            words = " ".join(text for _, text in chosen).split() or [""]
            guesses.append((words[random.integers(len(words))], [fact for fact, _ in chosen]))
        return "chance", guesses


def _answer_targets(answer: str | None, gold: Sequence[_Piece]) -> tuple[int, int, int]:
    """The first occurrence in a supporting sentence or title. Yes and no point at [CLS]."""
    if not answer:
        return 0, _NO_SPAN, _NO_SPAN
    if answer.lower() in _TYPES:
        return _TYPES.index(answer.lower()), 0, 0
    for piece in gold:
        start = piece.text.find(answer)
        if start >= 0 and (span := answer_tokens(piece.offsets, start, answer)):
            return 0, piece.start + span[0], piece.start + span[1]
    return 0, _NO_SPAN, _NO_SPAN


def hotpot_scores(
    answer: str, facts: Collection[Sequence[Any]], right: str, right_facts: Collection[Fact]
) -> dict[str, float]:
    """One example's official metrics. The joint F1 is not the product of the other two."""
    ours, theirs = answer_words(answer), answer_words(right)
    closed = any(words in (["yes"], ["no"], ["noanswer"]) for words in (ours, theirs))
    shared = 0 if closed and ours != theirs else (Counter(ours) & Counter(theirs)).total()
    given, wanted = set(map(tuple, facts)), set(right_facts)
    parts = {
        "": _overlap(ours, theirs, shared),
        "support_": _overlap(given, wanted, len(given & wanted)),
    }
    parts["joint_"] = parts[""] * parts["support_"]
    scores: dict[str, float] = {}
    for prefix, (exact, precision, recall) in parts.items():
        f1 = 2 * precision * recall / (precision + recall) if precision else 0.0
        named = {"exact_match": exact, "f1": f1, "precision": precision, "recall": recall}
        scores |= {prefix + name: float(value) for name, value in named.items()}
    return scores


def _overlap(given: Collection[Any], wanted: Collection[Any], shared: int) -> np.ndarray:
    """Exact match, precision and recall."""
    return np.array([given == wanted, shared / max(1, len(given)), shared / max(1, len(wanted))])
