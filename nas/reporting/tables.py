"""Results as tables of text, the same in the terminal and in the report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...evaluate.measure.latency import milliseconds
from ..runs.results import ComparisonResult, PruneResult, SearchResult
from .statistics import beaten

Record = Mapping[str, Any]
Cells = dict[str, str]  # a table's row, by column

_MOST_CLASSES = 200  # in a table


class Metric(NamedTuple):
    title: str
    style: str
    plural: str  # the key under which a comparison's row lists it by seed


METRICS = {  # what a task may score besides the loss
    "accuracy": Metric("accuracy", ".2%", "accuracies"),
    "bleu": Metric("BLEU", ".1f", "bleus"),
    "chrf": Metric("chrF", ".1f", "chrfs"),
    "probe_accuracy": Metric("probe", ".1%", "probe_accuracies"),
    "f1": Metric("F1", ".1%", "f1s"),
    "joint_f1": Metric("joint F1", ".1%", "joint_f1s"),
    "spearman": Metric("Spearman", ".3f", "spearmans"),
}
TASK_METRIC_NAMES = {  # of a pruned model, as a sentence has them; the others go by their keys
    "f1": "F1",
    "ndcg": "nDCG@10",
    "spearman": "Spearman's correlation",
    "neighbours": "the share of neighbours",
    "agreement": "the agreement with the original",
}
_TITLES = {  # of the metrics whose keys are not the field's own words
    "ndcg": "nDCG@10",
    "mrr": "MRR@10",
    "neighbours": "same ten nearest",
    "stored_neighbours": "same ten, among the original's vectors",
    "stored_ndcg": "nDCG@10, among the original's vectors",
    "cosine": "cosine with the original",
    "agreement": "agreement with the original",
    "same_best": "same best passage",
}


def metric_title(key: str) -> str:
    return _TITLES.get(key, key)


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""

    @classmethod
    def of(cls, title: str, rows: Sequence[Cells], note: str = "") -> "Table":
        """From rows that all have the same columns."""
        return cls(title, list(rows[0]) if rows else [], [list(row.values()) for row in rows], note)


def describe_model(settings: Record) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def with_width(row: Record) -> str:
    """A row's architecture, as in `sssf@96` if it has a width. Commands take it so."""
    return row["architecture"] + (f"@{row['d_model']}" if "d_model" in row else "")


def label(row: Record) -> str:
    """A row's architecture, with its width or the model settings in which the rows differ."""
    if "name" in row:  # A pruned model's string is too long to tell it by.
        return row["name"]
    if "kept" in row:
        return row["kept"]
    if "d_model" in row or "model" not in row:
        return with_width(row)
    return f"{row['architecture']} at {describe_model(row['model'])}"


def comparison_table(result: ComparisonResult) -> Table:
    if result.task_metric:
        return _task_comparison_table(result)
    pruned, tuned = bool(result.windows), "kept" in result.results[0]
    recall = result.results[0].get("recall", {})
    time_column = ("ms a token" if result.decoding else "ms") + in_runtime(result.runtime)

    def cells(row: Record) -> Cells:
        shown = {"architecture": label(row), "role": row["role"]}
        shown["loss" if pruned else "loss ± sd"] = _mean_and_sd(row, "loss", ".4f")
        if pruned:
            shown |= {key: f"{row[key]:.2f}" for key in ("perplexity", "general")}
        for key, metric in METRICS.items():
            if key in row:
                shown[f"{metric.title} ± sd"] = _mean_and_sd(row, key, metric.style)
        if recall.get("tokens"):
            shown["recall ± sd"] = _mean_and_sd(row["recall"], "loss", ".2f")
        against_first = f"{row['difference']:+.4f} {row['verdict']}"
        shown["loss against the first"] = "" if row["verdict"] == "reference" else against_first
        shown[time_column] = f"{milliseconds(row['median_ms'])} ± {row['spread'] / 2:.0%}"
        shown["parameters"] = f"{row['parameters']:,}"
        if any(each["cache_bytes"] for each in result.results):
            shown["cache MB"] = f"{row['cache_bytes'] / 1e6:,.2f}"
        return shown | {"Pareto": "yes" if row["pareto"] else ""}

    loss = "The task's validation loss" if tuned else "Validation loss in nats a token"
    note = f"{loss}; seeds {', '.join(map(str, result.seeds))}. "
    if pruned:
        note = (
            f"Loss in nats a token, on the same {result.windows} windows of the "
            f"{result.split} text. The noise is that between windows (95%). General is the "
            "perplexity on general text."
        )
    elif result.noise is None:
        note += "One seed cannot tell a difference from noise."
    else:
        note += f"Differences under {result.noise:.4f} are within the noise (95%)."
    if recall.get("tokens"):
        note += f" Recall is the loss on {describe_copyable(recall)}."
    done = "Scored" if pruned else "Fine-tuned" if tuned else "Retrained"
    return Table.of(f"{done} and timed", [cells(row) for row in result.results], note)


