"""The one exception for mistakes that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the command line exits with 2."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest right word, or lists them all when none is near."""
    known = list(known)
    if nearest := get_close_matches(wrong, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."
