"""The profile command: times models side by side, at one shape or over a sweep."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ...evaluate.config import LARGEST_TIMED_BATCH, Lengths
from ...evaluate.measure.latency import noise_warnings
from ...evaluate.measure.memory import inference_footprint, size_of
from ...evaluate.measure.runtimes import Runtime, Workload
from ...evaluate.runtime.progress import Bar
from ...search_spaces.errors import InputError
from ...supernet.network import Network
from ..config.loading import ConfigSource, Overrides
from ..models import any_pruned
from ..reporting import drawing, latency_figures
from ..runs.designs import Designs, Given, as_list, describe_models, resolve
from ..runs.outputs import input_files, require_output, require_picture_format
from ..runs.run import Result
from .common import require_loadable
from .training_data import names_other_data, vocabulary_size

_MOST_POINTS = 64


class _Timed(NamedTuple):
    name: Result  # the start of its row
    outline: Network  # for its sizes
    network: Any  # as the runtime takes it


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
    names, given = as_list(architectures), None
    if any_pruned(names):
        from ..models.pruned import open_pruned  # This needs transformers.

        if not cache:
            raise InputError("A pruned model always has its KV cache: leave --no-cache out.")
        models, settings = open_pruned(names, "profile", config, overrides)
        lengths, repeats, swept = (
            settings.pruned_workload.lengths,
            settings.prune.repeats,
            "segment",
        )
        default_point = 1, settings.prune.window
    else:
        given = resolve(names, config, overrides, own_models=config is None)
        settings = given.config
        lengths, repeats = settings.profile_lengths, settings.profile.repeats
        swept = "memory" if settings.task_kind.streams else "segment"
        default_point = lengths.batch_size, lengths.memory or lengths.segment
    runtime = settings.timer(cache)
    if out is not None:
        require_picture_format(Path(out))
        require_output(Path(out), input_files(settings, config))
    pairs = _sweep(runtime, batch_sizes, contexts, default_point, out is not None)
    points = [lengths.model_copy(update={"batch_size": size, swept: n}) for size, n in pairs]
    contexts = [context for _, context in pairs]

    if given:
        _require_timeable(given, cache, max(contexts, default=0))
        if names_other_data(overrides) or not all(d.model.vocabulary for d in given.designs):
            given = given.with_vocabulary(vocabulary_size(settings, overrides))
        described = zip(given.designs, describe_models(given.designs, settings.model), strict=True)
        rows = [{"architecture": str(design.architecture)} | model for design, model in described]
        outlines: list[Any] = [design.outline() for design in given.designs]
    else:
        if min(contexts, default=2) < 2:
            raise InputError("A pruned model's contexts must be 2 or more.")
        rows, longest = [model.row for model in models], max([settings.prune.window, *contexts])
        outlines = [model.load(settings, longest)[0] for model in models]
        for network in outlines:
            runtime.pretrained_fillers(network.model.config)  # It refuses what it cannot load.
    for point in lengths, *points:
        inference_footprint(outlines, point).require(runtime.device, point.being_timed)
    networks = [design.build(runtime) for design in given.designs] if given else outlines

    timed = list(map(_Timed, rows, outlines, networks))
    with Bar("timing", (1 + _decodes(outlines[0])) * repeats * (1 + len(points))) as bar:
        results = _measure(timed, runtime, lengths, repeats, bar, in_detail=True)
        sweep: list[Result] = [
            point.model_dump(include={"batch_size", "segment", "memory"})
            | {"context": context}
            | row
            for point, context in zip(points, contexts, strict=True)
            for row in _measure(timed, runtime, point, repeats, bar, in_detail=False)
        ]
    spreads = [t["spread"] for row in results + sweep for t in (row, row["decoding"]) if t]
    result: Result = {
        "results": results,
        "settings": lengths.model_dump() | {"cache": cache, "repeats": repeats},
        "runtime": runtime.name,
        "hardware": runtime.hardware(),
        "warnings": (given.warnings if given else []) + noise_warnings(max(spreads)),
    }
    if sweep:
        result["sweep"] = sweep
    if out is not None:
        drawing.save(latency_figures.sweep(result), Path(out))
        result["files"] = [str(out)]
    return result


def _sweep(
    runtime: Runtime,
    batch_sizes: Sequence[int],
    contexts: Sequence[int],
    default: tuple[int, int],
    is_drawn: bool,
) -> list[tuple[int, int]]:
    """The pairs of a batch size and a context to time, besides the `default` one."""
    size, context = default
    if max(batch_sizes, default=1) > 1 and not runtime.batches:
        raise InputError(f"{runtime.name} is timed on one sequence: leave --batch-sizes out.")
    if max(batch_sizes, default=1) > LARGEST_TIMED_BATCH:
        raise InputError(f"A timed batch has {LARGEST_TIMED_BATCH:,} rows at most.")
    if not (batch_sizes or contexts):
        if not is_drawn:
            return []
        batch_sizes = [1, 4, 16] if runtime.batches else [1]
        contexts = [max(1, context // 4), context, 4 * context]
    sizes, lengths = sorted(set(batch_sizes)) or [size], sorted(set(contexts)) or [context]
    if min(sizes[0], lengths[0]) < 1 or len(sizes) * len(lengths) > _MOST_POINTS:
        raise InputError(
            f"Batch sizes and contexts must be 1 or more, and {_MOST_POINTS} pairs at most."
        )
    return list(product(sizes, lengths))


def _require_timeable(given: Designs, cache: bool, longest: int) -> None:
    config = given.config
    require_loadable(given.designs, config)
    if not cache and config.runtime != "torch":
        raise InputError(f"{config.runtime} always has a KV cache: leave --no-cache out.")
    config.timer().require()
    if not cache and config.eval.precision == "int8":
        raise InputError("--no-cache is the published way, which has no int8. Leave one out.")
    if not cache and config.model.encoder:
        raise InputError("An encoder has no cache: leave --no-cache out.")
    if not cache and not config.task_kind.streams:
        raise InputError(f"A model for {config.task} has no memory: leave --no-cache out.")
    for design in given.designs:
        limit = design.model.max_length
        learned = design.model.positions == "learned" and not config.task_kind.links
        if longest > limit and (learned or any(spec.kind.bounded for spec in design.architecture)):
            raise InputError(f"model.max_length is {limit}: give --contexts up to that.")


def _decodes(network: Network) -> bool:
    config = network.config
    return config.head == "tokens" and not (config.encoder or config.encoder_decoder)


def _measure(
    timed: list[_Timed], runtime: Runtime, lengths: Lengths, repeats: int, bar: Bar, in_detail: bool
) -> list[Result]:
    """For each model a row on whole segments, and inside it one on decoding, or None."""
    networks = [each.network for each in timed]

    def time_all(workload: Workload, tokens: int) -> list[Result]:
        timings = runtime.time(networks, workload, repeats, bar.advance)
        return [
            timing.summary(timings[0])
            | {"tokens_per_second": 1000 * tokens / timing.median_ms}
            | (runtime.details(network, workload, repeats) if in_detail else {})
            for network, timing in zip(networks, timings, strict=True)
        ]

    segments = time_all(Workload(lengths), lengths.batch_size * lengths.segment)
    decoded: Sequence[Any] = [None] * len(networks)
    if _decodes(timed[0].outline):
        decoded = time_all(Workload(lengths, decoding=True), lengths.batch_size)
    rows = []
    for each, segment, decoding in zip(timed, segments, decoded, strict=True):
        size = size_of(each.outline, lengths, runtime.settings.precision)
        cache_bytes = size.cache_bytes if runtime.cached else size.input_bytes
        rows.append(each.name | {"cache_bytes": cache_bytes} | segment | {"decoding": decoding})
    return rows
