"""What the fine-tuning tasks share: rows of differing lengths, padded a batch at a time."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ...search_spaces.positions import Arrangement
from ...supernet.network import Network
from ..config import FinetuneConfig, Lengths, TrainConfig
from ..data import Tokenizer
from ..data.tokenization.special import SpecialTokens
from ..runtime.progress import Bar
from ..training.dataloader import Batch, Batches, by_length
from .base import Record, Task

HEAD = "head.output"  # the name of the network's output layer
_POOL = 8  # batches whose rows are sorted by length together, to save padding


class Row(NamedTuple):
    """One input sequence. An example with a long context makes several."""

    tokens: np.ndarray  # with the special tokens
    first: int  # how many of them are in the first segment (BERT's token type 0)
    target: Any
    example: int  # the index of the example that it was made from
    cut: bool = False  # whether the text was truncated
    offsets: np.ndarray | None = None  # (tokens of the context, 2): character offsets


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
    """Its items are lists of `Row`."""

    marks: SpecialTokens  # the ids of the special tokens, under their stored name
    segments: int  # the number of token types that the model has

    @classmethod
    @abstractmethod
    def fit(
        cls, examples: Sequence[Any], settings: FinetuneConfig, **shared: Any
    ) -> "FinetuningTask":
        """The task for these training examples. `shared` are the fields of this class."""

    @property
    @abstractmethod
    def predicts(self) -> str:
        """As in `TrainedHead`."""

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

    @abstractmethod
    def warnings(self, examples: Sequence[Any]) -> list[str]:
        """Warnings about scoring on `examples`."""

    def model_settings(self) -> dict[str, Any]:
        """The model's settings that follow from the data."""
        return {}

    def with_settings(self, settings: FinetuneConfig) -> "FinetuningTask":
        """A copy with those of `settings` that may still change after training."""
        return self

    def prediction_files(self, examples: Sequence[Any]) -> list[str]:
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
        """`old` predicts the same kind of thing."""
        return CarriedHead("kept", head_weights(old.weight, old.bias), [])

    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        return _RowBatches(items, recipe, seed, name, task=self)

    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        size = lengths.batch_size
        return (self.batch(items[k : k + size]) for k in range(0, len(items), size))

    @torch.inference_mode()
    def mean_loss(self, prepared: Network, rows: Sequence[Row], lengths: Lengths) -> float:
        by_size = sorted(rows, key=lambda row: -len(row.tokens))
        losses = [batch.losses(prepared) for batch in self.in_order(by_size, lengths)]
        return float(torch.cat(losses).mean())

    def frame(self, first: np.ndarray, second: np.ndarray | None) -> tuple[np.ndarray, int]:
        """`[CLS] first [SEP]`, then `second [SEP]` if given; and the first segment's length."""
        parts: list[Any] = [[self.marks.start], first, [self.marks.separator]]
        if second is not None:
            parts += [second, [self.marks.separator]]
        return np.concatenate(parts).astype(np.int32), len(first) + 2

    def pad(self, rows: Sequence[Row]) -> tuple[torch.Tensor, Arrangement]:
        """(rows, n) padded tokens, with their padding mask and token types."""
        sizes, firsts = torch.tensor([[len(row.tokens), row.first] for row in rows]).T[..., None]
        columns = torch.arange(int(sizes.max()))
        real = columns < sizes
        tokens = torch.full((len(rows), len(columns)), self.marks.padding)
        tokens[real] = torch.from_numpy(np.concatenate([row.tokens for row in rows])).long()
        segments = ((columns >= firsts) & real).long() if self.segments > 1 else None
        return tokens, Arrangement(None if real.all() else real, segments)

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
        order = np.argsort([-len(row.tokens) for row in rows], kind="stable")
        outputs: dict[Any, np.ndarray] = {}
        with Bar("predict", len(rows)) as bar:
            for start in range(0, len(rows), batch_size):
                chosen = order[start : start + batch_size]
                found = self.outputs(prepared, [rows[k] for k in chosen])
                outputs.update(zip(chosen, found, strict=True))
                bar.advance(len(chosen))
        return self.answers(examples, rows, [outputs[k] for k in range(len(rows))])

    def report(self, examples: Sequence[Any], answers: Sequence[Record]) -> Record:
        name, trivial = self.baseline(examples)
        return {
            "metrics": self.metrics(examples, list(map(self.predicted, answers))),
            "baseline": {"name": name, "metrics": self.metrics(examples, trivial)},
            "examples": len(examples),
        }


@dataclass(frozen=True, eq=False)
class _RowBatches(Batches):
    """An epoch has every row. Some are repeated to fill its last batch."""

    task: FinetuningTask = field(kw_only=True)

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.items) / self.recipe.batch_size)

    def take(self, step: int, rows: slice) -> Batch:
        epoch, index = divmod(step, self.per_epoch)
        chosen = _epoch(self, epoch)[index][rows]
        share = len(chosen) / self.recipe.batch_size
        return self.task.batch([self.items[k] for k in chosen], share)


@lru_cache(maxsize=4)
def _epoch(batches: _RowBatches, epoch: int) -> np.ndarray:
    lengths = np.array([len(row.tokens) for row in batches.items])
    return by_length(lengths, batches.recipe.batch_size, _POOL, batches.seed, epoch)
