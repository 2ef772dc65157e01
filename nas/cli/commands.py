"""Each command's flags, in the order of its help, and the call of its public function."""

from collections.abc import Callable
from contextlib import ExitStack
from inspect import Signature
from pathlib import Path
from typing import Any

import typer

from ... import nas
from ...evaluate.runtime.progress import running, show_progress
from . import options as shared
from .options import Flag, argument, option, overrides, setting, switch

Function = Callable[..., dict[str, Any]]

app = typer.Typer()


def command(name: str, *flags: Flag, printer: str) -> Callable[[Function], Function]:
    """Register a function as a command, with `flags` and --json. Its docstring is the help.

    The function gets each flag as a keyword, except that --set and the flags that stand for a
    setting come together as `overrides`. `printer` names the function of output.py for its result.
    """

    def register(function: Function) -> Function:
        def run(json: bool, **arguments: Any) -> None:
            with ExitStack() as progress:
                shown = progress.enter_context(show_progress())
                progress.enter_context(running(name))
                from . import output  # This loads PyTorch, which can take many seconds.

                if "sets" in arguments:
                    by_key = {key: arguments.pop(parameter.name) for parameter, key in flags if key}
                    arguments["overrides"] = overrides(arguments.pop("sets"), by_key)

                def call() -> dict[str, Any]:
                    with progress:  # The bar ends before a result or an error is printed.
                        return function(**arguments)

                output.run_and_print(call, getattr(output, printer), json, shown)

        parameters = [flag.parameter for flag in (*flags, shared.JSON)]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        app.command(name, help=function.__doc__)(run)
        return function

    return register


@command(
    "search",
    shared.BUDGET,
    setting(
        "--budgets B,B...", "search.budgets", "Several budgets, for a front from one supernet."
    ),
    setting(
        "--cache-budget",
        "search.cache_budget",
        "Also limit the KV cache: a fraction (0.25), or an amount (64MB).",
    ),
    shared.RUNTIME,
    shared.PRECISION,
    option("--seeds", "Search this often, and report the agreement.", int, 1),
    option("--costs FILE", "Use this cost table, or that of this run.", Path),
    setting(
        "--task",
        "task",
        "lm (default), mlm, mpnet, translate or image; with --from, as for finetune.",
    ),
    setting("--from RUN", "pretrained", "Search within this encoder or Hugging Face BERT."),
    *shared.TRAINING,
    printer="search",
)
def search(**arguments: Any) -> dict:
    """Find the best blocks within a budget, and train the winner.

    By default: today's decoder (--config modern), for half of its blocks' time.
    --config par is the search of the paper Pay Attention when Required, sized for a CPU.

    The settings that most searches need, as in --set search.slots=16:

    \b
      search.slots                    the most blocks (12)
      search.blocks                   the candidates, as letters such as sfci
      train.steps, train.segment      the length of a training (1000), and the context (64)
      model.d_model, model.n_heads    the full model's width (64, 2)
      data.tokenizer                  char, or bpe for subwords
    """
    return nas.search(**arguments)


@command(
    "train",
    shared.OPTIONAL_ARCH,
    option("--from RUN", "Go on from this trained or pruned run, or its export.", name="start"),
    shared.TASK,
    *shared.TRAINING,
    printer="score",
)
def train(**arguments: Any) -> dict:
    """Train an architecture from scratch, or go on from a trained run, and score it.

    The settings that most trainings need, as in --set train.steps=5000:

    \b
      train.steps, train.batch_size   how long it trains (1000 steps of 16 rows)
      train.segment                   the context, in tokens (64)
      model.d_model, model.n_heads    the model's width (64, 2)
      data.tokenizer                  char, or bpe for subwords
      eval.every                      steps between validation losses
    """
    return nas.train(**arguments)


@command(
    "compare",
    shared.ARCHS,
    option("--seeds", "Trainings of each architecture.", int, show_default="3"),
    option(
        "--add",
        "Rivals: full, shallower, sandwich, par, plain, hybrid, deep-encoder or all.",
        list[str],
    ),
    option("--random", "Add this many random strings of equal cost.", int, 0),
    shared.TASK,
    setting("--from RUN", "pretrained", "Fine-tune the strings, as parts of this encoder."),
    shared.BUDGET,
    shared.RUNTIME,
    *shared.TRAINING,
    printer="compare",
)
def compare(add: list[str] | None, **arguments: Any) -> dict:
    """Train and time architectures, and compare each with the first."""
    rivals = [name.strip() for names in add or [] for name in names.split(",")]
    return nas.compare(add=rivals, **arguments)


@command(
    "finetune",
    argument("run", "RUN", "An encoder's run, a Hugging Face BERT, or a search on one."),
    setting("--task", "task", "classify, span, wikihop or hotpotqa."),
    setting("--data PATH", "data.source", "A table, SQuAD's JSON, or a folder of splits."),
    setting("--valid FILE", "finetune.valid", "Score on this file."),
    setting("--keep STRING", "finetune.keep", "Keep only these pretrained blocks."),
    shared.CONFIG,
    shared.SET,
    shared.SEED,
    shared.DEVICE,
    *shared.RUN_FOLDER,
    printer="score",
)
def finetune(**arguments: Any) -> dict:
    """Fine-tune an encoder on labelled texts or questions, or an image model on classes."""
    return nas.finetune(**arguments)


