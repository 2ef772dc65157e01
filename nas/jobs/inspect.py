"""Times architectures side by side, at one shape or over a sweep."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...evaluate.config import Lengths
from ...evaluate.measure.latency import Timing, noise_warnings
from ...evaluate.measure.memory import inference_footprint, measure_size
from ...evaluate.measure.runtimes import Runtime, Workload
from ...evaluate.runtime.progress import Bar
from ..config.schema import Config
from ..runs.designs import Design, Designs, describe_models
from ..runs.run import Result


class Timed(NamedTuple):
    networks: Sequence[Any]
    describe: Callable[[Lengths], list[Result]]  # each one's name, and its cache at these lengths
    decodes: bool
    runtime: Runtime


def profile(
    given: Designs,
    cache: bool,
    batch_sizes: Sequence[int],
    contexts: Sequence[int],
    plot: Path | None,
) -> Result:
    config = given.config
    runtime = config.timer(cache)
    lengths = config.profile_lengths
    swept = "memory" if config.task_kind.streams else "segment"
    points = sweep_points(lengths, swept, batch_sizes, contexts)
    for point in lengths, *points:
        what = f"Timing a batch of {point.batch_size} with {point.keys} tokens"
        require_room(given.designs, point, runtime.device, what)
    networks = build_networks(given.designs, runtime)
    model = config.model
    decodes = model.head == "tokens" and not (model.encoder or model.encoder_decoder)
    timed = Timed(networks, partial(_describe, given, cache), decodes, runtime)
    result = time_all(timed, lengths, swept, points, config.profile.repeats, plot)
    return result | {"warnings": given.warnings + result["warnings"]}


def sweep_points(
    lengths: Lengths, swept: str, batch_sizes: Sequence[int], contexts: Sequence[int]
) -> list[Lengths]:
    return [
        lengths.model_copy(update={"batch_size": size, swept: context})
        for size, context in product(batch_sizes, contexts)
    ]


def time_all(
    timed: Timed,
    lengths: Lengths,
    swept: str,
    points: list[Lengths],
    repeats: int,
    plot: Path | None,
) -> Result:
    """At `lengths`, and at the `points` of a sweep, whose context is their field `swept`."""
    runtime = timed.runtime
    with Bar("timing", (1 + timed.decodes) * repeats * (1 + len(points))) as bar:
        measure = partial(_measure, timed, repeats, bar)
        results = measure(lengths, in_detail=True)
        sweep = [
            point.model_dump(include={"batch_size", "segment", "memory"})
            | {"context": getattr(point, swept)}
            | row
            for point in points
            for row in measure(point, in_detail=False)
        ]
    times = [time for row in (*results, *sweep) for time in (row, row["decoding"]) if time]
    result: Result = {
        "results": results,
        "settings": lengths.model_dump() | {"cache": runtime.cached, "repeats": repeats},
        "runtime": runtime.name,
        "hardware": runtime.hardware(),
        "warnings": noise_warnings(max(time["spread"] for time in times)),
    }
    if sweep:
        result["sweep"] = sweep
    if plot:
        from ..reporting import drawing, latency_figures  # matplotlib takes a second to load.

        drawing.save(latency_figures.sweep(result), plot)
        result["files"] = [str(plot)]
    return result


def require_room(designs: list[Design], lengths: Lengths, device: torch.device, what: str) -> None:
    """Refuse `designs` unless all fit in memory at once, which is how they are timed."""
    footprints = []
    for model in dict.fromkeys(design.model for design in designs):
        alike = [design.architecture for design in designs if design.model == model]
        footprint = inference_footprint(alike, model, model.vocabulary or 1, lengths)
        footprints.append(footprint.on(device))
    weights, working = sum(f.weights for f in footprints), sum(f.working for f in footprints)
    replace(footprints[0], weights=weights, working=working).require(device, what)


def build_networks(designs: Sequence[Design], runtime: Runtime) -> list[Any]:
    return [runtime.build(blocks, model, model.vocabulary or 1) for blocks, model in designs]


def time_designs(designs: Sequence[Design], config: Config, runtime: Runtime) -> list[Timing]:
    """Side by side, on the work that the config's budget is about."""
    networks = build_networks(designs, runtime)
    with Bar("timing", config.profile.repeats) as bar:
        return runtime.time(networks, config.workload, config.profile.repeats, bar.advance)


def _describe(given: Designs, cache: bool, lengths: Lengths) -> list[Result]:
    config, rows = given.config, []
    described = describe_models(given.designs, config.model)
    for (blocks, model), own in zip(given.designs, described, strict=True):
        size = measure_size(blocks, model, model.vocabulary or 1, lengths, config.eval.precision)
        kept = size.cache_bytes if cache else size.input_bytes
        rows.append({"architecture": str(blocks)} | own | {"cache_bytes": kept})
    return rows


def _measure(
    timed: Timed, repeats: int, bar: Bar, lengths: Lengths, in_detail: bool
) -> list[Result]:
    """For each model a row on whole segments, and inside it one on decoding, or None."""
    networks, runtime = timed.networks, timed.runtime

    def rows(workload: Workload, tokens: int) -> list[Result]:
        timings = runtime.time(networks, workload, repeats, bar.advance)
        return [
            timing.summary(timings[0])
            | {"tokens_per_second": 1000 * tokens / timing.median_ms}
            | (runtime.details(network, workload, repeats) if in_detail else {})
            for network, timing in zip(networks, timings, strict=True)
        ]

    segments = rows(Workload(lengths), lengths.batch_size * lengths.segment)
    decoded: Sequence[Any] = [None] * len(networks)
    if timed.decodes:
        decoded = rows(Workload(lengths, decoding=True), lengths.batch_size)
    parts = zip(timed.describe(lengths), segments, decoded, strict=True)
    return [named | row | {"decoding": decoding} for named, row, decoding in parts]
