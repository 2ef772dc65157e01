"""Reads queries with their passages. Other files are read as any classifier's texts are."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....search_spaces.errors import InputError
from ...config import FinetuneConfig
from ...data.config import DataConfig
from ...data.files import Input
from ...data.notes import Notes, listing
from ...data.sources import Source, find_source, show_source
from ...data.tables.columns import ID_COLUMNS, SAMPLE_ROWS, named_columns, plain
from ...data.tables.reader import is_table, open_table
from ..classify.data import LABELS, Example, TextReader
from ..examples import Dataset
from ..span.data import unfold
from .beir import Beir
from .bm25 import BM25
from .queries import Columns, Judgement, Query, by_query, read_grades, tidy

_CANDIDATES = 10  # of each query, where BM25 must find them
_GRADES = [name for name in ("relevance", "relevant", *LABELS) if name not in ("category", "class")]


class QueryReader(TextReader):
    """For an embedder, whose queries search among all the passages of their files."""

    def __init__(self, data: DataConfig, settings: FinetuneConfig) -> None:
        self._layouts: dict[Input, Beir] = {}  # by file of judgements
        self._passages: dict[Input, list[str]] = {}  # all that each file has, or refers to
        self._corpora: dict[str, list[str]] = {}  # by split
        super().__init__(data, settings)

    def open(self, name: str) -> Source:
        whole = find_source(name, self.data.model_copy(update={"splits": "cut"}), labelled=True)
        beir = Beir.among(whole.all_files, self.data.encoding) if self.settings.by_query else None
        if beir is None:
            return super().open(name)
        for file in whole.all_files:
            if file not in (beir.corpus, beir.queries, *beir.qrels):
                self.notes.add("Left out, as no part of BEIR's layout", file.name)
        self._layouts |= dict.fromkeys(beir.qrels, beir)
        show_source(whole)
        return replace(whole, files=beir.splits())

    def split(self, name: str, labelled: bool = True) -> Dataset:
        if not (beir := self._layouts.get(self.source.all_files[0])):
            return super().split(name, labelled)
        if not labelled:
            passages = [
                Example(k, (text,)) for k, text in beir.texts(beir.corpus, self.notes) if text
            ]
            return self._dataset({name: passages}, {name: len(passages)})
        return super().split([*self.source.files][-1] if name == "test" else name)

    @classmethod
    def group(cls, example: Any) -> Hashable:
        """The questions on one paragraph stay together."""
        if isinstance(example, Query):
            return min(example.relevant, default=example.texts[0])
        return super().group(example)

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[Any]:
        """Judgements if it has queries and passages, and otherwise examples."""
        if beir := self._layouts.get(file):
            judgements, others = beir.read(file, self.settings.max_passages, notes)
            self._passages[file] = [*(each.passage for each in judgements), *others]
            return judgements
        may_have_queries = is_table(file) and self.settings.by_query
        rows = self._read_queries(file, labelled, notes) if may_have_queries else []
        if rows and labelled:
            self._passages[file] = [each.passage for each in rows]
        return rows or super().read_file(file, labelled, notes)

    def _read_queries(self, file: Input, labelled: bool, notes: Notes) -> list[Any]:
        """Without `labelled`, each pair is an example. Empty if the table is of another kind."""
        start = open_table(file, self.data.encoding, self.data.column, Notes(), quick=True)
        if "data" not in start.keys and not self._columns_among(list(map(plain, start.keys))):
            return []
        records = self.records(file, self.data.column, notes)
        if records and isinstance(records[0].cells.get("data"), list):
            records = [row for record in records for row in unfold(record)]
        names = list(dict.fromkeys(name for row in records[:SAMPLE_ROWS] for name in row.cells))
        if not (columns := self._columns_among(names)):
            return []
        usual = next(filter(names.__contains__, _GRADES), "")
        label = plain(self.settings.label_column or usual) if labelled else ""
        if (label and label not in names) or (grades := read_grades(records, label)) is None:
            return []
        rows = [
            [] if grade is None and any(grades) else columns.judgements(record, grade)
            for record, grade in zip(records, grades, strict=True)
        ]
        if labelled and not self._can_rank([each for row in rows for each in row]):
            return []
        for record in records:
            used = columns.query, columns.passage, *columns.negatives, label, *ID_COLUMNS
            notes.account_for(record.cells, used)
        passages = listing(map(repr, [columns.passage, *columns.negatives]))
        source = f"Queries taken from {columns.query!r}, passages from {passages}"
        notes.add(source + (f", and their relevance from {label!r}" if label else ""), file.name)
        if lacking := rows.count([]):
            notes.add(
                "Rows without a query, passage or label left out", f"{file.name} ({lacking:,})"
            )
        if labelled:
            return [each for row in rows for each in row]
        id_column = next(filter(names.__contains__, ID_COLUMNS), "id")
        return [
            Example(tidy(record.text(id_column)) or str(number), (each.query, each.passage))
            for number, (record, row) in enumerate(zip(records, rows, strict=True), 1)
            for each in row
        ]

    def _columns_among(self, names: Sequence[str]) -> Columns | None:
        asked = [*named_columns(self.data.column, names), self.settings.pair_column]
        return Columns.among(names, [plain(name) for name in asked if name])

    def _can_rank(self, judgements: Sequence[Judgement]) -> bool:
        return True

    def _are_candidates(self, queries: Sequence[Query]) -> bool:
        """Whether passages without a grade are only candidates, and not the relevant ones."""
        return False

    def _read(self, files: Sequence[Input], labelled: bool, notes: Notes) -> list[Any]:
        rows = super()._read(files, labelled, notes)
        if not (judgements := [row for row in rows if isinstance(row, Judgement)]):
            return rows
        if len(judgements) < len(rows):
            others = listing(file.name for file in files if file not in self._passages)
            raise InputError(
                f"Some files have queries and passages, but not {others}. Give one kind."
            )
        if self._are_candidates(queries := by_query(judgements)):
            return queries
        return by_query(row._replace(grade=1) if row.grade is None else row for row in judgements)

    def without_unlabelled(
        self, splits: dict[str, list[Any]], names: dict[str, str]
    ) -> dict[str, list[Any]]:
        texts = {split: part for split, part in splits.items() if not are_queries(part)}
        return splits | super().without_unlabelled(texts, names)

    def _examples(
        self, files: dict[str, list[Input]], labelled: bool = True, each: bool = True
    ) -> dict[str, list[Any]]:
        splits = super()._examples(files, labelled, each)
        for split, part in files.items():
            self._corpora[split] = [text for file in part for text in self._passages.get(file, ())]
        return splits

    def _corpus(self, split: str, queries: Sequence[Query]) -> list[str]:
        """The passages of `queries`, and as many others of their files as the limit allows."""
        # Held-out queries, and "all", have no files of their own.
        parts = [self._corpora[split]] if split in self._corpora else self._corpora.values()
        passages = list(dict.fromkeys(text for part in parts for text in part))
        corpus = fill_corpus(queries, passages, self.settings.max_passages)
        if len(corpus) < len(passages) and split != "train":
            self.notes.tell(
                f"Queries search among {len(corpus):,} of the passages (finetune.max_passages)."
            )
        return corpus

    def _dataset(self, splits: dict[str, list[Any]], read: dict[str, int]) -> Dataset:
        corpora = {k: self._corpus(k, part) for k, part in splits.items() if are_queries(part)}
        return replace(super()._dataset(splits, read), passages=corpora)


class CandidateReader(QueryReader):
    """For a reranker, which orders each query's own passages."""

    @classmethod
    def within(cls, examples: Sequence[Any], most: int | None) -> int:
        """The limits count pairs, since each is a pass of the model."""
        if most is None or not are_queries(examples):
            return super().within(examples, most)
        sizes = [len(q.passages) if _has_rivals(q) else _CANDIDATES for q in examples]
        return max(1, int(np.cumsum(sizes).searchsorted(most, "right")))

    def split(self, name: str, labelled: bool = True) -> Dataset:
        if self._layouts and not labelled:
            raise InputError("A reranker predicts for pairs. Give a table of queries and passages.")
        return super().split(name, labelled)

    def _can_rank(self, judgements: Sequence[Judgement]) -> bool:
        """Labelled pairs, each with a query of its own, are scored as pairs."""
        return all(each.grade != 0 for each in judgements) or _have_several(by_query(judgements))

    def _are_candidates(self, queries: Sequence[Query]) -> bool:
        return _have_several(queries)

    def _dataset(self, splits: dict[str, list[Any]], read: dict[str, int]) -> Dataset:
        for split, part in splits.items():
            if are_queries(part) and not any(map(_has_rivals, part)):
                self.notes.tell(
                    f"The data has only relevant passages, so BM25 gives each query the likeliest "
                    f"others, to make {_CANDIDATES}."
                )
                splits = splits | {split: _with_rivals(part, self._corpus(split, part))}
        return TextReader._dataset(self, splits, read)


