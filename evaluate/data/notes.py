"""What a user should know about how the files were read."""

from collections import defaultdict
from collections.abc import Iterable


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many follow."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def excerpt(text: str, most: int = 200) -> str:
    """The start of `text` in quotes, with line ends and control characters escaped."""
    return repr(text[:most]) + ("..." if len(text) > most else "")


class Notes:
    """Remarks on files, merged so that one remark on a thousand files gives one line."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, None]] = defaultdict(dict)  # Sets that keep order.

    def add(self, remark: str, file: str) -> None:
        self._files[remark][file] = None

    def tell(self, sentence: str) -> None:
        """A line of its own, however many others are like it."""
        self._files[sentence] = {}

    def lines(self) -> list[str]:
        return [
            f"{text}: {listing(files)}." if files else text for text, files in self._files.items()
        ]
