"""The commands that fine-tune an encoder, and use it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
from . import output as printing
from .answering import answer
from .options import (
    ConfigName,
    Device,
    Json,
    Out,
    Overwrite,
    Precision,
    Resume,
    RunFolder,
    Seed,
    Sets,
    overrides,
)

app = typer.Typer()


@app.command()
def finetune(
    run: Annotated[
        str,
        Argument(metavar="RUN", help="An encoder's run, a Hugging Face BERT, or a search on one."),
    ],
    task: Annotated[str | None, Option(help="classify or span.")] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="A table, SQuAD's JSON, or a folder of splits.")
    ] = None,
    valid: Annotated[str | None, Option(metavar="FILE", help="Score on this file.")] = None,
    keep: Annotated[
        str | None, Option(metavar="STRING", help="Keep only these pretrained blocks.")
    ] = None,
    config: ConfigName = None,
    sets: Sets = None,
    seed: Seed = None,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Fine-tune an encoder on labelled texts or on questions."""
    given = overrides(sets, task=task, data=data, valid=valid, keep=keep, seed=seed, device=device)
    answer(
        lambda: nas.finetune(run, config, given, out=out, overwrite=overwrite, resume=resume),
        printing.score,
        as_json,
    )


@app.command()
def predict(
    run: RunFolder,
    text: Annotated[
        list[str] | None, Option("--text", "--question", help="A text or question; repeatable.")
    ] = None,
    pair: Annotated[
        list[str] | None,
        Option("--pair", "--context", help="The second text or the context: for each, or for all."),
    ] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="A table or SQuAD's JSON; it needs no labels.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write to a .jsonl, .json or .csv file.")
    ] = None,
    sets: Sets = None,
    device: Device = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Predict with a fine-tuned model."""
    given, firsts = overrides(sets, data=data, device=device, precision=precision), text or []
    seconds = pair * len(firsts) if pair and len(pair) == 1 else pair
    if seconds is not None and (len(seconds) != len(firsts) or not firsts):
        raise typer.BadParameter("give one for each text, or one for all.", param_hint="--pair")
    texts = list(zip(firsts, seconds, strict=True)) if seconds else firsts
    answer(lambda: nas.predict(run, texts, given, out=out), printing.predictions, as_json)
