"""Commands that train nothing: blocks, check, show, profile, costs, data and plot."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...evaluate.config import LARGEST_TIMED_BATCH
from ...evaluate.data.tokenization.vocabulary import LEARNED
from ...search_spaces.architecture import parse_blocks
from ...search_spaces.errors import InputError
from ...search_spaces.plugins import all_kinds
from ..config.loading import ConfigSource, Overrides, load_config
from ..config.schema import Config
from ..runs.derived import note_derived
from ..runs.designs import Given, as_list, resolve
from ..runs.outputs import input_files, require_output
from ..runs.run import Result, Run, require_picture_format
from . import pruned
from .common import for_runtime, require_loadable, vocabulary_of

_MOST_POINTS = 64


def blocks(config: ConfigSource = None, overrides: Overrides = None) -> Result:
    """The blocks, those of the config's `plugins` included, with their options' defaults."""
    load_config(config, overrides)
    return {
        "blocks": [
            {
                "letter": letter,
                "name": block.name,
                "causal": block.causal,
                "options": block.Options().model_dump(mode="json"),
            }
            for letter, block in all_kinds().items()
        ]
    }


def check(
    blocks: str,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    naive: Callable[[Any, Any], Any] | None = None,
) -> Result:
    """Put each block of the string `blocks` through the checks that the built-in ones pass.

    `naive(block, x)` is a plain formula for the output of one row (n, d). By default it is the
    block's own method of that name.
    """
    settings = load_config(config, overrides)
    specs = dict.fromkeys(parse_blocks(blocks))
    from ...evaluate.measure.block_checks import check_block

    conventions = settings.model.model_dump(
        include={"norm", "norm_type", "activation", "bias", "qk_norm"}
    )
    checks = [
        {"block": str(spec)} | outcome._asdict()
        for spec in specs
        for outcome in check_block(spec, naive, **conventions)
    ]
    return {"passed": all(each["status"] != "failed" for each in checks), "checks": checks}


def show(
    architecture: Given,
    config: ConfigSource = None,
    overrides: Overrides = None,
) -> Result:
    """The canonical string and the size. No weights are allocated."""
    given = resolve(architecture, config, overrides)
    [found] = given.architectures
    settings = given.first_config
    vocabulary = _vocabulary(settings, overrides)
    from ...evaluate.measure.memory import measure_size

    lengths = settings.profile_lengths
    size = measure_size(found, settings.model, vocabulary, lengths, settings.eval.precision)
    return {
        "architecture": str(found),
        "d_model": settings.model.d_model,
        "string": f"{found}@{given.widths[0]}" if given.widths[0] else str(found),
        "blocks": [str(spec) for spec in found],
        "counts": dict(Counter(spec.letter for spec in found)),
        "parameters": size.parameters,
        "flops": size.flops,
        "cache_bytes": size.cache_bytes,
        "vocabulary": vocabulary,
        "settings": lengths.model_dump(),
    }


def profile(
    architectures: Sequence[Given] | Given,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    cache: bool = True,
    batch_sizes: Sequence[int] = (),
    contexts: Sequence[int] = (),
    out: str | Path | None = None,
) -> Result:
    """Time a whole segment and one decoded token of each architecture, in turn.

    Without `cache`, the memory is projected again for every segment, as Transformer-XL does.
    `batch_sizes` and `contexts` (lengths of the memory, or of an encoder's rows) add a sweep,
    which `out` draws. Beside pruned runs, "full" stands for their original.
    """
    plot = None if out is None else Path(out)
    if pruned.any_pruned(architectures := as_list(architectures)):
        if not cache:
            raise InputError("A pruned model always has its KV cache: leave --no-cache out.")
        models, settings = pruned.to_profile(architectures, config, overrides)
        sweep = _sweep(settings, config, batch_sizes, contexts, (1, settings.prune.window), plot)
        if min(sweep[1], default=2) < 2:
            raise InputError("A pruned model's contexts must be 2 or more.")
        from ..jobs.pruned import profile as profile_pruned

        return profile_pruned(models, settings, *sweep, plot)
    given = resolve(architectures, config, overrides, own_models=config is None)
    settings = given.config
    lengths = settings.profile_lengths
    runtime = settings.timer()
    require_loadable(given.designs, settings)
    if not cache and runtime.name != "torch":
        raise InputError(f"{runtime.name} always has a KV cache: leave --no-cache out.")
    usual = lengths.batch_size, lengths.memory or lengths.segment
    batch_sizes, contexts = _sweep(settings, config, batch_sizes, contexts, usual, plot)
    runtime.require()
    if not cache and settings.eval.precision == "int8":
        raise InputError("--no-cache is the published way, which has no int8. Leave one out.")
    if settings.model.encoder and not cache:
        raise InputError("An encoder has no cache: leave --no-cache out.")
    if not (settings.task_kind.streams or cache):
        raise InputError(f"A model for {settings.task} has no memory: leave --no-cache out.")
    for architecture, model in given.designs:
        learned = model.positions == "learned" and not settings.task_kind.links
        bounded = learned or any(spec.kind.bounded for spec in architecture)
        if bounded and max(contexts, default=0) > model.max_length:
            raise InputError(f"model.max_length is {model.max_length}: give --contexts up to that.")
    if _needs_data(settings, overrides) or not all(d.model.vocabulary for d in given.designs):
        given = given.on_vocabulary(_vocabulary(settings, overrides))
    from ..jobs import inspect as job

    return job.profile(given, cache, batch_sizes, contexts, plot)


def _sweep(
    settings: Config,
    config: ConfigSource,
    batch_sizes: Sequence[int],
    contexts: Sequence[int],
    usual: tuple[int, int],
    plot: Path | None,
) -> tuple[list[int], list[int]]:
    """The batch sizes and contexts to time besides the `usual` pair, if any."""
    runtime, (size, context) = settings.timer(), usual
    if max(batch_sizes, default=1) > 1 and not runtime.batches:
        raise InputError(f"{runtime.name} is timed on one sequence: leave --batch-sizes out.")
    if max(batch_sizes, default=1) > LARGEST_TIMED_BATCH:
        raise InputError(f"A timed batch has {LARGEST_TIMED_BATCH:,} rows at most.")
    if plot:
        require_picture_format(plot)
        require_output(plot, input_files(settings, config))
    if not (batch_sizes or contexts):
        sizes = [1, 4, 16] if runtime.batches else [1]
        return (sizes, sorted({max(1, context // 4), context, 4 * context})) if plot else ([], [])
    sizes, lengths = sorted(set(batch_sizes)) or [size], sorted(set(contexts)) or [context]
    if min(sizes[0], lengths[0]) < 1 or len(sizes) * len(lengths) > _MOST_POINTS:
        raise InputError(
            f"Batch sizes and contexts must be 1 or more, and {_MOST_POINTS} pairs at most."
        )
    return sizes, lengths


def measure_costs(
    out: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    overwrite: bool = False,
) -> Result:
    """Write the cost table of this machine, for a search on this or another one."""
    settings, notes = for_runtime(load_config(config, overrides))
    settings.timer().require()
    require_output(Path(out), input_files(settings, config))
    if Path(out).exists() and not overwrite:
        raise InputError(f"{out} exists already. Choose another --out, or add --overwrite.")
    vocabulary = _vocabulary(settings, overrides)
    from ...evaluate.runtime.device import pick_device
    from ..costs.pricing import make_table, table_warnings

    device = pick_device(settings.device)
    table = make_table(settings, vocabulary, device)
    table.save(Path(out))
    warnings = table_warnings(table, settings.timer().hardware())
    return table.model_dump(mode="json") | {"out": str(out), "notes": notes, "warnings": warnings}


def prepare_data(
    source: str | Path, config: ConfigSource = None, overrides: Overrides = None
) -> Result:
    """Tokenize a corpus into the cache, or read a downstream task's examples, and say how."""
    settings = load_config(config, {**(overrides or {}), "data.source": str(source)})
    if settings.task_kind.finetunes:
        return settings.example_reader().dataset().describe()
    return settings.task_kind.corpus(settings.data).describe()


def plot(run: str | Path, *, out: str | Path | None = None) -> Result:
    """Draw the heatmap into `out`, and its evolution and the curves beside it."""
    found = Run.open(run, "search", "prune")
    first = found.folder / "heatmap.png" if out is None else Path(out)
    require_picture_format(first)
    from ..reporting.drawing import save  # matplotlib takes a second to load.
    from ..reporting.pruning_figures import pruning_figures
    from ..reporting.search_figures import search_figures

    draw = search_figures if found.result["kind"] == "search" else pruning_figures
    if "agreement" in found.result or "widths" in found.result:
        found.config()  # This loads the plug-ins, which say whether their blocks attend.
    figures = draw(found.result, found.metrics())
    files = {}
    for name in figures:
        stem = name if out is None else f"{first.stem}-{name}"
        files[name] = first if name == "heatmap" else first.with_stem(stem)
        named = out is not None and name == "heatmap"
        require_output(files[name], [], named=named, renews=[found.folder / f"{name}.png"])
    for name, figure in figures.items():
        save(figure, files[name])
    if out is not None:
        note_derived(found.folder, files.values())
    return {"files": [str(file) for file in files.values()]}


def _vocabulary(config: Config, overrides: Overrides) -> int:
    """The size that the config states, unless other data is asked for."""
    if config.model.vocabulary and not _needs_data(config, overrides):
        return config.model.vocabulary
    is_fixed = config.data.tokenizer not in ("auto", *LEARNED)
    if is_fixed and not config.task_kind.form:  # No text changes it, so the built-in one will do.
        config = load_config(config, {"data.source": None})
    return vocabulary_of(config, config.task_kind.corpus(config.data))


def _needs_data(config: Config, overrides: Overrides) -> bool:
    keys = overrides or {}
    other_data = "model.vocabulary" not in keys and any(key.startswith("data") for key in keys)
    return other_data or not config.model.vocabulary
