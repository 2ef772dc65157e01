"""A text as windows for a pretrained model, and the losses of pruned paths on them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import InputError
from ...supernet.pretrained.supernet import Kept, Slots
from ...supernet.softmax import precise
from ..config import MASKED_SHARE

_TOKENS_AT_ONCE = 512


class Excerpt(NamedTuple):
    tokens: Tensor  # (B, n), as the model gets them
    scored: Tensor  # (B, n): where it predicts
    targets: Tensor  # one for each of those places


class Excerpts:
    """Windows that do not overlap, in an order that `seed` fixes. Numbers past the last wrap round.

    Each has `length` tokens, with the special ones that the tokenizer puts round a text.
    """

    def __init__(
        self, text: np.ndarray, tokenizer: Any, length: int, masked: bool, seed: int, name: str
    ) -> None:
        self.text, self.length, self.masked, self.seed = text, length, masked, seed
        self.mask = tokenizer.mask_token_id
        if masked and self.mask is None:
            raise InputError(
                "The tokenizer has no mask token, which a masked language model needs."
            )
        sample = tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.array(sample["special_tokens_mask"]) == 0)
        self.prefix = sample["input_ids"][: own[0]]
        self.suffix = sample["input_ids"][own[-1] + 1 :] if masked else []
        self.inner = length - len(self.prefix) - len(self.suffix)
        self.targets = max(1, round(MASKED_SHARE * self.inner)) if masked else self.inner
        self.count = (len(text) - 1) // self.inner
        if self.count < 1:
            raise InputError(
                f"The {name} text has {len(text):,} tokens, too few for one window of {length}. "
                "Give more text, or lower prune.window."
            )
        self.order = np.random.default_rng(seed).permutation(self.count)

    def get(self, numbers: Sequence[int]) -> Excerpt:
        rows = [self._window(number) for number in numbers]
        tokens, scored, targets = (
            torch.from_numpy(np.stack(part)) for part in zip(*rows, strict=True)
        )
        return Excerpt(tokens, scored, targets[scored])

    def batches(self, numbers: range) -> Iterator[Excerpt]:
        size = max(1, _TOKENS_AT_ONCE // self.length)
        return (self.get(numbers[k : k + size]) for k in range(0, len(numbers), size))

    def _window(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        start = self.order[number % self.count] * self.inner
        words = self.text[start : start + self.inner + (not self.masked)]
        row = np.array([*self.prefix, *words, *self.suffix], np.int64)
        if not self.masked:
            return row[:-1], np.arange(self.length) >= len(self.prefix), row[1:]
        scored = np.zeros(self.length, bool)
        random = np.random.default_rng([self.seed, number])
        scored[len(self.prefix) + random.choice(self.inner, self.targets, replace=False)] = True
        return np.where(scored, self.mask, row), scored, row


def log_probabilities(slots: Slots, hidden: Tensor, excerpt: Excerpt) -> Tensor:
    """(targets, vocabulary)."""
    return precise(slots.head(hidden[excerpt.scored.to(hidden.device)])).log_softmax(-1)


def target_loss(found: Tensor, excerpt: Excerpt) -> Tensor:
    return torch.nn.functional.nll_loss(found, excerpt.targets.to(found.device))


@torch.inference_mode()
def path_losses(
    slots: Slots, excerpts: Excerpts, numbers: range, paths: Sequence[Kept]
) -> list[float]:
    """Each path's loss on the windows `numbers`, in nats a token."""
    totals = np.zeros(len(paths))
    for excerpt in excerpts.batches(numbers):
        for index, hidden in slots.each_hidden(excerpt.tokens, paths):
            loss = target_loss(log_probabilities(slots, hidden, excerpt), excerpt)
            totals[index] += loss.item() * len(excerpt.tokens)
    return (totals / len(numbers)).tolist()


@torch.inference_mode()
def path_damage(
    slots: Slots, excerpts: Excerpts, numbers: range, paths: Sequence[Kept]
) -> list[list[float]]:
    """For each path, how far its loss is above the whole model's, and its divergence from it."""
    totals = np.zeros((1 + len(paths), 2))
    for excerpt in excerpts.batches(numbers):
        for index, hidden in slots.each_hidden(excerpt.tokens, [slots.whole, *paths]):
            found = log_probabilities(slots, hidden, excerpt)
            if index == 0:
                original = found.exp()
            # Row by row, because one long sum in float32 would drown the small differences.
            crossed = -(original[:, None] @ found[..., None]).mean()
            totals[index] += len(excerpt.tokens) * np.array(
                [target_loss(found, excerpt).item(), crossed.item()]
            )
    return ((totals[1:] - totals[0]) / len(numbers)).tolist()
