"""JSON Lines and JSON arrays of objects, both read a row at a time."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from ....search_spaces.errors import InputError
from ..decoding import open_text, read_lines
from ..files import BLOCK, Input
from ..notes import Notes
from .base import Cells, Rows, Table
from .columns import SAMPLE_ROWS, plain
from .literals import DEEPEST, is_too_deep

LONGEST_ITEM = 1 << 29  # All of SQuAD is one object.
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class JsonTable(Table):
    rows_have_keys = True

    def __init__(self, file: Input, encoding: str | None, notes: Notes) -> None:
        self.file = file
        self.encoding = encoding
        self.notes = notes
        with open_text(file, encoding, Notes()) as text:
            start = text.read(BLOCK).lstrip()
        self.by_line = _is_json_lines(file, start)
        self.unit = "Line" if self.by_line else "Item"
        self.sample = [cells for _, cells in islice(self._rows(Notes()), SAMPLE_ROWS)]
        self.is_one_object = (
            file.plain_name.suffix == ".json" and start.startswith("{") and len(self.sample) == 1
        )
        # A later row's "Text" is the first one's "text", not a second column.
        first = self.sample[0] if self.sample else {}
        known = set(map(plain, first))
        later = (key for cells in self.sample for key in cells if plain(key) not in known)
        self.names = self.keys = list(dict.fromkeys(chain(first, later)))

    def rows(self, columns: Collection[str] | None = None) -> Rows:
        return self._rows(self.notes)

    def _rows(self, notes: Notes) -> Rows:
        return self._lines(notes) if self.by_line else self._items(notes)

    def _lines(self, notes: Notes) -> Rows:
        for number, line in enumerate(read_lines(self.file, self.encoding, notes), 1):
            if line.isspace():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.place(number)} is not valid JSON ({getattr(error, 'msg', error)}). "
                    'JSON Lines has one whole object on each line, such as {"text": "..."}. '
                    "To read the file as plain text, end its name in .txt."
                ) from None
            may_be_deep = line.count("[") + line.count("{") > DEEPEST
            yield number, self._as_row(number, value, may_be_deep)

    def _items(self, notes: Notes) -> Rows:
        with open_text(self.file, self.encoding, notes) as text:
            for number, value in enumerate(_Scanner(self.file, text).items(), 1):
                yield number, self._as_row(number, value, may_be_deep=True)

    def _as_row(self, number: int, value: Any, may_be_deep: bool) -> Cells:
        if may_be_deep and isinstance(value, list | dict) and is_too_deep(value):
            raise InputError(
                f"{self.place(number)} nests lists and objects more than {DEEPEST} deep."
            )
        if isinstance(value, dict):
            return value
        if _is_conversation(value):  # Some programs save one as the bare list of its messages.
            return {"messages": value}
        raise InputError(
            f"{self.place(number)} is not a JSON object. Each row must be one, such as "
            '{"text": "..."}. To read the file as plain text, end its name in .txt.'
        )


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})


def _is_json_lines(file: Input, start: str) -> bool:
    """Decided by the first line, since people save both forms as .json and as .jsonl."""
    line, _, rest = start.partition("\n")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return file.plain_name.suffix != ".json" and line.strip() not in ("[", "{")
    return isinstance(value, dict) or _is_conversation(value) or bool(rest.strip())


class _Scanner:
    """Streams a JSON array through `json`. Its buffer holds little more than the next value.

    ijson would be shorter, but it refuses the NaN that Python writes for a missing number, and its
    C backend refuses ids from 2**63 and silently alters text with half of a surrogate pair.
    """

    def __init__(self, file: Input, stream: TextIO) -> None:
        self.file = file
        self.stream = stream
        self.text = ""  # the buffer
        self.at = 0  # the position in it
        self.lines_before = 0

    def items(self) -> Iterator[Any]:
        """The items of each top-level array, and each other top-level value."""
        while character := self._peek():
            if character != "[":
                yield self._value()
                continue
            self.at += 1
            while self._peek() != "]":
                yield self._value()
                if (character := self._peek()) not in (",", "]"):
                    raise self._invalid("Expecting ',' or ']'", self.at)
                if character == ",":
                    self.at += 1
            self.at += 1

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while not (match := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = match.start()
        return match[0]

    def _value(self) -> Any:
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # Only an error at the buffer's end, or in an open string, may go with more text.
                cut = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error), self.at) from None
            else:
                return value

    def _read_more(self) -> bool:
        held = len(self.text) - self.at
        if held > LONGEST_ITEM:
            raise InputError(
                f"{self.file.name} holds a JSON value of more than {LONGEST_ITEM:,} characters. "
                "Save its rows as JSON Lines (.jsonl)."
            )
        if more := self.stream.read(min(max(BLOCK, 3 * held), LONGEST_ITEM + 1 - held)):
            self.lines_before += self.text.count("\n", 0, self.at)
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)

    def _invalid(self, reason: str, at: int) -> InputError:
        line = self.lines_before + self.text.count("\n", 0, at) + 1
        return InputError(
            f"{self.file.name} is not valid JSON: {reason} on line {line:,}. Mend it, or end its "
            "name in .txt to read it as plain text."
        )