@command(
    "prune",
    argument("model", "MODEL", "A Hugging Face model's name or folder, or a pruned run."),
    setting(
        "--budget",
        "search.budget",
        "A fraction of the model's cost (0.8), or an amount (120ms, 20ms/token).",
    ),
    setting(
        "--keep",
        "prune.keep",
        "Or the share of a classifier's or embedder's metric to keep, such as 0.99.",
        float,
    ),
    setting(
        "--drop-attention N",
        "prune.drop_attention",
        "Remove this many attention sublayers instead.",
        int,
    ),
    setting(
        "--context N",
        "prune.context",
        "Choose the layers that keep full attention over N tokens; the others get a window.",
        int,
    ),
    setting("--sliding-window W", "prune.sliding_window", "Its size; default: chosen too.", int),
    setting("--method", "prune.method", "narrow (default), gates, greedy, cosine or last."),
    setting("--stock", "prune.stock", "Only what the model's own class can hold.", bool),
    setting("--cache-budget", "search.cache_budget", "A limit on the KV cache: 0.5, or 4MB."),
    option("--costs", "The costs.json of another pruning of this model.", Path),
    setting("--heal STEPS", "prune.heal.steps", "Distil from the original afterwards.", int),
    shared.CONFIG,
    shared.SET,
    shared.DATA,
    setting("--valid FILE", "finetune.valid", "For a model with a task: examples to score on."),
    setting("--query-prefix", "prune.query_prefix", "For an embedder, such as 'query: '."),
    setting("--passage-prefix", "prune.passage_prefix", "Such as 'passage: '."),
    setting(
        "--batch-size",
        "profile.batch_size",
        "For a model with a task: the texts that are timed together.",
        int,
    ),
    shared.SEED,
    shared.DEVICE,
    shared.RUNTIME,
    setting(
        "--precision",
        "eval.precision",
        "float32 or bfloat16; with a task also int8; in llama.cpp float16 or q8_0.",
    ),
    *shared.RUN_FOLDER,
    shared.DRY_RUN,
    printer="prune",
)
def prune(**arguments: Any) -> dict:
    """Give a pretrained model sliding windows, or narrow it, to meet a budget."""
    return nas.prune(**arguments)


@command(
    "import",
    argument("checkpoint", None, "A Transformer-XL state dict, or a BERT's name or folder."),
    option("--vocabulary FILE", "The model's words in order, one a line.", Path),
    shared.CONFIG,
    shared.SET,
    setting("--data PATH_OR_NAME", "data.source", "The text that it was trained on."),
    shared.OUT,
    shared.OVERWRITE,
    printer="imported",
)
def import_checkpoint(**arguments: Any) -> dict:
    """Turn a Transformer-XL or a Hugging Face BERT into a run folder."""
    return nas.import_checkpoint(**arguments)


@command(
    "export",
    shared.RUN,
    option("--budget", "Give the likeliest string within this one instead."),
    option(
        "--format",
        "string, json, yaml, x-transformers; or transformers, gguf, onnx.",
        str,
        "string",
    ),
    option("--samples", "Draw this many strings from the search's distribution.", int, 0),
    option("--seed", "The seed of all randomness.", int, 0, show_default=False),
    option("--slots N", "Repeat the string to N blocks, for a deeper model.", int),
    switch("--stretch", "With --slots, lengthen its runs of blocks instead."),
    option("--precision", "For gguf: float32, float16, bfloat16 or q8_0."),
    option("--out PATH", "Write to this file or folder.", Path),
    printer="text",
)
def export(**arguments: Any) -> dict:
    """Print a run's architecture, or write its model for another runtime."""
    return nas.export(**arguments)


@command(
    "plot",
    shared.RUN,
    option("--out FILE", "The heatmap's file: .png, .svg or .pdf.", Path),
    printer="files",
)
def plot(**arguments: Any) -> dict:
    """Draw a search's heatmap and curves again."""
    return nas.plot(**arguments)


@command(
    "eval",
    shared.RUN,
    option("--split", "train, valid, test or all; default: valid, but all of a new file."),
    option("--tasks A,B...", "Run these tasks of lm-evaluation-harness: names or YAML files."),
    option("--limit N", "The most examples of each task.", int),
    option("--shots N", "Solved examples in each prompt; default: the task's.", int),
    shared.SET,
    shared.DATA,
    shared.DEVICE,
    shared.PRECISION,
    printer="score",
)
def evaluate(tasks: str | None, **arguments: Any) -> dict:
    """Score a trained, imported, fine-tuned or pruned model."""
    return nas.evaluate(tasks=tasks or (), **arguments)


