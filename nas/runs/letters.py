"""Keeps a run's `c`, `d` and `g` from changing their meaning, since a plug-in may take them.

A result lists under `built_in` those that were parsearch's own. In version 0.1.0 none was.
"""

import re
from pathlib import Path
from typing import Any

from ...search_spaces import InputError
from ...search_spaces.kinds import YIELDING, yields_letter
from ...search_spaces.plugins import find_kind, refusals


def built_in_letters(strings: list[str]) -> list[str]:
    return [letter for letter in _used(strings) if yields_letter(letter)]


def require_same_letters(result: dict[str, Any], folder: Path) -> None:
    """Call it once the run's config is loaded, which names its plug-ins."""
    for letter in _used(strings_of(result)):
        module = find_kind(letter).__module__
        was_built_in = letter in result.get("built_in", [])
        if was_built_in and not yields_letter(letter):
            raise InputError(
                f"{folder} has the built-in block '{letter}' ({YIELDING[letter].name}), but the "
                f"plug-in {module} has taken that letter. Open the run without it."
            )
        if yields_letter(letter) and not was_built_in:
            causes = refusals() or ["Install that, or register the block first."]
            raise InputError(f"The '{letter}' of {folder} is a plug-in's block. {' '.join(causes)}")


def strings_of(result: dict[str, Any]) -> list[str]:
    strings = [row["architecture"] for row in result.get("results", [result])]
    return strings + [candidate["block"] for candidate in result.get("candidates", [])]


def _used(strings: list[str]) -> list[str]:
    """Those letters, as far as the strings have them. No block is looked up."""
    return sorted(YIELDING.keys() & set(re.sub(r"\[.*?\]", "", "".join(strings))))
