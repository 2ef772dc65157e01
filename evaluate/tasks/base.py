"""The interface of a task. A task is plain data, so that it can be stored and sent to workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np

from ...search_spaces.config import Settings
from ...supernet.network import Model, Network
from ..config import Lengths, TrainConfig
from ..data import Tokenizer
from ..runtime.progress import Bar
from ..runtime.world import SINGLE_PROCESS, World
from ..streams import Inference
from ..training.dataloader import Batch, Batches

Record = dict[str, Any]
T = TypeVar("T", bound="Task")


class Task(Settings, ABC):
    """Makes batches from `items`: the tokens of a text, or encoded examples."""

    vocabulary: int
    adjustable: ClassVar[tuple[str, ...]] = ()  # the fields that may still change after training

    def with_settings(self: T, settings: Settings) -> T:
        """A copy that takes its `adjustable` fields from `settings`."""
        return self.model_copy(update={name: getattr(settings, name) for name in self.adjustable})

    @abstractmethod
    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        """The training batches. `name` is what error messages call `items`."""

    @abstractmethod
    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        """All of `items` once, for evaluation. No seed affects it."""


class PretrainingTask(Task):
    """A task that trains from scratch. Its items are the ids of a corpus."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "PretrainingTask":
        return cls(vocabulary=vocabulary)

    def warnings(self, items: Any, recipe: TrainConfig) -> list[str]:
        """Warnings about training on `items`."""
        return []

    def probe(
        self, model: Model, fitted: np.ndarray, scored: np.ndarray, lengths: Lengths
    ) -> Record:
        """Further scores, of something that is first fitted to the model's hidden states."""
        return {}

    def in_use(self) -> "PretrainingTask":
        """The task whose inputs look like those that the trained model gets at inference."""
        return self

    def common_trigrams(self, training_text: np.ndarray) -> np.ndarray | None:
        """What `score` needs of the training text to report recall. None if it reports none."""
        return None

    @abstractmethod
    def score(
        self,
        network: Network,
        tokens: np.ndarray,
        lengths: Lengths,
        inference: Inference,
        world: World = SINGLE_PROCESS,
        bar: Bar | None = None,
        common: np.ndarray | None = None,
    ) -> Record:
        """Evaluate on `tokens`. Returns at least the keys of `Score.as_dict`.

        `bar` counts the tokens. `common` is from `common_trigrams`.
        """
