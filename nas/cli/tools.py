"""The commands that use a run, or need none."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import nas
from .options import (
    Arch,
    Archs,
    ConfigName,
    Data,
    Device,
    Json,
    Precision,
    RunFolder,
    RuntimeName,
    Seed,
    Sets,
    TaskName,
    answer,
    numbers,
    overrides,
)

app = typer.Typer()


@app.command()
def export(
    run: RunFolder,
    budget: Annotated[
        str | None, Option(help="Give the likeliest string within this one instead.")
    ] = None,
    form: Annotated[
        str,
        Option("--format", help="string, json, yaml, x-transformers; or transformers, gguf, onnx."),
    ] = "string",
    samples: Annotated[
        int, Option(help="Draw this many strings from the search's distribution.")
    ] = 0,
    seed: Seed = None,
    slots: Annotated[
        int | None, Option(metavar="N", help="Repeat the string to N blocks, for a deeper model.")
    ] = None,
    stretch: Annotated[
        bool, Option("--stretch", help="With --slots, lengthen its runs of blocks instead.")
    ] = False,
    precision: Annotated[
        str | None, Option(help="For gguf: float32, float16, bfloat16 or q8_0.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="PATH", help="Write to this file or folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a run's architecture, or write its model for another runtime."""
    answer(
        lambda: nas.export(
            run,
            budget=budget,
            format=form,
            samples=samples,
            seed=seed or 0,
            slots=slots,
            stretch=stretch,
            precision=precision,
            out=out,
        ),
        "text",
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
    answer(lambda: nas.plot(run, out=out), "files", as_json)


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
    """Score a trained, imported, fine-tuned or pruned model."""
    given = overrides(sets, data=data, device=device, precision=precision)
    answer(lambda: nas.evaluate(run, given, split=split), "score", as_json)


@app.command()
def generate(
    run: RunFolder,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    tokens: Annotated[int, Option(help="How many tokens to add.")] = 200,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from the k likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the fewest tokens with this mass.")] = 1.0,
    stop: Annotated[bool, Option(help="End at the model's end-of-document token.")] = True,
    chat: Annotated[
        bool, Option("--chat", help="Have a pruned model answer, through its chat template.")
    ] = False,
    data: Annotated[
        str | None, Option(metavar="PATH", help="For an image model: the images to complete.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Its sheet; default: RUN/samples.png.")
    ] = None,
    sets: Sets = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Sample text, or a sheet of images, from a trained or pruned model."""
    given = overrides(sets, data=data, seed=seed, device=device, precision=precision)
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
            chat=chat,
            out=out,
        ),
        "text",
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
    answer(lambda: nas.analyze(run, given, tokens=tokens, out=out), "files", as_json)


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
    answer(lambda: nas.show(arch, config, given), "show", as_json)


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
    runtime: RuntimeName = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Time architectures in turn: whole segments, and decoding."""
    given = overrides(
        sets, task=task, data=data, device=device, runtime=runtime, precision=precision
    )
    sizes, lengths = numbers(batch_sizes, "--batch-sizes"), numbers(contexts, "--contexts")
    answer(
        lambda: nas.profile(
            archs, config, given, cache=not no_cache, batch_sizes=sizes, contexts=lengths, out=out
        ),
        "profile",
        as_json,
    )


@app.command()
def costs(
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")],
    config: ConfigName = None,
    sets: Sets = None,
    data: Data = None,
    device: Device = None,
    runtime: RuntimeName = None,
    precision: Precision = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    as_json: Json = False,
) -> None:
    """Measure this machine's cost table, for a search elsewhere."""
    given = overrides(sets, data=data, device=device, runtime=runtime, precision=precision)
    answer(lambda: nas.measure_costs(out, config, given, overwrite=overwrite), "costs", as_json)


@app.command()
def data(
    source: Annotated[str, Argument(metavar="PATH_OR_NAME", help="A file, folder or corpus name.")],
    config: ConfigName = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Prepare a corpus, and say how it was read."""
    given = overrides(sets)
    answer(lambda: nas.prepare_data(source, config, given), "data", as_json)


@app.command()
def blocks(config: ConfigName = None, sets: Sets = None, as_json: Json = False) -> None:
    """List the blocks."""
    given = overrides(sets)
    answer(lambda: nas.blocks(config, given), "blocks", as_json)


@app.command()
def check(
    names: Annotated[str, Argument(metavar="BLOCKS", help="One or more, such as 'w[size=8]'.")],
    config: ConfigName = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Test blocks for leaks, and their gradients, caches and storage."""
    given = overrides(sets)
    if not answer(lambda: nas.check(names, config, given), "checks", as_json)["passed"]:
        raise typer.Exit(1)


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
        str | None, Option(metavar="PATH", help="Examples, images or lines; no labels needed.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write to a .jsonl, .json or .csv file.")
    ] = None,
    sets: Sets = None,
    device: Device = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Predict with a fine-tuned or pruned model, or translate."""
    given = overrides(sets, data=data, device=device, precision=precision)
    firsts = text or []
    seconds = pair * len(firsts) if pair and len(pair) == 1 else pair
    if seconds is not None and (len(seconds) != len(firsts) or not firsts):
        raise typer.BadParameter("give one for each text, or one for all.", param_hint="--pair")
    texts = list(zip(firsts, seconds, strict=True)) if seconds else firsts
    answer(lambda: nas.predict(run, texts, given, out=out), "predictions", as_json)