def _task_comparison_table(result: ComparisonResult) -> Table:
    rows = [
        [row["name"], *_kept_cells(row), milliseconds(row["median_ms"]), f"{row['parameters']:,}"]
        for row in result.results
    ]
    time_column = f"ms{in_runtime(result.runtime)}"
    columns = ["model", result.task_metric, "kept", "of the time", time_column, "parameters"]
    note = f"On {result.scored['examples']:,} examples. Kept is of the original's metric (95%)."
    return Table("Scored and timed", columns, rows, note)


def _kept_cells(row: Record) -> list[str]:
    """A pruned model's metric, the share of it that is kept, and its share of the time."""
    low, high = row["interval"]
    kept = f"{row['kept']:.1%}" + (f" ({low:.1%} to {high:.1%})" if low < high else "")
    return [f"{row['score']:.3f}", kept, f"{row['relative']:.2f}"]


def _mean_and_sd(row: Record, key: str, style: str) -> str:
    spread = row[f"{key}_sd"]
    return format(row[key], style) + ("" if spread is None else f" ± {spread:{style}}")


def _race_table(result: SearchResult, title: str, entrants: Sequence[Record]) -> Table:
    prices = ["cost"] if result.cache is None else ["cost", "cache"]
    rows = [
        [
            entry.get("kept", with_width(entry)),
            entry["origin"],
            *(f"{entry[key]:.2f}" for key in prices),
            str(entry["steps"]),
            "  ".join("diverged" if loss is None else f"{loss:.3f}" for loss in entry["losses"]),
        ]
        for entry in entrants
    ]
    columns = ["architecture", "from", *prices, "steps", "loss after each round"]
    note = "Short trainings on the same batches, judged on held-out training data."
    if result.finalists > 1 and entrants is result.race:
        note += " The last two were trained to the end, and judged on the validation text."
    return Table(title, columns, rows, note)


def cost_table(table: Record) -> Table:
    prices = {"embedding and head": table["base"]} | table["blocks"]
    prices |= {
        f"{name}, extra when its scores are read": n for name, n in table["handover"].items()
    }
    units = {"latency": "ms", "decode": "ms a token", "flops": "FLOPs a token", "cache": "bytes"}
    unit = units.get(table["metric"])
    style = {"latency": ".3f", "decode": ".4f"}.get(table["metric"], ",.0f")
    rows = [[name, format(ticks * table["tick"], style)] for name, ticks in prices.items()]
    note = describe_lengths(table["shapes"])
    if table["fillers"]:
        note += (
            f" {table['runtime']} runs whole layers, which zero sublayers complete. So only a "
            "layer's price is measured, and not always how its two blocks share it."
        )
    if (check := table["check"]) and check["strings"]:
        note += (
            f" {describe_hardware(table['hardware'])} On {check['strings']} unseen strings the "
            f"error is {check['mean_error']:.1%} on average and {check['max_error']:.1%} at most."
        )
    return Table("Costs", ["part", unit or table["metric"]], rows, note)


