"""Runs a command's function, and prints its result as people read it, or as JSON."""

import json
import math
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Collection
from pathlib import Path

import typer
from typer import echo

from ...evaluate.measure.memory import describe_bytes
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.interrupts import Interrupted
from ...evaluate.runtime.launch import launched_rank
from ...evaluate.runtime.progress import describe_seconds, printable
from ...evaluate.tasks.registry import finetuning_tasks
from ...search_spaces import BLOCKS, InputError
from ..config.loading import flatten
from ..config.schema import Config
from ..costs.rules import HYBRID
from ..reporting import tables
from ..reporting.model_card import pruned_loading_lines
from ..reporting.tables import Record, Table
from ..runs.results import ComparisonResult, PruneResult, RunResult, SearchResult

_DIAGRAM_WIDTH = 64


def run_and_print(
    call: Callable[[], Record],
    show: Callable[[Record], None],
    as_json: bool,
    shown: Collection[str],
) -> None:
    """Exits with 2 after a user's mistake, and with 1 if the result says that a check failed."""
    keep_freed_memory()
    try:
        result = call()
    except (InputError, OSError) as error:
        echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    except Interrupted as stop:
        if stop.folder and not launched_rank():
            echo(f"\nStopped by {stop}. {_how_to_resume(stop.folder)}", err=True)
        raise typer.Exit(128 + stop.number) from None
    if not launched_rank():  # Only rank 0 prints.
        if as_json:
            echo(json.dumps(result, indent=2))
        else:
            (plan if result.get("dry_run") else show)(result)
        remarks(result, shown)
    if result.get("passed") is False:
        raise typer.Exit(1)


def _how_to_resume(folder: Path) -> str:
    words = sys.argv[1:]
    if words[:1] not in (["search"], ["train"], ["compare"], ["prune"], ["finetune"]):
        return ""
    if not any(word.partition("=")[0] == "--out" for word in words):
        words += ["--out", str(folder)]
    if "--resume" not in words:
        words.append("--resume")
    if launched_rank() is not None:
        return f"To go on, start torchrun as before with:\n  -m parsearch.nas {shlex.join(words)}"
    by_module = Path(sys.argv[0]).name == "__main__.py"
    program = [sys.executable, "-m", "parsearch.nas"] if by_module else ["parsearch"]
    return f"To go on:\n  {shlex.join(program + words)}"


def remarks(result: Record, shown: Collection[str]) -> None:
    """Print notes and warnings on standard error, so that the answer alone can be piped."""
    for note in dict.fromkeys([*result.get("data", {}).get("notes", []), *result.get("notes", [])]):
        if note not in shown:
            echo(f"Note: {printable(note)}", err=True)
    for warning in dict.fromkeys(result.get("warnings", [])):
        if warning not in shown:
            echo(f"Warning: {warning}", err=True)


def plan(result: Record) -> None:
    """The figures first, and then the settings that differ from those without a preset."""
    data, usual = result["data"], flatten(Config().model_dump(mode="json"))
    unit = "examples" if "examples" in data else "tokens"
    counts = ", ".join(f"{count:,} {unit} ({split})" for split, count in data[unit].items())
    _facts(
        time=f"about {describe_seconds(result['seconds'])}",
        memory=f"about {describe_bytes(result['bytes'])} on {result['device']}",
        tokens=f"{result['tokens']:,} in all",
        data=f"{printable(data['source'])}: {counts}",
    )
    if stages := result.get("stages"):
        echo()
        _facts(**{label: describe_seconds(seconds) for label, seconds in stages.items()})
    echo("\nThe settings, as far as they differ from the defaults in docs/settings.md:")
    for key, value in flatten(result["config"]).items():
        if value != usual.get(key):
            echo(f"  {key}={printable(value) if isinstance(value, str) else json.dumps(value)}")
    echo("\nNothing was written. --json has all the settings.")


def search(fields: Record) -> None:
    result = SearchResult(**fields)
    echo(f"{result.kept or result.headline}\n")
    _verdict(result, tables.search_tables(result))
    rivals = "full,plain" if result.plain else "full,shallower"
    rivals += ",hybrid" if any(HYBRID in rival["origin"] for rival in result.rivals) else ""
    rivals += ",deep-encoder" if result.encoder_slots else ""
    if result.model:
        echo(f"Model:  {result.model}, for eval, generate and export")
    if result.task in finetuning_tasks():
        echo(f"Next:   parsearch finetune {result.out}")
    else:
        echo(f"Next:   parsearch compare {result.out} --add {rivals}")


