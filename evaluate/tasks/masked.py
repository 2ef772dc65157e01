"""Masked language modelling.

Devlin et al., "BERT: Pre-training of Deep Bidirectional Transformers for Language Understanding",
2018, arXiv:1810.04805.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import InputError
from ...search_spaces.positions import Arrangement
from ...search_spaces.transfer import to_device
from ...supernet.heads import most_logits
from ...supernet.network import Network
from ..config import MASKED_SHARE, Lengths, TrainConfig
from ..data import Tokenizer
from ..data.tokenization.special import SpecialTokens
from ..measure.perplexity import Score
from ..runtime.progress import Bar
from ..runtime.world import SINGLE_PROCESS, World
from ..streams import Inference
from ..training.dataloader import Batch, Batches, TextBatches
from .base import PretrainingTask, Record

_SHORT = 0.1  # the share of training rows that get a random, shorter length
_PAIRED = 0.5  # the share of training rows that have two segments
_VALIDATION = 2**32  # the seed of the masks in evaluation, which no run has


@dataclass(frozen=True)
class MaskedBatch(Batch):
    """Rows with masked tokens. `targets` is flat, with one entry for each of `scored`."""

    scored: Tensor = field(kw_only=True)  # where each target is predicted, in the flattened rows

    def at_targets(self, hidden: Tensor) -> Tensor:
        """(rows, n, d) to (targets, d), so that the head runs only on the masked positions."""
        return hidden.flatten(0, 1)[to_device(self.scored, hidden)]

    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        return network.token_loss(self.at_targets(hidden), targets)


def masked_count(tokens: Any) -> Any:
    return np.maximum(1, np.rint(MASKED_SHARE * tokens)).astype(np.int64)


class MaskedLM(PretrainingTask):
    """A row is `[CLS] A [SEP]`, or `[CLS] A [SEP] B [SEP]` with B the text after A."""

    marks: SpecialTokens  # the ids of the special tokens, under their stored name

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "MaskedLM":
        return cls(vocabulary=vocabulary, marks=SpecialTokens.of(tokenizer))

    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        return _MaskedBatches(items, recipe, seed, name, task=self)

    def sizes(self, rows: int, length: int, random: np.random.Generator) -> np.ndarray:
        """(rows, 2): the lengths of A and B. Some rows are short, as in BERT."""
        paired = (random.random(rows) < _PAIRED) & (length > 4)
        room = length - 2 - paired
        total = np.where(random.random(rows) < _SHORT, random.integers(1 + paired, room + 1), room)
        first = np.where(paired, random.integers(1, total.clip(min=2)), total)
        return np.stack([first, total - first], 1)

    def build(self, text: np.ndarray, sizes: np.ndarray, noise: np.ndarray) -> MaskedBatch:
        """Add special tokens and mask. `text` is (rows, n), and `noise` (rows, 3, n) is uniform.

        The noise picks the targets, how each is corrupted, and the random tokens, in that order.
        """
        special = self.marks
        columns = np.arange(text.shape[1])
        first, second = sizes[:, :1], sizes[:, 1:]
        end = first + 1 + np.where(second, second + 1, 0)  # the last separator
        in_second = (columns > first + 1) & (columns <= end)
        real = columns <= end
        original = np.take_along_axis(text, (columns - 1 - in_second).clip(min=0), 1)
        separators = (columns == first + 1) | (columns == end)
        ordinary = real & ~separators & (columns > 0)
        ranks = np.where(ordinary, noise[:, 0], 2).argsort(1).argsort(1)
        chosen = ranks < masked_count(first + second)
        tokens = np.select(
            [chosen, ordinary, separators, real],
            [self.corrupt(original, noise), original, special.separator, special.start],
            special.padding,
        )
        arrangement = Arrangement(
            None if real.all() else torch.from_numpy(real), torch.from_numpy(in_second).long()
        )
        return MaskedBatch(
            torch.from_numpy(tokens),
            torch.from_numpy(original[chosen]),
            arrangement=arrangement,
            scored=torch.from_numpy(np.flatnonzero(chosen)),
        )

    def corrupt(self, tokens: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """80% become the mask and 10% a random token, and 10% stay."""
        draw = noise[:, 1]
        random_tokens = (noise[:, 2] * self.marks.ordinary).astype(np.int64)
        return np.select([draw < 0.8, draw < 0.9], [self.marks.mask, random_tokens], tokens)

    def in_order(self, items: Any, lengths: Lengths) -> Iterator[MaskedBatch]:
        """Rows of one segment. What is masked depends only on the text and the rows' length."""
        inner = lengths.segment - 2
        whole, rest = divmod(len(items), inner)
        size = lengths.batch_size
        groups = [(row, min(size, whole - row), inner) for row in range(0, whole, size)]
        if rest:
            groups.append((whole, 1, rest))
        for row, rows, width in groups:
            text = np.asarray(items[row * inner :][: rows * width], np.int64).reshape(rows, width)
            noise = _noise([_VALIDATION], row, rows, lengths.segment)[..., : width + 2]
            yield self.build(np.pad(text, ((0, 0), (0, 2))), np.tile([width, 0], (rows, 1)), noise)

    @torch.inference_mode()
    def score(
        self,
        network: Network,
        tokens: np.ndarray,
        lengths: Lengths,
        inference: Inference,
        world: World = SINGLE_PROCESS,
        bar: Bar | None = None,
        common: np.ndarray | None = None,
    ) -> Record:
        if not len(tokens):
            raise InputError("Cannot score a text without tokens.")
        network = inference.prepare(network)
        counts = torch.zeros(self.vocabulary, dtype=torch.float64)
        sums = torch.zeros(4, dtype=torch.float64)
        for number, batch in enumerate(self.in_order(tokens, lengths)):
            if number % world.size == world.rank:
                losses, right = _predictions(network, batch)
                masked = batch.tokens.flatten()[batch.scored] == self.marks.mask
                sums += torch.stack([losses, right, masked, right & masked]).double().sum(1)
                counts += batch.targets.bincount(minlength=self.vocabulary)
            if bar:
                bar.advance(min(lengths.batch_size * (lengths.segment - 2), len(tokens) - bar.done))
        counts = world.sum(counts)
        loss, right, masked, right_masked = world.sum(sums).tolist()
        count = int(counts.sum())
        return Score(loss / count, count, lengths).as_dict() | {
            "accuracy": right / count,
            "mask_accuracy": right_masked / max(1, masked),
            "commonest_accuracy": counts.max().item() / count,
        }


