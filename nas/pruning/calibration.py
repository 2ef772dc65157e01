"""What `narrow` measures before it looks at a budget. It stays with the run, for other budgets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...evaluate.config import Lengths
from ...evaluate.measure.memory import size_of
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.pretrained.base import AugmentedRows, RowWindows
from ...evaluate.tasks.text_windows import (
    EvenWindows,
    MixedWindows,
    ShortWindows,
    TextWindows,
    WindowBatch,
    Windows,
)
from ...evaluate.tasks.writing import sample_text
from ...evaluate.training.checkpoint_files import NotFiniteError
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ...search_spaces.architecture import BlockSpec
from ...supernet.pretrained.least_squares import Nested
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.refitting import narrowed, nest_each
from ...supernet.pretrained.sensitivity import Sensitivity, sensitivities
from ...supernet.pretrained.sizes import units_of
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import PruneConfig
from .evaluator import path_damage
from .memory import CALIBRATION_LENGTH, SAMPLED_AT_ONCE, SAMPLING_CACHE

PREFIX = "calibration-"  # of its files
# Windows to which nothing is fitted, as shares of those to which the terms are.
_HELD_OUT, _FISHER_SHARE = 1 / 2, 1 / 4
_SURVEY_TARGETS = 256  # on which a slot is emptied, if those windows hold so many
_HEALING_REPEATS = 4  # how often healing may meet each window that the model wrote
_OWN_WHEN_ADAPTING = 0.5  # at most: it learns the user's text only from the rest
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
        self.short_text = text  # what the measurements and the refit see
        if settings.context:
            assert isinstance(text, EvenWindows)
            self.short_text = ShortWindows(text, CALIBRATION_LENGTH)
        self.name = PREFIX + identity
        self._sorted: set[int] = set()

    @cached_property
    def windows(self) -> Windows:
        """The calibration windows, and then held-out ones."""
        return self.with_own_text(self._count, self.short_text)

    def healing_text(self, steps_done: int = 0) -> Windows:
        """In another order for a healing that goes on from an earlier one."""
        heal, text = self.settings.heal, self.text.reshuffled(steps_done)
        if isinstance(text, RowWindows):
            return AugmentedRows(text) if heal.augment else text
        if self.settings.method != "narrow" or self.settings.context or heal.cross_entropy == 1:
            return text
        count = max(1, heal.steps * heal.batch_size // _HEALING_REPEATS)
        return self.with_own_text(count, text, _OWN_WHEN_ADAPTING if heal.cross_entropy else 1)

    def with_own_text(self, count: int, text: Windows, largest_share: float = 1) -> Windows:
        """`text`, mixed with enough of the model's own for `count` windows in all."""
        share, length, seed = min(self.settings.own_text, largest_share), text.length, text.seed
        if self.original.family.masked or not share:
            return text
        assert isinstance(text, EvenWindows)

        def windows(tokens: Iterable[int]) -> TextWindows:
            return TextWindows(np.array(tokens), self.tokenizer, length, False, seed, "sampled")

        sampled, model = math.ceil(share * count), self.original.model
        precision: Any = str(model.dtype).removeprefix("torch.")
        cache = size_of(self.original, Lengths(batch_size=1, segment=length), precision).cache_bytes
        at_once = int(np.clip(SAMPLING_CACHE // cache, 1, SAMPLED_AT_ONCE))
        like = windows(range(length + 1))
        stories = self.settings.stories
        tokens = self.checkpointer.once(
            f"{self.name}-text-{seed}-{sampled}",
            lambda: sample_text(model, self.tokenizer, like, sampled, seed, at_once, stories),
        )
        return MixedWindows(text, windows(tokens), share)

    @cached_property
    def supernet(self) -> PretrainedSupernet:
        """The original, with the terms that its narrowed candidates need."""
        names = [f"{self.name}-{slot}" for slot in range(len(self.original.blocks))]
        if not all(map(self.checkpointer.has_tensors, names)):
            each = nest_each(self.original, self.batches(), self._sensitivities)
            with Bar("calibration", len(names)) as bar, _finite():
                for name, terms in zip(names, each, strict=True):
                    # They only rank sizes, for which 16 bits are plenty.
                    small = {k: getattr(terms, k).bfloat16() for k in ("whitening", "outputs")}
                    self.checkpointer.remember_tensors(name, terms._asdict() | small)
                    bar.advance()
        self.original.terms = self._terms
        return self.original

    @cached_property
    def _sensitivities(self) -> list[Sensitivity]:
        """None for a language model, which reads every token and gains nothing from them."""
        if not self.original.family.task:
            return []
        count = min(self.settings.calibration, self.windows.count)
        objective, random = self.windows.objective, self._random()

        def probe(batch: WindowBatch, hidden: Tensor) -> Tensor:
            bar.advance()
            predicted = objective.predict(self.original.head, hidden, batch.scored)
            return objective.probe(predicted, random)

        with Bar("gradients", count) as bar, _finite():
            batches = self.windows.batches(range(count))
            return sensitivities(self.original, [(b.tokens, partial(probe, b)) for b in batches])

    def _random(self) -> torch.Generator:
        return torch.Generator(self.original.device).manual_seed(self.text.seed)

    def _terms(self, slot: int) -> Nested:
        terms = Nested(**self.checkpointer.mapped_tensors(f"{self.name}-{slot}"))
        if slot not in self._sorted:
            return terms
        channels = self.original.sublayers[slot].channels(terms.order)
        return terms._replace(
            order=terms.order.sort().values, whitening=terms.whitening[:, channels]
        )

    @cached_property
    def damage_alone(self) -> list[np.ndarray]:
        """For each slot and size, the KL divergence from the original if all else is whole."""
        return list(map(np.array, self.checkpointer.once(f"{self.name}-damage", self._survey)))

    def refitted(self, blocks: Sequence[BlockSpec]) -> PretrainedNetwork:
        """A copy of the original, narrowed to `blocks`: one for each slot. Empty slots remain.

        It sorts the original's units, so that the two models can share those that stay.
        """
        sublayers = self.original.sublayers
        counts = list(map(units_of, sublayers, blocks))
        cut = [slot for slot, count in enumerate(counts) if 0 < count < sublayers[slot].units]
        self.sort_units(cut)
        units = [
            self._terms(slot).order[:count] if slot in cut else torch.arange(count)
            for slot, count in enumerate(counts)
        ]
        batches, first_tokens = self.refit_batches(), self._first_token_weights
        with Bar("refit", len(blocks)) as bar:
            return narrowed(self.original, units, batches, bar.advance, first_tokens)

    def sort_units(self, slots: Iterable[int]) -> None:
        """Put these slots' units in the order in which they stay.

        That changes the original's rounding. So all that is measured on it comes first, and a
        resumed run gives the same bits.
        """
        supernet, _ = self.supernet, self._first_token_weights
        if not supernet.windows:  # Beside windows, a race chooses the width.
            _ = self.damage_alone
        for slot in slots:
            sublayer = supernet.sublayers[slot]
            if slot not in self._sorted and sublayer.units > 1 and not sublayer.has_head_biases:
                sublayer.narrow(supernet.terms(slot).order)
                self._sorted.add(slot)

    @cached_property
    def _first_token_weights(self) -> list[float]:
        return self.checkpointer.once(
            f"{self.name}-firsts", lambda: [slot.first_token for slot in self._sensitivities]
        )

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
        wanted, mixed, text = self.settings.refit, self.windows, self.short_text
        count = min(wanted, self._count, mixed.count)
        used = count if mixed is text else count - math.floor(count * self.settings.own_text)
        more = range(used, min(text.count, used + wanted - count))
        return [b.tokens for b in (*mixed.batches(range(count)), *text.batches(more))]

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
        emptied = [self.original.without(whole, slot) for slot in range(len(whole))]
        wanted = math.ceil(_SURVEY_TARGETS / self.windows.targets)
        count = max(2, min(wanted, math.ceil(_FISHER_SHARE * self.settings.calibration)))
        with Bar("survey", None):
            measured = path_damage(self.original, self.windows, self._held_out(count), emptied)
        return [
            (row * (max(divergence, _LEAST) / row[0]) ** (row / row[0]).clip(max=1)).tolist()
            for row, (_, divergence) in zip(fisher, measured, strict=True)
        ]

    def _fisher(self) -> list[np.ndarray]:
        """Half the squared change in the loss of targets that are drawn from the model."""
        supernet, count = self.supernet, math.ceil(_FISHER_SHARE * self.settings.calibration)
        totals, targets = [np.zeros(len(sizes)) for sizes in supernet.sizes], 0
        objective, random = self.windows.objective, self._random()
        with Bar("sensitivity", count) as bar:
            for batch in self.windows.batches(self._held_out(count)):
                hidden, gates = supernet.gated_hidden(batch.tokens, supernet.whole)
                predicted = objective.predict(supernet.head, hidden, batch.scored)
                objective.probe(predicted, random).backward()
                for sums, slot in zip(totals, gates, strict=True):
                    sums += slot.loss_by_size().square().sum((0, 1)).cpu().numpy() / 2
                targets += len(predicted)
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
