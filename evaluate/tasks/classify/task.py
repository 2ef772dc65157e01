"""Classification and regression: a label or a number for a text or a pair, with GLUE's metrics.

Wang et al., "GLUE: A Multi-Task Benchmark and Analysis Platform for Natural Language
Understanding", 2018.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ....search_spaces import InputError
from ....search_spaces.transfer import to_device
from ....supernet.convert.bert import unnamed_labels
from ....supernet.network import Network
from ...config import FinetuneConfig, Lengths
from ...data import Tokenizer
from ...data.notes import listing
from ...runtime.progress import show_note
from ...training.dataloader import Batch
from ..base import Record
from ..finetuning import CarriedHead, FinetuningTask, TrainedHead, head_weights
from ..rows import Row, fill_template
from .data import Example, as_number

_MOST_LABELS = 10_000
_MAX_SCALE_RATIO = 10  # A regression head is reused only if the targets' scales are this close.
_POSITIVE = {"1", "true", "yes", "positive", "pos", "spam", "entailment", "duplicate", "equivalent"}


class LabelBatch(Batch):
    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        outputs = network.head(hidden, network.embedding)
        targets = to_device(targets, outputs)
        if targets.is_floating_point():
            return (outputs[:, 0] - targets) ** 2
        return cross_entropy(outputs, targets, reduction="none")


class Classification(FinetuningTask):
    """Without `labels` it is a regression, on numbers standardised by `mean` and `scale`."""

    paired: bool
    labels: tuple[str, ...] = ()
    majority: str | None = None
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(
        cls, examples: Sequence[Example], settings: FinetuneConfig, **shared: Any
    ) -> "Classification":
        regression = settings.regression
        counts = Counter[str]()
        usual: dict[str, str] = {}  # each label's commonest spelling
        for label, count in Counter(str(example.label) for example in examples).most_common():
            counts[usual.setdefault(label_key(label), label)] += count
        numbers = {label: as_number(label) for label in counts}
        numeric = None not in numbers.values()
        shared["paired"] = len(examples[0].texts) == 2
        if len(counts) < 2:
            raise InputError(f"Every training example has the label {next(iter(counts))!r}.")
        if regression is None:
            fractions = sum(bool(number and number % 1) for number in numbers.values())
            # A stray "n/a" among scores must be refused, not turn each score into a class.
            regression = fractions > (0 if numeric else len(counts) // 2)
        if regression:
            values = np.array([_number(example) for example in examples])
            return cls(mean=values.mean(), scale=values.std() or 1.0, **shared)
        if len(counts) > _MOST_LABELS:
            raise InputError(
                f"There are {len(counts):,} different labels, and the limit is {_MOST_LABELS:,}. "
                "Check finetune.label_column, or set finetune.regression=true."
            )
        labels = sorted(counts, key=lambda label: (numbers[label] if numeric else 0, label))
        return cls(labels=tuple(labels), majority=counts.most_common(1)[0][0], **shared)

    @property
    def predicts(self) -> str:
        return "labels" if self.labels else "numbers"

    def model_settings(self) -> dict[str, Any]:
        return {"labels": len(self.labels) or 1}

    def trained_head(self, weight: Tensor, bias: Tensor) -> TrainedHead:
        return TrainedHead(self.predicts, weight, bias, self.labels, (self.mean, self.scale))

    def adapt_head(self, old: TrainedHead, source: str) -> CarriedHead:
        return (_head_for_labels if self.labels else _head_for_numbers)(old, self, source)

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {label_key(label): number for number, label in enumerate(self.labels)}

    def places_among(self, theirs: Sequence[str]) -> dict[str, int]:
        """For each label that another model has too, in any spelling, its index in `theirs`."""

        def key(label: str) -> str | float:
            return label_key(label) if (number := as_number(label)) is None else number

        by_value = {key(label): place for place, label in enumerate(theirs)}
        by_name = {label_key(label): place for place, label in enumerate(theirs)}
        places = {
            name: by_name.get(label_key(name), by_value.get(key(name))) for name in self.labels
        }
        return {label: place for label, place in places.items() if place is not None}

    def _spelled(self, label: str | None) -> str:
        """`label` as most training examples spell it."""
        number = self._classes.get(label_key(str(label)))
        return str(label) if number is None else self.labels[number]

    def encode(self, examples: Sequence[Example], tokenizer: Tokenizer, length: int) -> list[Row]:
        """One row for each example. The longer text of a pair is truncated first."""
        rows = []
        for number, example in enumerate(examples):
            if len(example.texts) != 1 + self.paired:
                kind = "pairs of texts" if self.paired else "single texts"
                raise InputError(f"The model takes {kind}, which example {example.id} is not.")
            texts = list(map(tokenizer.encode, example.texts))
            room = length - (3 if self.paired else 2)  # without the special tokens
            cut = sum(map(len, texts)) > room
            if self.paired:
                texts[1] = texts[1][: max(room // 2, room - len(texts[0]))]
                room -= len(texts[1])
            tokens, types = fill_template(self.template(self.paired), texts[0][:room], *texts[1:])
            rows.append(Row(tokens, number, types, self.target(example), cut))
        return rows

    def target(self, example: Example) -> float:
        """The index of its class, or -1 for an unknown one; or else its standardised number."""
        if self.labels:
            return self._classes.get(label_key(str(example.label)), -1)
        return 0.0 if example.label is None else (_number(example) - self.mean) / self.scale

    def mean_loss(self, prepared: Network, rows: Sequence[Row], lengths: Lengths) -> float:
        """A label that no training example has is a miss in the metrics, and has no loss."""
        known = [row for row in rows if not self.labels or row.target >= 0]
        return super().mean_loss(prepared, known, lengths)

    def warnings(self, examples: Sequence[Example]) -> list[str]:
        """Warn of labels that no training example has. If all are such, it is an error."""
        spelled = (self._spelled(example.label) for example in examples)
        unknown = Counter(
            label for label in spelled if self.labels and label_key(label) not in self._classes
        )
        theirs = listing(map(repr, unknown))
        if unknown.total() == len(examples):
            ours = listing(map(repr, self.labels))
            raise InputError(f"The scored labels are {theirs}, but those for training {ours}.")
        text = f"{unknown.total():,} scored examples count as wrong: training had no {theirs}."
        return [text] if unknown else []

    def batch(self, rows: Sequence[Row], share: float = 1.0) -> Batch:
        tokens, arrangement = self.pad(rows)
        dtype = torch.long if self.labels else torch.float32
        targets = torch.tensor([row.target for row in rows], dtype=dtype)
        return LabelBatch(tokens, targets, share, arrangement)

    def answers(
        self, examples: Sequence[Example], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Record]:
        records = []
        for example, output in zip(examples, outputs, strict=True):
            record: Record = {"id": example.id}
            record |= zip(("text", "pair"), example.texts, strict=False)
            label: Any = example.label
            if self.labels:
                record |= likeliest_label(output, self.labels)
                label = label and self._spelled(label)
            else:
                record["prediction"] = float(output[0]) * self.scale + self.mean
                label = label and as_number(label)
            records.append(record if label is None else record | {"label": label})
        return records

    def metrics(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        if not self.labels:
            return regression_metrics(list(map(_number, examples)), predictions)
        truths = [self._spelled(example.label) for example in examples]
        return classification_metrics(truths, predictions, self.labels)

    def baseline(self, examples: Sequence[Example]) -> tuple[str, list[Any]]:
        if self.labels:
            return f"always {self.majority}", [self.majority] * len(examples)
        return "always the mean", [self.mean] * len(examples)


def _head_for_labels(old: TrainedHead, task: Classification, source: str) -> CarriedHead:
    """Reuse the old head's row for each label that both tasks have."""
    places = task.places_among(old.labels)
    if not places and old.foreign:
        # Hugging Face's data sets give a label as its number in the model's id2label.
        numbered = task.places_among([str(number) for number in range(len(old.labels))])
        if len(numbered) == len(task.labels) and old.labels == unnamed_labels(len(old.labels)):
            places = numbered
        elif len(numbered) == len(task.labels) == len(old.labels):
            places = numbered
            meanings = listing(f"{label} for {old.labels[k]!r}" for label, k in places.items())
            show_note(f"The head stays, with the labels taken as its numbers: {meanings}.")
    if not places:
        return CarriedHead.new(
            f"the labels of {source} are {listing(map(repr, old.labels))}, and those here "
            f"{listing(map(repr, task.labels))}"
        )
    # A new label's row starts as the mean of the old rows, as a new token's embedding does.
    weight, bias = (
        torch.stack(
            [rows[places[name]] if name in places else rows.mean(0) for name in task.labels]
        )
        for rows in (old.weight, old.bias)
    )
    if others := [repr(label) for label in task.labels if label not in places]:
        text = f"The head is new for {listing(others)}. For the other labels it stays."
        return CarriedHead("partly kept", head_weights(weight, bias), [text])
    return CarriedHead("kept", head_weights(weight, bias), [])


