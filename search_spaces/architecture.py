"""Architecture strings such as `(sfff)x6(f)x8`: their blocks, parser and canonical form.

string   := sequence | [sequence] "|" [sequence]
sequence := item+
item     := (letter ["[" options "]"] | "(" sequence ")") [("x" | "×" | "*") count]

In a translator's string the encoder stands before the bar, and the decoder behind it. An `x` is a
repeat if it follows a group or a digit follows it, and otherwise cross-attention.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn

from pydantic import ValidationError

from .blocks.base import BLOCKS, Block
from .config import Shape
from .errors import InputError, suggest
from .plugins import find_kind, refusals

MAX_BLOCKS = 1024
MAX_DEPTH = 16
MAX_CHARACTERS = 65536
_LONGEST_GROUP = 64  # in blocks: the longest repeat that `format_blocks` looks for

_OPTION = re.compile(r"\s*([a-z_]\w*)\s*(?:=\s*([\w.+-]+)\s*)?", re.ASCII | re.IGNORECASE)
_COUNT = re.compile("[0-9]+")
_REPEAT = re.compile(r"[xX]\s*[0-9]")


@dataclass(frozen=True, order=True)
class BlockSpec:
    """One block of a string, such as `f[inner=1024]`, before it is built."""

    letter: str
    options: tuple[tuple[str, Any], ...] = ()  # sorted by name, without defaults
    encodes: bool = False  # whether it is in a translator's encoder

    @property
    def name(self) -> str:
        """The letter with its options, as written in an architecture string."""
        options = ",".join(f"{name}={str(value).lower()}" for name, value in self.options)
        return f"{self.letter}[{options}]" if options else self.letter

    @property
    def kind(self) -> type[Block]:
        """The block's class, which has its flags."""
        if (kind := find_kind(self.letter)) is None:
            raise InputError(f"'{self.letter}' is not a block.")
        return kind

    @property
    def settings(self) -> Any:
        """The block's `Options`, with the defaults filled in."""
        return self.kind.Options(**dict(self.options))

    def require_fit(self, shape: Shape) -> None:
        """Raise an `InputError` if the block cannot work in a model of this shape."""
        stack_shape = shape.of_encoder() if self.encodes else shape
        reason = self.kind.objection(self.settings, stack_shape)
        if not (reason or stack_shape.encoder or self.kind.causal):
            reason = "it cannot be causal, so it would see its own targets"
        caches = shape.encoder_decoder and self.kind.attends and not self.encodes
        if caches and not (reason or self.kind.replayable):
            reason = "beam search cannot reorder its cache"
        if self.encodes and not shape.encoder_decoder:
            reason = "only a translator has blocks before a '|', so add --task translate"
        if reason:
            raise InputError(f"'{self}' does not fit this model: {reason}.")

    def takes_over(self, other: "BlockSpec") -> bool:
        """Whether this block can start from the weights of `other`."""
        if self == other:
            return True
        ours, theirs = dict(self.options), dict(other.options)
        same_shape = all(ours.get(name) == theirs.get(name) for name in ("heads", "kv_heads"))
        return bool(self.kind.family) and self.kind.family == other.kind.family and same_shape

    def build(self, shape: Shape) -> Block:
        self.require_fit(shape)
        return self.kind(shape.of_encoder() if self.encodes else shape, self.settings)

    def __str__(self) -> str:
        return f"{self.name}|" if self.encodes else self.name


