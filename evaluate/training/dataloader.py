"""Training batches, as a function of the step alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import InputError
from ...search_spaces.arrangement import PLAIN, Arrangement
from ...supernet import Memory
from ...supernet.network import Network, Route
from ..config import TrainConfig


@dataclass(frozen=True)
class Batch:
    """Some rows, here of a text. They stay on the CPU, where the network sorts their tokens."""

    tokens: Tensor  # (rows, n)
    targets: Tensor
    share: float = 1.0  # of the targets of the whole batch that they are cut from
    arrangement: Arrangement = PLAIN

    def losses(
        self, network: Network, memory: Memory | None = None, route: Route | None = None
    ) -> Tensor:
        """One for each target."""
        return network.loss(self.tokens, self.targets, memory, route)


@dataclass(frozen=True, eq=False)
class Batches(ABC):
    items: Any  # the tokens of a text, or examples
    recipe: TrainConfig
    seed: int
    name: str = "training text"

    @property
    @abstractmethod
    def per_epoch(self) -> int: ...

    @abstractmethod
    def take(self, step: int, rows: slice) -> Batch:
        """The same rows, however the batch is cut up."""


@dataclass(frozen=True, eq=False)
class TextBatches(Batches):
    """An epoch passes over the text once, from a random offset.

    With memory, the rows are contiguous streams. Without it, the segments are shuffled.
    """

    def __post_init__(self) -> None:
        for recipe in self.recipe.phases:
            if len(self.items) <= (needed := recipe.batch_size * recipe.segment):
                raise InputError(
                    f"The corpus is too small for the batch: the {self.name} has "
                    f"{len(self.items):,} tokens, and a batch of {recipe.batch_size} x "
                    f"{recipe.segment} needs {needed + 1:,}. "
                    "Give more text, or lower train.batch_size or train.segment."
                )

    @property
    def per_epoch(self) -> int:
        return (len(self.items) - 1) // (self.recipe.batch_size * self.recipe.segment)

    def get(self, step: int, rows: slice = slice(None)) -> np.ndarray:
        """(rows, segment + 1): each row's tokens, and one more as the last target."""
        epoch, index = divmod(step, self.per_epoch)
        starts = _starts(len(self.items), self.per_epoch, self.recipe, self.seed, epoch)
        places = starts[rows, index, None] + np.arange(self.recipe.segment + 1)
        return np.asarray(self.items[places % len(self.items)], dtype=np.int64)

    def take(self, step: int, rows: slice) -> Batch:
        text = torch.from_numpy(self.get(step, rows))
        return Batch(text[:, :-1], text[:, 1:], len(text) / self.recipe.batch_size)


@lru_cache(maxsize=4)
def _starts(length: int, steps: int, recipe: TrainConfig, seed: int, epoch: int) -> np.ndarray:
    """(B, steps): where each segment begins. The text is a ring, so no end is ever left out."""
    random = np.random.default_rng([seed, epoch])
    starts = random.integers(length) + recipe.segment * np.arange(recipe.batch_size * steps)
    if not recipe.memory:
        random.shuffle(starts)
    return starts.reshape(recipe.batch_size, steps)
