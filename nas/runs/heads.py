"""Carries the head of a model that was fine-tuned before over to a new task, as far as it fits."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...evaluate.data.notes import listing
from ...evaluate.tasks.classify.task import Classification
from ...evaluate.tasks.finetuning import FinetuningTask
from ...evaluate.tasks.registry import load_task
from .pretrained import PretrainedEncoder

_OURS = "head.output"
_FARTHEST = 10  # times by which two regressions' scales may differ, and still be one


class Head(NamedTuple):
    state: Literal["kept", "partly kept", "new"]
    weights: dict[str, Tensor]
    warnings: list[str]


class _Trained(NamedTuple):
    predicts: Literal["labels", "numbers", "spans", "something else"]
    weight: Tensor  # (outputs, d)
    bias: Tensor
    labels: tuple[str, ...] = ()
    standard: tuple[float, float] | None = None  # the mean and scale of a regression of ours


def carry_head(pretrained: PretrainedEncoder, task: FinetuningTask) -> Head:
    if (old := _trained_head(pretrained)) is None:
        return Head("new", {}, [])  # as is to be expected of a pretrained encoder
    wanted = "spans"
    if isinstance(task, Classification):
        wanted = "labels" if task.labels else "numbers"
    if old.predicts != wanted:
        return _new(f"that of {pretrained.name} predicts {old.predicts}, and this task {wanted}")
    if not isinstance(task, Classification):
        return Head("kept", _named(old.weight, old.bias), [])
    return (
        _for_labels(old, task, pretrained) if task.labels else _for_numbers(old, task, pretrained)
    )


def _trained_head(pretrained: PretrainedEncoder) -> _Trained | None:
    stored = pretrained.stored()
    for name in ("classifier", "qa_outputs") if pretrained.foreign else (_OURS,):
        if f"{name}.weight" in stored and f"{name}.bias" in stored:
            weight, bias = (stored[f"{name}.{part}"].float() for part in ("weight", "bias"))
            break
    else:
        return None
    unusable = _Trained("something else", weight, bias)
    if bias.ndim != 1 or weight.shape != (len(bias), pretrained.config.d_model):
        return unusable
    if name == "qa_outputs" or pretrained.config.head == "span":
        return _Trained("spans", weight, bias) if len(bias) == 2 else unusable
    labels, standard = pretrained.labels, None
    if not pretrained.foreign:
        task = load_task("classify", Path(pretrained.name))
        assert isinstance(task, Classification)
        labels, standard = task.labels, (task.mean, task.scale)
    if labels is None or len(labels) not in (0, len(bias)):
        return unusable
    if len(bias) == 1:
        return _Trained("numbers", weight, bias, standard=standard)
    return _Trained("labels", weight, bias, labels or _unnamed(len(bias)))


def _for_labels(old: _Trained, task: Classification, pretrained: PretrainedEncoder) -> Head:
    places, warnings = task.places_among(old.labels), []
    if not places and pretrained.foreign:
        # Hugging Face's data sets give a label as its number in the model's id2label.
        numbered = task.places_among([str(number) for number in range(len(old.labels))])
        if len(numbered) == len(task.labels) and old.labels == _unnamed(len(old.labels)):
            places = numbered
        elif len(numbered) == len(task.labels) == len(old.labels):
            places = numbered
            meanings = listing(f"{label} for {old.labels[k]!r}" for label, k in places.items())
            warnings = [f"The head stays, with the labels taken as its numbers: {meanings}."]
    if not places:
        return _new(
            f"the labels of {pretrained.name} are {listing(map(repr, old.labels))}, and those here "
            f"{listing(map(repr, task.labels))}"
        )
    # A label that it never saw starts as the mean of the others, as a new token's embedding does.
    weight, bias = (
        torch.stack([rows[places[own]] if own in places else rows.mean(0) for own in task.labels])
        for rows in (old.weight, old.bias)
    )
    if others := [repr(label) for label in task.labels if label not in places]:
        text = f"The head is new for {listing(others)}. For the other labels it stays."
        return Head("partly kept", _named(weight, bias), [text])
    return Head("kept", _named(weight, bias), warnings)


def _for_numbers(old: _Trained, task: Classification, pretrained: PretrainedEncoder) -> Head:
    """It predicts what it did before, though the new targets are standardised differently."""
    mean, scale = old.standard or (0.0, 1.0)  # transformers predicts the number itself.
    shift, stretch = (mean - task.mean) / task.scale, scale / task.scale
    alike = 1 / _FARTHEST < stretch < _FARTHEST and abs(shift) < 2 * (1 + stretch)
    if old.standard and not alike:
        return _new(
            f"{pretrained.name} was trained on numbers of {mean:.3g} ± {scale:.3g}, and those here are "
            f"{task.mean:.3g} ± {task.scale:.3g}"
        )
    return Head("kept", _named(old.weight * stretch, old.bias * stretch + shift), [])


def _new(cause: str) -> Head:
    return Head("new", {}, [f"The head is new: {cause}."])


def _named(weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    return {f"{_OURS}.weight": weight, f"{_OURS}.bias": bias}


def _unnamed(count: int) -> tuple[str, ...]:
    """What transformers calls labels that were given no names."""
    return tuple(f"LABEL_{number}" for number in range(count))