def compare(fields: Record) -> None:
    result = ComparisonResult(**fields)
    _verdict(result, [tables.comparison_table(result)])


def prune(fields: Record) -> None:
    result = PruneResult(**fields)
    _verdict(result, tables.task_tables(result))
    echo(f"Blocks: {result.out}/architecture.txt\n\n{pruned_loading_lines(result, result.out)}")


def _verdict(result: RunResult, evidence: list[Table]) -> None:
    _paragraphs(*result.verdict)
    echo()
    for table in evidence:
        _table(table)
    echo(f"Report: {result.out}/report.html")


def profile(result: Record) -> None:
    for table in tables.profile_tables(result):
        _table(table)
    for file in result.get("files", []):
        echo(f"Plot: {file}")


def costs(result: Record) -> None:
    _table(tables.cost_table(result))
    for width, table in result["widths"].items():
        _table(tables.cost_table(table)._replace(title=f"Costs at the width {width}"))
    echo(f"Written to {result['out']}")


def text(result: Record) -> None:
    echo(result["text"])


def files(result: Record) -> None:
    echo("\n".join(result["files"]))


def show(result: Record) -> None:
    echo(f"{result['string']}\n")
    letters = [block[0] for block in result["blocks"]]
    for start in range(0, len(letters), _DIAGRAM_WIDTH):
        part = letters[start : start + _DIAGRAM_WIDTH]
        for letter, count in result["counts"].items():
            row = "".join("#" if other == letter else "." for other in part)
            total = f"  {count} {BLOCKS[letter].name}" if start == 0 else ""
            echo(f"  {letter}  {row}{total}")
        echo()
    _facts(
        width=str(result["d_model"]),
        parameters=f"{result['parameters']:,}, with a vocabulary of {result['vocabulary']:,}",
        FLOPs=f"{result['flops']:,} a token",
        cache=f"{result['cache_bytes']:,} bytes, for the KV cache and any recurrent state",
        input=tables.describe_lengths(result["settings"]),
    )


def predictions(result: Record) -> None:
    if "files" in result:
        count = len(result["predictions"])
        echo(f"{count:,} prediction{'s' * (count != 1)} written to {result['files'][0]}")
        return
    for row in result["predictions"]:
        prediction = row["prediction"]
        if prediction and isinstance(prediction, list) and not isinstance(prediction[0], dict):
            prediction = json.dumps(prediction)  # An embedder's vectors.
        elif isinstance(prediction, list):
            prediction = "; ".join(f"{entity['text']} ({entity['type']})" for entity in prediction)
        elif isinstance(prediction, float):
            prediction = f"{prediction:.4g}"
        line = " ".join(prediction.split())
        echo(line + (f"\t{row['probability']:.3f}" if "probability" in row else ""))


def _metrics(result: Record) -> None:
    baseline = result["baseline"]
    rows = [
        [tables.metric_title(key), f"{value:.4f}", f"{baseline['metrics'][key]:.4f}"]
        for key, value in result["metrics"].items()
    ]
    title = f"On {result['examples']:,} examples ({result['split']})"
    _table(Table(title, ["metric", "model", baseline["name"]], rows))
    if "out" in result:
        _facts(predictions=f"{result['out']}/predictions.jsonl", folder=result["out"])


def _tasks(result: Record) -> None:
    models = {"model": result["tasks"]}
    models |= {"original": result["tasks_before"]} if "tasks_before" in result else {}

    def cell(row: Record, metric: str) -> str:
        name, comma, filtered = metric.partition(",")
        error = row.get(f"{name}_stderr{comma}{filtered}")
        return f"{row.get(metric, math.inf):.4g}" + ("" if error is None else f" ± {error:.2g}")

    rows = [
        [
            task,
            f"{row.get('examples', '')}",
            metric,
            *(cell(m[task], metric) for m in models.values()),
        ]
        for task, row in result["tasks"].items()
        for metric in row
        if metric != "examples" and "_stderr" not in metric
    ]
    _table(Table("Tasks", ["task", "examples", "metric", *models], rows, "± a standard error."))


