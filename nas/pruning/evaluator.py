"""Measures choices of sublayers on the text that is set aside for choosing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...evaluate.data.cache import digest
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import path_damage, path_losses
from ...evaluate.tasks.text_windows import Windows
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import Architecture, InputError
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..methods.halving import Entrant, race, total_steps
from ..runs.run import Result


class Evaluator:
    """The checkpointer stores every measurement, so a resumed search replays them and goes on."""

    def __init__(
        self,
        supernet: PretrainedSupernet,
        text_windows: Windows,
        windows: int,
        checkpointer: Checkpointer,
    ) -> None:
        self.supernet, self.text_windows, self.checkpointer = supernet, text_windows, checkpointer
        self.windows = min(windows, text_windows.count)
        self.seconds_recalled = 0.0  # that the replayed measurements took when they were made
        self.windows_used = 0

    def fresh(self, count: int) -> range:
        """The numbers of the next `count` windows."""
        self.windows_used += count
        return range(self.windows_used - count, self.windows_used)

    def losses(self, paths: Sequence[Kept], numbers: range) -> list[float]:
        key = ["loss", paths, numbers.start, numbers.stop]
        return self.once(key, lambda: path_losses(self.supernet, self.text_windows, numbers, paths))

    def damage(self, paths: Sequence[Kept], numbers: range) -> np.ndarray:
        """(paths, 2): the rise in loss, and the KL divergence from the whole model."""
        key = ["damage", paths, numbers.start, numbers.stop]
        found = self.once(
            key, lambda: path_damage(self.supernet, self.text_windows, numbers, paths)
        )
        return np.array(found)

    def race(self, choices: Sequence[Kept], first: int) -> list[Entrant]:
        """Successive halving, from `first` windows. Returns the entrants, winner first."""
        entrants = [Entrant(kept, "search") for kept in choices]
        sums = dict.fromkeys(entrants, np.zeros(2))

        def measure(running: list[Entrant], windows: int) -> list[float | None]:
            added = windows - running[0].steps
            found = self.damage([entrant.path for entrant in running], self.fresh(added))
            for entrant, pair in zip(running, found, strict=True):
                sums[entrant] = sums[entrant] + added * pair
                bar.advance(added)
            # The loss is what counts, but on few windows the divergence is the less noisy.
            trust = windows / (windows + 2)
            return [float(sums[entrant] @ [trust, 1 - trust]) / windows for entrant in running]

        with Bar("race", total_steps(len(entrants), first)) as bar:
            return race(entrants, first, measure, retire=lambda entrant: None)

    def likeness(self) -> list[float]:
        """For each slot, the mean cosine similarity of its input and its output."""

        @torch.inference_mode()
        def measure() -> list[float]:
            totals = np.zeros(len(self.supernet))
            for batch in self.text_windows.batches(range(self.windows)):
                x = self.supernet.embed(batch.tokens)
                for slot in range(len(self.supernet)):
                    before = x
                    x = self.supernet.step(slot, x)
                    cosines = torch.cosine_similarity(x.float(), before.float(), -1)
                    totals[slot] += cosines.sum().item()
            return (totals / self.windows / self.supernet.length).tolist()

        return self.once(["likeness"], measure)

    def once(self, key: list[Any], measure: Callable[[], Any]) -> Any:
        def timed() -> dict[str, Any]:
            started = time.perf_counter()
            found = measure()
            if not np.isfinite(found).all():
                raise InputError(
                    "The model's loss is not finite. Check that its weights are whole."
                )
            return {"found": found, "seconds": time.perf_counter() - started}

        name = f"prune-{digest(key)[:16]}"
        if record := self.checkpointer.recall(name):
            self.seconds_recalled += record["seconds"]
        else:
            self.checkpointer.remember(name, record := timed())
        return record["found"]


def standings(order: list[Entrant], architecture: Callable[[Kept], Architecture]) -> list[Result]:
    """A race's entrants, for the report."""
    return [
        {
            "architecture": str(architecture(entrant.path)),
            "empty": [slot + 1 for slot, stays in enumerate(entrant.path) if not stays],
            "windows": entrant.steps,
            "damage": entrant.losses,
        }
        for entrant in order
        if entrant.losses
    ]
