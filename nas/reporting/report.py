"""Writes a run's pictures, and `report.html`: one page that needs no other file."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import yaml
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from ...evaluate.runtime.files import write_text
from ..config.schema import Config
from ..costs.table import CostTable
from ..runs.run import Result, Run
from . import task_card
from .drawing import save, shorten
from .latency_figures import tradeoff
from .predictions import inert
from .pruning_figures import metric_front, pruning_figures
from .search_figures import heatmap, search_figures
from .tables import (
    Table,
    comparison_table,
    cost_table,
    headline,
    in_runtime,
    pruning_tables,
    search_tables,
    with_width,
)

_TITLES = {
    "tradeoff": "Loss against latency",
    "front": "The metric against the measured time",
    "heatmap": "Which block each slot prefers",
    "attention": "Attention along the depth",
    "evolution": "How the probabilities moved",
    "curves": "Loss and temperature",
    "healing": "Healing",
}


def write_search(
    folder: Path, result: Result, config: Config, metrics: Sequence[Result], table: CostTable
) -> None:
    drawn = search_figures(result, metrics)
    tables = [*search_tables(result), cost_table(table.model_dump())]
    kicker = f"Recommended for {config.data.source}"
    _write(folder, kicker, result.get("kept") or headline(result), result, config, drawn, tables)


def write_pruning(
    folder: Path,
    title: str,
    result: Result,
    config: Config,
    metrics: Sequence[Result],
    table: CostTable,
) -> None:
    drawn = pruning_figures(result, metrics)
    tables = task_card.tables(result) if "task" in result else []
    tables += [*pruning_tables(result), cost_table(table.model_dump())]
    _write(folder, shorten(result["architecture"], 120), title, result, config, drawn, tables)


def write_comparison(folder: Path, result: Result, config: Config, search: Run | None) -> None:
    timed = ("time of a generated token" if result["decoding"] else "latency") + in_runtime(result)
    drawn = {
        "tradeoff": tradeoff(result["results"], result.get("split", "validation"), timed=timed)
    }
    if search:
        drawn["heatmap"] = heatmap(search.result)
    kicker = f"Compared on {config.data.source}"
    first = result["results"][0]
    title = first.get("name") or first.get("kept") or with_width(first)
    _write(folder, kicker, title, result, config, drawn, [comparison_table(result)])


def write_task_comparison(folder: Path, result: Result, config: Config) -> None:
    rows, tables = result["results"], [task_card.comparison_table(result)]
    drawn = {"front": metric_front(result, rows[1:], [row["name"] for row in rows[1:]])}
    _write(
        folder, f"Compared on {config.data.source}", rows[0]["name"], result, config, drawn, tables
    )


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, table.map(inert).to_csv(index=False, lineterminator="\n"))


def _write(
    folder: Path,
    kicker: str,
    title: str,
    result: Result,
    config: Config,
    drawn: dict[str, Figure],
    tables: list[Table],
) -> None:
    pictures = {name: save(figure, folder / f"{name}.png") for name, figure in drawn.items()}
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = (
        Environment(autoescape=True, undefined=StrictUndefined)
        .from_string(template)
        .render(
            kicker=kicker,
            headline=title,
            verdict=result["verdict"],
            notes=result.get("notes", []),
            warnings=result["warnings"],
            pictures=[(_TITLES[name], b64encode(png).decode()) for name, png in pictures.items()],
            tables=tables,
            settings=yaml.safe_dump(
                config.model_dump(mode="json"), sort_keys=False, allow_unicode=True
            ),
        )
    )
    write_text(folder / "report.html", page)
