"""Scores an embedder or a reranker by the first ten passages that it gives each query.

The metrics are those of sentence-transformers' `InformationRetrievalEvaluator` and
`CrossEncoderRerankingEvaluator`, for which a passage is either relevant or not.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from ..classify.pretrained import Numbers
from ..classify.task import correlations
from ..embed import Embeddings, Text, nearest
from ..pretrained.base import EncoderTask
from ..rows import Row, by_example
from .data import are_queries
from .queries import Query

DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)


class Ranking(NamedTuple):
    query: Query
    first: list[str]  # `DEPTH` passages at most, from the best
    scores: np.ndarray  # of the query's own passages
    # Of an embedder: the query's (d,), and the corpus's (passages, d), which all rankings share.
    vector: Any = None
    corpus: Any = None

    def metrics(self) -> dict[str, float]:
        relevant = self.query.relevant
        ranks = [rank for rank, passage in enumerate(self.first) if passage in relevant]
        if not ranks:
            return {"ndcg": 0, "recall": 0, "mrr": 0}
        return {
            "ndcg": _DISCOUNTS[ranks].sum() / _DISCOUNTS[: len(relevant)].sum(),
            "recall": len(ranks) / len(relevant),
            "mrr": 1 / (ranks[0] + 1),
        }


class _Ranks(EncoderTask):
    checks_chance = False  # Relevance is often only implied, so it cannot be left out.

    def metrics(self, truths: Sequence[Query], answers: Sequence[Ranking]) -> dict[str, float]:
        each = [ranking.metrics() for ranking in answers]
        means = {name: float(np.mean([own[name] for own in each])) for name in each[0]}
        grades = [grade for query in truths for grade in query.grades or ()]
        scores = np.concatenate([ranking.scores for ranking in answers]).tolist()
        return means | (correlations(grades, scores) if len(set(grades)) > 1 else {})

    def first_metric(
        self, truths: Sequence[Query], answers: Sequence[Ranking]
    ) -> Callable[[np.ndarray], float]:
        each = np.array([ranking.metrics()["ndcg"] for ranking in answers])
        return lambda sample: each[sample].mean()


@dataclass(eq=False)
class Retrieval(_Ranks, Embeddings):
    """Each query searches among all `passages`, which are embedded once."""

    passages: Sequence[str] = ()

    def texts(self, examples: Sequence[Any]) -> Iterator[Text]:
        yield from (Text(k, query.texts[0], True) for k, query in enumerate(examples))
        yield from (Text(k, text, False) for k, text in enumerate(self.passages, len(examples)))

    def truths(self, examples: Sequence[Any]) -> list[Any]:
        return [query if query.relevant else None for query in examples]

    def answers(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        queries, corpus = np.split(self.compared(outputs), [len(examples)])
        places = {text: number for number, text in enumerate(self.passages)}
        return [
            Ranking(
                query, first, corpus[[places[p] for p in query.passages]] @ vector, vector, corpus
            )
            for query, vector, first in zip(
                examples, queries, self._search(queries, corpus), strict=True
            )
        ]

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        """The `stored_` ones have new queries search among the original's vectors."""
        old, new = (np.stack([ranking.vector for ranking in each]) for each in (before, after))
        found = self._search(new, before[0].corpus)
        stored = [
            ranking._replace(first=first) for ranking, first in zip(after, found, strict=True)
        ]

        def staying(rankings: Sequence[Ranking]) -> np.ndarray:
            pairs = zip(before, rankings, strict=True)
            return np.array([len({*a.first} & {*b.first}) / len(a.first) for a, b in pairs])

        lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
        agreement = {
            "neighbours": staying(after),
            "stored_neighbours": staying(stored),
            "cosine": (old * new).sum(1) / lengths.clip(min=1e-12),
        }
        judged = [ranking.metrics()["ndcg"] for ranking in stored if ranking.query.relevant]
        return agreement | ({"stored_ndcg": np.array(judged)} if judged else {})

    def _search(self, queries: np.ndarray, corpus: np.ndarray) -> list[list[str]]:
        return [[self.passages[k] for k in row] for row in nearest(queries, corpus, DEPTH)]


class Reranking(_Ranks, Numbers):
    """A row is a query with one of its passages."""

    def encode(self, examples: Sequence[Any]) -> list[Row]:
        rows = super().encode([pair for query in examples for pair in query.pairs()])
        numbers = (number for number, query in enumerate(examples) for _ in query.passages)
        return [row._replace(example=number) for row, number in zip(rows, numbers, strict=True)]

    def truths(self, examples: Sequence[Any]) -> list[Any]:
        return [query if query.grades else None for query in examples]

    def answers(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        rankings = []
        for query, own in zip(examples, by_example(rows, outputs), strict=True):
            scores = self.activated(np.concatenate([logits for _, logits in own]))
            # A tie goes against the relevant passage, which a file often names first.
            order = np.lexsort([query.grades or np.zeros(len(scores)), -scores])[:DEPTH]
            rankings.append(Ranking(query, [query.passages[k] for k in order], scores))
        return rankings

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        """Spearman's correlation within each query, and whether its best passage stays."""
        pairs = list(zip(before, after, strict=True))
        gaps = [rankdata(a.scores) - rankdata(b.scores) for a, b in pairs]
        return {
            "agreement": np.array([1 - 6 * np.mean(g**2) / max(1, len(g) ** 2 - 1) for g in gaps]),
            "same_best": np.array([a.first[0] == b.first[0] for a, b in pairs], float),
        }


def for_examples(
    task: EncoderTask, examples: Sequence[Any], passages: Sequence[str]
) -> EncoderTask:
    """`task`, or the one that ranks with its model if `examples` are queries."""
    if not are_queries(examples):
        return task
    parts = {field.name: getattr(task, field.name) for field in fields(EncoderTask)}
    return (
        Retrieval(**parts, passages=passages)
        if isinstance(task, Embeddings)
        else Reranking(**parts)
    )
