"""Keeps a stored run's letters from changing their meaning, since a plug-in may take a letter.

A run records the exceptions under `built_in`. The letters of the first release count as built in,
unless it lists one as "not w". Any other letter, such as `c`, counts only if it is listed.
"""

import re
from pathlib import Path
from typing import Any

from ...search_spaces import BLOCKS, InputError
from ...search_spaces.blocks.base import is_built_in
from ...search_spaces.plugins import BUILT_IN_BY_DEFAULT, find_kind, refusals, was_built_in


def built_in_letters(strings: list[str]) -> list[str]:
    """The `built_in` record of a run with these architecture strings."""
    return [
        letter if is_built_in(letter) else f"not {letter}"
        for letter in _letters(strings)
        if is_built_in(letter) != (letter in BUILT_IN_BY_DEFAULT)
    ]


def require_same_letters(result: dict[str, Any], folder: Path) -> None:
    """Refuse a run if one of its letters now means another block. Load its config first."""
    # All are looked up before any is checked, as one letter's module may register another too.
    for letter in [letter for letter in _letters(strings_of(result)) if find_kind(letter)]:
        expected = was_built_in(letter, result.get("built_in", []))
        if expected and not is_built_in(letter):
            raise InputError(
                f"{folder} has the built-in block '{letter}', but the plug-in "
                f"{BLOCKS[letter].__module__} has taken that letter. Open the run without it."
            )
        if is_built_in(letter) and not expected:
            causes = refusals() or ["Install that, or register the block first."]
            raise InputError(f"The '{letter}' of {folder} is a plug-in's block. {' '.join(causes)}")


def strings_of(result: dict[str, Any]) -> list[str]:
    """The architecture strings and the candidates in a result."""
    strings = [row["architecture"] for row in result.get("results", [result])]
    return strings + [candidate["block"] for candidate in result.get("candidates", [])]


def _letters(strings: list[str]) -> list[str]:
    """The letters outside the options' brackets. Parsing the strings would import plug-ins."""
    return sorted(set(re.findall("[a-z]", re.sub(r"\[.*?\]", "", "".join(strings).lower()))))