def score(result: Record) -> None:
    if "tasks" in result:
        _tasks(result)
        return
    if "metrics" in result:
        _metrics(result)
        return
    facts = {
        "architecture": tables.with_width(result),
        "loss": f"{result['loss']:.4f} nats, or {result['bits_per_token']:.4f} bits, a token",
    }
    if earlier := result.get("started_from"):
        facts["before"] = (
            f"{earlier['loss']:.4f} nats, by the weights of {printable(earlier['run'])}"
        )
    if "loss_change" in result:
        facts[result["precision"]] = f"{result['loss_change']:+.5f} nats against float32"
    facts["perplexity"] = f"{result['perplexity']:.2f}"
    if "accuracy" in result:
        facts["accuracy"] = (
            "{accuracy:.2%}, and {mask_accuracy:.2%} where the token is [MASK]; "
            "the commonest token has {commonest_accuracy:.2%}".format(**result)
        )
    if "recall" in result:
        facts["copying"] = _describe_recall(result["recall"])
    if "bleu" in result:
        facts["BLEU"] = "{bleu:.1f} on {sentences:,} sentences ({signatures[bleu]})".format(
            **result
        )
        facts["chrF"] = "{chrf:.1f} ({signatures[chrf]})".format(**result)
        facts |= {name: printable(text) for name, text in result["samples"][0].items()}
    if "probe" in result:
        facts["probe"] = f"{result['probe_accuracy']:.1%} " + (
            "for a linear classifier after {layer} blocks; {pixel_accuracy:.1%} on raw pixels, "
            "{untrained_accuracy:.1%} untrained ({scored:,} images)".format(**result["probe"])
        )
    settings, what = result["settings"], "tokens of answers" if result.get("chat") else "tokens"
    context = settings.get("window") or settings["segment"] + settings["memory"]
    facts["scored"] = (
        f"{result['tokens']:,} {what} ({result['split']}), with a context of {context:,}"
    )
    facts["seconds"] = f"{result['seconds']:.1f}"
    if "out" in result:
        facts["folder"] = result["out"]
    _facts(**facts)


def _describe_recall(recall: Record | None) -> str:
    if recall is None:
        return "unknown without the text that the model was trained on"
    if not recall["tokens"]:
        return "this text has no tokens that can only be copied"
    return f"{recall['loss']:.4f} nats on {tables.describe_copyable(recall)}"


def imported(result: Record) -> None:
    _facts(
        architecture=result["architecture"],
        parameters=f"{result['parameters']:,}",
        tokenizer=result["tokenizer"],
        folder=result["out"],
    )


def data(result: Record) -> None:
    if "examples" in result:
        facts = {split: f"{count:,} examples" for split, count in result["examples"].items()}
    else:
        facts = {"tokenizer": "{tokenizer}, with a vocabulary of {vocabulary:,}".format(**result)}
        facts |= {s: f"{result['tokens'][s]:,} tokens: {t}" for s, t in result["splits"].items()}
    _facts(source=result["source"], **facts)


def blocks(result: Record) -> None:
    rows = [
        [b["letter"], b["name"], "yes" if b["causal"] else "no", ", ".join(b["options"])]
        for b in result["blocks"]
    ]
    _table(Table("Blocks", ["letter", "name", "causal", "options"], rows))


def checks(result: Record) -> None:
    columns = ["block", "model", "check", "status"]
    _table(Table("Checks", columns, [[row[key] for key in columns] for row in result["checks"]]))
    detailed = [row for row in result["checks"] if row["detail"]]
    _paragraphs(*("{block}, {model}, {check}: {detail}".format(**row) for row in detailed))


def _table(table: Table) -> None:
    """Cells are never wrapped or cut, so that a string can be copied whole."""
    widths = [max(map(len, column)) for column in zip(table.columns, *table.rows, strict=True)]
    echo(table.title)
    for row in table.columns, ["-" * width for width in widths], *table.rows:
        echo("  ".join(map(str.ljust, row, widths)).rstrip())
    if table.note:
        _paragraphs(table.note)
    echo()


def _facts(**facts: str) -> None:
    for name, value in facts.items():
        echo(f"{name:<{max(map(len, facts))}}  {value}")


def _paragraphs(*texts: str) -> None:
    width = min(100, shutil.get_terminal_size().columns)
    for paragraph in texts:
        echo(textwrap.fill(paragraph, width, break_long_words=False, break_on_hyphens=False))
