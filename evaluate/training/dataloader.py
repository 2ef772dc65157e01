"""Batches as a function of the step alone, and the data loader that cuts them up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import InputError, Span
from ...search_spaces.positions import PLAIN, Arrangement
from ...supernet import Memory
from ...supernet.network import Network, Route
from ..config import TrainConfig
from ..runtime.world import SINGLE_PROCESS, World
from .checkpointer import State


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


class MicroBatch(NamedTuple):
    """Some rows of a batch, with their memory."""

    batch: Batch
    memory: Memory
    first_row: int

    def loss(self, network: Any, route: Route | None) -> Tensor:
        """Its share of the whole batch's mean loss."""
        return self.batch.losses(network, self.memory, route).mean() * self.batch.share


class DataLoader:
    def __init__(self, batches: Batches, world: World = SINGLE_PROCESS) -> None:
        self.batches, self.world = batches, world
        size, each = batches.recipe.batch_size, batches.recipe.accumulation
        if size < (micro_batches := each * world.size):
            raise InputError(
                f"A batch of {size} rows cannot be cut into {each} pieces for each of {world.size} "
                "processes. train.batch_size is their total: raise it, or lower train.accumulation."
            )
        cuts = [
            size * k // micro_batches for k in range(world.rank * each, (world.rank + 1) * each + 1)
        ]
        self.rows = [slice(start, end) for start, end in pairwise(cuts)]
        self.taken = 0
        self.memories = self._empty()

    def next(self) -> list[MicroBatch]:
        if self.taken % self.batches.per_epoch == 0:  # The streams start somewhere else.
            self.memories = self._empty()
        self.taken += 1
        return [
            MicroBatch(self.batches.take(self.taken - 1, rows), memory, rows.start)
            for rows, memory in zip(self.rows, self.memories, strict=True)
        ]

    def state(self) -> State:
        """With the memory of the whole batch, so that it can be cut up differently later."""
        inputs = {
            slot: self.world.concatenate(
                torch.cat([memory.inputs[slot] for memory in self.memories])
            )
            for slot in self.memories[0].inputs
        }
        return {"taken": self.taken, "seen": self.memories[0].seen, "inputs": inputs}

    def restore(self, state: State, device: torch.device) -> None:
        self.taken = state["taken"]
        for rows, memory in zip(self.rows, self.memories, strict=True):
            memory.seen = state["seen"]
            memory.inputs = {int(k): x[rows].to(device) for k, x in state["inputs"].items()}

    def _empty(self) -> list[Memory]:
        return [Memory(Span(self.batches.recipe.memory)) for _ in self.rows]
