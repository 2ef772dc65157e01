"""Rows with parts of other texts in them, for healing.

A model is sure of the texts that it was trained on, so its outputs there teach little. It can
label any text, and altered ones lie nearer to the borders between its classes.

Tang et al., "Distilling Task-Specific Knowledge from BERT into Simple Neural Networks" (2019),
arXiv:1903.12136.
"""

from collections.abc import Sequence

import numpy as np

from ..text_windows import WindowBatch
from .base import RowWindows

_RANDOM = 0.08  # the share of the tokens that become any of the vocabulary


class AugmentedRows(RowWindows):
    """Up to half of each row is a run of tokens from other rows. Special tokens stay in place."""

    def __init__(self, plain: RowWindows) -> None:
        vars(self).update(vars(plain))
        tokenizer = plain.objective.tokenizer
        size = min(len(tokenizer), plain.objective.config.vocab_size)
        self.special = tokenizer.all_special_ids
        self.vocabulary = np.setdiff1d(np.arange(size), self.special)
        ids = np.concatenate([row.tokens for row in self.rows])
        self.text = ids[~np.isin(ids, self.special)]

    def get(self, numbers: Sequence[int]) -> WindowBatch:
        batch, random = super().get(numbers), np.random.default_rng([self.seed, *numbers])
        for ids in batch.tokens.numpy()[..., 0]:
            if count := len(places := np.flatnonzero(~np.isin(ids, self.special))):
                size = random.integers((count + 1) // 2 + 1)
                start, source = (random.integers(n - size + 1) for n in (count, len(self.text)))
                ids[places[start : start + size]] = self.text[source : source + size]
                drawn = places[random.random(count) < _RANDOM]
                ids[drawn] = random.choice(self.vocabulary, len(drawn))
        return batch
