"""The commands of a few lines, which train nothing: blocks, check, show, costs, data and plot."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...evaluate.measure.block_checks import check_block
from ...evaluate.measure.memory import measure_size
from ...evaluate.runtime.device import pick_device
from ...search_spaces.architecture import parse_blocks
from ...search_spaces.errors import InputError
from ...search_spaces.plugins import all_kinds
from ..config.loading import ConfigSource, Overrides, load_config
from ..costs.pricing import make_table, table_warnings
from ..reporting.drawing import save
from ..reporting.pruning_figures import pruning_figures
from ..reporting.search_figures import search_figures
from ..runs.derived import note_derived
from ..runs.designs import Given, resolve
from ..runs.outputs import input_files, require_output, require_picture_format
from ..runs.run import Result, Run
from .common import for_runtime
from .training_data import vocabulary_size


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
    [design], blocks = given.designs, given.designs[0].architecture
    settings = given.first_config
    vocabulary = vocabulary_size(settings, overrides)
    lengths = settings.profile_lengths
    size = measure_size(blocks, settings.model, vocabulary, lengths, settings.eval.precision)
    return {
        "architecture": str(blocks),
        "d_model": settings.model.d_model,
        "string": f"{blocks}@{design.chosen_width}" if design.chosen_width else str(blocks),
        "blocks": [str(spec) for spec in blocks],
        "counts": dict(Counter(spec.letter for spec in blocks)),
        "parameters": size.parameters,
        "flops": size.flops,
        "cache_bytes": size.cache_bytes,
        "vocabulary": vocabulary,
        "settings": lengths.model_dump(),
    }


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
    vocabulary = vocabulary_size(settings, overrides)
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
    opened = Run.open(run, "search", "prune")
    first = opened.folder / "heatmap.png" if out is None else Path(out)
    require_picture_format(first)
    draw = search_figures if opened.kind == "search" else pruning_figures
    if opened.kind == "search" and (opened.result.agreement or opened.result.widths):
        opened.config()  # This loads the plug-ins, which say whether their blocks attend.
    figures = draw(opened.result, opened.metrics())
    files = {}
    for name in figures:
        stem = name if out is None else f"{first.stem}-{name}"
        files[name] = first if name == "heatmap" else first.with_stem(stem)
        named = out is not None and name == "heatmap"
        require_output(files[name], [], named=named, renews=[opened.folder / f"{name}.png"])
    for name, figure in figures.items():
        save(figure, files[name])
    if out is not None:
        note_derived(opened.folder, files.values())
    return {"files": [str(file) for file in files.values()]}
