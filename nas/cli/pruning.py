"""The command that prunes a pretrained model."""

from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
from . import output as printing
from .answering import answer
from .options import ConfigName, Data, Device, Json, Out, Overwrite, Resume, Seed, Sets, overrides

app = typer.Typer()


@app.command()
def prune(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model's name or folder.")],
    budget: Annotated[
        str | None, Option(help="A fraction of the model's cost (0.8), or an amount (120ms).")
    ] = None,
    drop_attention: Annotated[
        int | None, Option(metavar="N", help="Remove this many attention sublayers instead.")
    ] = None,
    method: Annotated[str | None, Option(help="gates (default), greedy, cosine or last.")] = None,
    heal: Annotated[
        int | None, Option(metavar="STEPS", help="Distil from the original afterwards.")
    ] = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    seed: Seed = None,
    device: Device = None,
    precision: Annotated[str | None, Option(help="float32 or bfloat16, to compute in.")] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Remove the sublayers that a pretrained model can do without."""
    choice = {"budget": budget, "drop": drop_attention, "method": method, "heal": heal}
    given = overrides(sets, data=data, seed=seed, device=device, precision=precision, **choice)
    answer(
        lambda: nas.prune(model, config, given, out=out, overwrite=overwrite, resume=resume),
        printing.prune,
        as_json,
    )
