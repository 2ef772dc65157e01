"""The commands on a finished run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ... import nas
from . import output as printing
from .answering import answer
from .options import (
    Json,
    RunFolder,
    Seed,
)

app = typer.Typer()


@app.command()
def export(
    run: RunFolder,
    budget: Annotated[
        str | None, Option(help="Give the likeliest string within this one instead.")
    ] = None,
    form: Annotated[
        str, Option("--format", help="string, json, yaml, x-transformers or onnx.")
    ] = "string",
    samples: Annotated[int, Option(help="Draw this many strings from the learned odds.")] = 0,
    seed: Seed = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this file too.")] = None,
    as_json: Json = False,
) -> None:
    """Print a run's architecture, or write its model as ONNX."""
    answer(
        lambda: nas.export(
            run, budget=budget, format=form, samples=samples, seed=seed or 0, out=out
        ),
        printing.text,
        as_json,
    )


@app.command()
def plot(
    run: RunFolder,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The heatmap's file: .png, .svg or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw a search's heatmap and curves again."""
    answer(lambda: nas.plot(run, out=out), printing.files, as_json)
