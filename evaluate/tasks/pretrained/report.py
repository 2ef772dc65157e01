"""A model's answers beside the original's: metrics, their intervals, and each class."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import Record
from .base import EncoderTask

_RESAMPLES = 400


def kept_share(before: Any, after: Any) -> Any:
    """`after / before`, in a form that still falls with `after` where a correlation is negative."""
    return 1 - (before - after) / np.maximum(np.abs(before), 1e-9)


def compare_answers(
    task: EncoderTask, truths: Sequence[Any], before: Sequence[Any], after: Sequence[Any]
) -> Record:
    """The metrics are of the examples that have a label, and the agreement is of all.

    The intervals are of the first metric, at 95%, by a bootstrap that keeps the pairs together.
    """
    labelled = [k for k, truth in enumerate(truths) if truth is not None]
    known = [truths[k] for k in labelled]
    metrics: list[dict[str, float]] = []
    first: list[Callable[[np.ndarray], float]] = []
    for answers in before, after:
        given, agreement = [answers[k] for k in labelled], task.agreement(before, answers)
        means = {name: float(each.mean()) for name, each in agreement.items()}
        metrics.append((task.metrics(known, given) if known else {}) | means)
        first.append(task.first_metric(known, given) if known else _mean_of(*agreement.values()))
    count, name = len(known) or len(truths), next(iter(metrics[0]))
    samples = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    old, new = np.array([[metric(sample) for sample in samples] for metric in first])
    drawn = {"before": old, "after": new, "kept": kept_share(old, new)}
    pairs = [(truths[k], k) for k in labelled] or list(zip(before, range(count), strict=True))
    return {
        "task_metric": name,
        "metrics_before": metrics[0],
        "metrics_after": metrics[1],
        "kept": float(kept_share(metrics[0][name], metrics[1][name])),
        "intervals": {k: np.percentile(v, [2.5, 97.5]).tolist() for k, v in drawn.items()},
        "classes": _classes(task, [(truth, before[k], after[k]) for truth, k in pairs]),
        "labelled": len(known),
    }


def _mean_of(values: np.ndarray, *_: np.ndarray) -> Callable[[np.ndarray], float]:
    return lambda sample: values[sample].mean()


def _classes(task: EncoderTask, examples: Sequence[tuple[Any, Any, Any]]) -> list[Record]:
    """Each class's recall. Without labels, the original's answers are the truth."""
    hits: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    for truth, before, after in examples:
        both = zip(task.hits(truth, before), task.hits(truth, after), strict=True)
        for (name, old), (_, new) in both:
            hits[name].append((old, new))
    records = []
    for name, pairs in sorted(hits.items()):
        recalls = zip(("recall_before", "recall_after"), np.mean(pairs, 0).tolist(), strict=True)
        records.append({"label": name, "count": len(pairs), **dict(recalls)})
    return records
