"""The commands. Each is a thin call of a function in `parsearch.nas`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
from . import blocks, encoders, printing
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
    Precision,
    Resume,
    RunFolder,
    Seed,
    Sets,
    TaskName,
    numbers,
    overrides,
)

app = typer.Typer(
    help="Find which Transformer layers need attention, on your data and your hardware.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
def export(
    run: RunFolder,
    budget: Budget = None,
    form: Annotated[
        str, Option("--format", help="string, json, yaml, x-transformers or onnx.")
    ] = "string",
    samples: Annotated[int, Option(help="Draw this many strings from the learned odds.")] = 0,
    seed: Seed = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this file too.")] = None,
    as_json: Json = False,
) -> None:
    """Print a run's architecture, solve for another budget, or write a model as ONNX."""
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
            run, prompt, given, tokens=tokens, temperature=temperature, top_k=top_k, top_p=top_p
        ),
        printing.text,
        as_json,
    )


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
    """Find the sublayers of a pretrained model that can go, and save it without them."""
    choice = {"budget": budget, "drop": drop_attention, "method": method, "heal": heal}
    given = overrides(sets, data=data, seed=seed, device=device, precision=precision, **choice)
    answer(
        lambda: nas.prune(model, config, given, out=out, overwrite=overwrite, resume=resume),
        printing.prune,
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


app.add_typer(encoders.app)
app.add_typer(blocks.app)
