"""Ctrl-C and SIGTERM stop a run at once, or, inside a loop, after the step's checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


class Interrupted(KeyboardInterrupt):
    """A run was asked to stop. It goes on with `resume=True` and `out=folder`."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number
        self.folder: Path | None = None


@dataclass
class _State:
    requested: int = 0  # a signal's number
    deferring: bool = False


_state = _State()


def requested() -> int:
    """The number of the signal that is waiting, or 0."""
    return _state.requested


@contextmanager
def caught() -> Iterator[None]:
    """Turn both signals into `Interrupted`. It does nothing outside the main thread."""
    numbers = signal.SIGINT, signal.SIGTERM
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _handle) for number in numbers if main}
    try:
        yield
    finally:
        _state.requested = 0
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal only shows in `requested`. A second Ctrl-C does not wait."""
    before, _state.deferring = _state.deferring, True
    try:
        yield
    finally:
        _state.deferring = before


def _handle(number: int, _: object) -> None:
    # Schedulers and torchrun may each send a SIGTERM, so only a second Ctrl-C forces a stop.
    forced = number == _state.requested == signal.SIGINT
    _state.requested = number
    if forced or not _state.deferring:
        raise Interrupted(number)