def are_queries(examples: Sequence[Any]) -> bool:
    return bool(examples) and isinstance(examples[0], Query)


def fill_corpus(queries: Sequence[Query], passages: Sequence[str], size: int) -> list[str]:
    """The queries' own passages, and a fixed random sample of the others, up to `size` in all."""
    own = dict.fromkeys(text for query in queries for text in query.passages)
    others = [text for text in passages if text not in own]
    chosen = np.random.default_rng(0).permutation(len(others))[: max(0, size - len(own))]
    return [*own, *(others[k] for k in sorted(chosen))]


def _have_several(queries: Sequence[Query]) -> bool:
    return 2 * sum(len(query.passages) > 1 for query in queries) > len(queries)


def _has_rivals(query: Query) -> bool:
    return len(query.relevant) < len(query.passages)


def _with_rivals(queries: Sequence[Query], corpus: Sequence[str]) -> list[Query]:
    index, filled = BM25(corpus), []
    for query in queries:
        wanted = max(_CANDIDATES, 2 * len(query.passages))
        likeliest = np.argsort(-index.scores(query.texts[0]), kind="stable")[:wanted]
        others = [corpus[k] for k in likeliest if corpus[k] not in query.passages]
        others = others[: wanted - len(query.passages)]
        grades = (*(query.grades or ()), *[0] * len(others))
        filled.append(Query(query.id, (*query.texts, *others), grades))
    return filled
