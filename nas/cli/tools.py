"""The commands that train nothing."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
from . import output as printing
from .answering import answer
from .options import (
    Arch,
    Archs,
    ConfigName,
    Data,
    Device,
    Json,
    Precision,
    Sets,
    TaskName,
    numbers,
    overrides,
)

app = typer.Typer()


@app.command()
def show(
    arch: Arch,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Print an architecture's canonical string, diagram and size."""
    given = overrides(sets, data=data)
    answer(lambda: nas.show(arch, config, given), printing.show, as_json)


@app.command()
def profile(
    archs: Archs,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Project the memory again for each segment.")
    ] = False,
    batch_sizes: Annotated[
        str | None, Option(metavar="N,N...", help="Sweep over these batch sizes.")
    ] = None,
    contexts: Annotated[
        str | None, Option(metavar="N,N...", help="Sweep over these lengths of the context.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")
    ] = None,
    task: TaskName = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    device: Device = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Time architectures in turn: whole segments, and decoding."""
    given = overrides(sets, task=task, data=data, device=device, precision=precision)
    sizes, lengths = numbers(batch_sizes, "--batch-sizes"), numbers(contexts, "--contexts")
    answer(
        lambda: nas.profile(
            archs, config, given, cache=not no_cache, batch_sizes=sizes, contexts=lengths, out=out
        ),
        printing.profile,
        as_json,
    )


@app.command()
def costs(
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")],
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    as_json: Json = False,
) -> None:
    """Measure this machine's cost table, for a search elsewhere."""
    given = overrides(sets, data=data, device=device)
    answer(
        lambda: nas.measure_costs(out, config, given, overwrite=overwrite), printing.costs, as_json
    )


@app.command()
def data(
    source: Annotated[str, Argument(metavar="PATH_OR_NAME", help="A file, folder or corpus name.")],
    config: ConfigName = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Prepare a corpus, and say how it was read."""
    given = overrides(sets)
    answer(lambda: nas.prepare_data(source, config, given), printing.data, as_json)


@app.command()
def blocks(config: ConfigName = None, sets: Sets = None, as_json: Json = False) -> None:
    """List the blocks."""
    given = overrides(sets)
    answer(lambda: nas.blocks(config, given), printing.blocks, as_json)


@app.command()
def check(
    names: Annotated[str, Argument(metavar="BLOCKS", help="One or more, such as 'w[size=8]'.")],
    config: ConfigName = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Test blocks for leaks, and their gradients, caches and storage."""
    given = overrides(sets)
    if not answer(lambda: nas.check(names, config, given), printing.checks, as_json)["passed"]:
        raise typer.Exit(1)