def profile_tables(result: Record) -> list[Table]:
    rows = result["results"]
    detailed, decodes = rows[0]["peak_bytes"] is not None, bool(rows[0]["decoding"])

    def times(row: Record) -> Cells:
        shown = {
            "median ms": milliseconds(row["median_ms"]),
            "p90 ms": milliseconds(row["p90_ms"]),
            "spread": f"{row['spread']:.0%}",
            "relative": f"{row['relative']:.2f}",
            "tokens/s": f"{row['tokens_per_second']:,.0f}",
        }
        if detailed:
            shares = "  ".join(f"{name} {share:.0%}" for name, share in row["shares"].items())
            shown["peak MB"] = f"{row['peak_bytes'] / 1e6:,.1f}"
            shown["time in"] = shares.replace("embedding and head", "ends")
        return shown

    segments = [
        {"architecture": label(row), "cache bytes": f"{row['cache_bytes']:,}"} | times(row)
        for row in rows
    ]
    title = "One translation" if "|" in rows[0]["architecture"] else "Reading a batch"
    tables = [Table.of(title, segments)]
    if decodes:
        tokens = [{"architecture": label(row)} | times(row["decoding"]) for row in rows]
        tables.append(Table.of("One decoded token", tokens))
    note = "The ends are embedding and head. " if detailed else ""
    note += f"{describe_lengths(result['settings'])} {describe_hardware(result['hardware'])}"
    tables[-1] = tables[-1]._replace(note=note)
    if "sweep" in result:
        tables.append(_sweep_table(result["sweep"], decodes))
    return tables


def _sweep_table(sweep: Sequence[Record], decodes: bool) -> Table:
    columns = ["architecture", "batch", "context", "segment ms", "relative"]
    if decodes:
        columns += ["token ms", "relative"]
    rows = []
    for row in sweep:
        timings = [row, row["decoding"]] if decodes else [row]
        times = [f"{timing[key]:.2f}" for timing in timings for key in ("median_ms", "relative")]
        rows.append([label(row), str(row["batch_size"]), str(row["context"]), *times])
    return Table("The sweep", columns, rows)


def _agreement_table(agreement: Record) -> Table:
    rows = [
        [with_width(r), str(r["seed"]), f"{r['cost']:.2f}", str(r["attention"]), r["origin"]]
        for r in agreement["runs"]
    ]
    note = (
        f"On average {agreement['mean']:.0%} of the seeds choose the commonest block of a slot. "
        f"By slot: {' '.join(f'{share:.0%}' for share in agreement['slots'])}."
    )
    return Table("Seeds", ["architecture", "seed", "cost", "attention blocks", "from"], rows, note)


def _front_table(result: SearchResult) -> Table:
    def against_plain(point: Record) -> str:
        if not (plain := point.get("plain")) or plain["lead"] is None:
            return ""
        if beaten(plain):
            return f"{plain['lead'] / plain['loss']:.1%} below {with_width(plain)}"
        return "nothing beat it beyond the noise"

    def loss(point: Record) -> str:
        keys = "architecture", "d_model"
        entrants = [
            e for e in point["race"] if all(e.get(key, point[key]) == point[key] for key in keys)
        ]
        last = entrants[0]["losses"][-1] if entrants else None
        return "" if last is None else f"{last:.3f} after {entrants[0]['steps']} steps"

    rows = [
        [
            point.get("kept") or (with_width(point) if result.widths else point["architecture"]),
            str(point["budget"]),
            f"{point['cost']:.2f}",
            f"{point['timing']['median_ms'] / point['timing']['baseline_ms']:.2f}",
            loss(point),
            against_plain(point),
        ]
        for point in result.front
    ]
    columns = ["architecture", "budget", "cost", "timed", "loss", "against plain"]
    note = "Each comes from a race of its entrants, and was then timed beside the baseline."
    return Table("The front", columns, rows, note)


def search_tables(result: SearchResult) -> list[Table]:
    tables = [_race_table(result, "The race", result.race), _front_table(result)]
    tables += [_agreement_table(result.agreement)] if result.agreement else []
    return [table for table in tables if table.rows]


