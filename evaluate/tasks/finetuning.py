"""What the fine-tuning tasks share: rows of differing lengths, padded a batch at a time."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch

from ...search_spaces.positions import Arrangement
from ...supernet.network import Network
from ..config import FinetuneConfig, Lengths, TrainConfig
from ..data import Tokenizer
from ..data.tokenization.special import SpecialTokens
from ..training.dataloader import Batch, Batches
from .base import Record, Task
from .rows import (
    ExampleBatches,
    Row,
    Template,
    chunks,
    longest_first,
    pad_tokens,
    padded,
    run_in_batches,
)

HEAD = "head.output"  # the name of the network's output layer


class TrainedHead(NamedTuple):
    """The output layer of a model that was fine-tuned before."""

    predicts: str  # "labels", "numbers", "spans" or "something else"
    weight: torch.Tensor  # (outputs, d)
    bias: torch.Tensor
    labels: tuple[str, ...] = ()
    standard: tuple[float, float] | None = None  # the mean and scale of standardised targets
    foreign: bool = False  # whether it is a Hugging Face model's


class CarriedHead(NamedTuple):
    """As much of a `TrainedHead` as suits a new task."""

    state: Literal["kept", "partly kept", "new"]
    weights: dict[str, torch.Tensor]
    warnings: list[str]

    @classmethod
    def new(cls, cause: str) -> "CarriedHead":
        return cls("new", {}, [f"The head is new: {cause}."])


def head_weights(weight: torch.Tensor, bias: torch.Tensor) -> dict[str, torch.Tensor]:
    return {f"{HEAD}.weight": weight, f"{HEAD}.bias": bias}


class FinetuningTask(Task):
    """A task that fine-tunes a pretrained model on examples. Its items are lists of `Row`."""

    marks: SpecialTokens  # the ids of the special tokens, under their stored name
    segments: int  # the number of token types that the model has
    has_official_scorer: ClassVar[bool] = False

    @classmethod
    def fit(
        cls, examples: Sequence[Any], settings: FinetuneConfig, **shared: Any
    ) -> "FinetuningTask":
        """The task for these training examples. `shared` are the fields of this class."""
        return cls(**{name: getattr(settings, name) for name in cls.adjustable}, **shared)

    @property
    @abstractmethod
    def predicts(self) -> str:
        """What its head predicts, in words. Only a head that predicts the same is reused."""

    @abstractmethod
    def encode(self, examples: Sequence[Any], tokenizer: Tokenizer, length: int) -> list[Row]: ...

    @abstractmethod
    def answers(
        self, examples: Sequence[Any], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Record]:
        """A record for each example, with "id" and "prediction". `outputs` has one for each row."""

    @abstractmethod
    def metrics(self, examples: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]: ...

    @abstractmethod
    def baseline(self, examples: Sequence[Any]) -> tuple[str, list[Any]]:
        """A way to predict without a model, and its predictions."""

    @abstractmethod
    def batch(self, rows: Sequence[Row], share: float = 1.0) -> Batch: ...

    def warnings(self, examples: Sequence[Any]) -> list[str]:
        """Warnings about scoring on `examples`."""
        return []

    def model_settings(self) -> dict[str, Any]:
        """The model's settings that follow from the data."""
        return {}

    def prediction_files(self, examples: Sequence[Any]) -> list[str]:
        """With the file that the official scorer reads, if there is one and the ids are unique."""
        if self.has_official_scorer and len({example.id for example in examples}) == len(examples):
            return ["predictions.jsonl", "predictions.json"]
        return ["predictions.jsonl"]

    def trained_head(self, weight: torch.Tensor, bias: torch.Tensor) -> TrainedHead:
        return TrainedHead(self.predicts, weight, bias)

    def carry_head(self, old: TrainedHead | None, source: str) -> CarriedHead:
        """What to start from, if the model `source` has the head `old`."""
        if old is None:
            return CarriedHead("new", {}, [])  # as is to be expected of a pretrained encoder
        if old.predicts != self.predicts:
            cause = f"that of {source} predicts {old.predicts}, and this task {self.predicts}"
            return CarriedHead.new(cause)
        return self.adapt_head(old, source)

    def adapt_head(self, old: TrainedHead, source: str) -> CarriedHead:
        """Reuse the head `old`, which predicts the same kind of thing."""
        return CarriedHead("kept", head_weights(old.weight, old.bias), [])

    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        lengths = np.array([len(row.tokens) for row in items])
        return ExampleBatches(items, recipe, seed, name, task=self, lengths=lengths)

    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        return map(self.batch, chunks(items, lengths.batch_size))

    @torch.inference_mode()
    def mean_loss(self, prepared: Network, rows: Sequence[Row], lengths: Lengths) -> float:
        by_size = sorted(rows, key=lambda row: -len(row.tokens))
        losses = [batch.losses(prepared) for batch in self.in_order(by_size, lengths)]
        return float(torch.cat(losses).mean())

    def template(self, paired: bool) -> Template:
        """`[CLS] first [SEP]`, and for a pair then `second [SEP]`."""
        first = [(self.marks.start, 0), (None, 0), (self.marks.separator, 0)]
        return [*first, (None, 1), (self.marks.separator, 1)] if paired else first

    def pad(self, rows: Sequence[Row]) -> tuple[torch.Tensor, Arrangement]:
        """(rows, n) padded tokens, with their padding mask and token types."""
        tokens, real = pad_tokens((row.tokens for row in rows), self.marks.padding)
        segments = padded((row.types for row in rows), 0) if self.segments > 1 else None
        return tokens, Arrangement(real, segments)

    def outputs(self, prepared: Network, rows: Sequence[Row]) -> Iterable[Any]:
        tokens, arrangement = self.pad(rows)
        return prepared(tokens, arrangement=arrangement).cpu().numpy()

    def predicted(self, answer: Record) -> Any:
        """What `metrics` takes of one of `answers`."""
        return answer["prediction"]

    @torch.inference_mode()
    def predict(
        self, prepared: Network, examples: Sequence[Any], rows: Sequence[Row], batch_size: int
    ) -> list[Record]:
        batches = longest_first([row.tokens for row in rows], batch_size)
        outputs = run_in_batches(partial(self.outputs, prepared), rows, batches, "predict")
        return self.answers(examples, rows, outputs)

    def report(self, examples: Sequence[Any], answers: Sequence[Record]) -> Record:
        name, trivial = self.baseline(examples)
        return {
            "metrics": self.metrics(examples, list(map(self.predicted, answers))),
            "baseline": {"name": name, "metrics": self.metrics(examples, trivial)},
            "examples": len(examples),
        }
