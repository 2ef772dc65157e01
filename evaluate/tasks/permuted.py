"""Masked and permuted language modelling, with two-stream attention.

The content stream and the query stream share one row, and the attention mask keeps them apart, so
the blocks need no change:

    the other tokens | the targets, in the order of prediction | their placeholders | queries

A placeholder is a target as BERT would corrupt it, usually to [MASK]. A query is a second copy of
its target's placeholder, and no token attends to it.

Song et al., "MPNet: Masked and Permuted Pre-training for Language Understanding", 2020,
arXiv:2004.09297.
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
        """Only full rows, so that all can share one attention mask."""
        return np.tile([length - 2, 0], (rows, 1))

    def build(self, text: np.ndarray, sizes: np.ndarray, noise: np.ndarray) -> MaskedBatch:
        rows, length = text.shape
        count = masked_count(length - 2)
        original = np.roll(text, 1, 1)
        original[:, 0] = self.marks.start
        original[:, -1] = self.marks.separator
        keys = noise[:, 0].copy()
        keys[:, [0, -1]] = -1  # The special tokens sort first, so they are never predicted.
        order = keys.argsort(1, kind="stable")
        permuted = np.take_along_axis(original, order, 1)
        last = order[:, -count:]  # the targets' positions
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
    """The square attention mask for a row of `length + 2 * targets` tokens.

    Each token sees the targets that are revealed to it, and the placeholders of the rest.
    """
    steps = torch.arange(targets)
    none = torch.zeros(length, dtype=torch.long)
    revealed = torch.cat([none[targets:], steps + 1, none[:targets], steps])
    known = steps < revealed[:, None]
    others = torch.ones(len(revealed), length - targets, dtype=torch.bool)
    return torch.cat([others, known, ~known, torch.zeros_like(known)], 1)
