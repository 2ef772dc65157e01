"""`--dry-run`: a run in a scratch folder, whose loops are cut short and whose result is a plan."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from ...evaluate.runtime import rehearsal
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import show_note
from ...evaluate.runtime.world import World
from ..config.schema import Config
from .run import Result


@dataclass
class DryRun:
    folder: Path
    counts: rehearsal.Rehearsal
    memory: rehearsal.PeakMemory
    started: float = 0
    settings: Result = field(default_factory=dict)
    device: str = "cpu"

    def start(self, config: Config, data: Result) -> None:
        """Once the data is read. Its tokens are cached by then, for the real run too."""
        self.settings = {"config": config.model_dump(mode="json"), "data": data}
        self.started, self.device = time.monotonic(), config.device

    def plan(self, kind: str) -> Result:
        device = pick_device(self.device)
        return {"kind": kind, "dry_run": True, **self.settings} | {
            "tokens": self.counts.tokens,
            "bytes": self.memory.bytes_on(device),
            "device": str(device),
            "seconds": rehearsal.clock() - self.started,
        }


@contextmanager
def rehearsed(out: str | Path | None, world: World, may_exist: bool) -> Iterator[DryRun]:
    """`out` is the real run's folder, which stays as it is."""
    if out is not None and Path(out, "config.yaml").exists():
        then = "The plan is for the whole run." if may_exist else "Add --overwrite, or --resume."
        show_note(f"{out} already holds a run. {then}")
    with ExitStack() as stack:
        folder = world.on_rank0(lambda: stack.enter_context(TemporaryDirectory()))
        counts = stack.enter_context(rehearsal.rehearsing())
        yield DryRun(Path(folder), counts, stack.enter_context(rehearsal.PeakMemory()))