def parse_blocks(text: str) -> list[BlockSpec]:
    """Every block of `text` in order, identities included."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"An architecture string has at most {MAX_CHARACTERS:,} characters.")
    parser = _Parser(text)
    blocks = [] if parser.peek() == "|" else parser.sequence(depth=0)
    if parser.peek() == "|":
        parser.at += 1
        blocks = [replace(spec, encodes=not spec.kind.skips) for spec in blocks]
        if parser.peek() or not blocks:
            blocks += parser.sequence(depth=0, before=len(blocks))
    if left := parser.peek():
        parser.fail("This ')' closes nothing." if left == ")" else "There is one '|' at most.")
    return blocks


def spell_blocks(blocks: Iterable[BlockSpec]) -> str:
    """Each block's name in turn, identities included. The encoder's must come first."""
    specs = list(blocks)
    names = [spec.name for spec in specs]
    if encoding := [k for k, spec in enumerate(specs) if spec.encodes]:
        names[encoding[-1]] += "|"
    return "".join(names)


class _Parser:
    """Recursive descent over the grammar at the top of this file. `at` indexes the text."""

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
        nearby = "".join(c if c.isprintable() else " " for c in self.text[start : at + 30])
        raise InputError(
            f"Bad architecture string at character {at + 1}. {problem}\n"
            f"  {nearby}\n  {' ' * (at - start)}^"
        )

    def sequence(self, depth: int, before: int = 0) -> list[BlockSpec]:
        blocks: list[BlockSpec] = []
        while self.peek() not in ("", ")", "|"):
            start, grouped = self.at, self.peek() == "("
            body = self.group(depth + 1) if grouped else [self.block()]
            count = self.count(grouped)
            if before + len(blocks) + len(body) * count > MAX_BLOCKS:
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

    def count(self, grouped: bool) -> int:
        signs = ("x", "×", "*") if grouped else ("×", "*")
        if self.peek() not in signs and not _REPEAT.match(self.text, self.at):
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
            usual = ", ".join(f"{key} ({BLOCKS[key].name})" for key in "sfir")
            hints = refusals() or [f"The usual ones are {usual}; 'parsearch blocks' lists all."]
            self.fail(f"{self.text[self.at]!r} is not a block. {' '.join(hints)}")
        self.at += 1
        return self.options(letter) if self.peek() == "[" else BlockSpec(letter)

    def options(self, letter: str) -> BlockSpec:
        schema = BLOCKS[letter].Options
        opened = self.at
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
            values[name] = (option[2] or "true").lower()
            places[name] = option.start(1)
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


@lru_cache(maxsize=4096)
def format_blocks(blocks: tuple[BlockSpec, ...], nested: bool = False) -> str:
    """A short string, found back to front by dynamic programming.

    A string's cost is its length, with every count taken as one digit. Ties go to groups, except
    inside a group, and mixed groups that begin with attention are preferred.
    """
    names = [block.name for block in blocks]
    size = len(names)
    best = [(0.0, "")] * (size + 1)  # by start: the cost and the string of the blocks from there on
    matching = [0] * (_LONGEST_GROUP + 1)  # by period: how far the blocks repeat from `start`
    for start in reversed(range(size)):
        cost, rest = best[start + 1]
        choices = [(cost + len(names[start]), names[start] + rest)]
        for period in range(1, min(_LONGEST_GROUP, size - start - 1) + 1):
            if names[start] == names[start + period]:
                matching[period] += 1
            else:
                matching[period] = 0
            most = matching[period] // period + 1
            if most < 2:
                continue
            body = format_blocks(blocks[start : start + period], nested=True)
            group_cost = len(body) + (4.01 if nested else 3.99)  # "()x2" has 4 characters.
            if period > 1 and not blocks[start].kind.attends:
                group_cost += 1.5
            # The last repeats may serve the next group better.
            for count in range(most, max(1, most - 3), -1):
                cost, rest = best[start + period * count]
                choices.append((round(cost + group_cost, 2), f"({body})x{count}{rest}"))
        best[start] = min(choices, key=lambda choice: choice[0])
    return best[0][1]


class Architecture:
    """A sequence of blocks, from a string such as `(sfff)x6(f)x8`. Identities are dropped.

    `str()` gives the canonical string; that of the empty architecture is `i`.
    """

    def __init__(self, blocks: str | Iterable[BlockSpec]) -> None:
        specs = parse_blocks(blocks) if isinstance(blocks, str) else blocks
        kept = (spec for spec in specs if not spec.kind.skips)
        self.blocks = tuple(sorted(kept, key=lambda spec: not spec.encodes))

    @property
    def crosses(self) -> bool:
        """Whether it has cross-attention, without which a decoder cannot read its source."""
        return any(spec.kind.crosses for spec in self.blocks)

    @property
    def attention_count(self) -> int:
        return sum(spec.kind.attends and not spec.kind.recurrent for spec in self.blocks)

    @property
    def mixer_count(self) -> int:
        """The blocks that mix tokens: attention, convolutions and recurrent ones."""
        return sum(spec.kind.attends for spec in self.blocks)

    def __iter__(self) -> Iterator[BlockSpec]:
        return iter(self.blocks)

    def __len__(self) -> int:
        return len(self.blocks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self.blocks == other.blocks

    def __hash__(self) -> int:
        return hash(self.blocks)

    def __str__(self) -> str:
        bar = sum(spec.encodes for spec in self.blocks)
        stacks = [self.blocks[:bar], self.blocks[bar:]] if bar or self.crosses else [self.blocks]
        return "|".join(format_blocks(stack) or "i" for stack in stacks)

    def __repr__(self) -> str:
        return f"Architecture({str(self)!r})"
