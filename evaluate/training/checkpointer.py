"""Checkpoints, and resuming a run from them.

A resumed run starts again from the top. `once` returns what it has computed before, and `run_loop`
continues a loop from its last checkpoint, so no other code has to know where the run stood.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ...search_spaces import InputError
from ...supernet.weights import read_tensors
from ..runtime import interrupts, ownership, rehearsal
from ..runtime.files import require_version, write_json, write_lines
from ..runtime.progress import Bar, show_warning
from ..runtime.world import SINGLE_PROCESS, World
from .checkpoint_files import (
    DamagedError,
    NotFiniteError,
    State,
    own_shards,
    read_checkpoint,
    shard_file,
    write_checkpoint,
)
from .loggers import Entry, Logged, logging_to

VALUE_VERSION = 1  # of a value that `once` stores
_CHECKPOINTS_KEPT = 2  # of each loop


class DivergedError(InputError):
    """The loss or the weights became NaN or infinite."""


class Loop(ABC):
    """A loop that `Checkpointer.run_loop` can stop after any step, and resume."""

    steps_done: int
    metrics: list[Entry]  # each with its "step"

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def step(self) -> None: ...

    @property
    @abstractmethod
    def steps_left(self) -> int: ...

    @abstractmethod
    def skip(self, steps: int) -> int:
        """For a dry run: pass over steps. Returns the tokens of a step like the latest."""

    def launch(self) -> None:  # noqa: B027
        """Start the next `step` on the device, if it can run there beside those of other loops."""

    def close(self) -> None:  # noqa: B027
        """Called once its last step is stored."""

    @abstractmethod
    def state(self) -> State:
        """All that later steps depend on. It is the same on every rank, but for shards."""

    @abstractmethod
    def restore(self, state: State) -> None: ...

    @abstractmethod
    def describe(self, entry: Entry) -> str:
        """An entry of `metrics`, for the progress bar."""

    @abstractmethod
    def diverged(self, what: str) -> InputError:
        """The error to raise when `what` says that a value is not finite."""


@dataclass
class Checkpointer:
    """Stores a run's progress: the checkpoints of its loops, and the results of finished work."""

    folder: Path  # of the run
    every: int = 0  # steps between checkpoints; with 0, only at the end and on a signal
    world: World = SINGLE_PROCESS
    loggers: Sequence[str] = ()  # see loggers.py
    live_metrics: bool = False  # whether each checkpoint also rewrites metrics.jsonl
    subfolder: str = "checkpoint"  # for everything but the logs
    warnings: list[str] = field(default_factory=list)

    def path(self, name: str) -> Path:
        return self.folder / self.subfolder / name

    def claim(self, name: str) -> Path:
        """Record that the run owns a file that it is about to write. Returns its path."""
        return ownership.claim(self.folder, f"{self.subfolder}/{name}")

    def remove(self, path: Path) -> None:
        ownership.remove(self.folder, f"{self.subfolder}/{path.name}")

    def checkpoint(self, name: str, step: int) -> Path:
        return self.path(f"{name}.{step}.safetensors")

    def files_of(self, checkpoint: Path) -> list[Path]:
        """A checkpoint's main file, and its shards."""
        files = [checkpoint]
        while (shard := shard_file(checkpoint, len(files) - 1)).exists():
            files.append(shard)
        return files

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` returns, cached on disk across resumes. All ranks compute it."""
        if (value := self.world.on_rank0(lambda: self.recall(name))) is None:
            value = json.loads(json.dumps(compute()))
            self.world.on_rank0(lambda: self.remember(name, value))
        return value

    def remember(self, name: str, value: Any) -> None:
        write_json(self.claim(f"{name}.json"), {"value": value}, VALUE_VERSION)

    def recall(self, name: str) -> Any:
        """The value that `remember` stored under `name`, or None."""
        path = self.path(f"{name}.json")
        try:
            content = json.loads(path.read_bytes())
            version, value = content["format_version"], content["value"]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            self.warn(f"{path} is cut short or damaged, so its work is done again.")
            return None
        require_version(version, VALUE_VERSION, path)
        return value

    def remember_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        write_checkpoint(self.claim(f"{name}.safetensors"), tensors)

    def has_tensors(self, name: str) -> bool:
        if not (path := self.path(f"{name}.safetensors")).exists():
            return False
        try:
            read_checkpoint(path)
        except DamagedError as error:
            self.warn(f"{error} Its work is done again.")
            return False
        return True

    def mapped_tensors(self, name: str) -> dict[str, Tensor]:
        """Stored tensors, memory-mapped and unchecked. Call `has_tensors` first."""
        stored = read_tensors(self.path(f"{name}.safetensors"))[0]
        return {key.removeprefix("/"): tensor for key, tensor in stored.items()}

    def run_loop(self, name: str, loop: Loop, bar: Bar, until: int | None = None) -> None:
        """Run `loop` to its end, from its last checkpoint that is not past the step `until`."""
        if failures := self.run_loops({name: loop}, bar, until):
            raise failures[name]

    def run_loops(
        self, loops: Mapping[str, Loop], bar: Bar, until: int | None = None
    ) -> dict[str, DivergedError]:
        """As `run_loop`, for loops that take their steps side by side.

        Returns the errors of those that diverged. The others go on without them.
        """
        saved, failures = {}, dict[str, DivergedError]()
        logs: dict[str, Callable[[Entry], None]] = {}
        for name, loop in loops.items():
            start = loop.steps_done
            self._restore(name, loop, until)
            saved[name] = [path for _, path in self._checkpoints(name)]
            bar.skip(loop.steps_done - start)

        def running() -> list[str]:
            return [name for name, loop in loops.items() if not (loop.finished or name in failures)]

        def for_each(names: list[str], work: Callable[[str], None]) -> None:
            for name in names:
                try:
                    if name not in failures:
                        with _explaining_divergence(loops[name]):
                            work(name)
                except DivergedError as error:
                    failures[name] = error

        def step(name: str) -> None:
            loop = loops[name]
            logged = len(loop.metrics)
            loop.step()
            for entry in loop.metrics[logged:]:
                bar.status = loop.describe(entry)
                logs[name](entry)
            bar.advance()

        def save_if_due(name: str) -> None:
            loop = loops[name]
            if signal or loop.finished or (self.every and loop.steps_done % self.every == 0):
                passed = sampler.skipped // self.every if sampler and self.every else 0
                with rehearsal.repeated(1 + passed * loop.finished):
                    self._save(name, loop, saved[name])

        def skip_ahead(names: list[str], sampler: rehearsal.StepSampler) -> None:
            count = self.world.max(sampler.after_step(min(loops[n].steps_left for n in names)))
            sampler.skipped += count
            sampler.rehearsal.tokens += (1 + count) * sum(loops[n].skip(count) for n in names)
            bar.advance(count * len(names))

        sampler = rehearsal.StepSampler(dry) if (dry := rehearsal.current()) else None
        with interrupts.deferred(), ExitStack() as stack:
            loggers = self.loggers if self.world.is_rank0 and not sampler else ()
            for name in running():
                logged = Logged(self.folder, name, loops[name].steps_done)
                logs[name] = stack.enter_context(logging_to(loggers, logged))
            while names := running():
                for name in names:
                    loops[name].launch()
                for_each(names, step)
                signal = self.world.max(interrupts.requested())
                for_each(names, save_if_due)
                if signal:
                    raise interrupts.Interrupted(signal)
                if sampler:
                    skip_ahead(names, sampler)
        if sampler:
            sampler.finish()
        if signal := self.world.max(interrupts.requested()):  # It came during the last save.
            raise interrupts.Interrupted(signal)
        for_each(list(loops), lambda name: loops[name].close())
        return failures

    def discard(self, name: str) -> None:
        """Delete the checkpoints of a loop whose result is stored."""
        for _, path in self._checkpoints(name):
            self._remove_checkpoint(path)

    def _remove_checkpoint(self, checkpoint: Path) -> None:
        for path in self.files_of(checkpoint):
            self.remove(path)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            show_warning(text)

    def _checkpoints(self, name: str) -> list[tuple[int, Path]]:
        """A loop's checkpoints with their steps, the newest first."""
        pattern = re.compile(re.escape(f"{self.subfolder}/{name}.") + r"(\d+)\.safetensors")
        matches = filter(None, map(pattern.fullmatch, ownership.owned_files(self.folder)))
        return sorted(((int(match[1]), self.folder / match[0]) for match in matches), reverse=True)

    def _restore(self, name: str, loop: Loop, until: int | None) -> None:
        """Load the newest intact checkpoint. Rank 0 chooses it, so that all ranks agree."""
        state: State | None = None

        def choose() -> str | None:
            nonlocal state
            damaged = []
            for step, path in self._checkpoints(name):
                if until is not None and step > until:
                    self._remove_checkpoint(path)
                    continue
                if step == loop.steps_done > 0:  # It has stayed in memory since it wrote this.
                    return None
                try:
                    state = read_checkpoint(path)
                    break
                except DamagedError as error:
                    damaged.append((path, error))
            if state is None and len(damaged) >= _CHECKPOINTS_KEPT:
                raise InputError(
                    f"{' '.join(str(error) for _, error in damaged)} No checkpoint is left to go "
                    "on from. Restore one from a backup, or delete both to start that part again."
                )
            for damaged_path, cause in damaged:
                self.warn(f"{cause} Going on from step {0 if state is None else step}.")
                self._remove_checkpoint(damaged_path)  # Or it would count as one that is kept.
            return None if state is None else path.name

        if chosen := self.world.on_rank0(choose):
            loop.restore(state or read_checkpoint(self.path(chosen), checked=False))

    def _save(self, name: str, loop: Loop, saved: list[Path]) -> None:
        """`saved` lists the loop's checkpoints, the newest first, and is updated in place."""
        state, path = loop.state(), self.checkpoint(name, loop.steps_done)

        def write_file(file: Path, content: State) -> None:
            with _explaining_divergence(loop):
                write_checkpoint(self.claim(file.name), content)

        if self.world.size > 1 and (shards := own_shards(state)):
            self.world.on_each(lambda: write_file(shard_file(path, self.world.rank), shards))

        def write() -> None:
            write_file(path, state)
            saved.insert(0, path)
            while len(saved) > _CHECKPOINTS_KEPT:
                self._remove_checkpoint(saved.pop())
            if self.live_metrics:
                write_lines(self.folder / "metrics.jsonl", loop.metrics)

        self.world.on_rank0(write)


@contextmanager
def _explaining_divergence(loop: Loop) -> Iterator[None]:
    try:
        yield
    except NotFiniteError as error:
        raise loop.diverged(str(error)) from None
