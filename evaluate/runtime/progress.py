"""One progress bar for a whole command, and notes, on standard error.

Each stage of the work has a `Bar`, which only counts. A thread draws them, so that nothing is ever
silent for long. All is silent outside `show_progress()`.
"""

import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from .launch import launched_rank

_SECONDS_BETWEEN_FRAMES = 0.5  # Drawing takes a millisecond, so it hardly disturbs a timing.
_SECONDS_BETWEEN_LINES = 6  # in a log


class Stage(NamedTuple):
    label: str  # of its bar
    work: float  # in any unit that all stages share


class Bar:
    """The progress of one stage. `total` is None for work of unknown length."""

    def __init__(self, label: str, total: int | None, stage: str | None = None) -> None:
        """`stage` is its label in the command's plan, if that is another."""
        self.label, self.total, self.stage = label, total, stage or label
        self.done = self.skipped = 0
        self.status = ""
        self.work = 0.0  # its part of the plan
        self.started = time.monotonic()

    def __enter__(self) -> "Bar":
        if display := _display.get():
            display.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        if display := _display.get():
            display.leave(self)

    def extend(self, amount: int) -> None:
        """Add work that has turned out to be needed."""
        self.total = (self.total or 0) + amount

    def skip(self, amount: int) -> None:
        """Count work that was done before a resume. It is left out of the time estimate."""
        self.done += amount
        self.skipped += amount

    def advance(self, amount: int = 1) -> None:
        self.done += amount

    def share(self, count: int) -> float:
        return min(1, count / self.total) if self.total else 0

    def reading(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield `chunks`, and advance the bar by their characters."""
        for chunk in chunks:
            self.status = f"{self.done + len(chunk):,} characters"
            self.advance(len(chunk))
            yield chunk


@dataclass
class _Command:
    name: str
    waiting: list[Stage] = field(default_factory=list)
    total: float = 0  # 0 until it has a plan
    done: float = 0  # of the stages that have ended
    skipped: float = 0
    started: float = field(default_factory=lambda: time.monotonic())
    share: float = 0  # as it was last shown, since a bar must not go back


class Display:
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.live = Live(
            console=self.console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.shown: list[str] = []
        self.bars: list[Bar] = []
        self.command: _Command | None = None
        self.printed = time.monotonic()
        self.lock = threading.RLock()

    def enter(self, bar: Bar) -> None:
        with self.lock:
            if not (self.bars or self.command):
                self.printed = time.monotonic()
            waiting = self.command.waiting if self.command else []
            if stage := next((each for each in waiting if each.label == bar.stage), None):
                waiting.remove(stage)
                bar.work = stage.work
            self.bars.append(bar)

    def leave(self, bar: Bar) -> None:
        with self.lock:
            self.bars.remove(bar)
            if self.command:
                self.command.done += bar.work
                self.command.skipped += bar.work * bar.share(bar.skipped)
            elif not self.bars:
                self.live.stop()

    def draw(self) -> None:
        """In a terminal a live bar, and in a log a line every few seconds."""
        with self.lock:
            if not (self.bars or self.command):
                return
            name, share, text = self._progress()
            if self.console.is_terminal and not self.console.is_dumb_terminal:
                row = Table.grid(
                    Column(), Column(), Column(no_wrap=True, ratio=1), padding=1, expand=True
                )
                row.add_row(Text(name), ProgressBar(1, share or 0, width=16), Text(text))
                self.live.start()
                self.live.update(row, refresh=True)
            elif time.monotonic() - self.printed >= _SECONDS_BETWEEN_LINES:
                self.print(f"{name} {text}")

    def print(self, line: str) -> None:
        with self.lock:
            self.console.print(line, soft_wrap=True)
            self.printed = time.monotonic()

    def _progress(self) -> tuple[str, float | None, str]:
        """What is running, the share of it that is done, and that in words."""
        command, bar = self.command, self.bars[-1] if self.bars else Bar("", None)
        stage = f"{bar.label} {bar.share(bar.done):.0%}" if bar.total else bar.label
        if command and command.total:
            done = command.done + sum(each.work * each.share(each.done) for each in self.bars)
            skipped = command.skipped + sum(e.work * e.share(e.skipped) for e in self.bars)
            share = command.share = max(command.share, min(0.99, done / command.total))
            timing = _timing(share, skipped / command.total, command.started)
            return command.name, share, "  ".join(filter(None, [timing, stage, bar.status]))
        if bar.total:
            timing = _timing(bar.share(bar.done), bar.share(bar.skipped), bar.started)
            return bar.label, bar.share(bar.done), f"{timing}  {bar.status}".rstrip()
        spent = describe_seconds(time.monotonic() - (command or bar).started)
        parts = [f"{spent} so far", stage if command else "", bar.status]
        return command.name if command else bar.label, None, "  ".join(filter(None, parts))


def _timing(share: float, skipped: float, started: float) -> str:
    spent = time.monotonic() - started
    if share <= skipped:
        return f"{share:.0%}, {describe_seconds(spent)} so far"
    return f"{share:.0%}, {describe_seconds(spent * (1 - share) / (share - skipped))} left"


def describe_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def show_progress() -> Iterator[list[str]]:
    """Show the progress of the work inside this block. Yields the notes and warnings shown."""
    if launched_rank():  # Only rank 0 prints.
        yield []
        return
    display, stop = Display(), threading.Event()

    def draw() -> None:
        while not stop.wait(_SECONDS_BETWEEN_FRAMES):
            display.draw()

    token, thread = _display.set(display), threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield display.shown
    finally:
        stop.set()
        thread.join()
        display.live.stop()
        _display.reset(token)


@contextmanager
def running(name: str) -> Iterator[None]:
    """Inside, the command `name` is at work, even between its bars."""
    if not (display := _display.get()) or display.command:
        yield
        return
    display.command, display.printed = _Command(name), time.monotonic()
    try:
        yield
    finally:
        with display.lock:
            display.command = None
            display.live.stop()


def expect(stages: Iterable[Stage]) -> None:
    """From here on, show the running command as one bar over these stages."""
    if (display := _display.get()) and display.command:
        waiting = list(stages)
        display.command = _Command(display.command.name, waiting, sum(s.work for s in waiting))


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
    return _display.get() is not None


def printable(text: str) -> str:
    """Escape control characters, so that a file's name or text cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _show_once(kind: str, text: str) -> None:
    if (display := _display.get()) and text not in display.shown:
        display.print(f"{kind}: {printable(text)}")
        display.shown.append(text)
