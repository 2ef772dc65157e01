"""A dry run: the real work with most of its repetitions left out, and the time they would take."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import psutil
import torch

_WARM_UP, _FEWEST = 3, 4  # steps of a loop: those before it is timed, and those that are timed
_SHARE, _SECONDS = 0.02, (0.2, 5)  # of a loop's time that is really spent, within these limits
_OUTLIER = 4  # times the median step: it has compiled a graph, or scored the model
_POLL_SECONDS = 0.05


@dataclass
class Rehearsal:
    skipped_seconds: float = 0
    tokens: int = 0  # of all training steps, taken or not, and of a pruned model's scores


_current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
current = _current.get


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    token = _current.set(rehearsal := Rehearsal())
    try:
        yield rehearsal
    finally:
        _current.reset(token)


def clock() -> float:
    """The seconds as the real run would count them."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    rehearsal = current()
    return time.monotonic() + (rehearsal.skipped_seconds if rehearsal else 0)


@contextmanager
def repeated(times: float) -> Iterator[None]:
    """In a rehearsal, the work inside stands for so many times as much."""
    if not (rehearsal := current()):
        yield
        return
    started = clock()
    yield
    rehearsal.skipped_seconds += (times - 1) * (clock() - started)


@contextmanager
def shortened(count: int, enough: int) -> Iterator[int]:
    """How many of `count` repetitions to do: all of them, but in a rehearsal `enough`."""
    done = min(count, enough) if current() else count
    with repeated(count / done if done else 1):
        yield done


def count_tokens(count: int) -> None:
    if rehearsal := current():
        rehearsal.tokens += count


class StepSampler:
    """Picks steps evenly from all of a loop, since its phases differ in their cost."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal, self.latest = rehearsal, clock()
        self.seconds: list[float] = []
        self.stride = self.skipped = 0

    def after_step(self, left: int) -> int:
        """How many of the steps that are `left` could be skipped now. The last is always taken."""
        self.seconds.append(-self.latest + (now := clock()))
        self.latest = now
        if len(self.seconds) == _WARM_UP + 1:
            step = max(min(self.seconds), 1e-6)
            taken = max(_FEWEST, np.clip(_SHARE * left * step, *_SECONDS) / step)
            self.stride = int(left / taken)
        return max(0, min(self.stride, left - 1))

    def finish(self) -> None:
        if self.skipped:
            timed = np.array(self.seconds[_WARM_UP:])
            mean = timed[timed <= _OUTLIER * np.median(timed)].mean()
            self.rehearsal.skipped_seconds += self.skipped * float(mean)


class PeakMemory:
    """The most bytes that this process and its workers hold together, or PyTorch on a GPU."""

    def __enter__(self) -> "PeakMemory":
        self._resident, self._stop = 0, threading.Event()
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def bytes_on(self, device: torch.device) -> int:
        self._measure()
        return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else self._resident

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            self._measure()

    def _measure(self) -> None:
        with suppress(psutil.Error):  # A worker has just ended.
            processes = [own := psutil.Process(), *own.children()]
            self._resident = max(self._resident, sum(p.memory_info().rss for p in processes))
