"""The commands that train."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ... import nas
from . import output as printing
from .answering import answer
from .options import (
    Arch,
    Archs,
    Budget,
    CacheBudget,
    ConfigName,
    Data,
    Device,
    Json,
    Out,
    Overwrite,
    Resume,
    Seed,
    Sets,
    TaskName,
    overrides,
)

app = typer.Typer()


@app.command()
def search(
    budget: Budget = None,
    cache_budget: CacheBudget = None,
    seeds: Annotated[int, Option(help="Search this often, and report the agreement.")] = 1,
    costs: Annotated[
        Path | None, Option(metavar="FILE", help="Use this cost table, or that of this run.")
    ] = None,
    task: Annotated[
        str | None, Option(help="lm (default), mlm or mpnet; with --from, classify or span.")
    ] = None,
    pretrained: Annotated[
        str | None,
        Option("--from", metavar="RUN", help="Search within this encoder or Hugging Face BERT."),
    ] = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    seed: Seed = None,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Train a supernet and recommend an architecture."""
    asked = {"budget": budget, "cache_budget": cache_budget, "task": task, "pretrained": pretrained}
    given = overrides(sets, data=data, seed=seed, device=device, **asked)
    answer(
        lambda: nas.search(
            config, given, seeds=seeds, costs=costs, out=out, overwrite=overwrite, resume=resume
        ),
        printing.search,
        as_json,
    )


@app.command()
def train(
    arch: Arch,
    task: TaskName = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    seed: Seed = None,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Train an architecture from scratch, and score it."""
    given = overrides(sets, task=task, data=data, seed=seed, device=device)
    answer(
        lambda: nas.train(arch, config, given, out=out, overwrite=overwrite, resume=resume),
        printing.score,
        as_json,
    )


@app.command()
def compare(
    archs: Archs,
    seeds: Annotated[int, Option(help="Trainings of each architecture.")] = 3,
    add: Annotated[
        list[str] | None, Option(help="Rivals: full, shallower, sandwich, par or all; repeatable.")
    ] = None,
    random: Annotated[int, Option(help="Add this many random strings of equal cost.")] = 0,
    task: TaskName = None,
    budget: Budget = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    seed: Seed = None,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Train and time architectures, and judge each against the first."""
    given = overrides(sets, task=task, data=data, seed=seed, device=device, budget=budget)
    rivals = [name.strip() for names in add or [] for name in names.split(",")]
    answer(
        lambda: nas.compare(
            archs,
            config,
            given,
            seeds=seeds,
            add=rivals,
            random=random,
            out=out,
            overwrite=overwrite,
            resume=resume,
        ),
        printing.compare,
        as_json,
    )
