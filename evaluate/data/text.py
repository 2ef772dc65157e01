"""The text of a list of files, as a stream of chunks of bounded size."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .decoding import find_encoding, open_text
from .fields import table_text
from .files import BLOCK, Input
from .notes import Notes
from .tables.reader import is_table, open_table
from .tokenization.special import BOUNDARY

PIECE = 1 << 16
LOOK_AHEAD = 1 << 10
# A word's end is where every tokenizer splits anyway; before a space is the surest.
_LAST_WORD_ENDS = (re.compile(r"(?s).*\S(?= )"), re.compile(r"(?s).*\S(?=\s)"))
_WORD_END = re.compile(r"(?<=\S)\s")


@dataclass(frozen=True)
class Reader:
    """How to read files. With `raw`, each character stands for one byte, as in Latin-1."""

    raw: bool
    encoding: str | None
    column: str | None
    end_of_document: bool = False  # whether `BOUNDARY` follows each row and each other file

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
                yield (chunk := BOUNDARY)
            unended = file if chunk and not chunk.endswith(("\n", BOUNDARY)) else None

    def _chunks(self, file: Input, notes: Notes) -> Iterator[str]:
        if is_table(file):
            table = open_table(file, self.encoding, self.column, notes)
            end = BOUNDARY if self.end_of_document else ""
            for chunk in table_text(table, self.column, notes, end):
                if self.raw:
                    rows = (row.encode().decode("latin-1") for row in chunk.split(BOUNDARY))
                    yield BOUNDARY.join(rows)
                else:
                    yield chunk
        elif self.raw:
            find_encoding(file, self.encoding)  # Only to refuse a binary file.
            with file.open() as stream:
                while block := stream.read(BLOCK):
                    yield block.decode("latin-1")
        else:
            with open_text(file, self.encoding, notes) as text:
                while chunk := text.read(BLOCK):
                    yield chunk


def whole_words(chunks: Iterable[str], size: int = PIECE) -> Iterator[str]:
    """Regroup text into pieces of at most `size` characters that end where a word does.

    The pieces depend on the text alone, not on how it arrived, and so do their tokens.
    """
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > size:
            ends = (pattern.match(text, start, start + size + 1) for pattern in _LAST_WORD_ENDS)
            stop = next((end.end() for end in ends if end), start + size)
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def window(chunks: Iterable[str], start: int, stop: int, *, keep_words: bool) -> Iterator[str]:
    """The characters from `start` to `stop`; with `keep_words`, both move on to a word's end."""

    def place(chunk: str, index: int) -> int:
        if index <= 0 or not keep_words:
            return max(index, 0)
        if end := _WORD_END.search(chunk, index, index + LOOK_AHEAD):
            return end.start()
        # A piece of `whole_words` ends with a word. Text without spaces is cut where it falls.
        return len(chunk) if index + LOOK_AHEAD > len(chunk) else index

    offset = 0
    for chunk in chunks:
        if part := chunk[place(chunk, start - offset) : place(chunk, stop - offset)]:
            yield part
        offset += len(chunk)
        if offset >= stop:
            return
