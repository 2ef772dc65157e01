"""Refuses labels that the original model does not predict: scores on them would mean nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from ....search_spaces import InputError
from ...data.notes import listing
from .base import EncoderTask

_FEWEST = 20  # labelled examples that can tell
_SHUFFLES = 20
_NEAR = 0.15  # of the way from chance to a perfect score
_MOST_CLASSES = 1000
_REMEDY = "Mend the labels, or leave them out: none are needed."


def require_above_chance(task: EncoderTask, truths: Sequence[Any], answers: Sequence[Any]) -> None:
    """Chance is the first metric when the answers are shuffled among the examples."""
    pairs = [pair for pair in zip(truths, answers, strict=True) if pair[0] is not None]
    if len(pairs) < _FEWEST or not task.checks_chance:
        return
    known, given = zip(*pairs, strict=True)
    name, score = next(iter(task.metrics(known, given).items()))
    random = np.random.default_rng(0)
    shuffles = ([given[k] for k in random.permutation(len(given))] for _ in range(_SHUFFLES))
    chances = [task.metrics(known, shuffled)[name] for shuffled in shuffles]
    chance = min(float(np.mean(chances)), 0.5)  # Any more only says that one class dominates.
    margin = _NEAR * (1 - chance)
    if task.is_continuous:  # A good ranking of rare labels has a small correlation with them.
        margin = min(margin, 3 * float(np.std(chances)))
    # With labels of one class, a shuffle changes nothing.
    if score < (chance + margin if len(set(known)) > 1 else _NEAR):
        raise InputError(
            f"On {len(pairs):,} of your labelled examples, the original's {name} is {score:.2f}, "
            f"where chance is {chance:.2f}. The labels are likely numbered in another order than "
            f"the model's, from another column, or of another task. {_REMEDY}"
        )


def require_same_order(pairs: Sequence[tuple[str, str]]) -> None:
    """Refuse labels that fit the answers far better under other names. A pair has one of each."""
    names = sorted({name for pair in pairs for name in pair})
    if len(names) > _MOST_CLASSES:
        return
    counts = Counter(pairs)
    confusion = np.array([[counts[label, answer] for answer in names] for label in names], float)
    confusion = confusion.reshape(len(names), len(names))
    rows, columns = linear_sum_assignment(confusion + np.eye(len(names)) / 2, maximize=True)
    errors, fewest = len(pairs) - confusion.trace(), len(pairs) - confusion[rows, columns].sum()
    if errors - fewest >= _FEWEST / 2 and fewest < errors / 2:
        moved = (
            f"{names[a]!r} as {names[b]!r}" for a, b in zip(rows, columns, strict=True) if a != b
        )
        raise InputError(
            "The labels are likely numbered in another order than the model's: by its id2label, "
            f"it answers {listing(moved)}. Give the labels as names, or leave them out: none are "
            "needed."
        )
