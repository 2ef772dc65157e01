"""Embeddings, with the model's own prompts, pooling and normalisation."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...supernet.pretrained.sentence_models import Pooling, SentenceModel
from .base import Record
from .classify.data import Example, as_number
from .classify.task import correlations
from .pretrained.base import AS_TENSORS, Comparison, EncoderTask
from .rows import Row, by_example

NEIGHBOURS = 10
_QUERIES_AT_ONCE = 1024


class Text(NamedTuple):
    example: int
    content: str
    is_query: bool


class Embeddings(EncoderTask):
    """A pair is a query and a document. Its rows' outputs are the library's vectors."""

    sentence_model: SentenceModel

    is_continuous = True
    as_queries: bool | None = None  # what single texts are; by default, they take turns

    @cached_property
    def pooling(self) -> Pooling:
        return self.sentence_model.pooling()

    def texts(self, examples: Sequence[Any]) -> Iterator[Text]:
        for number, (_, (first, *second), _) in enumerate(examples):
            alone = number % 2 == 0 if self.as_queries is None else self.as_queries
            yield Text(number, first, bool(second) or alone)
            yield from (Text(number, text, False) for text in second)

    def encode(self, examples: Sequence[Any]) -> list[Row]:
        prompts = {is_query: self.sentence_model.prompt(is_query) for is_query in (True, False)}
        skipped = {
            is_query: 0
            if self.sentence_model.includes_prompt or not prompt
            else self._prompt_length(prompt)
            for is_query, prompt in prompts.items()
        }
        texts = list(self.texts(examples))
        encodings = self.tokenized([prompts[text.is_query] + text.content for text in texts])
        return [
            self.row_of(encoding, text.example, np.arange(len(encoding)) >= skipped[text.is_query])
            for encoding, text in zip(encodings, texts, strict=True)
        ]

    def outputs(self, raw: Tensor, scored: Tensor) -> Tensor:
        return self.pooling(raw, scored)

    def targets(self, outputs: Tensor, scored: Tensor | None = None) -> Tensor:
        """Vectors whose dot products are the model's similarities."""
        by_dot = self.sentence_model.library.similarity_fn_name == "dot"
        return outputs if by_dot else normalize(outputs, dim=-1)

    def compared(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return self.targets(torch.from_numpy(np.stack(outputs))).numpy()

    def answers(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        groups = by_example(rows, list(self.compared(outputs)))
        return [np.stack([vector for _, vector in group]) for group in groups]

    def predictions(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Record]:
        """A text's vector, or a pair's two."""
        each = ([vector.tolist() for _, vector in group] for group in by_example(rows, outputs))
        return [{"prediction": vectors if len(vectors) > 1 else vectors[0]} for vectors in each]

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
        wanted = _neighbours(old, old)

        def staying(neighbours: np.ndarray) -> np.ndarray:
            shared = (neighbours[:, :, None] == wanted[:, None]).any(2)
            return shared.mean(1) if shared.size else np.ones(len(old))

        lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
        of_texts = {
            "neighbours": staying(_neighbours(new, new)),
            "stored_neighbours": staying(_neighbours(new, old)),
            "cosine": (old * new).sum(1) / lengths.clip(min=1e-12),
        }
        counts = np.array([len(vectors) for vectors in before])
        starts = counts.cumsum() - counts
        return {k: np.add.reduceat(v[copies.ravel()], starts) / counts for k, v in of_texts.items()}

    def beside_library(self, model: Any, examples: Any, rows: Any, ours: Any) -> Comparison:
        with self.sentence_model.running(model, self.longest) as library:
            for (number, text, is_query), vector in zip(self.texts(examples), ours, strict=True):
                encode = library.encode_query if is_query else library.encode_document
                encode = library.encode if self.sentence_model.default_prompt else encode
                wanted = encode(self.shortened(text), **AS_TENSORS)
                yield examples[number], vector, wanted.float()

    def _prompt_length(self, prompt: str) -> int:
        """In tokens, with the special ones before it."""
        [encoding] = self.tokenized([prompt])
        return len(encoding) - encoding.special_tokens_mask[-1]


def nearest(queries: np.ndarray, stored: np.ndarray, count: int) -> np.ndarray:
    """(queries, count): the stored vectors with the largest dot products, from the largest."""
    vectors, count = torch.from_numpy(stored).T, min(count, len(stored))
    parts = torch.from_numpy(queries).split(_QUERIES_AT_ONCE)
    return torch.cat([(part @ vectors).topk(count).indices for part in parts]).numpy()


def _neighbours(queries: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """(texts, neighbours): for each text's query, the other texts that are most like it."""
    found = nearest(queries, stored, NEIGHBOURS + 1)
    itself_last = np.argsort(found == np.arange(len(found))[:, None], kind="stable")
    return np.take_along_axis(found, itself_last, 1)[:, :-1]
