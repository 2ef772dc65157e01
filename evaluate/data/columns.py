"""Which column of a table holds the text."""

from collections.abc import Sequence

from ...search_spaces.errors import InputError, suggest
from .notes import listing

SAMPLE_ROWS = 100
_TEXT_NAMES = {"text", "content", "body", "document", "sentence", "article", "review"}


def plain(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().casefold()


def is_prose(value: object) -> bool:
    return isinstance(value, str) and (len(value.split(maxsplit=3)) > 3 or len(value) > 80)


def has_letters(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def names_text(name: str, wanted: str | None) -> bool:
    return plain(name) in _TEXT_NAMES if wanted is None else plain(name) == plain(wanted)


def listed(names: Sequence[str]) -> str:
    return f"Its columns are: {listing((repr(name[:40]) for name in names), most=30)}."


def text_columns(names: Sequence[str], sample: Sequence[Sequence[object]]) -> list[int]:
    """The indices of those that may be the text, by the first rule that any column meets."""
    values = [[row[at] for row in sample if at < len(row)] for at in range(len(names))]
    return _by_first_rule(
        [plain(name) == "text" for name in names],
        [names_text(name, None) for name in names],
        [any(map(is_prose, column)) for column in values],
        [any(map(has_letters, column)) for column in values],
    )


def _by_first_rule(*rules: list[bool]) -> list[int]:
    return [at for at, fits in enumerate(next(filter(any, rules), [])) if fits]


def choose_column(
    file: str, names: Sequence[str], sample: Sequence[Sequence[object]], wanted: str | None
) -> int:
    """The index of `wanted`, or else of the one column whose name or values say it is the text."""
    if wanted is None:
        fits = text_columns(names, sample)
    else:
        fits = _by_first_rule(
            [name == wanted for name in names], [names_text(name, wanted) for name in names]
        )
    if len(fits) == 1:
        return fits[0]
    if wanted is None:
        raise InputError(
            f"Cannot tell which column of {file} holds the text. {listed(names)} "
            "Name one with data.column."
        )
    if fits:
        raise InputError(f"{file} has several columns named '{wanted}'. Rename all but one.")
    hint = suggest(wanted, names)
    raise InputError(
        f"{file} has no column '{wanted}'. {listed(names)} "
        + (hint if hint.endswith("?") else "Name one with data.column.")
    )
