"""Makes cost tables: latency by measuring whole networks, the other metrics by counting."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, permutations
from operator import sub
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import lsq_linear

from ...evaluate.measure.latency import noise_warnings
from ...evaluate.measure.memory import Size, inference_footprint, measure_size, outline
from ...evaluate.measure.runtimes import Runtime
from ...evaluate.runtime.progress import Bar
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ...supernet.convert.layers import Fillers
from ..config.schema import Config
from ..config.search import TIMED, Metric
from .table import CostTable

_BASELINE_TICKS = 2000  # a tick is far below the noise, and few enough to keep the space small
_UNSEEN = 20  # random strings that test the fitted table
_TOLERABLE_ERROR = 0.1
_RIDGE = 1e-3
_COUNTED: tuple[Metric, ...] = "flops", "parameters", "cache"
_GROUP = 10  # networks timed together, each with a KV cache of its own


def make_table(
    config: Config, vocabulary: int, device: torch.device, extra: Iterable[BlockSpec] = ()
) -> CostTable:
    """Prices for the candidates, the baseline's blocks and the `extra` ones, at each width."""
    config.require_search()
    metric, model_width = config.search.cost, config.model.d_model
    runtime = replace(config.timer(), asked_device=str(device))
    tables: dict[int, CostTable] = {}
    # Outwards from the model's own width, so that each table is bounded by its neighbour.
    for width in sorted({model_width, *config.widths}, key=lambda width: abs(width - model_width)):
        resized = config.at_width(width)
        fillers = runtime.narrow(config.search.candidates, resized.model)[1]
        specs = _blocks_to_price(config, [*extra, *(fillers.blocks if fillers else [])])
        if metric in TIMED:
            table = _measure(specs, fillers, config, width, vocabulary, runtime, tables)
            table = _with_cache(table, specs, resized, vocabulary)
        else:
            table = _count(specs, resized, vocabulary, metric)
        tables[width] = table.model_copy(update={"runtime": runtime.name, "fillers": fillers})
    return tables.pop(model_width).model_copy(update={"widths": tables})


def load_table(path: Path) -> CostTable:
    """Read a cost table from its file, or from a run's folder."""
    return CostTable.load(path / "costs.json" if path.is_dir() else path)


