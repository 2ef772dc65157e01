"""Which column of a table holds the text."""

import re
from collections.abc import Callable, Sequence

from ....search_spaces.errors import InputError, suggest
from ..notes import listing

SAMPLE_ROWS = 100
ID_COLUMNS = "id", "idx", "index", "_id"
_TEXT_NAMES = {"text", "content", "body", "document", "sentence", "article", "review"}
# The last word of a name such as "conversation_id", "imageUrl" or "created at".
_IDENTIFIER_NAMES = {
    *("id", "ids", "idx", "index", "uid", "uuid", "guid", "key", "hash", "md", "sha", "checksum"),
    *("url", "uri", "link", "file", "filename", "path", "date", "time", "timestamp", "at"),
}
_FILE_ENDINGS = (
    "txt|md|pdf|docx?|html?|xml|jsonl?|csv|tsv|parquet|zip|gz|py|"
    "jpe?g|png|gif|webp|tiff?|wav|mp3|flac|ogg|mp4"
)
_IDENTIFIER = re.compile(
    r"\{?(?:\w+[:-])?(?=.*\d)[0-9a-f]{8}[0-9a-f-]*\}?|<?urn:\S+"  # a hash or a UUID
    r"|(?:[a-z][a-z0-9+]*://|www\.)\S+|[\w.+-]+@[\w.-]+"
    rf"|[\w./\\:~()&,' -]{{1,200}}\.(?:{_FILE_ENDINGS})",
    re.IGNORECASE,
)
_CODE = re.compile(r"(?=.*\d)[\w.:/#+=-]+", re.ASCII)  # such as conv_17
_CLOCK_OR_DATE = re.compile(r"\d:\d\d|\d[-/.]\d\d?[-/.]\d|\b(?:19|20)\d\d\b")
_TIME_WORDS = re.compile(
    r"\b(?:jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
    r"|[ap]m\b|\b(?:utc|gmt|[a-z]{1,2}[sd]t|at)\b|(?<=\d)(?:st|nd|rd|th|t|z)",
    re.IGNORECASE,
)

Columns = Sequence[Sequence[object]]  # the first cells of each


class NoTextError(InputError):
    """No column of a table could be the text."""


def plain(name: str) -> str:
    """A column's name, normalised for comparison."""
    return name.strip().casefold()


def is_prose(value: object) -> bool:
    return isinstance(value, str) and (len(value.split(maxsplit=3)) > 3 or len(value) > 80)


def has_letters(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def names_text(name: str, wanted: str | None) -> bool:
    if wanted is None:
        return plain(name) in _TEXT_NAMES
    return plain(name) in map(plain, [wanted, *wanted.split(",")])


def named_columns(setting: str | None, names: Sequence[str]) -> list[str]:
    """The columns in `data.column`: several between commas, unless one has that very name."""
    if setting is None or plain(setting) in map(plain, names):
        return [] if setting is None else [setting]
    return [name.strip() for name in setting.split(",")]


def listed(names: Sequence[str]) -> str:
    return f"Its columns are: {listing((repr(name[:40]) for name in names), most=30)}."


def holds_identifiers(name: str, cells: Sequence[object]) -> bool:
    """Whether a column holds ids, hashes, URLs, times or file names."""
    values = [cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()]
    if not values:
        return False
    if _most(values, _is_identifier):
        return True
    if plain(name) == "text" or any(map(is_prose, values)):
        return False
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if words and words[-1] in _IDENTIFIER_NAMES:
        return True
    return len(set(values)) > len(values) / 2 and _most(values, _CODE.fullmatch)


def _is_identifier(value: str) -> bool:
    if len(value) > 2000:
        return False
    is_time = _CLOCK_OR_DATE.search(value) and not has_letters(_TIME_WORDS.sub("", value))
    return bool(is_time or _IDENTIFIER.fullmatch(value))


def _most(values: Sequence[str], fits: Callable[[str], object]) -> bool:
    return sum(bool(fits(value)) for value in values) >= 0.8 * len(values)


def named_text_columns(names: Sequence[str], columns: Columns) -> list[int]:
    """The indices of the columns whose name says that they are the text."""
    named = [
        names_text(name, None) and not holds_identifiers(name, cells)
        for name, cells in zip(names, columns, strict=True)
    ]
    exact = [fits and plain(name) == "text" for name, fits in zip(names, named, strict=True)]
    return _by_first_rule(exact, named)


def text_columns(names: Sequence[str], columns: Columns) -> list[int]:
    """The indices of the columns that may be the text: by name, else by prose, else by letters."""
    if named := named_text_columns(names, columns):
        return named
    others = [
        () if holds_identifiers(name, cells) else cells
        for name, cells in zip(names, columns, strict=True)
    ]
    # If prose is nested in lists or objects, a column of single words is not the text.
    nested = _nest_prose(columns)
    return _by_first_rule(
        [any(map(is_prose, cells)) for cells in others],
        [not nested and any(map(has_letters, cells)) for cells in others],
    )


def _nest_prose(columns: Columns) -> bool:
    return any(_nests_prose(cell) for cells in columns for cell in cells)


def _nests_prose(cell: object, depth: int = 4) -> bool:
    if not depth or not isinstance(cell, list | dict):
        return False
    parts = cell.values() if isinstance(cell, dict) else cell
    return any(is_prose(part) or _nests_prose(part, depth - 1) for part in parts)


def _by_first_rule(*rules: list[bool]) -> list[int]:
    """The columns that meet the first rule that any meets. A rule has a flag for each column."""
    return [at for at, fits in enumerate(next(filter(any, rules), [])) if fits]


def choose_column(file: str, names: Sequence[str], columns: Columns, wanted: str | None) -> int:
    """The index of `wanted`, or else of the one column whose name or values say it is the text."""
    if wanted is None:
        fits = text_columns(names, columns)
    else:
        fits = _by_first_rule(
            [name == wanted for name in names], [names_text(name, wanted) for name in names]
        )
    if len(fits) == 1:
        return fits[0]
    if wanted is None and not fits and not _nest_prose(columns):
        raise NoTextError(
            f"Cannot tell which column of {file} holds the text: it has only numbers, identifiers "
            f"or lists. {listed(names)} Name one with data.column."
        )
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
