"""Progress bars and notes on standard error. All is silent outside `show_progress()`."""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import progress as columns
from rich.console import Console
from rich.table import Column

from .world import launched_rank

_console: ContextVar[Console | None] = ContextVar("console", default=None)
_shown: ContextVar[list[str]] = ContextVar("shown")
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress() -> Iterator[list[str]]:
    """Show the progress of the work inside this block. Yields the notes and warnings shown."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    shown: list[str] = []
    console_token = _console.set(None if launched_rank() else console)  # Only rank 0 prints.
    shown_token = _shown.set(shown)
    try:
        yield shown
    finally:
        _console.reset(console_token)
        _shown.reset(shown_token)


def show_warning(text: str) -> None:
    """Print a warning now, without waiting for the result."""
    _show_once("Warning", text)


def warn(text: str) -> None:
    """As `show_warning`, but in a worker or a user's script it is one of Python's warnings."""
    if is_showing():
        show_warning(text)
    else:
        warnings.warn(text, stacklevel=1)


def show_note(text: str) -> None:
    """Print what the user should know before the work starts, such as how the data is read."""
    _show_once("Note", text)


def is_showing() -> bool:
    """Whether a note would be seen, and so is worth preparing."""
    return _console.get() is not None


def printable(text: str) -> str:
    """Escape control characters, so that a file's name or text cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _show_once(kind: str, text: str) -> None:
    if (console := _console.get()) and text not in _shown.get():
        console.print(f"{kind}: {printable(text)}", soft_wrap=True)
        _shown.get().append(text)


class Bar:
    """A live bar in a terminal; in a log, a line every ten seconds.

    Work of unknown length (`total` is None) leaves no trace if it is quick.
    """

    def __init__(self, label: str, total: int | None) -> None:
        self.console = _console.get()
        self.label = label
        self.total = total
        self.done = 0
        self.skipped = 0
        self.status = ""
        self.started = self.printed = time.monotonic()
        self.live = columns.Progress(
            columns.TextColumn("{task.description}", markup=False),
            columns.BarColumn(bar_width=16),
            columns.TaskProgressColumn(),
            columns.TimeRemainingColumn(elapsed_when_finished=True),
            columns.TextColumn("{task.fields[status]}", markup=False, table_column=Column(ratio=1)),
            console=self.console,
            disable=not (self.console and self.console.is_terminal),
            # No thread of its own, which would disturb timings.
            auto_refresh=False,
            transient=total is None,
        )
        self.task = self.live.add_task(label, total=total, status="")

    def __enter__(self) -> "Bar":
        if not self.live.disable:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.live.disable:
            self.live.update(self.task, completed=self.done, status=self.status)
            self.live.stop()
        elif self.total or self.printed > self.started:
            self._print(f"took {time.monotonic() - self.started:.0f} s")

    def extend(self, amount: int) -> None:
        """Add work that has turned out to be needed."""
        self.total = (self.total or 0) + amount
        self.live.update(self.task, total=self.total)

    def skip(self, amount: int) -> None:
        """Count work that was done before a resume. It is left out of the time estimate."""
        self.done += amount
        self.skipped += amount

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        now = time.monotonic()
        if not self.live.disable and now - self.printed > 0.2:
            self.live.update(self.task, completed=self.done, status=self.status, refresh=True)
            self.printed = now
        elif self.done > self.skipped and now - self.printed > _SECONDS_BETWEEN_LINES:
            spent = now - self.started
            pace = spent / (self.done - self.skipped)
            left = self.total and f"{pace * (self.total - self.done):.0f} s left"
            self._print(left or f"{spent:.0f} s so far")
            self.printed = now

    def _print(self, timing: str) -> None:
        if self.console:
            share = f" {self.done / self.total:.0%}" if self.total else ""
            line = f"{self.label}{share}, {timing}  {self.status}"
            self.console.print(line.rstrip(), soft_wrap=True)

    def reading(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield `chunks`, and advance the bar by their characters."""
        for chunk in chunks:
            self.status = f"{self.done + len(chunk):,} characters"
            self.advance(len(chunk))
            yield chunk
