"""Heals a pruned model in rounds, and keeps each only if it is better on held-out windows."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...evaluate.config import HealConfig
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import Healing
from ...evaluate.tasks.planted import QUARTERS, PlantedWindows
from ...evaluate.tasks.text_windows import EvenWindows, Windows
from ...supernet.pretrained.families import own_window
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.onednn import fast_products, usual_products
from ..runs.run import Result
from .calibration import Calibration
from .scoring import held_out_loss

_LEAST_GAIN = 0.2  # of the loss beyond the original's, for which another round follows
_LR_DECAY = 0.5  # from round to round
SHORTEST_ROW, _CLOSING_ROW = 256, 2048  # tokens, for sliding windows
_CLOSING_PART = 6  # The closing round has one in so many of a round's steps.


class Pruned(NamedTuple):
    network: PretrainedNetwork
    fields: Result  # of the result, as far as they are known
    log: list[Result]


@dataclass
class Healer:
    calibration: Calibration
    held_out: Windows
    name: str  # of its checkpoints
    as_stored: Callable[[PretrainedNetwork], PretrainedNetwork]  # rounds the weights
    shard: bool = False  # as `train.shard`

    def heal(self, pruned: Pruned) -> Pruned:
        """A first round that is not kept shows in the fields. A later one leaves no trace."""
        settings = self.calibration.settings.heal
        if not settings.steps:
            return pruned
        with fast_products(pruned.network.device):
            pruned = self.round(pruned, 0)
            number, pays = 1, self._has_paid(pruned)
            while number < settings.rounds and pays:
                healed = self.round(pruned, number)
                pruned = healed if healed.fields["healing"]["kept"] else pruned
                number, pays = number + 1, self._has_paid(healed)
            return self.close(pruned, number) if settings.rounds > 1 else pruned

    def close(self, pruned: Pruned, number: int) -> Pruned:
        """A few steps on long rows. Short ones lack the many keys among which a copy is found."""
        if not (window := pruned.fields.get("sliding_window")):
            return pruned
        longest = min(self.held_out.length, max(_CLOSING_ROW, QUARTERS * window))
        done = pruned.fields["healing"]
        if not done["kept"] or self._row_length(window, done["rounds"] - 1) >= longest:
            return pruned
        healed = self.round(pruned, number, longest)
        return healed if healed.fields["healing"]["kept"] else pruned

    def round(self, pruned: Pruned, number: int, closing_length: int = 0) -> Pruned:
        """`number` counts this healing's rounds, and the fields those of earlier healings too."""
        original, checkpointer = self.calibration.original, self.calibration.checkpointer
        settings = self._settings(number, bool(closing_length))
        before = pruned.fields.get("healing") or {}
        done, rounds = before.get("steps", 0), before.get("rounds", 0)
        text = self.calibration.healing_text(done)
        if (window := pruned.fields.get("sliding_window")) and settings.cross_entropy < 1:
            assert isinstance(text, EvenWindows)
            length = closing_length or self._row_length(window, rounds)
            text = PlantedWindows(text, length, throughout=True)
        healing = Healing(original, pruned.network, text, settings, checkpointer.world, self.shard)
        products = usual_products() if original.autocasts else nullcontext()
        title = f"healing, round {number + 1}" if settings.rounds > 1 else "healing"
        with Bar(title, settings.steps, "healing") as bar, products:
            checkpointer.run_loop(self.name + (f"-round-{number}" if number else ""), healing, bar)
        summary: Result = {
            "steps": done + settings.steps,
            "rounds": rounds + 1,
            "parameters": sum(weight.numel() for weight in healing.model.parameters()),
            "seconds": before.get("seconds", 0) + healing.seconds,
            "kept": True,
        }
        healed = self.as_stored(healing.model.merged())
        if self.held_out.count:
            old = before["held_out_loss"]["after"] if number else self._loss(pruned.network)
            new = self._loss(healed)
            summary |= {"kept": new <= old, "held_out_loss": {"before": old, "after": new}}
        adapts = summary["kept"] and settings.cross_entropy
        summary["adapted"] = bool(adapts or before.get("adapted"))
        log = [entry | {"step": done + entry["step"]} for entry in healing.metrics]
        network = healed if summary["kept"] else pruned.network
        return Pruned(network, pruned.fields | {"healing": summary}, pruned.log + log)

    def _row_length(self, window: int, rounds_done: int) -> int:
        """Short rows mend most, with the window cut to a quarter of them.

        That would also cut the windows that the original has, which need no healing.
        """
        has_own = own_window(self.calibration.original.model.config)
        return max(SHORTEST_ROW, QUARTERS * window if has_own else window) << rounds_done

    def _settings(self, number: int, closes: bool) -> HealConfig:
        original, settings = self.calibration.original, self.calibration.settings.heal
        # After whole sublayers have gone without a refit, the residual streams do not compare.
        hidden = settings.hidden if original.narrows or original.windows else 0
        steps = math.ceil(settings.steps / _CLOSING_PART) if closes else settings.steps
        lr = settings.lr * _LR_DECAY**number
        return settings.model_copy(update={"hidden": hidden, "steps": steps, "lr": lr})

    @cached_property
    def _judged(self) -> Windows:
        """Sliding windows are judged at the real context, by their divergence on planted copies."""
        settings = self.calibration.settings
        if not settings.context or settings.heal.cross_entropy:
            return self.held_out
        assert isinstance(self.held_out, EvenWindows)
        return PlantedWindows(self.held_out, settings.context, throughout=True)

    def _loss(self, network: PretrainedNetwork) -> float:
        with Bar("held-out loss", None):
            return held_out_loss(self.calibration.original, network, self._judged)

    @cached_property
    def _original_loss(self) -> float:
        return self._loss(self.calibration.original) if self._judged.objective.has_targets else 0

    def _has_paid(self, healed: Pruned) -> bool:
        if not self.held_out.count or self.calibration.settings.heal.rounds == 1:
            return False
        before, after = map(healed.fields["healing"]["held_out_loss"].get, ("before", "after"))
        return before - after > _LEAST_GAIN * abs(before - self._original_loss)
