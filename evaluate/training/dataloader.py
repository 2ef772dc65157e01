"""Batches that depend only on seed and step, and the data loader that makes micro-batches."""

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
from .checkpoint_files import State


@dataclass(frozen=True)
class Batch:
    """Rows of tokens with their targets. They stay on the CPU, where the network sorts the tokens.

    A task with another loss than next-token prediction overrides `criterion`.
    """

    tokens: Tensor  # (rows, n)
    targets: Tensor
    share: float = 1.0  # the fraction of the whole batch's targets that is in these rows
    arrangement: Arrangement = PLAIN

    def losses(
        self, network: Network, memory: Memory | None = None, route: Route | None = None
    ) -> Tensor:
        """One loss for each target, from one call of the network."""
        inputs = self.tokens, memory, route, self.arrangement
        # The plain loss is left to the network, where it compiles together with the final norm.
        own = None if type(self).criterion is Batch.criterion else self.criterion
        return network(*inputs, targets=self.targets, criterion=own)

    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        """The losses, from the final hidden states (rows, n, d). `Network.forward` calls it."""
        return network.token_loss(hidden, targets)


@dataclass(frozen=True, eq=False)
class Batches(ABC):
    """The training batches of a task, with random access by step."""

    items: Any  # the tokens of a text, or examples
    recipe: TrainConfig
    seed: int
    name: str = "training text"

    @property
    def same_shapes(self) -> bool:
        """Whether all batches have rows of one length, so that a compiled graph fits them all."""
        return True

    @property
    @abstractmethod
    def per_epoch(self) -> int:
        """The number of steps in an epoch."""

    @abstractmethod
    def take(self, step: int, rows: slice) -> Batch:
        """Some rows of the batch of `step`. A row is the same however the batch is split."""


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

    def starts(self, step: int) -> np.ndarray:
        """Where each row of the batch begins."""
        epoch, index = divmod(step, self.per_epoch)
        starts = _starts(len(self.items), self.per_epoch, self.recipe, self.seed, epoch)
        return starts[:, index] % len(self.items)

    def get(self, step: int, rows: slice = slice(None)) -> np.ndarray:
        """(rows, segment + 1): each row's tokens, and one more as the last target."""
        indices = self.starts(step)[rows, None] + np.arange(self.recipe.segment + 1)
        return np.asarray(self.items[indices % len(self.items)], dtype=np.int64)

    def take(self, step: int, rows: slice) -> Batch:
        text = torch.from_numpy(self.get(step, rows))
        return Batch(text[:, :-1], text[:, 1:], len(text) / self.recipe.batch_size)


@lru_cache(maxsize=4)
def _starts(length: int, steps: int, recipe: TrainConfig, seed: int, epoch: int) -> np.ndarray:
    """(B, steps): where each segment begins. The text wraps round, so its end is used too."""
    random = np.random.default_rng([seed, epoch])
    starts = random.integers(length) + recipe.segment * np.arange(recipe.batch_size * steps)
    if not recipe.memory:
        random.shuffle(starts)
    return starts.reshape(recipe.batch_size, steps)


def by_length(lengths: np.ndarray, size: int, pool: int, seed: int, epoch: int) -> np.ndarray:
    """(steps, size): the indices of an epoch's rows. Those of `pool` batches are sorted together.

    Some rows are repeated to fill the last batch.
    """
    random = np.random.default_rng([seed, epoch])
    order = np.resize(random.permutation(len(lengths)), -(-len(lengths) // size) * size)
    pools = np.arange(len(order)) // (pool * size)
    return random.permutation(order[np.lexsort([lengths[order], pools])].reshape(-1, size))


class MicroBatch(NamedTuple):
    """Some rows of a batch, with their memory."""

    batch: Batch
    memory: Memory
    first_row: int

    def loss(self, network: Any, route: Route | None) -> Tensor:
        """This micro-batch's share of the whole batch's mean loss."""
        return self.batch.losses(network, self.memory, route).mean() * self.batch.share


class DataLoader:
    """Gives this rank's micro-batches of each step, and carries their memory between steps."""

    def __init__(self, batches: Batches, world: World = SINGLE_PROCESS) -> None:
        self.batches = batches
        self.world = world
        size = batches.recipe.batch_size
        per_rank = batches.recipe.accumulation
        total = per_rank * world.size
        if size < total:
            raise InputError(
                f"A batch of {size} rows cannot be cut into {per_rank} micro-batches for each of "
                f"{world.size} processes. train.batch_size is their total: raise it, or lower "
                "train.accumulation."
            )
        first = world.rank * per_rank
        cuts = [size * k // total for k in range(first, first + per_rank + 1)]
        self.rows = [slice(start, end) for start, end in pairwise(cuts)]
        self.taken = 0  # batches so far
        self.memories = self._empty()

    def next(self) -> list[MicroBatch]:
        if self.taken % self.batches.per_epoch == 0:  # A new epoch starts at a new offset.
            self.memories = self._empty()
        self.taken += 1
        return [
            MicroBatch(self.batches.take(self.taken - 1, rows), memory, rows.start)
            for rows, memory in zip(self.rows, self.memories, strict=True)
        ]

    def state(self) -> State:
        """The position and the memory of all ranks, so that any world size can resume from it."""
        inputs = [memory.inputs for memory in self.memories]
        states = [memory.states for memory in self.memories]
        kept = {"inputs": self._all_rows(inputs), "states": self._all_rows(states)}
        return {"taken": self.taken, "seen": self.memories[0].seen} | kept

    def restore(self, state: State, device: torch.device) -> None:
        self.taken = state["taken"]
        for rows, memory in zip(self.rows, self.memories, strict=True):
            memory.seen = state["seen"]
            memory.inputs = _select_rows(state["inputs"], rows, device)
            # The checkpoints of version 0.1.0 have no states.
            memory.states = _select_rows(state.get("states", {}), rows, device)

    def _all_rows(self, parts: list[Any]) -> Any:
        """Join the micro-batches' tensors, or nested dicts of them, over all ranks."""
        if isinstance(parts[0], Tensor):
            return self.world.concatenate(torch.cat(parts))
        return {key: self._all_rows([part[key] for part in parts]) for key in parts[0]}

    def _empty(self) -> list[Memory]:
        return [Memory(Span(self.batches.recipe.memory)) for _ in self.rows]


def _select_rows(stored: Any, rows: slice, device: torch.device) -> Any:
    """The reverse of `DataLoader._all_rows`. JSON has turned numbers among the keys into text."""
    if isinstance(stored, Tensor):
        return stored[rows].to(device)
    return {
        int(key) if str(key).isdigit() else key: _select_rows(part, rows, device)
        for key, part in stored.items()
    }
