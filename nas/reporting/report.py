"""Writes a run's pictures, and `report.html`: one page that needs no other file."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import yaml
from jinja2 import StrictUndefined, Template
from matplotlib.figure import Figure

from ...evaluate.runtime.files import write_text
from ..config.schema import Config
from ..costs.table import CostTable
from ..runs.results import ComparisonResult, PruneResult, RunResult, SearchResult
from ..runs.run import Result
from . import tables
from .drawing import save, shorten
from .heatmap import heatmap
from .latency_figures import tradeoff
from .predictions import inert
from .pruning_figures import metric_front, pruning_figures
from .search_figures import search_figures
from .tables import METRICS, Table, describe_model, in_runtime, with_width

_TITLES = {
    "tradeoff": "Loss against latency",
    "front": "The metric against the measured time",
    "heatmap": "Which block each slot gets",
    "retrieval": "Planted facts that are found",
    "attention": "Attention along the depth",
    "evolution": "How the supernet's probabilities moved",
    "curves": "Loss and temperature",
    "healing": "Healing",
}


def write_search(
    folder: Path, result: SearchResult, config: Config, metrics: Sequence[Result], table: CostTable
) -> None:
    drawn = search_figures(result, metrics)
    shown = [*tables.search_tables(result), *tables.search_details(result)]
    shown.append(tables.cost_table(table.model_dump()))
    kicker = f"Recommended for {config.data.source}"
    _write(folder, kicker, result.kept or result.headline, result, config, drawn, shown)


def write_pruning(
    folder: Path,
    title: str,
    result: PruneResult,
    config: Config,
    metrics: Sequence[Result],
    table: CostTable,
) -> None:
    drawn = pruning_figures(result, metrics)
    costs = tables.cost_table(table.model_dump())
    shown = [*tables.task_tables(result), *tables.pruning_tables(result), costs]
    _write(folder, shorten(result.architecture, 120), title, result, config, drawn, shown)


def write_comparison(
    folder: Path, result: ComparisonResult, config: Config, search: SearchResult | None
) -> None:
    rows, first = result.results, result.results[0]
    if result.task_metric:
        drawn = {"front": metric_front(result, rows[1:], [row["name"] for row in rows[1:]])}
    else:
        timed = "time of a generated token" if result.decoding else "latency"
        drawn = {"tradeoff": tradeoff(rows, result.split, timed=timed + in_runtime(result.runtime))}
    if search:
        drawn["heatmap"] = heatmap(search)
    write_text(folder / "results.csv", _as_csv(result))
    title = first.get("name") or first.get("kept") or with_width(first)
    shown = [tables.comparison_table(result)]
    _write(folder, f"Compared on {config.data.source}", title, result, config, drawn, shown)


def _as_csv(result: ComparisonResult) -> str:
    """The comparison's rows as CSV, with their lists and dicts spread over columns."""
    table = pd.DataFrame(result.results)
    if result.seeds:
        losses = pd.DataFrame(list(table["losses"]), columns=result.seeds)
        table = table.join(losses.add_prefix("loss_"))
    if "recall" in table:
        recall = pd.DataFrame(list(table["recall"])).drop(columns="losses")
        table = table.drop(columns="recall").join(recall.add_prefix("recall_"))
    if result.task_metric:
        table = table.join(pd.DataFrame(list(table["metrics"])))
    if "model" in table:
        table["model"] = table["model"].map(describe_model)
    nested = ["losses", "plain", "metrics", "interval", *(m.plural for m in METRICS.values())]
    table = table.drop(columns=nested, errors="ignore")
    return table.map(inert).to_csv(index=False, lineterminator="\n")


def _write(
    folder: Path,
    kicker: str,
    title: str,
    result: RunResult,
    config: Config,
    drawn: dict[str, Figure],
    shown: list[Table],
) -> None:
    pictures = {name: save(figure, folder / f"{name}.png") for name, figure in drawn.items()}
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = Template(source, autoescape=True, undefined=StrictUndefined).render(
        kicker=kicker,
        headline=title,
        result=result,
        pictures=[(_TITLES[name], b64encode(png).decode()) for name, png in pictures.items()],
        tables=shown,
        settings=yaml.safe_dump(
            config.model_dump(mode="json"), sort_keys=False, allow_unicode=True
        ),
    )
    write_text(folder / "report.html", page)
