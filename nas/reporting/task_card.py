"""The pruning of a classifier, tagger, answerer or embedder, in words and tables."""

from ...evaluate.measure.speed import milliseconds
from .tables import Record, Table, in_runtime

_HEAVY_LOSS = 0.95  # of the metric
_WIDE = 0.04  # an interval of that share
_VANISHED, _LEAST_COUNT = 0.5, 5  # a class's share of its recall, and the examples that can tell
_MOST_CLASSES = 200  # in a table
_NAMES = {"f1": "F1", "spearman": "Spearman's correlation", "neighbours": "the share of neighbours"}
_NAMES |= {"agreement": "the agreement with the original"}
_PIPELINES = {"classify": "text-classification", "tag": "token-classification"}


def metric_name(result: Record) -> str:
    key: str = result["task_metric"]
    return _NAMES.get(key, key)


def scores(result: Record) -> list[str]:
    key, scored, (low, high) = result["task_metric"], result["scored"], result["intervals"]["kept"]
    before, after = result["metrics_before"], result["metrics_after"]
    where = (
        f"On {scored['labelled'] or scored['examples']:,} examples that had no part in the choice"
    )
    interval = f"{low:.1%} to {high:.1%}, at 95%"
    if scored["labelled"]:
        text = (
            f"{where}, {metric_name(result)} goes from {before[key]:.3f} to {after[key]:.3f}, "
            f"which keeps {result['kept']:.1%} of it ({interval})."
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


def _choice(result: Record) -> list[str]:
    if not (front := result.get("front")):
        return []
    chosen = next(point for point in front if point["budget"] == result["budget"])
    missed = "The share was not kept. " if result["kept"] < result["keep"] else ""
    return [
        f"{missed}Of {len(front)} budgets, {chosen['budget']} was chosen for --keep "
        f"{result['keep']}: it kept {chosen['kept']:.1%} on {chosen['examples']:,} other examples, "
        "to which nothing was fitted."
    ]


def warnings(result: Record) -> list[str]:
    found, key = [], result["task_metric"]
    advice = "Heal for longer" if result["healing"] else "Add --heal 300"
    if result["kept"] < _HEAVY_LOSS and key != "neighbours" and not result.get("keep"):
        found.append(f"Much is lost. {advice}, or remove less.")
    found += [
        "The recall of {label!r} falls from {recall_before:.0%} to {recall_after:.0%}, on "
        "{count:,} examples. Give more texts of that class, or remove less.".format(**own)
        for own in result["classes"]
        if own["count"] >= _LEAST_COUNT and own["recall_after"] < _VANISHED * own["recall_before"]
    ]
    low, high = result["intervals"]["kept"]
    if high - low > 2 * _WIDE:
        found.append("So few examples say little. Give more, or a file to score on with --valid.")
    return found


def notes(result: Record) -> list[str]:
    text = "{truncated:,} scored texts were cut to {window} tokens.".format(**result["scored"])
    return [text] if result["scored"]["truncated"] else []


def loading_lines(result: Record, folder: str) -> str | None:
    """None where transformers has no pipeline for the task."""
    trust = "" if result["stock"] else ", trust_remote_code=True"
    if result["task"] == "embed" or result.get("library") == "sentence-transformers":
        kind = "SentenceTransformer" if result["task"] == "embed" else "CrossEncoder"
        return f"from sentence_transformers import {kind}\n\nmodel = {kind}({folder!r}{trust})"
    if name := _PIPELINES.get(result["task"]):
        return f"from transformers import pipeline\n\nmodel = pipeline({name!r}, {folder!r}{trust})"
    return None


def tables(result: Record) -> list[Table]:
    def shown(when: str, name: str) -> str:
        low, high = result["intervals"][when]
        interval = (
            f" ({low:.3f} to {high:.3f})" if name == result["task_metric"] and low < high else ""
        )
        return f"{result[f'metrics_{when}'][name]:.3f}{interval}"

    metrics = [[k, shown("before", k), shown("after", k)] for k in result["metrics_after"]]
    by_loss = sorted(result["classes"], key=lambda own: own["recall_after"] - own["recall_before"])
    classes = [
        [
            own["label"],
            f"{own['count']:,}",
            *(f"{own[f'recall_{k}']:.1%}" for k in ("before", "after")),
        ]
        for own in by_loss[:_MOST_CLASSES]
    ]
    truth = "labels" if result["scored"]["labelled"] else "original's answers"
    front = [
        [str(own["budget"]), *_point(own), "chosen" * (own["budget"] == result["budget"])]
        for own in result.get("front", [])
    ]
    found = [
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
    return [table for table in found if table.rows]


def comparison_table(result: Record) -> Table:
    rows = [
        [row["name"], *_point(row), milliseconds(row["median_ms"]), f"{row['parameters']:,}"]
        for row in result["results"]
    ]
    note = f"On {result['scored']['examples']:,} examples. Kept is of the original's metric (95%)."
    columns = ["model", *_point_columns(result), f"ms{in_runtime(result)}", "parameters"]
    return Table("Scored and timed", columns, rows, note)


def comparison_verdict(result: Record) -> list[str]:
    return [
        f"{row['name']} keeps {row['kept']:.1%} of {metric_name(result)}, in {row['relative']:.2f} "
        f"of the original's time{in_runtime(result)}."
        for row in result["results"][1:]
    ]


def _point_columns(result: Record) -> list[str]:
    return [result["task_metric"], "kept", "of the time"]


def _point(own: Record) -> list[str]:
    low, high = own["interval"]
    kept = f"{own['kept']:.1%}" + (f" ({low:.1%} to {high:.1%})" if low < high else "")
    return [f"{own['score']:.3f}", kept, f"{own['relative']:.2f}"]
