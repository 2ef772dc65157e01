"""Embeddings, with the model's own prompts, pooling and normalisation."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from ...supernet.pretrained.sentence_models import Pooling, SentenceModel
from .classify.data import Example, as_number
from .classify.task import correlations
from .pretrained.base import AS_TENSORS, Comparison, EncoderTask
from .rows import Row, by_example

NEIGHBOURS = 10
_QUERIES_AT_ONCE = 1024


class Embeddings(EncoderTask):
    """A pair is a query and a document. Single texts take turns at being either."""

    sentence_model: SentenceModel

    is_continuous = True

    @cached_property
    def pooling(self) -> Pooling:
        return self.sentence_model.pooling()

    def texts(self, examples: Sequence[Example]) -> Iterator[tuple[str, bool]]:
        """Each text, and whether it is a query."""
        for number, example in enumerate(examples):
            for place, text in enumerate(example.texts):
                yield text, (place if len(example.texts) > 1 else number % 2) == 0

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        prompts = {is_query: self.sentence_model.prompt(is_query) for is_query in (True, False)}
        skipped = {
            is_query: 0
            if self.sentence_model.includes_prompt or not prompt
            else self._prompt_length(prompt)
            for is_query, prompt in prompts.items()
        }
        texts = list(self.texts(examples))
        numbers = [number for number, example in enumerate(examples) for _ in example.texts]
        encodings = self.tokenized([prompts[is_query] + text for text, is_query in texts])
        return [
            self.row_of(encoding, number, np.arange(len(encoding)) >= skipped[is_query])
            for encoding, number, (_, is_query) in zip(encodings, numbers, texts, strict=True)
        ]

    def outputs(self, raw: Tensor, scored: Tensor) -> Tensor:
        return self.as_compared(self.pooling(raw, scored))

    def as_compared(self, vectors: Tensor) -> Tensor:
        """Vectors whose dot products are the model's similarities."""
        by_dot = self.sentence_model.library.similarity_fn_name == "dot"
        return vectors if by_dot else normalize(vectors, dim=-1)

    def answers(
        self, examples: Sequence[Example], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Any]:
        return [np.stack([vector for _, vector in group]) for group in by_example(rows, outputs)]

    def truths(self, examples: Sequence[Example]) -> list[Any]:
        """Only the score of a pair says anything of an embedder."""
        return [as_number(e.label) if e.label and len(e.texts) > 1 else None for e in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        return correlations(truths, [first @ second for first, second in answers])

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        """`stored_neighbours` has new queries search among the original's vectors."""
        old, new = np.concatenate(before), np.concatenate(after)
        # Copies of a text would be each other's neighbours under any model.
        _, firsts, copies = np.unique(old.round(4), True, True, axis=0)
        old, new = old[firsts], new[firsts]
        wanted = _nearest(old, old)

        def staying(neighbours: np.ndarray) -> np.ndarray:
            shared = (neighbours[:, :, None] == wanted[:, None]).any(2)
            return shared.mean(1) if shared.size else np.ones(len(old))

        lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
        of_texts = {
            "neighbours": staying(_nearest(new, new)),
            "stored_neighbours": staying(_nearest(new, old)),
            "cosine": (old * new).sum(1) / lengths.clip(min=1e-12),
        }
        counts = np.array([len(vectors) for vectors in before])
        starts = counts.cumsum() - counts
        return {k: np.add.reduceat(v[copies.ravel()], starts) / counts for k, v in of_texts.items()}

    def beside_library(self, model: Any, examples: Any, rows: Any, ours: Any) -> Comparison:
        with self.sentence_model.running(model, self.longest) as library:
            for row, (text, is_query), vector in zip(rows, self.texts(examples), ours, strict=True):
                encode = library.encode_query if is_query else library.encode_document
                encode = library.encode if self.sentence_model.default_prompt else encode
                wanted = encode(self.shortened(text), **AS_TENSORS)
                yield examples[row.example], vector, self.as_compared(wanted.float())

    def _prompt_length(self, prompt: str) -> int:
        """In tokens, with the special ones before it."""
        [encoding] = self.tokenized([prompt])
        return len(encoding) - encoding.special_tokens_mask[-1]


def _nearest(queries: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """(texts, neighbours): for each text's query, the other texts that are most like it."""
    count, parts = min(NEIGHBOURS, len(stored) - 1), []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        distances = -queries[start : start + _QUERIES_AT_ONCE] @ stored.T
        np.fill_diagonal(distances[:, start:], np.inf)
        parts.append(distances.argpartition(count)[:, :count])
    return np.concatenate(parts)
