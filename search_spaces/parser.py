"""Reads architecture strings.

sequence := item+
item     := (letter ["[" options "]"] | "(" sequence ")") [("x" | "×" | "*") count]
"""

import re
from typing import NoReturn

from pydantic import ValidationError

from .errors import InputError, suggest
from .kinds import KINDS
from .plugins import find_kind, refusals
from .spec import BlockSpec

MAX_BLOCKS = 1024
MAX_DEPTH = 16
MAX_CHARACTERS = 65536

_OPTION = re.compile(r"\s*([a-z_]\w*)\s*(?:=\s*([\w.+-]+)\s*)?", re.ASCII | re.IGNORECASE)
_COUNT = re.compile("[0-9]+")


def parse_blocks(text: str) -> list[BlockSpec]:
    """Every block of `text` in order, identities included."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"An architecture string has at most {MAX_CHARACTERS:,} characters.")
    parser = _Parser(text)
    blocks = parser.sequence(depth=0)
    if parser.peek():
        parser.fail("This ')' closes nothing.")
    return blocks


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def peek(self) -> str:
        """The next character that is not a space, in lower case; empty at the end."""
        while self.text[self.at : self.at + 1].isspace():
            self.at += 1
        return self.text[self.at : self.at + 1].lower()

    def fail(self, problem: str, at: int | None = None) -> NoReturn:
        at = self.at if at is None else at
        start = max(0, at - 40)
        excerpt = "".join(c if c.isprintable() else " " for c in self.text[start : at + 30])
        raise InputError(
            f"Bad architecture string at character {at + 1}. {problem}\n"
            f"  {excerpt}\n  {' ' * (at - start)}^"
        )

    def sequence(self, depth: int) -> list[BlockSpec]:
        blocks: list[BlockSpec] = []
        while self.peek() not in ("", ")"):
            start = self.at
            body = self.group(depth + 1) if self.peek() == "(" else [self.block()]
            count = self.count()
            if len(blocks) + len(body) * count > MAX_BLOCKS:
                self.fail(f"This makes more than {MAX_BLOCKS:,} blocks, the limit.", start)
            blocks += body * count
        if not blocks:
            self.fail("Expected a block, as in '(sf)x6'.")
        return blocks

    def group(self, depth: int) -> list[BlockSpec]:
        opened = self.at
        if depth > MAX_DEPTH:
            self.fail(f"Groups nest at most {MAX_DEPTH} deep.")
        self.at += 1
        blocks = self.sequence(depth)
        if self.peek() != ")":
            self.fail("This '(' is never closed.", opened)
        self.at += 1
        return blocks

    def count(self) -> int:
        if self.peek() not in ("x", "×", "*"):
            return 1
        self.at += 1
        self.peek()
        digits = _COUNT.match(self.text, self.at)
        # Nine digits are past the limit already, and int() refuses thousands of them.
        count = int(digits[0].lstrip("0")[:9] or 0) if digits else 0
        if not digits or not count:
            self.fail("Expected a repeat count of 1 or more.")
        self.at = digits.end()
        return count

    def block(self) -> BlockSpec:
        letter = self.peek()
        if find_kind(letter) is None:
            usual = ", ".join(f"{key} ({KINDS[key].name})" for key in "sfir")
            hints = refusals() or [f"The usual ones are {usual}; 'parsearch blocks' lists all."]
            self.fail(f"{self.text[self.at]!r} is not a block. {' '.join(hints)}")
        self.at += 1
        return self.options(letter) if self.peek() == "[" else BlockSpec(letter)

    def options(self, letter: str) -> BlockSpec:
        schema, opened = KINDS[letter].Options, self.at
        values: dict[str, str] = {}
        places: dict[object, int] = {}
        while not values or self.peek() == ",":
            self.at += 1
            option = _OPTION.match(self.text, self.at)
            if not option:
                self.fail("Expected an option, as in 'f[inner=1024]'.")
            name = option[1].lower()
            if name not in schema.model_fields:
                hint = suggest(name, schema.model_fields)
                self.fail(f"'{letter}' has no option '{name}'. {hint}", option.start(1))
            if name in values:
                self.fail(f"The option '{name}' is given twice.", option.start(1))
            values[name], places[name] = (option[2] or "true").lower(), option.start(1)
            self.at = option.end()
        if self.peek() != "]":
            self.fail("Expected ',' or ']'.")
        self.at += 1
        try:
            chosen = schema.model_validate(values).model_dump(exclude_defaults=True)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            self.fail(f"{problem}.", places.get(next(iter(first["loc"]), None), opened))
        return BlockSpec(letter, tuple(sorted(chosen.items())))
