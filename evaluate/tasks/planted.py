"""Windows whose end repeats stretches from far back, so that only long-range attention predicts it.

Ordinary text needs that too rarely to show which layers do it. A short row stands in for a long one
by skipping positions between a stretch and its copy.

Zhu et al., "PoSE: Efficient Context Window Extension of LLMs via Positional Skip-wise Training",
2023, arXiv:2309.10400.
"""

from collections.abc import Sequence

import numpy as np
import torch

from .objective import Objective
from .text_windows import EvenWindows, ShortWindows, Window, WindowBatch

QUARTERS = 4  # of a row: the last has the copies, and the one before parts them from their sources
_STRETCH, _CUE = 8, 2  # tokens in a copy, and those at its start that are never random
_LONGEST_TAIL = 512  # tokens
MOST_SCORED = 2 * _LONGEST_TAIL


class _Imitation(Objective):
    has_targets = False  # Some are random.


class PlantedWindows(EvenWindows):
    """`text` in rows of up to `length` tokens, of which only the tail is scored.

    Every second stretch is of random tokens, which no knowledge of the language can predict. With
    `throughout`, the rest of the row is scored as well, or a sample of a long one.
    """

    objective = _Imitation()

    def __init__(self, text: EvenWindows, length: int, throughout: bool = False) -> None:
        self.source, self.throughout = ShortWindows(text, length), throughout
        self.length, self.count, self.seed = self.source.length, self.source.count, text.seed
        self.context = text.length
        self.targets = self.tail = min(self.length // QUARTERS, _LONGEST_TAIL)
        self.sources_end = self.length - self.tail - self.length // QUARTERS

    def window(self, number: int) -> Window:
        tokens, _, following = self.source.window(number)
        row = np.append(tokens, following[-1])
        random = np.random.default_rng([self.seed, number])
        stretch, tail_start = min(_STRETCH, self.tail // 2), self.length - self.tail
        copies = range(tail_start + stretch // 2, self.length - stretch + 1, 3 * stretch // 2)
        places = range(stretch, self.sources_end - stretch + 1, stretch)  # not the first tokens
        vocabulary = np.unique(row[stretch:])
        sources = random.choice(places, len(copies), replace=False)
        for k, (source, copy) in enumerate(zip(sources, copies, strict=True)):
            if (number + k) % 2:
                row[source + _CUE : source + stretch] = random.choice(vocabulary, stretch - _CUE)
            row[copy : copy + stretch] = row[source : source + stretch]
        scored = np.arange(self.length) >= tail_start
        if self.throughout:
            scored[random.permutation(tail_start)[: MOST_SCORED - self.tail]] = True
        return row[:-1], scored, row[1:]

    def get(self, numbers: Sequence[int]) -> WindowBatch:
        """The positions end with the context, which to RoPE is the same as starting at 0."""
        batch = super().get(numbers)
        if self.length == self.context:
            return batch
        random = np.random.default_rng([self.seed, numbers[0], self.context])
        positions = torch.arange(self.context - self.length, self.context)
        positions[: self.sources_end] -= int(random.integers(self.context - self.length + 1))
        return batch._replace(positions=positions)