def search_details(result: SearchResult) -> list[Table]:
    """What the report has beside the `search_tables`."""
    rows = [
        [f"{candidate['name']} ({candidate['block']})", *(f"{100 * p:.0f}" for p in by_slot)]
        for candidate, *by_slot in zip(result.candidates, *result.probabilities, strict=True)
    ]
    columns = ["block", *(str(slot) for slot in range(1, len(result.path) + 1))]
    note = "In percent, by slot. A supernet is surer than its seeds agree, and knows of no race."
    tables = [
        _race_table(result, "The race for the width", result.width_race),
        Table("The supernet's own probabilities", columns, rows, note),
    ]
    return [table for table in tables if table.rows]


def task_tables(result: PruneResult) -> list[Table]:
    """The scores of a pruned classifier, tagger, answerer or embedder. Others have none."""
    if not result.task:
        return []

    def shown(when: str, values: Record, name: str) -> str:
        low, high = result.intervals[when]
        has_interval = name == result.task_metric and low < high
        return f"{values[name]:.3f}" + (f" ({low:.3f} to {high:.3f})" if has_interval else "")

    before, after = result.metrics_before, result.metrics_after
    metrics = [
        {
            "metric": metric_title(k),
            "original": shown("before", before, k),
            "pruned": shown("after", after, k),
        }
        for k in after
    ]
    by_loss = sorted(result.classes, key=lambda row: row["recall_after"] - row["recall_before"])
    classes = [
        {
            "class": row["label"],
            "count": f"{row['count']:,}",
            "original": f"{row['recall_before']:.1%}",
            "pruned": f"{row['recall_after']:.1%}",
        }
        for row in by_loss[:_MOST_CLASSES]
    ]
    truth = "labels" if result.scored["labelled"] else "original's answers"
    note = f"Against the {truth}. Those that lose most come first."
    front = [
        [str(row["budget"]), *_kept_cells(row), "chosen" if row["budget"] == result.budget else ""]
        for row in result.front
    ]
    tables = [
        Table.of("Metrics", metrics, "In brackets, the 95% interval."),
        Table.of("Recall by class", classes, note),
        Table("The front", ["budget", result.task_metric, "kept", "of the time", ""], front),
    ]
    return [table for table in tables if table.rows]


def pruning_tables(result: PruneResult) -> list[Table]:
    def flagged(text: str, loops: bool) -> str:
        return f"[loops] {text}" if loops else text

    answers = [
        [a["prompt"], flagged(a["before"], a["looped_before"]), flagged(a["after"], a["loops"])]
        for a in result.answers
    ]
    rows = [
        [e["architecture"], str(e["windows"]), "  ".join(f"{d:.3f}" for d in e["damage"])]
        for e in result.finalists
    ]
    blend = "" if result.context else "a blend of the rise in loss and "
    note = f"Damage is {blend}the divergence from the original, in nats."
    tables = [
        Table("Answers", ["prompt", "before", "after"], answers, "Always the likeliest token."),
        Table("The race", ["architecture", "windows", "damage after each round"], rows, note),
    ]
    return [table for table in tables if table.rows]


def describe_copyable(recall: Record) -> str:
    return "the {tokens:,} tokens ({share:.1%}) that can only be copied from the context".format(
        **recall
    )


def describe_lengths(lengths: Record) -> str:
    behind = ", behind {memory:,} cached ones" if lengths["memory"] else ""
    return f"Batches of {{batch_size:,}} × {{segment:,}} tokens{behind}.".format(**lengths)


def describe_hardware(hardware: Record) -> str:
    runtime = f"{hardware['runtime']} on " if "runtime" in hardware else ""
    return runtime + "{name}, threads: {threads}, {dtype}.".format(**hardware)


def in_runtime(runtime: str) -> str:
    """Such as " in llama.cpp", to follow a time. Empty for PyTorch."""
    return "" if runtime == "torch" else f" in {runtime}"
