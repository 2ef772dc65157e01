"""The commands that write a run folder."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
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
    Precision,
    Resume,
    RuntimeName,
    Seed,
    Sets,
    TaskName,
    answer,
    overrides,
)

app = typer.Typer()


@app.command()
def search(
    budget: Budget = None,
    budgets: Annotated[
        str | None, Option(metavar="B,B...", help="Several budgets, for a front from one supernet.")
    ] = None,
    cache_budget: CacheBudget = None,
    runtime: RuntimeName = None,
    precision: Precision = None,
    seeds: Annotated[int, Option(help="Search this often, and report the agreement.")] = 1,
    costs: Annotated[
        Path | None, Option(metavar="FILE", help="Use this cost table, or that of this run.")
    ] = None,
    task: Annotated[
        str | None,
        Option(help="lm (default), mlm, mpnet, translate or image; with --from, as for finetune."),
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
    asked |= {"runtime": runtime, "precision": precision}
    given = overrides(sets, data=data, seed=seed, device=device, budgets=budgets, **asked)
    if config is None and not (task or pretrained or resume):
        _mention_modern()
    answer(
        lambda: nas.search(
            config, given, seeds=seeds, costs=costs, out=out, overwrite=overwrite, resume=resume
        ),
        "search",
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
        "score",
        as_json,
    )


@app.command()
def compare(
    archs: Archs,
    seeds: Annotated[
        int | None, Option(help="Trainings of each architecture.", show_default="3")
    ] = None,
    add: Annotated[
        list[str] | None,
        Option(help="Rivals: full, shallower, sandwich, par, plain, deep-encoder or all."),
    ] = None,
    random: Annotated[int, Option(help="Add this many random strings of equal cost.")] = 0,
    task: TaskName = None,
    pretrained: Annotated[
        str | None,
        Option("--from", metavar="RUN", help="Fine-tune the strings, as parts of this encoder."),
    ] = None,
    budget: Budget = None,
    runtime: RuntimeName = None,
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
    """Train and time architectures, and compare each with the first."""
    given = overrides(
        sets,
        task=task,
        pretrained=pretrained,
        data=data,
        seed=seed,
        device=device,
        budget=budget,
        runtime=runtime,
    )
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
        "compare",
        as_json,
    )


@app.command()
def finetune(
    run: Annotated[
        str,
        Argument(metavar="RUN", help="An encoder's run, a Hugging Face BERT, or a search on one."),
    ],
    task: Annotated[str | None, Option(help="classify, span, wikihop or hotpotqa.")] = None,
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
    """Fine-tune an encoder on labelled texts or questions, or an image model on classes."""
    given = overrides(sets, task=task, data=data, valid=valid, keep=keep, seed=seed, device=device)
    answer(
        lambda: nas.finetune(run, config, given, out=out, overwrite=overwrite, resume=resume),
        "score",
        as_json,
    )


@app.command()
def prune(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hugging Face model's name or folder, or a pruned run."),
    ],
    budget: Annotated[
        str | None,
        Option(help="A fraction of the model's cost (0.8), or an amount (120ms, 20ms/token)."),
    ] = None,
    keep: Annotated[
        float | None,
        Option(help="Or the share of a classifier's or embedder's metric to keep, such as 0.99."),
    ] = None,
    drop_attention: Annotated[
        int | None, Option(metavar="N", help="Remove this many attention sublayers instead.")
    ] = None,
    method: Annotated[
        str | None, Option(help="narrow (default), gates, greedy, cosine or last.")
    ] = None,
    stock: Annotated[
        bool, Option("--stock", help="Only what the model's own class can hold.")
    ] = False,
    cache_budget: Annotated[
        str | None, Option(help="Also limit the KV cache: 0.5, or 4MB.")
    ] = None,
    costs: Annotated[
        Path | None, Option(help="The costs.json of another pruning of this model.")
    ] = None,
    heal: Annotated[
        int | None, Option(metavar="STEPS", help="Distil from the original afterwards.")
    ] = None,
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="For a model with a task: examples to score on.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="For a model with a task: the texts that are timed together.")
    ] = None,
    seed: Seed = None,
    device: Device = None,
    runtime: RuntimeName = None,
    precision: Annotated[
        str | None,
        Option(help="float32 or bfloat16; with a task also int8; in llama.cpp float16 or q8_0."),
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Narrow a pretrained language model, classifier or embedder to a budget."""
    choice: dict[str, object] = {
        "budget": budget,
        "drop": drop_attention,
        "method": method,
        "heal": heal,
    }
    choice |= {"stock": stock or None, "cache_budget": cache_budget, "valid": valid}
    choice |= {"prune.keep": keep, "profile.batch_size": batch_size}
    given = overrides(
        sets, data=data, seed=seed, device=device, runtime=runtime, precision=precision, **choice
    )
    answer(
        lambda: nas.prune(
            model, config, given, costs=costs, out=out, overwrite=overwrite, resume=resume
        ),
        "prune",
        as_json,
    )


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
        "imported",
        as_json,
    )


def _mention_modern() -> None:
    if os.environ.get("RANK", "0") == "0":
        typer.echo(
            "Note: This is the preset tiny, a decoder of 2019. For today's, with convolutions and "
            "widths among the candidates, add --config modern.",
            err=True,
        )
