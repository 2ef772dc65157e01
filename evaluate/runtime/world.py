"""The processes that share one run: this one alone, or all that torchrun has started."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class World:
    """The collectives, for a single process. Under `ProcessGroup`, every rank must call each."""

    rank = 0
    size = 1
    local_size = 1

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def sharing_memory(self, device: torch.device) -> int:
        """How many processes do. A node's ranks share its main memory, but each has a GPU."""
        return self.local_size if device.type == "cpu" else 1

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def max(self, number: int) -> int:
        return number

    def concatenate(self, rows: Tensor) -> Tensor:
        """The rows of all ranks, in the order of the ranks."""
        return rows

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be JSON-serialisable."""
        return [value]

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Only rank 0 does `work`. All ranks get its result, or its failure."""
        return work()


SINGLE_PROCESS = World()


def launched_rank() -> int | None:
    """This process's rank, if it is one of several."""
    launched = {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["RANK"]) if launched and int(os.getenv("WORLD_SIZE", 1)) > 1 else None
