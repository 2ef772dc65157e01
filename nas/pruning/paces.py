"""How long the kinds of work take that a pruning is made of: timed on a few windows, or guessed."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch

from ...evaluate.runtime.rehearsal import clock
from ...evaluate.tasks.distill import Healing
from ...evaluate.tasks.pretrained.base import by_length
from ...evaluate.tasks.text_windows import EvenWindows, ShortWindows, Windows
from ...supernet.pretrained.network import PretrainedStream
from ...supernet.pretrained.onednn import fast_products, usual_products
from ...supernet.pretrained.refitting import narrowed, nest_each
from ...supernet.pretrained.supernet import PretrainedSupernet
from .assessment import Assessment
from .memory import CALIBRATION_LENGTH
from .task_metrics import Scorer

_SAMPLED = 6  # batches that are timed


@dataclass
class Paces:
    """Seconds if `timed`, and otherwise guesses in passes of one window through the blocks."""

    original: PretrainedSupernet
    assessment: Assessment
    timed: bool

    def of(self, work: Callable[[], object], guess: float, warms_up: bool = True) -> float:
        if not self.timed:
            return guess
        with fast_products(self.original.device):
            if warms_up:
                work()
            started = clock()
            work()
        return clock() - started

    @cached_property
    def text(self) -> Windows:
        text = self.assessment.choosing
        if self.assessment.config.prune.context and isinstance(text, EvenWindows):
            return ShortWindows(text, CALIBRATION_LENGTH)
        return text

    @cached_property
    def batches(self) -> list[torch.Tensor]:
        return [batch.tokens for batch in self.text.batches(range(_SAMPLED * self.text.at_once))]

    @cached_property
    def window_tokens(self) -> float:
        return np.mean([tokens.shape[:2].numel() for tokens in self.batches]) / self.text.at_once

    @cached_property
    def blocks(self) -> float:
        @torch.inference_mode()
        def work() -> None:
            for tokens in self.batches:
                self.original.hidden(tokens)

        windows = _SAMPLED * self.text.at_once
        return self.of(work, windows) / windows

    @cached_property
    def head(self) -> float:
        """A window's predictions, and their comparison with the original's."""
        text, original = self.text, self.original
        batch = text.get(range(text.at_once))

        @torch.inference_mode()
        def work() -> None:
            predicted = text.objective.predict(original.head, hidden, batch.scored)
            text.objective.comparison_with(predicted, batch.targets)(predicted)

        shape = *batch.scored.shape, original.config.d_model
        hidden = torch.ones(shape, device=original.device, dtype=original.dtype)
        in_blocks = sum(weight.numel() for weight in original.blocks.parameters())
        share = 0 if original.family.task else original.vocabulary * hidden.shape[2] / in_blocks
        return self.of(work, share * text.at_once) / text.at_once

    def row(self, length: int) -> float:
        """One row by itself through the blocks."""
        tokens = torch.zeros(1, length, dtype=torch.long)
        work = torch.inference_mode()(partial(self.original.hidden, tokens))
        return self.of(work, length / self.window_tokens, warms_up=length < 1024)

    def layer_by_layer(
        self, work: Callable[[list[torch.Tensor]], object], guess: float, windows: int
    ) -> float:
        """`work` takes the first layer through some batches, and then solves for its weights."""
        layers, batches = len(self.original.blocks) / 2, windows / self.text.at_once
        if not self.timed:
            return guess * windows
        few = self.of(partial(work, self.batches), 0)
        many = self.of(partial(work, 4 * self.batches), 0, warms_up=False)
        each = max(many - few, many / 4) / (3 * _SAMPLED)
        return layers * (each * batches + max(0, few - _SAMPLED * each))

    def calibration(self, windows: int) -> float:
        return self.layer_by_layer(lambda b: [*islice(nest_each(self.original, b), 2)], 2, windows)

    def refit(self, windows: int, cost: float) -> float:
        units = [torch.arange(math.ceil(cost * each.units)) for each in self.original.sublayers[:2]]
        work = partial(narrowed, self.original, units, advance=lambda: None)
        return self.layer_by_layer(work, 2 + 2 * cost, windows)

    def token(self, rows: int) -> float:
        """One generated token for each row, behind half a window."""
        if not self.timed:
            return (8 + rows) / self.window_tokens * (1 + self.head)
        stream, tokens = PretrainedStream(self.original), torch.zeros(rows, 1, dtype=torch.long)
        stream.next_token(tokens.expand(-1, min(self.text.length, CALIBRATION_LENGTH) // 2 - 1))

        def work() -> None:
            torch.multinomial(stream.next_token(tokens).exp(), 1)

        return float(
            np.median([self.of(work, 0, False) for _ in range(min(5, self.text.length // 2))])
        )

    def scoring(self, scorer: Scorer) -> float:
        groups = by_length(scorer.rows, range(len(scorer.rows)))
        chosen = np.random.default_rng(0).permutation(len(groups))[: 3 * _SAMPLED]
        rows = [scorer.rows[k] for number in chosen for k in groups[number]]
        tokens, sampled = (sum(len(row.tokens) for row in each) for each in (scorer.rows, rows))

        def work() -> None:
            scorer.task.run(scorer.runtime.forward(self.original), rows, shown=False)

        return self.of(work, sampled / self.window_tokens) * tokens / sampled

    def healing_step(self, text: Windows) -> float:
        """With a student as large as the original."""
        settings = self.assessment.config.prune.heal
        if not self.timed:
            windows = 1 if text is self.text else text.length / self.window_tokens
            return 3.5 * settings.batch_size * windows * (1 + self.head)
        healing = Healing(self.original, self.original, text, settings)

        def work() -> None:
            with usual_products() if self.original.autocasts else nullcontext():
                healing.trainer.step()

        return float(np.mean([self.of(work, 0, warms_up=not k) for k in range(3)]))

    @cached_property
    def timing(self) -> tuple[float, float]:
        """For the whole model in its runtime: getting ready to time it, and then each round."""
        config = self.assessment.config
        work = config.pruned_workload
        tokens = sum(each.batch_size * each.segment for each in work.each) / self.window_tokens
        if not self.timed:
            once = tokens * (1 + self.head)
            return (2 * once, work.in_a_row * self.token(1)) if work.decoding else (once, once)
        started = clock()
        [timing] = config.timer().time([self.original], work, 2, lambda rounds: None)
        each = timing.median_ms * work.in_a_row / 1000
        return clock() - started - 2 * each, each
