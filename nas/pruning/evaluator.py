"""Measures the paths of a pretrained supernet, on the text that is set aside for choosing."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import nll_loss

from ...evaluate.data.cache import digest
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.text_windows import Windows
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..costs.space import SupernetPath
from ..methods.halving import Entrant, race, total_steps
from ..runs.run import Result

Paths = Sequence[SupernetPath]


@torch.inference_mode()
def path_losses(
    supernet: PretrainedSupernet, windows: Windows, numbers: range, paths: Paths
) -> list[float]:
    """Each path's loss on the windows `numbers`, in nats a token."""
    if not windows.objective.has_targets:
        return [loss for loss, _ in path_damage(supernet, windows, numbers, paths)]
    totals, count = np.zeros(len(paths)), 0
    for batch in windows.batches(numbers):
        targets = batch.targets.to(supernet.device)
        for index, hidden in supernet.each_hidden(batch.tokens, paths):
            predicted = windows.objective.predict(supernet.head, hidden, batch.scored)
            totals[index] += nll_loss(predicted, targets, reduction="sum").item()
        count += len(targets)
    return (totals / count).tolist()


@torch.inference_mode()
def path_damage(
    supernet: PretrainedSupernet, windows: Windows, numbers: range, paths: Paths
) -> list[list[float]]:
    """For each path, its rise in loss over the unpruned model, and its divergence from it."""
    totals, count = np.zeros((1 + len(paths), 2)), 0
    for batch in windows.batches(numbers):
        for index, hidden in supernet.each_hidden(batch.tokens, [supernet.whole, *paths]):
            predicted = windows.objective.predict(supernet.head, hidden, batch.scored)
            if index == 0:
                compare = windows.objective.comparison_with(predicted, batch.targets)
            totals[index] += len(batch.targets) * np.array(compare(predicted))
        count += len(batch.targets)
    return ((totals[1:] - totals[0]) / count).tolist()


class Evaluator:
    """The checkpointer stores every measurement, so a resumed search replays them and goes on."""

    def __init__(
        self,
        supernet: PretrainedSupernet,
        windows: Windows,
        window_count: int,
        checkpointer: Checkpointer,
    ) -> None:
        self.supernet, self.windows, self.checkpointer = supernet, windows, checkpointer
        self.window_count = min(window_count, windows.count)  # for a usual measurement
        self.seconds_recalled = 0.0  # that the replayed measurements took when they were made
        self.windows_used = 0

    def unused_windows(self, count: int) -> range:
        self.windows_used += count
        return range(self.windows_used - count, self.windows_used)

    def losses(self, paths: Paths, numbers: range) -> list[float]:
        key = ["loss", list(map(self.key_of, paths)), numbers.start, numbers.stop]
        return self.once(key, partial(path_losses, self.supernet, self.windows, numbers, paths))

    def damage(self, paths: Paths, numbers: range) -> np.ndarray:
        """(paths, 2): the rise in loss, and the KL divergence from the whole model."""
        key = ["damage", list(map(self.key_of, paths)), numbers.start, numbers.stop]
        measure = partial(path_damage, self.supernet, self.windows, numbers, paths)
        return np.array(self.once(key, measure))

    def race(
        self, paths: Paths, first: int, counts_loss: bool = True
    ) -> tuple[SupernetPath, list[Result]]:
        """Successive halving, from `first` windows. Returns the winner, and a row for each path."""
        entrants = [Entrant(path, "search") for path in paths]
        sums = dict.fromkeys(entrants, np.zeros(2))

        def measure(running: list[Entrant], windows: int) -> list[float | None]:
            added = windows - running[0].steps
            damage = self.damage([entrant.path for entrant in running], self.unused_windows(added))
            for entrant, pair in zip(running, damage, strict=True):
                sums[entrant] = sums[entrant] + added * pair
                bar.advance(added)
            # The loss is what counts, but on few windows the divergence is the less noisy.
            trust = windows / (windows + 2) if counts_loss else 0
            return [float(sums[entrant] @ [trust, 1 - trust]) / windows for entrant in running]

        with Bar("race", total_steps(len(entrants), first)) as bar:
            standings = race(entrants, first, measure, retire=lambda entrant: None)
        return standings[0].path, [self._row(entrant) for entrant in standings if entrant.losses]

    def _row(self, entrant: Entrant) -> Result:
        slots = enumerate(entrant.path, 1)
        return {
            "architecture": str(self.supernet.architecture_of(entrant.path)),
            "empty": [slot for slot, choice in slots if choice == self.supernet.empty],
            "windows": entrant.steps,
            "damage": entrant.losses,
        }

    def cosine_similarities(self) -> list[float]:
        """For each slot, the mean cosine similarity of its input and its output."""

        @torch.inference_mode()
        def measure() -> list[float]:
            totals = np.zeros(len(self.supernet.blocks))
            for batch in self.windows.batches(range(self.window_count)):
                x = self.supernet.embedding(batch.tokens)
                for slot, block in enumerate(self.supernet.blocks):
                    before, x = x, block(x)
                    cosines = torch.cosine_similarity(x.float(), before.float(), -1)
                    totals[slot] += cosines.sum().item()
            return (totals / self.window_count / self.windows.length).tolist()

        return self.once(["likeness"], measure)

    def key_of(self, path: SupernetPath) -> list[int]:
        """A path as checkpoints name it: each slot's candidate, units, or whether it is filled."""
        if self.supernet.windows:
            return list(path)
        units = self.supernet.units(path)
        return units if self.supernet.narrows else list(map(bool, units))

    def once(self, key: list[Any], measure: Callable[[], Any]) -> Any:
        name = f"prune-{digest(key)[:16]}"
        if record := self.checkpointer.recall(name):
            self.seconds_recalled += record["seconds"]
            return record["found"]
        started, value = time.perf_counter(), measure()
        if not np.isfinite(value).all():
            raise InputError("The model's loss is not finite. Check that its weights are whole.")
        self.checkpointer.remember(name, {"found": value, "seconds": time.perf_counter() - started})
        return value
