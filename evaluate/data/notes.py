"""What a user should know about how the files were read."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

_FEW, _MANY = 5, 100  # names in a line
NOT_USED = "Columns and fields that are not used"


def listing(names: Iterable[str], most: int = _FEW) -> str:
    """The first few names, and how many follow."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def excerpt(text: str, most: int = 200) -> str:
    """The start of `text` in quotes, with line ends and control characters escaped."""
    return repr(text[:most]) + ("..." if len(text) > most else "")


def holds_data(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell not in (None, [], {})


class Notes:
    """Remarks on files, merged so that one remark on a thousand files gives one line."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, None]] = defaultdict(dict)  # Sets that keep order.
        self._fields: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, remark: str, file: str) -> None:
        self._files[remark][file] = None

    def tell(self, sentence: str) -> None:
        """Add a note that is never merged with others."""
        self._files[sentence] = {}

    def account_for(
        self, cells: Mapping[str, object], used: Collection[str | None], remark: str = NOT_USED
    ) -> None:
        """Name each of a row's cells that holds data and is not `used`."""
        named = self._fields[remark]
        for name, cell in cells.items():
            if name not in used and name not in named and holds_data(cell):
                named[name] = None

    def lines(self) -> list[str]:
        of_files = [
            f"{text}: {_by_folder(files)}." if files else text
            for text, files in self._files.items()
        ]
        return of_files + [
            f"{text}: {listing((excerpt(str(name), 60) for name in names), _MANY)}."
            for text, names in self._fields.items()
            if names
        ]


def _by_folder(files: Collection[str]) -> str:
    """The first few files, and each folder that holds any of the others."""
    others = Counter(str(PurePosixPath(file).parent) for file in list(files)[_FEW:])
    if others.keys() <= {"."}:
        return listing(files)
    folders = (f"{folder}/ ({count:,})" for folder, count in others.items())
    return f"{listing(files)}, in {listing(folders, _MANY)}"
