"""The pruning of a classifier, tagger, answerer or embedder, in words and tables."""

from collections.abc import Sequence

from ...evaluate.measure.speed import milliseconds
from ..runs.results import ComparisonResult, PruneResult
from .tables import Record, Table, in_runtime

_HEAVY_LOSS = 0.95  # of the metric
_WIDE = 0.04  # an interval of that share
_VANISHED, _LEAST_COUNT = 0.5, 5  # a class's share of its recall, and the examples that can tell
_MOST_CLASSES = 200  # in a table
_NAMES = {"f1": "F1", "spearman": "Spearman's correlation", "neighbours": "the share of neighbours"}
_NAMES |= {"agreement": "the agreement with the original"}
_PIPELINES = {"classify": "text-classification", "tag": "token-classification"}


def scores(result: PruneResult) -> list[str]:
    key, scored, (low, high) = result.task_metric, result.scored, result.intervals["kept"]
    before, after = result.metrics_before, result.metrics_after
    where = (
        f"On {scored['labelled'] or scored['examples']:,} examples that had no part in the choice"
    )
    interval = f"{low:.1%} to {high:.1%}, at 95%"
    if scored["labelled"]:
        text = (
            f"{where}, {_NAMES.get(key, key)} goes from {before[key]:.3f} to {after[key]:.3f}, "
            f"which keeps {result.kept:.1%} of it ({interval})."
        )
    elif key == "neighbours":
        text = f"{where}, {after[key]:.1%} of each text's ten nearest neighbours stay ({interval})."
    else:
        text = f"{where}, it agrees with the original on {after[key]:.1%} ({interval})."
    return [text, *_stored_vectors(after), *_choice(result)]


def _stored_vectors(after: Record) -> list[str]:
    if (share := after.get("stored_neighbours")) is None:
        return []
    advice = "can stay" if share >= after["neighbours"] else "are better computed again"
    return [
        f"Vectors stored with the original {advice}: among them, a new query finds {share:.1%} of "
        "the original's ten nearest neighbours. Among new vectors it finds "
        f"{after['neighbours']:.1%}."
    ]


def _choice(result: PruneResult) -> list[str]:
    if not (front := result.front):
        return []
    chosen = next(point for point in front if point["budget"] == result.budget)
    missed = "The share was not kept. " if result.kept < (result.keep or 0) else ""
    return [
        f"{missed}Of {len(front)} budgets, {chosen['budget']} was chosen for --keep "
        f"{result.keep}: it kept {chosen['kept']:.1%} on {chosen['examples']:,} other examples, "
        "to which nothing was fitted."
    ]


def warnings(result: PruneResult) -> list[str]:
    sentences, key = [], result.task_metric
    advice = "Heal for longer" if result.healing else "Add --heal 300"
    if result.kept < _HEAVY_LOSS and key != "neighbours" and not result.keep:
        sentences.append(f"Much is lost. {advice}, or remove less.")
    sentences += [
        "The recall of {label!r} falls from {recall_before:.0%} to {recall_after:.0%}, on "
        "{count:,} examples. Give more texts of that class, or remove less.".format(**row)
        for row in result.classes
        if row["count"] >= _LEAST_COUNT and row["recall_after"] < _VANISHED * row["recall_before"]
    ]
    low, high = result.intervals["kept"]
    if high - low > 2 * _WIDE:
        sentences.append(
            "So few examples say little. Give more, or a file to score on with --valid."
        )
    return sentences


def notes(result: PruneResult) -> list[str]:
    text = "{truncated:,} scored texts were cut to {window} tokens."
    return [text.format(**result.scored)] if result.scored.get("truncated") else []


def loading_lines(result: PruneResult, folder: str) -> str | None:
    """None where transformers has no pipeline for the task."""
    trust = "" if result.stock else ", trust_remote_code=True"
    if result.task == "embed" or result.library == "sentence-transformers":
        kind = "SentenceTransformer" if result.task == "embed" else "CrossEncoder"
        return f"from sentence_transformers import {kind}\n\nmodel = {kind}({folder!r}{trust})"
    if name := _PIPELINES.get(result.task or ""):
        return f"from transformers import pipeline\n\nmodel = pipeline({name!r}, {folder!r}{trust})"
    return None


def tables(result: PruneResult) -> list[Table]:
    def shown(when: str, name: str) -> str:
        low, high = result.intervals[when]
        interval = (
            f" ({low:.3f} to {high:.3f})" if name == result.task_metric and low < high else ""
        )
        values = result.metrics_before if when == "before" else result.metrics_after
        return f"{values[name]:.3f}{interval}"

    metrics = [[k, shown("before", k), shown("after", k)] for k in result.metrics_after]
    by_loss = sorted(result.classes, key=lambda row: row["recall_after"] - row["recall_before"])
    classes = [
        [
            row["label"],
            f"{row['count']:,}",
            *(f"{row[f'recall_{k}']:.1%}" for k in ("before", "after")),
        ]
        for row in by_loss[:_MOST_CLASSES]
    ]
    truth = "labels" if result.scored["labelled"] else "original's answers"
    front = [
        [str(row["budget"]), *_point(row), "chosen" * (row["budget"] == result.budget)]
        for row in result.front
    ]
    filled = [
        Table(
            "Metrics", ["metric", "original", "pruned"], metrics, "In brackets, the 95% interval."
        ),
        Table(
            "Recall by class",
            ["class", "count", "original", "pruned"],
            classes,
            f"Against the {truth}. Those that lose most come first.",
        ),
        Table("The front", ["budget", *_point_columns(result), ""], front),
    ]
    return [table for table in filled if table.rows]


def comparison_table(result: ComparisonResult) -> Table:
    rows = [
        [row["name"], *_point(row), milliseconds(row["median_ms"]), f"{row['parameters']:,}"]
        for row in result.results
    ]
    note = f"On {result.scored['examples']:,} examples. Kept is of the original's metric (95%)."
    columns = ["model", *_point_columns(result), f"ms{in_runtime(result.runtime)}", "parameters"]
    return Table("Scored and timed", columns, rows, note)


def comparison_verdict(rows: Sequence[Record], metric: str, runtime: str) -> list[str]:
    return [
        f"{row['name']} keeps {row['kept']:.1%} of {_NAMES.get(metric, metric)}, in "
        f"{row['relative']:.2f} of the original's time{in_runtime(runtime)}."
        for row in rows[1:]
    ]


def _point_columns(result: PruneResult | ComparisonResult) -> list[str]:
    return [result.task_metric, "kept", "of the time"]


def _point(row: Record) -> list[str]:
    low, high = row["interval"]
    kept = f"{row['kept']:.1%}" + (f" ({low:.1%} to {high:.1%})" if low < high else "")
    return [f"{row['score']:.3f}", kept, f"{row['relative']:.2f}"]
