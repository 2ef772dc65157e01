"""Times architectures side by side, at one shape or over a sweep."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from ...evaluate.config import Lengths
from ...evaluate.measure.latency import (
    Decoding,
    Segments,
    noise_warnings,
    peak_bytes,
    random_models,
    time_in_turn,
    time_shares,
)
from ...evaluate.measure.memory import inference_footprint, measure_size
from ...evaluate.runtime.device import hardware, pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.streams import Inference
from ...supernet import Model
from ..runs.designs import Design, Designs, describe_models
from ..runs.run import Result

_SHARE_ROUNDS = 5


def profile(
    given: Designs,
    cache: bool,
    batch_sizes: Sequence[int],
    contexts: Sequence[int],
    plot: Path | None,
) -> Result:
    config = given.config
    differences = describe_models(given.designs, config.model)
    device = pick_device(config.device)
    lengths = config.profile_lengths
    inference = Inference.of(config.eval, cache)
    repeats = config.profile.repeats
    swept = "segment" if config.model.encoder else "memory"
    points = [
        lengths.model_copy(update={"batch_size": size, swept: context})
        for size, context in product(batch_sizes, contexts)
    ]
    for point in lengths, *points:
        what = f"Timing a batch of {point.batch_size} with {point.keys} tokens"
        require_room(given.designs, point, device, what)
    models = timed_models(given.designs, device, inference)
    modes = 1 if config.model.encoder else 2  # whole segments, and for a decoder single tokens
    with Bar("timing", modes * repeats * (1 + len(points))) as bar:
        measure = partial(_measure, models, differences, inference, repeats, bar)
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
        "settings": lengths.model_dump() | {"cache": cache, "repeats": repeats},
        "hardware": hardware(device, inference.precision),
        "warnings": given.warnings + noise_warnings(max(time["spread"] for time in times)),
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
        footprints.append(inference_footprint(alike, model, model.vocabulary or 1, lengths))
    weights, working = sum(f.weights for f in footprints), sum(f.working for f in footprints)
    replace(footprints[0], weights=weights, working=working).require(device, what)


def timed_models(designs: list[Design], device: torch.device, inference: Inference) -> list[Model]:
    return [
        random_models([architecture], model, model.vocabulary or 1, device, inference)[0]
        for architecture, model in designs
    ]


def _measure(
    models: list[Model],
    differences: list[Result],
    inference: Inference,
    repeats: int,
    bar: Bar,
    lengths: Lengths,
    in_detail: bool,
) -> list[Result]:
    """For each model a row on whole segments, and inside it one on decoding, or None."""

    def rows(kind: type[Segments], tokens: int) -> list[Result]:
        calls = [kind(model, lengths, inference) for model in models]
        timings = time_in_turn(calls, repeats, models[0].device, bar.advance)
        found: list[Result] = [
            timing.summary(timings[0]) | {"tokens_per_second": 1000 * tokens / timing.median_ms}
            for timing in timings
        ]
        if not in_detail:
            return found
        for row, model in zip(found, models, strict=True):
            row["shares"] = time_shares(calls.pop(0), min(repeats, _SHARE_ROUNDS))
            row["peak_bytes"] = peak_bytes(model, partial(kind, model, lengths, inference))
        return found

    segments = rows(Segments, lengths.batch_size * lengths.segment)
    encoder = models[0].config.encoder
    results = []
    decoded: Sequence[Any] = [None] * len(models) if encoder else rows(Decoding, lengths.batch_size)
    for model, own, row, decoding in zip(models, differences, segments, decoded, strict=True):
        size = measure_size(
            model.architecture, model.config, model.vocabulary, lengths, inference.precision
        )
        kept = size.cache_bytes if inference.cached else size.input_bytes
        named = {"architecture": str(model.architecture)} | own
        results.append(named | row | {"cache_bytes": kept, "decoding": decoding})
    return results
