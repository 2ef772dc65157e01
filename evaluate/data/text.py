"""The text of a list of files or tables, as a stream of chunks of bounded size."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ...search_spaces.errors import InputError
from .conversations import Message, Schema, conversations_in, find_schema, render
from .decoding import find_encoding, open_text
from .files import BLOCK, Input
from .notes import Notes
from .tables.base import HALF_CHARACTER, LINE_END, Table
from .tables.columns import SAMPLE_ROWS, choose_column, named_text_columns, plain
from .tables.reader import is_table, open_table
from .tokenization.chat import MARKS, marked
from .tokenization.special import ANY_MARK, BOUNDARY

PIECE = 1 << 16  # the most characters that `whole_words` gives a tokenizer at once
LOOK_AHEAD = 1 << 10  # how far a cut may move to reach a word's end
_MOST_SAMPLED = 200  # files
# A word's end is where every tokenizer splits anyway; before a space is the surest.
_LAST_WORD_ENDS = (re.compile(r"(?s).*\S(?= )"), re.compile(r"(?s).*\S(?=\s)"))
_WORD_END = re.compile(r"(?<=\S)\s")


def choose_fields(table: Table, column: str | None, notes: Notes) -> Schema | str:
    """A conversation's schema, or the key of the text column. A column named as text wins."""
    cells = table.columns()
    name = table.file.name
    named = named_text_columns(table.names, cells) if column is None else []
    if len(named) == 1:
        schema = find_schema(table, table.keys[named[0]])
    else:
        schema = find_schema(table, column)
    if schema:
        columns = ", ".join(f"'{key.strip()}'" for key in schema.columns)
        notes.add(f"Conversations taken from {columns}{table.dialect_note}", name)
        return schema
    index = choose_column(name, table.names, cells, column)
    notes.add(f"Text taken from column '{table.names[index].strip()}'{table.dialect_note}", name)
    return table.keys[index]


def holds_chats(files: Sequence[Input], encoding: str | None, column: str | None) -> bool:
    """Whether a table begins with conversations that have answers. Errors wait for the reading."""
    for file in islice(filter(is_table, files), _MOST_SAMPLED):
        with suppress(InputError):
            table = open_table(file, encoding, column, Notes(), quick=True)
            if table.names and isinstance(fields := choose_fields(table, column, Notes()), Schema):
                chats = islice(conversations_in(table, fields, Notes()), SAMPLE_ROWS)
                if any(m.role == "assistant" for chat in chats for m in chat.messages):
                    return True
    return False


def table_text(
    table: Table, column: str | None, notes: Notes, end: str = "", as_chats: bool = False
) -> Iterator[str]:
    """Chunks of running text, in which a line end and then `end` follow each row.

    With `as_chats`, conversations are in the chat format, and have no line end.
    """
    if not table.names:
        return
    fields = choose_fields(table, column, notes)
    name = table.file.name
    if isinstance(fields, Schema):
        chats = conversations_in(table, fields, notes)
        texts = (_as_text(chat.messages, as_chats) for chat in chats)
    else:
        texts = (_clean(cell, name, notes) for cell in _cells(table, fields))
    batch: list[str] = []
    size = empty = 0
    for text in texts:
        if not text or text.isspace():
            empty += 1
            continue
        batch.append(text + ("" if text.endswith(("\n", MARKS["end"])) else "\n") + end)
        size += len(text)
        if size >= BLOCK:
            yield "".join(batch)
            batch, size = [], 0
    if batch:
        yield "".join(batch)
    if empty:
        notes.add("Rows without text left out", f"{name} ({empty:,})")


def _as_text(messages: Sequence[Message], as_chat: bool) -> str:
    if as_chat and messages:
        return marked((message.role, message.text) for message in messages)
    return render(messages).text + "\n"  # A blank line sets one conversation off from the next.


def _cells(table: Table, name: str) -> Iterator[str]:
    for record in table.read([name]):
        table.require_key(record, name)
        cell = record.cells.get(plain(name))
        if cell is not None and not isinstance(cell, str):
            raise InputError(
                f"{record.place} holds {repr(cell)[:40]}, which is not text. Mend the row, or "
                "name another column with data.column."
            )
        yield cell or ""


def _clean(text: str, file: str, notes: Notes) -> str:
    """Fix the CRs and lone surrogates that a cell of JSON or Parquet can hold."""
    if "\r" in text:
        notes.add("CRLF or CR line ends read as LF", file)
        text = LINE_END.sub("\n", text)
    if not text.isascii() and HALF_CHARACTER.search(text):
        notes.add("Halves of surrogate pairs read as U+FFFD", file)
        text = HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
    return text


@dataclass(frozen=True)
class TextReader:
    """How to read files. With `raw`, each character stands for one byte, as in Latin-1."""

    raw: bool
    encoding: str | None
    column: str | None
    end_of_document: bool = False  # whether `BOUNDARY` follows each row and each other file
    chat: bool = False  # whether conversations are in the chat format

    def read(self, files: Sequence[Input], notes: Notes) -> Iterator[str]:
        unended = None
        for file in files:
            if unended and not self.raw:  # Else two files' words would run together.
                notes.add("Line end added before the next file", unended.name)
                yield "\n"
            chunk = ""
            for chunk in self._chunks(file, notes):
                yield chunk
            if not chunk:
                notes.add("Empty", file.name)
            elif self.end_of_document and not is_table(file):
                chunk = BOUNDARY
                yield chunk
            unended = file if chunk and not chunk.endswith(("\n", BOUNDARY, MARKS["end"])) else None

    def _chunks(self, file: Input, notes: Notes) -> Iterator[str]:
        if is_table(file):
            table = open_table(file, self.encoding, self.column, notes)
            end = BOUNDARY if self.end_of_document else ""
            for chunk in table_text(table, self.column, notes, end, self.chat):
                if self.raw:
                    parts = ANY_MARK.split(chunk)
                    parts[::2] = (part.encode().decode("latin-1") for part in parts[::2])
                    yield "".join(parts)
                else:
                    yield chunk
        elif self.raw:
            find_encoding(file, self.encoding)  # Only to refuse a binary file.
            for block in file.blocks():
                yield block.decode("latin-1")
        else:
            with open_text(file, self.encoding, notes) as text:
                while chunk := text.read(BLOCK):
                    yield chunk


def whole_words(chunks: Iterable[str], size: int = PIECE) -> Iterator[str]:
    """Regroup text into chunks of at most `size` characters that end where a word does.

    The new chunks depend on the text alone, not on how it arrived, and so do their tokens.
    """
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > size:
            ends = (pattern.match(text, start, start + size + 1) for pattern in _LAST_WORD_ENDS)
            stop = next((end.end() for end in ends if end), start + size)
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def slice_text(chunks: Iterable[str], start: int, stop: int, *, keep_words: bool) -> Iterator[str]:
    """The characters from `start` to `stop`; with `keep_words`, both move on to a word's end."""

    def place(chunk: str, index: int) -> int:
        if index <= 0 or not keep_words:
            return max(index, 0)
        if end := _WORD_END.search(chunk, index, index + LOOK_AHEAD):
            return end.start()
        # A chunk from `whole_words` ends with a word. Text without spaces is cut where it falls.
        return len(chunk) if index + LOOK_AHEAD > len(chunk) else index

    offset = 0
    for chunk in chunks:
        if part := chunk[place(chunk, start - offset) : place(chunk, stop - offset)]:
            yield part
        offset += len(chunk)
        if offset >= stop:
            return
