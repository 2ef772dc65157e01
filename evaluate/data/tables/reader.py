"""The one way to open a table, for corpora, conversations and labelled tasks alike."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ....search_spaces.errors import InputError
from ...runtime.extras import require
from ..files import BLOCK, Input
from ..notes import NOT_USED, Notes
from .base import Record, Rows, Table
from .columns import SAMPLE_ROWS
from .json_rows import JsonTable
from .sheets import Delimited, Workbook

FORMATS = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx"


def is_table(file: Input) -> bool:
    return file.plain_name.suffix in FORMATS


def open_table(
    file: Input, encoding: str | None, column: str | None, notes: Notes, *, quick: bool = False
) -> Table:
    """`column` helps to find the header. With `quick`, only the first rows decide the quoting."""
    match file.plain_name.suffix:
        case ".jsonl" | ".ndjson" | ".json":
            return JsonTable(file, encoding, notes)
        case ".csv" | ".tsv":
            return Delimited(file, encoding, column, notes, quick)
        case ".parquet":
            return Parquet(file, notes)
        case ".xlsx":
            return Workbook(file, column, notes)
    raise InputError(f"{file.name} is no table: its name must end in {', '.join(FORMATS)}.")


class Parquet(Table):
    def __init__(self, file: Input, notes: Notes) -> None:
        self.file = file
        self.notes = notes
        with self._open() as table:
            start = next(table.iter_batches(SAMPLE_ROWS, use_threads=False), None)
            self.names = self.keys = table.schema_arrow.names
            self.sample = [] if start is None else start.to_pylist()

    def read(self, columns: Collection[str], remark: str = NOT_USED) -> Iterator[Record]:
        # The other columns are never decoded, so all of them count as holding data.
        self.notes.account_for(dict.fromkeys(self.names, True), columns, remark)
        return super().read(columns, remark)

    def rows(self, columns: Collection[str] | None = None) -> Rows:
        done = 0
        wanted = None if columns is None else list(columns)
        with self._open() as table:
            for batch in table.iter_batches(256, columns=wanted, use_threads=False):
                yield from enumerate(batch.to_pylist(), done + 1)
                done += len(batch)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        name = self.file.name
        arrow = require("pyarrow", "parquet", f"Reading {name}")
        parquet = require("pyarrow.parquet", "parquet", f"Reading {name}")
        with self.file.open() as stream:
            try:
                yield parquet.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
            except (arrow.ArrowException, UnicodeError) as error:
                raise InputError(
                    f"{name} is not a readable Parquet file ({error}). Export it again."
                ) from None
