"""Measures choices of sublayers on the text that is set aside for choosing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...evaluate.data.cache import digest
from ...evaluate.tasks.distill import TextWindows, path_damage, path_losses
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet


class Evaluator:
    """The checkpointer stores every measurement, so a resumed search replays them and goes on."""

    def __init__(
        self,
        supernet: PretrainedSupernet,
        text_windows: TextWindows,
        windows: int,
        checkpointer: Checkpointer,
    ) -> None:
        self.supernet, self.text_windows, self.checkpointer = supernet, text_windows, checkpointer
        self.windows = min(windows, text_windows.count)
        self.seconds_recalled = 0.0  # that the replayed measurements took when they were made

    def losses(self, paths: Sequence[Kept], numbers: range) -> list[float]:
        key = ["loss", paths, numbers.start, numbers.stop]
        return self._once(
            key, lambda: path_losses(self.supernet, self.text_windows, numbers, paths)
        )

    def damage(self, paths: Sequence[Kept], numbers: range) -> np.ndarray:
        """(paths, 2): the rise in loss, and the KL divergence from the whole model."""
        key = ["damage", paths, numbers.start, numbers.stop]
        found = self._once(
            key, lambda: path_damage(self.supernet, self.text_windows, numbers, paths)
        )
        return np.array(found)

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

        return self._once(["likeness"], measure)

    def _once(self, key: list[Any], measure: Callable[[], Any]) -> Any:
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
