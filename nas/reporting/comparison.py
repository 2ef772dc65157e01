"""What a comparison found, in words."""

import numpy as np

from ...evaluate.measure.latency import describe_speed
from ..runs.run import Result
from .statistics import noise_margin
from .tables import TASK_METRIC_NAMES, in_runtime, label

_COSTS = "median_ms", "flops", "parameters", "cache_bytes"
_NOTABLE = 1.05  # a ratio of two losses on recall that is worth a warning, if the noise is unknown


def comparison_verdict(rows: list[Result], sample: str = "seed") -> list[str]:
    """Sentences on the losses. `sample` is what the noise is taken over: seed or window."""
    return _against_each(rows, sample) + _lost_recall(rows) + _against_plain(rows)


def task_comparison_verdict(rows: list[Result], metric: str, runtime: str) -> list[str]:
    """A sentence on each pruned model with a task. The first row is the original's."""
    return [
        f"{row['name']} keeps {row['kept']:.1%} of {TASK_METRIC_NAMES.get(metric, metric)}, in "
        f"{row['relative']:.2f} of the original's time{in_runtime(runtime)}."
        for row in rows[1:]
    ]


def _against_plain(rows: list[Result]) -> list[str]:
    """What to use: the first model if it beats the best plain one, and otherwise that one."""
    if not (plain := [row for row in rows if row.get("plain")]):
        return []
    first, best = rows[0], min(plain, key=lambda row: row["loss"])
    if best is first:
        return [f"Use {label(first)}: it is itself the best plain Transformer within the budget."]
    change = first["loss"] / best["loss"] - 1
    loss = f"{abs(change):.1%} {'higher' if change > 0 else 'lower'}"
    if best["verdict"] == "worse":
        return [
            f"Use {label(first)}: its loss is {loss} than that of the best plain Transformer, "
            f"{label(best)}, which is more than the noise."
        ]
    return [
        f"Use the best plain Transformer, {label(best)}. {label(first)} does not beat it beyond "
        f"the noise: its loss is {loss}."
    ]


def _against_each(rows: list[Result], sample: str) -> list[str]:
    """A sentence on the first architecture against each rival, and one for the random strings."""
    first = rows[0]
    sentences = []
    for row in rows[1:]:
        if row["role"] == "random":
            continue
        change = first["loss"] / row["loss"] - 1
        certainty = {
            "within noise": "which is within the noise",
            "noise unknown": f"but one {sample} cannot tell that from noise",
        }.get(row["verdict"], "which is more than the noise")
        name = label(row) + ("" if row["role"] == "given" else f" ({row['role']})")
        loss = f"is {abs(change):.1%} {'higher' if change > 0 else 'lower'}, {certainty}."
        if speed := describe_speed(first, row):
            sentences.append(f"Against {name}, {label(first)} takes {speed}, and its loss {loss}")
        else:
            sentences.append(
                f"Against {name}, the loss of {label(first)} {loss} The timings are too noisy to "
                "say which is faster."
            )
    if random := [row for row in rows if row["role"] == "random"]:
        sentences.append(
            f"{label(first)} has a lower loss than "
            f"{sum(row['difference'] > 0 for row in random)} of {len(random)} random strings of "
            f"equal cost, {sum(row['verdict'] == 'worse' for row in random)} beyond the noise."
        )
    return sentences


def _lost_recall(rows: list[Result]) -> list[str]:
    """Warn where the first model or a rival is cheaper than the other, and copies worse."""
    first = rows[0]
    if not first.get("recall", {}).get("tokens"):
        return []
    margin = noise_margin(np.array([row["recall"]["losses"] for row in rows]))
    sentences = []
    for rival in rows[1:]:
        better, worse = sorted((first, rival), key=lambda row: row["recall"]["loss"])
        low, high = better["recall"]["loss"], worse["recall"]["loss"]
        lost = high > _NOTABLE * low if margin is None else high - low > margin
        if lost and rival["role"] != "random" and any(worse[k] < better[k] for k in _COSTS):
            certainty = "by one seed" if margin is None else "which is more than the noise"
            sentences.append(
                f"Warning: {label(worse)} is cheaper than {label(better)}, but has lost recall. On "
                f"the {first['recall']['share']:.1%} of the tokens that can only be copied from "
                f"the context, its loss is {high:.2f} against {low:.2f}, {certainty}."
            )
    return sentences
