"""Measures choices of sublayers on the text that is set aside for choosing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...evaluate.data.cache import digest
from ...evaluate.tasks.distill import Excerpts, path_damage, path_losses
from ...evaluate.training.checkpointer import Workspace
from ...search_spaces import InputError
from ...supernet.pretrained.supernet import Kept, Slots


class Judge:
    """Every measurement is kept in the workspace, so a resumed search replays its way back."""

    def __init__(
        self, slots: Slots, excerpts: Excerpts, windows: int, workspace: Workspace
    ) -> None:
        self.slots, self.excerpts, self.workspace = slots, excerpts, workspace
        self.windows = min(windows, excerpts.count)
        self.seconds_recalled = 0.0  # that measurements took in earlier sittings

    def losses(self, paths: Sequence[Kept], numbers: range) -> list[float]:
        key = ["loss", paths, numbers.start, numbers.stop]
        return self._once(key, lambda: path_losses(self.slots, self.excerpts, numbers, paths))

    def damage(self, paths: Sequence[Kept], numbers: range) -> np.ndarray:
        """(paths, 2): the rise in loss, and the divergence from the whole model's predictions."""
        key = ["damage", paths, numbers.start, numbers.stop]
        found = self._once(key, lambda: path_damage(self.slots, self.excerpts, numbers, paths))
        return np.array(found)

    def likeness(self) -> list[float]:
        """For each slot, the mean cosine between its input and its output."""

        @torch.inference_mode()
        def measure() -> list[float]:
            totals = np.zeros(len(self.slots))
            for excerpt in self.excerpts.batches(range(self.windows)):
                x = self.slots.embed(excerpt.tokens)
                for slot in range(len(self.slots)):
                    x, before = self.slots.step(slot, x), x
                    totals[slot] += (
                        torch.cosine_similarity(x.float(), before.float(), -1).sum().item()
                    )
            return (totals / self.windows / self.slots.length).tolist()

        return self._once(["likeness"], measure)

    def _once(self, key: list[Any], measure: Callable[[], Any]) -> Any:
        def timed() -> dict[str, Any]:
            started, found = time.perf_counter(), measure()
            if not np.isfinite(found).all():
                raise InputError(
                    "The model's loss is not finite. Check that its weights are whole."
                )
            return {"found": found, "seconds": time.perf_counter() - started}

        name = f"prune-{digest(key)[:16]}"
        if record := self.workspace.recall(name):
            self.seconds_recalled += record["seconds"]
        else:
            self.workspace.remember(name, record := timed())
        return record["found"]