def _head_for_numbers(old: TrainedHead, task: Classification, source: str) -> CarriedHead:
    """Rescale the old head, so that it predicts the same under the new standardisation."""
    mean, scale = old.standard or (0.0, 1.0)  # transformers predicts the number itself.
    shift = (mean - task.mean) / task.scale
    stretch = scale / task.scale
    alike = 1 / _MAX_SCALE_RATIO < stretch < _MAX_SCALE_RATIO and abs(shift) < 2 * (1 + stretch)
    if old.standard and not alike:
        return CarriedHead.new(
            f"{source} was trained on numbers of {mean:.3g} ± {scale:.3g}, and those here are "
            f"{task.mean:.3g} ± {task.scale:.3g}"
        )
    return CarriedHead("kept", head_weights(old.weight * stretch, old.bias * stretch + shift), [])


def likeliest_label(logits: np.ndarray, labels: Sequence[str]) -> Record:
    probability = float(1 / np.exp(logits - logits.max()).sum())
    return {"prediction": labels[int(logits.argmax())], "probability": probability}


def label_key(label: str) -> str:
    """Labels that differ only in case or in Unicode normalisation get the same key."""
    return unicodedata.normalize("NFKC", label).casefold()


def _number(example: Example) -> float:
    if (number := as_number(str(example.label))) is None:
        raise InputError(
            f"Example {example.id} has the label {example.label!r}, and a regression needs a "
            "number. Fix it, or set finetune.regression=false."
        )
    return number


