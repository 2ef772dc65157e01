"""What `narrow` measures before it looks at a budget. It stays with the run, for other budgets."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import path_damage
from ...evaluate.tasks.pretrained.augmented import AugmentedRows
from ...evaluate.tasks.pretrained.base import RowWindows
from ...evaluate.tasks.text_windows import (
    EvenWindows,
    MixedWindows,
    TextWindows,
    WindowBatch,
    Windows,
)
from ...evaluate.tasks.writing import own_text
from ...evaluate.training.checkpointer import Checkpointer, NotFiniteError
from ...search_spaces import InputError
from ...supernet.pretrained.least_squares import Nested
from ...supernet.pretrained.nested import NestedSupernet, lost_by_size
from ...supernet.pretrained.refitting import narrowed, nest_each
from ...supernet.pretrained.sensitivity import Sensitivity, sensitivities
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config.schema import PruneConfig
from .budget import without
from .memory import SAMPLED_AT_ONCE, SAMPLING_CACHE
from .pricing import total

PREFIX = "calibration-"  # of its files
# Windows to which nothing is fitted, as shares of those to which the terms are.
_HELD_OUT, _FISHER_SHARE = 1 / 2, 1 / 4
_SURVEY_TARGETS = (
    256  # on which a slot is emptied, if the windows of the Fisher information hold them
)
_HEALING_REPEATS = 4  # how often healing may meet each window that the model wrote
_LEAST = 1e-9


class Calibration:
    """`identity` names all that the measurements depend on, so that no others pass for them."""

    def __init__(
        self,
        original: PretrainedSupernet,
        tokenizer: Any,
        text: Windows,
        settings: PruneConfig,
        checkpointer: Checkpointer,
        identity: str,
    ) -> None:
        self.original, self.tokenizer, self.text = original, tokenizer, text
        self.settings, self.checkpointer = settings, checkpointer
        self.name = PREFIX + identity
        self._sorted: set[int] = set()

    @cached_property
    def windows(self) -> Windows:
        """The calibration windows, and then held-out ones."""
        return self.with_own_text(self._count, self.text)

    def healing_text(self, steps_done: int = 0) -> Windows:
        """In another order for a healing that goes on from an earlier one."""
        heal, text = self.settings.heal, self.text.reshuffled(steps_done)
        if isinstance(text, RowWindows):
            return AugmentedRows(text) if heal.augment else text
        if self.settings.method != "narrow":
            return text
        return self.with_own_text(max(1, heal.steps * heal.batch_size // _HEALING_REPEATS), text)

    def with_own_text(self, count: int, text: Windows) -> Windows:
        """`text`, mixed with enough of the model's own for `count` windows in all."""
        share, length, seed = self.settings.own_text, text.length, text.seed
        if self.original.family.masked or not share:
            return text
        assert isinstance(text, EvenWindows)

        def windows(tokens: Iterable[int]) -> TextWindows:
            return TextWindows(np.array(tokens), self.tokenizer, length, False, seed, "sampled")

        own, model = math.ceil(share * count), self.original.model
        at_once = int(np.clip(SAMPLING_CACHE // total(self.original, "cache"), 1, SAMPLED_AT_ONCE))
        like = windows(range(length + 1))
        tokens = self.checkpointer.once(
            f"{self.name}-text-{seed}-{own}",
            lambda: own_text(model, self.tokenizer, like, own, seed, at_once),
        )
        return MixedWindows(text, windows(tokens), share)

    @cached_property
    def supernet(self) -> NestedSupernet:
        names = [f"{self.name}-{slot}" for slot in range(len(self.original))]
        if not all(map(self.checkpointer.has_tensors, names)):
            each = nest_each(self.original, self.batches(), self._sensitivities)
            with Bar("calibration", len(names)) as bar, _finite():
                for name, terms in zip(names, each, strict=True):
                    # They only rank sizes, for which 16 bits are plenty.
                    small = {k: getattr(terms, k).bfloat16() for k in ("whitening", "outputs")}
                    self.checkpointer.remember_tensors(name, terms._asdict() | small)
                    bar.advance()
        return NestedSupernet(self.original, self._terms)

    @cached_property
    def _sensitivities(self) -> list[Sensitivity]:
        """None for a language model, which reads every token and gains nothing from them."""
        if not self.original.family.task:
            return []
        count = min(self.settings.calibration, self.windows.count)
        objective, random = self.windows.objective, self._random()

        def probe(batch: WindowBatch, hidden: Tensor) -> Tensor:
            bar.advance()
            found = objective.predict(self.original.head, hidden, batch.scored)
            return objective.probe(found, random)

        with Bar("gradients", count) as bar, _finite():
            batches = self.windows.batches(range(count))
            return sensitivities(self.original, [(b.tokens, partial(probe, b)) for b in batches])

    def _random(self) -> torch.Generator:
        return torch.Generator(self.original.model.device).manual_seed(self.text.seed)

    def _terms(self, slot: int) -> Nested:
        terms = Nested(**self.checkpointer.mapped_tensors(f"{self.name}-{slot}"))
        if slot not in self._sorted:
            return terms
        channels = self.original.sublayers[slot].channels(terms.order)
        return terms._replace(
            order=terms.order.sort().values, whitening=terms.whitening[:, channels]
        )

    @cached_property
    def alone(self) -> list[np.ndarray]:
        """For each slot and size, the KL divergence from the original if all else is whole."""
        found = self.checkpointer.once(f"{self.name}-damage", self._survey)
        return [np.array(own) for own in found]

    def narrowed(self, kept: Kept) -> PretrainedSupernet:
        """It sorts the original's units, so that the two models can share those that stay."""
        sizes = enumerate(zip(self.original.sublayers, kept, strict=True))
        self.sort(cut := [slot for slot, (own, count) in sizes if 0 < count < own.units])
        units = [
            self.supernet.terms(slot).order[:count] if slot in cut else torch.arange(count)
            for slot, count in enumerate(kept)
        ]
        with Bar("refit", len(kept)) as bar:
            return narrowed(self.original, units, self.refit_batches(), bar.advance, self._firsts)

    def sort(self, slots: Iterable[int]) -> None:
        """Put these slots' units in the order in which they stay.

        That changes the original's rounding. So all that is measured on it comes first, and a
        resumed run gives the same bits.
        """
        supernet, _, _ = self.supernet, self.alone, self._firsts
        for slot in slots:
            own = self.original.sublayers[slot]
            if slot not in self._sorted and own.units > 1 and not own.has_head_biases:
                own.narrow(supernet.terms(slot).order)
                self._sorted.add(slot)

    @cached_property
    def _firsts(self) -> list[float]:
        name = f"{self.name}-firsts"
        return self.checkpointer.once(name, lambda: [own.first for own in self._sensitivities])

    def files(self) -> list[Path]:
        return sorted(self.checkpointer.path(".").glob(f"{self.name}-*"))

    def batches(self) -> list[Tensor]:
        count = min(self.settings.calibration, self.windows.count)
        return [batch.tokens for batch in self.windows.batches(range(count))]

    def refit_batches(self) -> list[Tensor]:
        """The held-out windows too, and then more of the user's, which cost nothing to write.

        Every sublayer's fit adds its noise to the stream, so this wants much more text than the
        choice of sizes does.
        """
        wanted, mixed = self.settings.refit, self.windows
        count = min(wanted, self._count, mixed.count)
        used = count if mixed is self.text else count - math.floor(count * self.settings.own_text)
        more = range(used, min(self.text.count, used + wanted - count))
        return [b.tokens for b in (*mixed.batches(range(count)), *self.text.batches(more))]

    @property
    def _count(self) -> int:
        return math.ceil((1 + _HELD_OUT) * self.settings.calibration)

    def _held_out(self, count: int) -> range:
        """On fitted windows, a cut in an early layer shows only half of its damage."""
        return range(self.settings.calibration, self.settings.calibration + count)

    def _survey(self) -> list[list[float]]:
        """The Fisher information holds for small cuts, and emptying the slot is measured.

        Between the two, the correction grows with the cut.
        """
        fisher, whole = self._fisher(), self.original.whole
        emptied = [without(whole, slot) for slot in range(len(whole))]
        wanted = math.ceil(_SURVEY_TARGETS / self.windows.targets)
        count = max(2, min(wanted, math.ceil(_FISHER_SHARE * self.settings.calibration)))
        with Bar("survey", None):
            measured = path_damage(self.original, self.windows, self._held_out(count), emptied)
        return [
            (own * (max(divergence, _LEAST) / own[0]) ** (own / own[0]).clip(max=1)).tolist()
            for own, (_, divergence) in zip(fisher, measured, strict=True)
        ]

    def _fisher(self) -> list[np.ndarray]:
        """Half the squared change in the loss of targets that are drawn from the model."""
        supernet, count = self.supernet, math.ceil(_FISHER_SHARE * self.settings.calibration)
        totals, targets = [np.zeros(len(sizes)) for sizes in supernet.ladders], 0
        objective, random = self.windows.objective, self._random()
        with Bar("sensitivity", count) as bar:
            for batch in self.windows.batches(self._held_out(count)):
                hidden, gates = supernet.gated(batch.tokens, supernet.whole)
                found = objective.predict(supernet.head, hidden, batch.scored)
                objective.probe(found, random).backward()
                for sums, own in zip(totals, gates, strict=True):
                    sums += lost_by_size(own).square().sum((0, 1)).cpu().numpy() / 2
                targets += len(found)
                bar.advance(min(self.windows.at_once, len(batch.tokens)))
        return [sums / targets + _LEAST * (np.arange(len(sums)) == 0) for sums in totals]


@contextmanager
def _finite() -> Iterator[None]:
    try:
        yield
    except (torch.linalg.LinAlgError, NotFiniteError):
        raise InputError(
            "The model's activations are not finite. Check that its weights are whole."
        ) from None
