"""Training batches, as a function of the step alone."""

from functools import lru_cache

import numpy as np

from ..search_spaces import InputError
from .config import TrainConfig


class Batches:
    """An epoch passes over the text once, from a random offset.

    With memory, the rows are contiguous streams. Without it, the segments are shuffled.
    """

    def __init__(
        self, tokens: np.ndarray, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> None:
        self.tokens, self.recipe, self.seed = tokens, recipe, seed
        self.per_epoch = (len(tokens) - 1) // (recipe.batch_size * recipe.segment)
        if self.per_epoch < 1:
            raise InputError(
                f"The corpus is too small for the batch: the {name} has {len(tokens):,} tokens, "
                f"and a batch of {recipe.batch_size} x {recipe.segment} needs "
                f"{recipe.batch_size * recipe.segment + 1:,}. "
                "Give more text, or lower train.batch_size or train.segment."
            )

    def get(self, step: int, rows: slice = slice(None)) -> np.ndarray:
        """(rows, segment + 1): each row's tokens, and one more as the last target."""
        epoch, index = divmod(step, self.per_epoch)
        starts = _starts(len(self.tokens), self.per_epoch, self.recipe, self.seed, epoch)
        places = starts[rows, index, None] + np.arange(self.recipe.segment + 1)
        return np.asarray(self.tokens[places % len(self.tokens)], dtype=np.int64)


@lru_cache(maxsize=4)
def _starts(length: int, steps: int, recipe: TrainConfig, seed: int, epoch: int) -> np.ndarray:
    """(B, steps): where each segment begins. The text is a ring, so no end is ever left out."""
    random = np.random.default_rng([seed, epoch])
    starts = random.integers(length) + recipe.segment * np.arange(recipe.batch_size * steps)
    if not recipe.memory:
        random.shuffle(starts)
    return starts.reshape(recipe.batch_size, steps)
