"""WikiHop: which of the candidates do the documents give for the query?

Welbl et al., "Constructing Datasets for Multi-hop Reading Comprehension Across Documents", 2018.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ....search_spaces.structure import MENTION
from ....search_spaces.transfer import to_device
from ...data import Tokenizer
from ..base import Record
from ..classify.task import likeliest_label
from ..rows import Row
from .base import Layout, LinkedBatch, MultiHop
from .data import Hop


class WikiHop(MultiHop):
    """Global tokens: the candidates first, the query's pieces, documents and their sentences."""

    most_globals = 430
    outputs_per_token = 1

    @property
    def predicts(self) -> str:
        return "candidates"

    def lay_out(self, example: Hop, tokenizer: Tokenizer, length: int) -> tuple[Layout, bool]:
        def encode(text: str) -> np.ndarray:
            """The space gives a first word the tokens that it has elsewhere."""
            return tokenizer.encode(" " + " ".join(text.lower().split()))

        layout, marks = Layout(), self.marks
        candidates = list(map(encode, example.candidates))
        for ids in candidates:
            layout.add_part([ids], marks.mask, free=True)
        query = encode(example.question.replace("_", " "))
        layout.add_part(list(query[:, None]), marks.padding, free=True)
        documents = [list(map(encode, sentences)) for _, sentences in example.paragraphs]
        counts = self.sentences_that_fit(example, layout, documents, length)
        for sentences, count in zip(documents, counts, strict=True):
            if count:
                layout.add_part(sentences[:count], marks.start, layout.add_global(marks.separator))
        start = sum(map(len, candidates))
        for text in layout.texts[len(candidates) :]:
            for number, ids in enumerate(candidates):
                places = start + occurrences(ids, text)
                layout.links += [(number, k, k + len(ids), MENTION) for k in places.tolist()]
            start += len(text)
        right = example.candidates.index(example.answer) if example.answer else 0
        layout.answer = right, len(candidates)
        return layout, sum(counts) < sum(map(len, documents))

    def targets(self, layouts: Sequence[Layout], count: int) -> Tensor:
        """(B, 2): the answer's index, and the number of candidates."""
        return torch.tensor([layout.answer for layout in layouts])

    @staticmethod
    def loss(batch: LinkedBatch, summaries: Tensor, long: Tensor) -> Tensor:
        right, counts = to_device(batch.targets, summaries).T
        candidates = torch.arange(summaries.shape[1], device=right.device) < counts[:, None]
        logits = summaries[..., 0].where(candidates, -torch.inf)
        return cross_entropy(logits, right, reduction="none")

    def answers(
        self, examples: Sequence[Hop], rows: Sequence[Row], outputs: Sequence[Any]
    ) -> list[Record]:
        records = []
        for example, (summaries, _) in zip(examples, outputs, strict=True):
            record = {"id": example.id, "question": example.question}
            record |= likeliest_label(summaries[: len(example.candidates), 0], example.candidates)
            records.append(record | ({"answer": example.answer} if example.answer else {}))
        return records

    def metrics(self, examples: Sequence[Hop], predictions: Sequence[Any]) -> dict[str, float]:
        """A prediction of None is a guess among the candidates, and scores its expected value."""
        scores = [
            1 / len(example.candidates) if predicted is None else predicted == example.answer
            for example, predicted in zip(examples, predictions, strict=True)
        ]
        return {"accuracy": float(np.mean(scores))}

    def baseline(self, examples: Sequence[Hop]) -> tuple[str, list[Any]]:
        return "chance", [None] * len(examples)


def occurrences(ids: np.ndarray, text: np.ndarray) -> np.ndarray:
    """Where `ids` begin in `text`."""
    if not 0 < len(ids) <= len(text):
        return np.empty(0, int)
    starts = np.flatnonzero(text[: len(text) - len(ids) + 1] == ids[0])
    return starts[(text[starts[:, None] + np.arange(len(ids))] == ids).all(1)]
