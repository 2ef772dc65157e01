"""BEIR's layout: corpus.jsonl, queries.jsonl, and in qrels/ a table of judgements for each split.

Thakur et al., "BEIR: A Heterogenous Benchmark for Zero-shot Evaluation of Information Retrieval
Models", 2021, arXiv:2104.08663.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heappush, heappushpop
from zlib import crc32

from ....search_spaces.errors import InputError
from ...data.files import Input
from ...data.notes import Notes
from ...data.splits import split_of
from ...data.tables.base import Record
from ...data.tables.columns import listed
from ...data.tables.reader import open_table
from ..classify.data import as_number
from .queries import Judgement, tidy

_QRELS_COLUMNS = "query-id", "corpus-id", "score"


@dataclass(frozen=True)
class Beir:
    corpus: Input
    queries: Input
    qrels: list[Input]
    encoding: str | None

    @classmethod
    def among(cls, files: Sequence[Input], encoding: str | None) -> "Beir | None":
        qrels = [file for file in files if "qrels" in file.plain_name.as_posix()]
        corpora, queries = (
            [file for file in files if file.plain_name.stem == name]
            for name in ("corpus", "queries")
        )
        if not (qrels and corpora and queries):
            return None
        for first, second, *_ in filter(lambda found: len(found) > 1, (corpora, queries)):
            raise InputError(f"There are both {first.name} and {second.name}. Give one data set.")
        return cls(corpora[0], queries[0], qrels, encoding)

    def splits(self) -> dict[str, list[Input]]:
        """Few of BEIR's sets have all three splits. Those that one has move to the front."""
        named = (
            [file for file in self.qrels if (split_of(file) or "train") == split]
            for split in ("train", "valid", "test")
        )
        return dict(zip(("train", "valid", "test"), filter(None, named), strict=False))

    def read(self, qrels: Input, most: int, notes: Notes) -> tuple[list[Judgement], list[str]]:
        """The judgements, and a fixed random sample of at most `most` other passages."""
        rows = list(self._rows(qrels, _QRELS_COLUMNS, notes))
        queries = dict(self.texts(self.queries, notes))
        wanted = {row.text("corpus-id").strip() for row in rows}
        passages, sample = {}, list[tuple[int, str]]()
        for name, text in self.texts(self.corpus, notes):  # It may hold millions.
            if name in wanted:
                passages[name] = text
            elif text:
                (heappush if len(sample) < most else heappushpop)(
                    sample, (crc32(text.encode()), text)
                )
        judgements = []
        for row in rows:
            query, passage, score = (row.text(column).strip() for column in _QRELS_COLUMNS)
            if (grade := as_number(score)) is None:
                raise InputError(f"{row.place} has the score {score[:40]!r}, which is no number.")
            if queries.get(query) and passages.get(passage):
                judgements.append(Judgement(queries[query], passages[passage], int(grade > 0)))
        if lacking := len(rows) - len(judgements):
            notes.add("Rows left out, whose ids have no text", f"{qrels.name} ({lacking:,})")
        notes.add(f"Read as judgements of {self.queries.name} and {self.corpus.name}", qrels.name)
        return judgements, [text for _, text in sorted(sample)]

    def texts(self, file: Input, notes: Notes) -> Iterator[tuple[str, str]]:
        """Each id, and its text behind its title, if it has one."""
        for row in self._rows(file, ("_id", "text"), notes, optional="title"):
            yield row.text("_id").strip(), tidy(f"{row.text('title')} {row.text('text')}")

    def _rows(
        self, file: Input, columns: Sequence[str], notes: Notes, optional: str | None = None
    ) -> Iterator[Record]:
        for row in open_table(file, self.encoding, columns[0], notes).records():
            for column in columns:
                if column not in row.cells:
                    raise InputError(f"{row.place} has no '{column}'. {listed(list(row.cells))}")
            notes.account_for(row.cells, (*columns, optional))
            yield row
