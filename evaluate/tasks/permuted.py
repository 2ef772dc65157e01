"""MPNet's masked and permuted language model.

Both streams stand in one row, and the mask keeps them apart, so attention needs nothing new:

    the other tokens | the targets, in the order of prediction | their placeholders | queries

A query is a second copy of its target's placeholder. No token sees it.
"""

import numpy as np
import torch
from torch import Tensor

from ...search_spaces.positions import Arrangement
from .masked import MaskedBatch, MaskedLM, masked_count


class PermutedLM(MaskedLM):
    def in_use(self) -> MaskedLM:
        """The two streams are only a way to train: the model is used as BERT is."""
        return MaskedLM(vocabulary=self.vocabulary, marks=self.marks)

    def sizes(self, rows: int, length: int, random: np.random.Generator) -> np.ndarray:
        """Full rows, which can share one mask."""
        return np.tile([length - 2, 0], (rows, 1))

    def build(self, text: np.ndarray, sizes: np.ndarray, noise: np.ndarray) -> MaskedBatch:
        (rows, length), marks = text.shape, self.marks
        count, original = masked_count(length - 2), np.roll(text, 1, 1)
        original[:, 0], original[:, -1] = marks.start, marks.separator
        keys = noise[:, 0].copy()
        keys[:, [0, -1]] = -1  # The marks are never predicted.
        order = keys.argsort(1, kind="stable")
        permuted, last = np.take_along_axis(original, order, 1), order[:, -count:]
        placeholders = np.take_along_axis(self.corrupt(original, noise), last, 1)
        tokens = torch.from_numpy(np.hstack([permuted, placeholders, placeholders]))
        places = torch.from_numpy(np.hstack([order, last, last]))
        return MaskedBatch(
            tokens,
            torch.from_numpy(permuted[:, -count:].flatten()),
            arrangement=Arrangement(places=places, visible=two_streams(length, count)),
            scored=torch.arange(tokens.numel()).view(rows, -1)[:, -count:].flatten(),
        )


def two_streams(length: int, targets: int) -> Tensor:
    """(length + 2 * targets,) squared. Each token sees the first targets, then placeholders."""
    steps, none = torch.arange(targets), torch.zeros(length, dtype=torch.long)
    revealed = torch.cat([none[targets:], steps + 1, none[:targets], steps])
    known = steps < revealed[:, None]
    others = torch.ones(len(revealed), length - targets, dtype=torch.bool)
    return torch.cat([others, known, ~known, torch.zeros_like(known)], 1)
