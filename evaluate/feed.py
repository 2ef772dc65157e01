"""Consecutive batches, cut into pieces for the ranks and for gradient accumulation."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..search_spaces import InputError, Span
from ..supernet import Memory
from .batches import Batches
from .checkpoints import State
from .team import ALONE, Team


class Piece(NamedTuple):
    """Some rows of a batch. The tokens stay on the CPU, where the network sorts them."""

    tokens: Tensor  # (rows, n)
    targets: Tensor  # (rows, n)
    memory: Memory  # of these rows
    share: float  # of the whole batch's tokens
    first_row: int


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
        batches, pieces = self.batches, []
        if self.taken % batches.per_epoch == 0:  # The streams start somewhere else.
            self.memories = self._empty()
        for rows, memory in zip(self.rows, self.memories, strict=True):
            text = torch.from_numpy(batches.get(self.taken, rows))
            share = len(text) / batches.recipe.batch_size
            pieces.append(Piece(text[:, :-1], text[:, 1:], memory, share, rows.start))
        self.taken += 1
        return pieces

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
