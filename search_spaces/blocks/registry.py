"""The blocks that architecture strings can name."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeVar

from ..kinds import KINDS
from .base import Block

_blocks: dict[str, type[Block]] = {}
BLOCKS: Mapping[str, type[Block]] = MappingProxyType(_blocks)

B = TypeVar("B", bound=type[Block])


def register(block: B) -> B:
    """Class decorator: makes a block available under its letter, in strings and in searches."""
    if not re.fullmatch("[a-wyz]", block.letter):
        raise ValueError(f"A block's letter is one of a to z except x, not {block.letter!r}.")
    taken = KINDS.setdefault(block.letter, block)
    if block.letter in _blocks or not issubclass(block, taken):
        raise ValueError(f"The letter '{block.letter}' already stands for {taken.name}.")
    _blocks[block.letter] = block
    return block