def other_shapes(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    """How a table's shapes differ from those that are needed. Empty if they do not."""
    names = (name for name in ours if theirs.get(name) != ours[name])
    return "; ".join(f"{name} is {theirs.get(name)} there and {ours[name]} here" for name in names)


def read_table(path: Path, config: Config, vocabulary: int) -> CostTable:
    """A saved table, or that of a run folder, if it was made for these shapes and blocks."""
    table = load_table(path)
    if table.metric != config.search.cost:
        raise InputError(f"{path} prices {table.metric}. Add --set search.cost={table.metric}.")
    if table.runtime != config.runtime:
        raise InputError(
            f"{path} has the prices of {table.runtime}. Add --runtime {table.runtime}."
        )
    # A setting that is newer than the table had its default there.
    theirs = table_shapes(Config(), vocabulary) | table.shapes
    if differences := other_shapes(theirs, table_shapes(config, vocabulary)):
        raise InputError(f"The cost table {path} is for other shapes: {differences}.")
    for width in config.model.d_model, *config.widths:
        table.at_width(width).ticks(Architecture(_blocks_to_price(config)))
    if config.search.cache_budget is not None and not table.cache:
        return _with_cache(table, _blocks_to_price(config), config, vocabulary)
    return table


def table_warnings(table: CostTable, here: dict[str, Any]) -> list[str]:
    """Warnings on a noisy or inexact table, and on one for other hardware than `here`."""
    checks = [each.check or {} for each in (table, *table.widths.values())]
    warnings = noise_warnings(max(check.get("spread", 0) for check in checks))
    if (error := max(check.get("mean_error") or 0 for check in checks)) > _TOLERABLE_ERROR:
        warnings.append(f"The latency table is off by {error:.0%} on average on unseen strings.")
    if other := [f"{k} {v}" for k, v in (table.hardware or {}).items() if here.get(k) != v]:
        warnings.append(
            f"The cost table was measured elsewhere ({', '.join(other)}). The budget holds "
            "there, and the times taken here do not check it."
        )
    return warnings


def table_shapes(config: Config, vocabulary: int) -> dict[str, Any]:
    """The settings that prices depend on."""
    free = {"dropout", "attention_dropout", "init_std", "pooler", "rope_base", "scale_embedding"}
    widths = {"d_head": config.model.head_width, "d_inner": config.model.inner_width}
    model = config.model.model_dump(mode="json", exclude=free) | widths
    if config.model.encoder_decoder:
        model["beams"] = config.eval.beams
    return model | {"vocabulary": vocabulary} | config.profile_lengths.model_dump()


def _blocks_to_price(config: Config, extra: Iterable[BlockSpec] = ()) -> list[BlockSpec]:
    specs = *config.search.candidates, *config.search.baseline, *extra
    return [spec for spec in dict.fromkeys(specs) if not spec.kind.skips]


def counted_table(metric: Metric, ends: Size, blocks: dict[str, Size]) -> CostTable:
    """The table of a metric that needs no timing. `ends` is the size of embedding and head."""
    field = "cache_bytes" if metric == "cache" else metric
    return CostTable(
        metric=metric,
        tick=1,
        base=getattr(ends, field),
        blocks={name: getattr(size, field) for name, size in blocks.items()},
        cache={name: size.cache_bytes for name, size in blocks.items()},
    )


def _count(specs: list[BlockSpec], config: Config, vocabulary: int, metric: Metric) -> CostTable:
    def size(*blocks: BlockSpec) -> Size:
        lengths, precision = config.profile_lengths, config.eval.precision
        return measure_size(Architecture(blocks), config.model, vocabulary, lengths, precision)

    ends = size()
    blocks = {str(spec): Size(*map(sub, size(spec), ends)) for spec in specs}
    table = counted_table(metric, ends, blocks)
    return table.model_copy(update={"shapes": table_shapes(config, vocabulary)})


def _with_cache(
    table: CostTable, specs: list[BlockSpec], config: Config, vocabulary: int
) -> CostTable:
    return table.model_copy(update={"cache": _count(specs, config, vocabulary, "cache").cache})


def _measure(
    specs: list[BlockSpec],
    fillers: Fillers | None,
    config: Config,
    width: int,
    vocabulary: int,
    runtime: Runtime,
    measured: dict[int, CostTable],
) -> CostTable:
    """Fit prices to the times of whole networks: a lone block runs from a warm CPU cache.

    `measured` has the tables of other widths, beginning with the model's own.
    """
    started, reference = time.perf_counter(), measured.get(config.model.d_model)
    baseline = config.search.baseline
    writers = [spec for spec in specs if spec.kind.writes_scores and not spec.kind.reads_scores]
    readers = [spec for spec in specs if spec.kind.reads_scores]
    pairs = [(writer, reader) for writer in writers for reader in readers[:1]]
    if config.model.encoder_decoder:  # `TwoStackSpace` has no handovers.
        pairs = []
    slots, tests = config.search.slots, _UNSEEN
    resized = config.at_width(width)
    if reference:
        tests = _UNSEEN // 4
    # No budget has room for as many wider blocks, but in decoding the width may cost little.
    if reference and not config.workload.decoding:
        slots = min(slots, max(2, round(slots * (config.model.d_model / width) ** 2)))
    random = np.random.default_rng(0)

    def as_run(blocks: Iterable[BlockSpec]) -> Architecture:
        """With the zero sublayers as real ones, so that the runtime holds all in one way."""
        return fillers.pad(list(fillers.pad(blocks))[:slots]) if fillers else Architecture(blocks)

    def draw() -> Architecture:
        length = random.integers(max(1, slots // 3), slots + 1)
        return as_run(specs[k] for k in random.integers(len(specs), size=length))

    units = [(), *((spec,) for spec in specs), *pairs]
    probes = [as_run((unit * slots)[:slots]) for unit in units]
    # For one token, a mix of blocks costs more than its parts, so mixes must lead the fit.
    probes += [draw() for _ in units * (2 if config.workload.decoding else 1)]
    drawn = (draw() for _ in range(20 * _UNSEEN))
    unseen = [a for a in dict.fromkeys(drawn) if a not in [*probes, baseline]][:tests]
    # The weights of one block of each kind in every slot, and the caches of a group.
    lengths = config.profile_lengths
    everything = outline(Architecture(specs * slots), resized.model, vocabulary)
    weights = inference_footprint([everything], lengths).weights
    whole_model = outline(baseline, config.model, vocabulary)
    group = inference_footprint([whole_model] * (_GROUP + 1), lengths)
    replace(group, weights=weights).require(runtime.device, "Measuring the latency table")
    baseline_ms, ratios, spread = _time(probes + unseen, config, width, vocabulary, runtime)
    tick = reference.tick if reference else float(f"{baseline_ms / _BASELINE_TICKS:.4g}")

    names = [str(spec) for spec in specs]
    writer_names = [str(writer) for writer, _ in pairs]  # They get a handover price.

    def table(prices: Sequence[int], **details: Any) -> CostTable:
        return CostTable(
            metric=config.search.cost,
            tick=tick,
            fillers=fillers,
            base=prices[0],
            blocks=dict(zip(names, prices[1:], strict=False)),
            handover=dict(zip(writer_names, prices[1 + len(names) :], strict=True)),
            **details,
        )

    # A table that prices one item at 1 counts how often that item occurs.
    counters = [
        table(row) for row in np.eye(1 + len(names) + len(writer_names), dtype=int).tolist()
    ]
    known = probes if reference else [*probes, baseline]
    counts = np.array([[counter.ticks(a) for counter in counters] for a in known])
    whole = reference.ticks(baseline) if reference else _BASELINE_TICKS
    times = whole * np.append(ratios[: len(probes)], 1.0)[: len(known)]
    rising = [(1 + small, 1 + large) for small, large in _pairs_by_size(specs, resized, vocabulary)]
    bounds = _bounds_by_width(names, len(counters), width, measured)
    prices = np.rint(fit_prices(counts, times, rising, bounds)).astype(int).tolist()
    predicted = np.array([table(prices, reference=reference).fraction(a, baseline) for a in unseen])
    errors = np.abs(predicted / ratios[len(probes) :] - 1)
    check = {
        "strings": len(unseen),
        "mean_error": float(errors.mean()) if unseen else None,
        "max_error": float(errors.max()) if unseen else None,
        "spread": spread,
        "repeats": _repeats(config),
        "seconds": time.perf_counter() - started,
    }
    shapes = table_shapes(resized, vocabulary)
    return table(prices, shapes=shapes, hardware=runtime.hardware(), check=check)


def _time(
    architectures: list[Architecture], config: Config, width: int, vocabulary: int, runtime: Runtime
) -> tuple[float, np.ndarray, float]:
    """The baseline's milliseconds, each architecture's ratio to it at `width`, and the spread."""
    repeats, baseline = _repeats(config), [config.search.baseline]
    if width == config.model.d_model:
        networks = runtime.build_many(baseline + architectures, config.model, vocabulary)
        whole = next(networks)
    else:
        networks = runtime.build_many(architectures, config.model.at_width(width), vocabulary)
        [whole] = runtime.build_many(baseline, config.model, vocabulary)
    references, ratios = [], []
    with Bar("latency table", repeats * math.ceil(len(architectures) / _GROUP)) as bar:
        while group := list(islice(networks, _GROUP)):
            reference, *timings = runtime.time(
                [whole, *group], config.workload, repeats, bar.advance
            )
            references.append(reference)
            ratios += [timing.relative_to(reference) for timing in timings]
    milliseconds, spread = np.median([(r.median_ms, r.spread) for r in references], axis=0)
    return float(milliseconds), np.array(ratios), float(spread)


def _repeats(config: Config) -> int:
    """The timed rounds at each width. Each price rests on many networks, so few are enough."""
    return max(3, config.profile.repeats // len(config.widths))


def _pairs_by_size(
    specs: list[BlockSpec], config: Config, vocabulary: int
) -> list[tuple[int, int]]:
    """The indices of each two blocks that differ only in size, the smaller first."""
    counted = [_count(specs, config, vocabulary, metric).blocks for metric in _COUNTED]
    sizes = np.array([[table[str(spec)] for table in counted] for spec in specs])

    def design(spec: BlockSpec) -> tuple[object, ...]:
        choices = [option for option in spec.options if isinstance(option[1], bool | str)]
        return spec.letter, spec.encodes, choices

    return [
        (small, large)
        for small, large in permutations(range(len(specs)), 2)
        if design(specs[small]) == design(specs[large])
        and (sizes[small] <= sizes[large]).all()
        and (sizes[small] < sizes[large]).any()
    ]


def _bounds_by_width(
    names: list[str], count: int, width: int, measured: dict[int, CostTable]
) -> np.ndarray:
    """(2, count) price bounds: at least a narrower model's price, and at most a wider one's."""
    bounds = np.array([np.zeros(count), np.full(count, np.inf)])
    for other, table in measured.items():
        side, tighter = (0, np.fmax) if other < width else (1, np.fmin)
        theirs = [table.base, *(table.blocks.get(name, np.nan) for name in names)]
        bounds[side, : len(theirs)] = tighter(bounds[side, : len(theirs)], theirs)
    return bounds


def fit_prices(
    counts: np.ndarray,
    times: np.ndarray,
    rising: Sequence[tuple[int, int]] = (),
    bounds: np.ndarray | None = None,
) -> np.ndarray:
    """Least squares on relative errors, from `counts` (networks, parts) and `times` (networks,).

    Noise must not make a price negative, take it outside `bounds` (2, parts), or make the first of
    a pair in `rising` costlier than the second. Such pairs are pooled, as in isotonic regression.
    Blocks that never run apart, as in llama.cpp's layers, share their price by a faint ridge.
    """
    parts = counts.shape[1]
    rows = np.vstack([counts / times[:, None], _RIDGE * np.eye(parts) / times.max()])
    wanted = np.append(np.ones(len(times)), np.zeros(parts))
    lowest, highest = (np.zeros(parts), np.full(parts, np.inf)) if bounds is None else bounds
    pools = np.arange(parts)  # The parts of one pool have one price.
    while True:
        members = pools[:, None] == np.unique(pools)
        low = np.where(members, lowest[:, None], 0).max(0)
        high = np.where(members, highest[:, None], np.inf).min(0)
        limits = low, np.maximum(high, low + 1e-9)  # SciPy wants room between them.
        prices = members @ lsq_linear(rows @ members, wanted, limits, method="bvls").x
        small, large = max(rising, key=lambda p: prices[p[0]] - prices[p[1]], default=(0, 0))
        if prices[small] <= prices[large]:
            return prices
        pools[pools == pools[large]] = pools[small]
