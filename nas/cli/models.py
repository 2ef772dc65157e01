"""The commands on one model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
from . import output as printing
from .answering import answer
from .options import (
    ConfigName,
    Data,
    Device,
    Json,
    Out,
    Overwrite,
    Precision,
    RunFolder,
    Seed,
    Sets,
    overrides,
)

app = typer.Typer()


@app.command("eval")
def evaluate(
    run: RunFolder,
    split: Annotated[
        str | None, Option(help="train, valid, test or all; default: valid, but all of a new file.")
    ] = None,
    sets: Sets = None,
    data: Data = None,
    device: Device = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Score a trained, imported or fine-tuned model."""
    given = overrides(sets, data=data, device=device, precision=precision)
    answer(lambda: nas.evaluate(run, given, split=split), printing.score, as_json)


@app.command()
def generate(
    run: RunFolder,
    prompt: Annotated[str, Option(help="The text to continue.")],
    tokens: Annotated[int, Option(help="How many tokens to add.")] = 200,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from the k likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the fewest tokens with this mass.")] = 1.0,
    stop: Annotated[bool, Option(help="End at the model's end-of-document token.")] = True,
    sets: Sets = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Sample text from a trained model."""
    given = overrides(sets, seed=seed, device=device, precision=precision)
    answer(
        lambda: nas.generate(
            run,
            prompt,
            given,
            tokens=tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop=stop,
        ),
        printing.text,
        as_json,
    )


@app.command()
def analyze(
    run: RunFolder,
    tokens: Annotated[int, Option(help="How many tokens to look at.")] = 4096,
    data: Data = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the files go; default: RUN/analysis.")
    ] = None,
    sets: Sets = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Draw attention's entropy, and its change from layer to layer."""
    given = overrides(sets, data=data, device=device)
    answer(lambda: nas.analyze(run, given, tokens=tokens, out=out), printing.files, as_json)


@app.command("import")
def import_checkpoint(
    checkpoint: Annotated[
        str, Argument(help="A Transformer-XL state dict, or a BERT's name or folder.")
    ],
    vocabulary: Annotated[
        Path | None, Option(metavar="FILE", help="The model's words in order, one a line.")
    ] = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Annotated[
        str | None, Option(metavar="PATH_OR_NAME", help="The text that it was trained on.")
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Turn a Transformer-XL or a Hugging Face BERT into a run folder."""
    given = overrides(sets, data=data)
    answer(
        lambda: nas.import_checkpoint(
            checkpoint, config, given, vocabulary=vocabulary, out=out, overwrite=overwrite
        ),
        printing.imported,
        as_json,
    )
