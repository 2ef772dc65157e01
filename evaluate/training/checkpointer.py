"""Checkpoints, and resuming a run from them.

A resumed run starts again from the top. `once` returns what it has computed before, and `run_loop`
continues a loop from its last checkpoint, so no other code has to know where the run stood.
"""

import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...search_spaces import InputError
from ...supernet.weights import read_tensors, write_tensors
from ..runtime import interrupts, ownership
from ..runtime.extras import require
from ..runtime.files import atomic, require_version, write_json, write_lines
from ..runtime.progress import Bar, show_warning
from ..runtime.world import SINGLE_PROCESS, World

FORMAT_VERSION = 1  # of a checkpoint
VALUE_VERSION = 1  # of a value that `once` stores
_CHECKPOINTS_KEPT = 2  # of each loop

State = dict[str, Any]
Entry = dict[str, Any]  # one line of metrics.jsonl


class DamagedError(InputError):
    """A checkpoint is cut short, or its checksum is wrong."""


class NotFiniteError(ValueError):
    """Its text says what is NaN or infinite. The loop adds the likely cause."""


def write_checkpoint(path: Path, state: State) -> None:
    """Write `state` atomically. One with NaN or infinity is refused: it could not be resumed."""
    tensors: dict[str, Tensor] = {}
    outline = json.dumps(_extract_tensors(state, "", tensors))
    for name, tensor in tensors.items():
        # Both bounds are NaN if any element is, so no boolean tensor of the full size is needed.
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise NotFiniteError(f"{name[1:]} is not finite")
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "state": outline,
        "checksum": _checksum(outline, tensors),
    }
    with atomic(path) as temporary:
        write_tensors(tensors, temporary, metadata)


def read_checkpoint(path: Path) -> State:
    try:
        tensors, metadata = read_tensors(path)
        version = int(metadata["format_version"])
    except (InputError, KeyError, ValueError):
        raise DamagedError(f"{path} is cut short or damaged.") from None
    require_version(version, FORMAT_VERSION, path)
    if metadata.get("checksum") != _checksum(metadata.get("state", ""), tensors):
        raise DamagedError(f"{path} is damaged: its checksum is wrong.")
    # Cloned, because the tensors may memory-map the file, which is deleted while they are in use.
    return json.loads(
        metadata["state"],
        object_hook=lambda node: tensors.pop(node["tensor"]).clone() if "tensor" in node else node,
    )


def _extract_tensors(node: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of `node` into `tensors`. Returns `node` with their names in their place."""
    if isinstance(node, Tensor):
        tensors[name] = node.detach().cpu().contiguous()
        return {"tensor": name}
    if isinstance(node, dict):
        return {
            key: _extract_tensors(value, f"{name}/{key}", tensors) for key, value in node.items()
        }
    if isinstance(node, list | tuple):
        return [_extract_tensors(value, f"{name}/{k}", tensors) for k, value in enumerate(node)]
    return node


def _checksum(outline: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(outline.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


class Loop(ABC):
    """A loop that `Checkpointer.run_loop` can stop after any step, and resume."""

    steps_done: int
    metrics: list[Entry]  # each with its "step"

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def state(self) -> State:
        """All that later steps depend on. It is the same on every rank."""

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
    tensorboard: bool = False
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
        start = loop.steps_done
        self._restore(name, loop, until)
        saved = [path for _, path in self._checkpoints(name)]
        bar.skip(loop.steps_done - start)
        with (
            interrupts.deferred(),
            self._tensorboard_log(name, loop.steps_done) as record,
            _explaining_divergence(loop),
        ):
            while not loop.finished:
                logged = len(loop.metrics)
                loop.step()
                for entry in loop.metrics[logged:]:
                    bar.status = loop.describe(entry)
                    record(entry)
                bar.advance()
                signal = self.world.max(interrupts.requested())
                if signal or loop.finished or (self.every and loop.steps_done % self.every == 0):
                    self._save(name, loop, saved)
                if signal:
                    raise interrupts.Interrupted(signal)
        if signal := self.world.max(interrupts.requested()):  # It came during the last save.
            raise interrupts.Interrupted(signal)

    def discard(self, name: str) -> None:
        """Delete the checkpoints of a loop whose result is stored."""
        for _, path in self._checkpoints(name):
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
                    self.remove(path)
                    continue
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
                self.remove(damaged_path)  # Or it would count as one of the two that are kept.
            return None if state is None else path.name

        if chosen := self.world.on_rank0(choose):
            loop.restore(state or read_checkpoint(self.path(chosen)))

    def _save(self, name: str, loop: Loop, saved: list[Path]) -> None:
        """`saved` lists the loop's checkpoints, the newest first, and is updated in place."""
        state = loop.state()

        def write() -> None:
            path = self.claim(self.checkpoint(name, loop.steps_done).name)
            with _explaining_divergence(loop):
                write_checkpoint(path, state)
            saved.insert(0, path)
            while len(saved) > _CHECKPOINTS_KEPT:
                self.remove(saved.pop())
            if self.live_metrics:
                write_lines(self.folder / "metrics.jsonl", loop.metrics)

        self.world.on_rank0(write)

    @contextmanager
    def _tensorboard_log(self, name: str, step: int) -> Iterator[Callable[[Entry], None]]:
        if not (self.tensorboard and self.world.is_rank0):
            yield lambda entry: None
            return
        board = require("torch.utils.tensorboard", "tensorboard", "The setting tensorboard")
        # `purge_step` hides what an interrupted run logged after its last checkpoint.
        with board.SummaryWriter(self.folder / "tensorboard" / name, purge_step=step + 1) as writer:

            def record(entry: Entry) -> None:
                for key, value in entry.items():
                    if isinstance(value, float):
                        held_out = key == "loss" and entry.get("phase") == "architecture"
                        tag = "held-out loss" if held_out else key
                        writer.add_scalar(tag, value, entry["step"])

            yield record


@contextmanager
def _explaining_divergence(loop: Loop) -> Iterator[None]:
    try:
        yield
    except NotFiniteError as error:
        raise loop.diverged(str(error)) from None