def positive_label(labels: Sequence[str]) -> str:
    """The positive class of a binary F1: the label that means yes, or else the last."""
    return next((label for label in labels[::-1] if label.lower() in _POSITIVE), labels[-1])


def classification_metrics(
    truths: Sequence[str], predictions: Sequence[str], labels: Sequence[str]
) -> dict[str, float]:
    true, predicted = Counter(truths), Counter(predictions)
    size = len(truths)
    right = Counter(t for t, p in zip(truths, predictions, strict=True) if t == p)
    f1 = {label: 2 * right[label] / count for label, count in (true + predicted).items()}
    macro = sum(f1.values()) / len(f1)
    covariance = right.total() * size - sum(true[label] * predicted[label] for label in true)
    spread = math.prod(size**2 - sum(n * n for n in side.values()) for side in (true, predicted))
    return {
        "accuracy": right.total() / size,
        "f1": f1.get(positive_label(labels), 0.0) if len(labels) == 2 else macro,
        "macro_f1": macro,
        "matthews": covariance / math.sqrt(spread) if spread else 0.0,
    }


def regression_metrics(truths: Sequence[float], predictions: Sequence[float]) -> dict[str, float]:
    from scipy.stats import rankdata  # It takes a second to load.

    true, predicted = np.array(truths), np.array(predictions)
    return {
        "pearson": _correlation(true, predicted),
        "spearman": _correlation(rankdata(true), rankdata(predicted)),
        "rmse": float(np.sqrt(np.mean((true - predicted) ** 2))),
    }


def correlations(truths: Sequence[float], predictions: Sequence[float]) -> dict[str, float]:
    """For scores whose scale means nothing, such as a reranker's. Spearman's comes first."""
    metrics = regression_metrics(truths, predictions)
    return {name: metrics[name] for name in ("spearman", "pearson")}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 where one side is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0
