"""The interface of a task. Each is plain data, so that it can be stored and sent."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...search_spaces.config import Settings
from ...supernet.network import Network
from ..config import Lengths, TrainConfig
from ..data import Tokenizer
from ..runtime.progress import Bar
from ..runtime.world import SINGLE_PROCESS, World
from ..streams import Inference
from ..training.dataloader import Batch, Batches

Record = dict[str, Any]


class Task(Settings, ABC):
    vocabulary: int

    @abstractmethod
    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches: ...

    @abstractmethod
    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        """All of `items` once, the same for every seed."""


class PretrainingTask(Task):
    """Its items are the tokens of a text."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "PretrainingTask":
        return cls(vocabulary=vocabulary)

    def in_use(self) -> "PretrainingTask":
        """The task whose inputs are like those that the trained model gets."""
        return self

    @abstractmethod
    def score(
        self,
        network: Network,
        tokens: np.ndarray,
        lengths: Lengths,
        inference: Inference,
        world: World = SINGLE_PROCESS,
        bar: Bar | None = None,
    ) -> Record:
        """At least what `Score.as_dict` holds. `bar` counts the tokens."""
