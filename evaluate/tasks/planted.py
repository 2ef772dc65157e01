"""Windows whose end repeats stretches from far back, so that only long-range attention predicts it.

Ordinary text needs that too rarely to show which layers do it.
"""

import numpy as np

from .text_windows import EvenWindows, Window

_STRETCH = 16  # tokens; one in every three stretches of the tail is a copy
_LONGEST_TAIL = 512  # tokens, of a quarter of the row
_OPENING, _ELSEWHERE = 128, 384  # further tokens that are scored `throughout`
MOST_SCORED = _LONGEST_TAIL + _OPENING + _ELSEWHERE


class PlantedWindows(EvenWindows):
    """The first `length` tokens of each window of `text`. Only the tail is scored.

    Every second stretch is of random tokens, which no knowledge of the language can predict. With
    `throughout`, the row's opening and a sample of its middle are scored as well.
    """

    def __init__(self, text: EvenWindows, length: int, throughout: bool = False) -> None:
        self.source, self.length, self.throughout = text, length, throughout
        self.count, self.seed = text.count, text.seed
        self.targets = self.tail = min(length // 4, _LONGEST_TAIL)

    def window(self, number: int) -> Window:
        tokens, _, following = self.source.window(number)
        row = np.append(tokens, following[-1])[: self.length + 1]
        random = np.random.default_rng([self.seed, number])
        stretch, tail_start = min(_STRETCH, self.tail // 2), self.length - self.tail
        copies = range(tail_start + stretch, self.length - stretch + 1, 3 * stretch)
        # They lie a quarter of the row before the tail at least, and spare the first tokens.
        places = range(stretch, tail_start - self.length // 4 - stretch + 1, stretch)
        vocabulary = np.unique(row[stretch:])
        sources = random.choice(places, len(copies), replace=False)
        for k, (source, copy) in enumerate(zip(sources, copies, strict=True)):
            if (number + k) % 2:
                row[source : source + stretch] = random.choice(vocabulary, stretch)
            row[copy : copy + stretch] = row[source : source + stretch]
        scored = np.arange(self.length) >= tail_start
        if self.throughout:
            scored[:_OPENING] = True
            scored[random.permutation(tail_start)[:_ELSEWHERE]] = True
        return row[:-1], scored, row[1:]