@dataclass(frozen=True, eq=False)
class _MaskedBatches(TextBatches):
    task: MaskedLM = field(kw_only=True)

    def take(self, step: int, rows: slice) -> Batch:
        text = self.get(step, rows)[:, :-1]
        random = np.random.default_rng([self.seed, step, 1])
        sizes = self.task.sizes(self.recipe.batch_size, self.recipe.segment, random)
        noise = _noise([self.seed, step, 2], rows.start, *text.shape)
        counts = masked_count(sizes.sum(1))
        share = float(counts[rows].sum() / counts.sum())
        return replace(self.task.build(text, sizes[rows], noise), share=share)


def _noise(seed: list[int], first_row: int, rows: int, length: int) -> np.ndarray:
    """(rows, 3, length). A row gets the same numbers whichever rows are drawn with it."""
    source = np.random.PCG64(seed).advance(int(first_row) * 3 * length)
    return np.random.Generator(source).random((rows, 3, length))


def _predictions(network: Network, batch: MaskedBatch) -> tuple[Tensor, Tensor]:
    """Each target's loss, and whether it is the likeliest token; on the CPU."""
    losses, right = [], []
    size = max(16, most_logits(network.device) // network.vocabulary)
    states = batch.at_targets(network.hidden(batch.tokens, arrangement=batch.arrangement))
    parts = states.split(size), batch.targets.to(network.device).split(size)
    for hidden, targets in zip(*parts, strict=True):
        log_probs = network.head(hidden, network.embedding)
        losses.append(-log_probs.gather(1, targets[:, None])[:, 0])
        right.append(log_probs.argmax(1) == targets)
    return torch.cat(losses).cpu(), torch.cat(right).cpu()