@command(
    "generate",
    shared.RUN,
    option("--prompt", "The text to continue.", str, ""),
    option("--tokens", "How many tokens to add.", int, 200),
    option("--temperature", "0 always takes the likeliest token.", float, 1.0),
    option("--top-k", "Draw from the k likeliest tokens.", int),
    option("--top-p", "Draw from the fewest tokens with this mass.", float, 1.0),
    option("--stop/--no-stop", "End at the model's end-of-document token.", bool, True, "stop"),
    switch("--chat", "Answer the prompt, through the model's chat template."),
    setting("--data PATH", "data.source", "For an image model: the images to complete."),
    option("--out FILE", "Its sheet; default: RUN/samples.png.", Path),
    shared.SET,
    shared.SEED,
    shared.DEVICE,
    shared.PRECISION,
    printer="text",
)
def generate(**arguments: Any) -> dict:
    """Sample text, or a sheet of images, from a trained or pruned model."""
    return nas.generate(**arguments)


@command(
    "analyze",
    shared.RUN,
    option("--tokens", "How many tokens to look at.", int, 4096),
    shared.DATA,
    option("--out DIR", "Where the files go; default: RUN/analysis.", Path),
    shared.SET,
    shared.DEVICE,
    printer="files",
)
def analyze(**arguments: Any) -> dict:
    """Draw attention's entropy, and its change from layer to layer."""
    return nas.analyze(**arguments)


@command("show", shared.ARCH, shared.CONFIG, shared.SET, shared.DATA, printer="show")
def show(**arguments: Any) -> dict:
    """Print an architecture's canonical string, diagram and size."""
    return nas.show(**arguments)


@command(
    "profile",
    shared.ARCHS,
    switch("--no-cache", "Project the memory again for each segment."),
    option("--batch-sizes N,N...", "Sweep over these batch sizes."),
    option("--contexts N,N...", "Sweep over these lengths of the context."),
    option("--out FILE", "Draw the sweep: .png, .svg or .pdf.", Path),
    shared.TASK,
    shared.CONFIG,
    shared.SET,
    shared.DATA,
    shared.DEVICE,
    shared.RUNTIME,
    shared.PRECISION,
    printer="profile",
)
def profile(
    no_cache: bool, batch_sizes: str | None, contexts: str | None, **arguments: Any
) -> dict:
    """Time architectures in turn: whole segments, and decoding."""
    sizes, lengths = _numbers(batch_sizes, "--batch-sizes"), _numbers(contexts, "--contexts")
    return nas.profile(cache=not no_cache, batch_sizes=sizes, contexts=lengths, **arguments)


def _numbers(text: str | None, flag: str) -> list[int]:
    try:
        return [int(part) for part in (text or "").replace(",", " ").split()]
    except ValueError:
        problem = f"write whole numbers, as in 1,8, not '{text}'."
        raise typer.BadParameter(problem, param_hint=flag) from None


@command(
    "costs",
    option("--out FILE", "The JSON file to write.", Path, ...),
    shared.CONFIG,
    shared.SET,
    shared.DATA,
    shared.DEVICE,
    shared.RUNTIME,
    shared.PRECISION,
    switch("--overwrite", "Replace that file."),
    printer="costs",
)
def costs(**arguments: Any) -> dict:
    """Measure this machine's cost table, for a search elsewhere."""
    return nas.measure_costs(**arguments)


@command(
    "data",
    argument("source", "PATH_OR_NAME", "A file, folder or corpus name."),
    shared.CONFIG,
    shared.SET,
    printer="data",
)
def data(**arguments: Any) -> dict:
    """Prepare a corpus, and say how it was read."""
    return nas.prepare_data(**arguments)


@command("blocks", shared.CONFIG, shared.SET, printer="blocks")
def blocks(**arguments: Any) -> dict:
    """List the blocks."""
    return nas.blocks(**arguments)


@command(
    "check",
    argument("blocks", "BLOCKS", "One or more, such as 'w[size=8]'."),
    shared.CONFIG,
    shared.SET,
    printer="checks",
)
def check(**arguments: Any) -> dict:
    """Test blocks for leaks, and their gradients, caches and storage."""
    return nas.check(**arguments)


@command(
    "predict",
    shared.RUN,
    option("--text --question", "A text or question; repeatable.", list[str]),
    option("--pair --context", "The second text or the context: for each, or for all.", list[str]),
    setting("--data PATH", "data.source", "Examples, images or lines; no labels needed."),
    switch("--as-queries", "For an embedder: the texts are queries, not passages."),
    option("--out FILE", "Write to a .jsonl, .json or .csv file; vectors also to .npy.", Path),
    shared.SET,
    shared.DEVICE,
    shared.PRECISION,
    printer="predictions",
)
def predict(text: list[str] | None, pair: list[str] | None, **arguments: Any) -> dict:
    """Predict with a fine-tuned or pruned model, embed, or translate."""
    firsts = text or []
    seconds = pair * len(firsts) if pair and len(pair) == 1 else pair
    if seconds is not None and (len(seconds) != len(firsts) or not firsts):
        raise typer.BadParameter("give one for each text, or one for all.", param_hint="--pair")
    texts = list(zip(firsts, seconds, strict=True)) if seconds else firsts
    return nas.predict(texts=texts, **arguments)
