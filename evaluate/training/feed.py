"""Consecutive batches, cut into pieces for the ranks and for gradient accumulation."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...search_spaces import InputError, Span
from ...supernet import Memory
from ...supernet.network import Network, Route
from ..runtime.world import ALONE, Team
from .checkpoints import State
from .dataloader import Batch, Batches


class Piece(NamedTuple):
    """Some rows of a batch, with their memory."""

    batch: Batch
    memory: Memory
    first_row: int

    def loss(self, network: Network, route: Route | None) -> Tensor:
        """Its share of the whole batch's mean loss."""
        return self.batch.losses(network, self.memory, route).mean() * self.batch.share


class Feed:
    def __init__(self, batches: Batches, team: Team = ALONE) -> None:
        self.batches, self.team = batches, team
        size, each = batches.recipe.batch_size, batches.recipe.accumulation
        if size < (pieces := each * team.size):
            raise InputError(
                f"A batch of {size} rows cannot be cut into {each} pieces for each of {team.size} "
                "processes. train.batch_size is their total: raise it, or lower train.accumulation."
            )
        cuts = [size * k // pieces for k in range(team.rank * each, (team.rank + 1) * each + 1)]
        self.rows = [slice(start, end) for start, end in pairwise(cuts)]
        self.taken = 0
        self.memories = self._empty()

    def next(self) -> list[Piece]:
        if self.taken % self.batches.per_epoch == 0:  # The streams start somewhere else.
            self.memories = self._empty()
        self.taken += 1
        return [
            Piece(self.batches.take(self.taken - 1, rows), memory, rows.start)
            for rows, memory in zip(self.rows, self.memories, strict=True)
        ]

    def state(self) -> State:
        """With the memory of the whole batch, so that it can be cut up differently later."""
        inputs = {
            slot: self.team.join(torch.cat([memory.inputs[slot] for memory in self.memories]))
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
