"""Makes cost tables: latency by measuring whole networks, the other metrics by counting."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

from ...evaluate.measure.latency import Segments, noise_warnings, time_in_turn
from ...evaluate.measure.memory import inference_footprint, measure_size
from ...evaluate.runtime.device import hardware
from ...evaluate.runtime.progress import Bar
from ...evaluate.streams import Inference
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ...supernet import Supernet
from ..config.schema import Config
from ..config.search import Metric
from .table import CostTable

_BASELINE_TICKS = 2000  # a tick is far below the noise, and few enough to keep the space small
_UNSEEN = 20  # random strings that test the fitted table
_TOLERABLE_ERROR = 0.1
_GROUP = 10  # networks timed together, each with a KV cache of its own


def make_table(
    config: Config, vocabulary: int, device: torch.device, extra: Iterable[BlockSpec] = ()
) -> CostTable:
    """Prices for the search's candidates, the baseline's blocks and the `extra` ones."""
    specs = _priced(config, extra)
    metric = config.search.cost
    if metric == "latency":
        table = _measure(specs, config, vocabulary, device)
    else:
        table = _count(specs, config, vocabulary, metric)
    return _with_cache(table, specs, config, vocabulary)


def read_table(path: Path, config: Config, vocabulary: int) -> CostTable:
    """A saved table, or that of a run folder, if it was made for these shapes and blocks."""
    table = CostTable.load(path / "costs.json" if path.is_dir() else path)
    if table.metric != config.search.cost:
        raise InputError(f"{path} prices {table.metric}. Add --set search.cost={table.metric}.")
    # A setting that is newer than the table had its default there.
    theirs = table_shapes(Config(), vocabulary) | table.shapes
    differences = [
        f"{name} is {theirs[name]} there and {value} here"
        for name, value in table_shapes(config, vocabulary).items()
        if theirs[name] != value
    ]
    if differences:
        raise InputError(f"The cost table {path} is for other shapes: {'; '.join(differences)}.")
    table.ticks(Architecture([*config.search.candidates, *config.search.baseline]))
    if config.search.cache_budget is not None and not table.cache:
        return _with_cache(table, _priced(config), config, vocabulary)
    return table


def table_warnings(table: CostTable, here: dict[str, Any]) -> list[str]:
    """What may make the table wrong for the hardware `here`."""
    check = table.check or {}
    warnings = noise_warnings(check.get("spread", 0))
    if (error := check.get("mean_error") or 0) > _TOLERABLE_ERROR:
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
    return model | {"vocabulary": vocabulary} | config.profile_lengths.model_dump()


def _priced(config: Config, extra: Iterable[BlockSpec] = ()) -> list[BlockSpec]:
    specs = *config.search.candidates, *config.search.baseline, *extra
    return [spec for spec in dict.fromkeys(specs) if not spec.kind.skips]


def _count(specs: list[BlockSpec], config: Config, vocabulary: int, metric: Metric) -> CostTable:
    lengths, precision = config.profile_lengths, config.eval.precision

    def count(*blocks: BlockSpec) -> int:
        size = measure_size(Architecture(blocks), config.model, vocabulary, lengths, precision)
        return getattr(size, metric.replace("cache", "cache_bytes"))

    base = count()
    shapes = table_shapes(config, vocabulary)
    blocks = {str(spec): count(spec) - base for spec in specs}
    return CostTable(metric=metric, tick=1, base=base, blocks=blocks, shapes=shapes)


def _with_cache(
    table: CostTable, specs: list[BlockSpec], config: Config, vocabulary: int
) -> CostTable:
    return table.model_copy(update={"cache": _count(specs, config, vocabulary, "cache").blocks})


def _measure(
    specs: list[BlockSpec], config: Config, vocabulary: int, device: torch.device
) -> CostTable:
    """Fit prices to the times of whole networks: a lone block runs from a warm CPU cache."""
    started = time.perf_counter()
    baseline = config.search.baseline
    writers = [spec for spec in specs if spec.kind.writes_scores and not spec.kind.reads_scores]
    readers = [spec for spec in specs if spec.kind.reads_scores]
    pairs = [(writer, reader) for writer in writers for reader in readers[:1]]
    slots = config.search.slots
    random = np.random.default_rng(0)

    def draw() -> Architecture:
        length = random.integers(max(1, slots // 3), slots + 1)
        return Architecture(specs[k] for k in random.integers(len(specs), size=length))

    units = [(), *((spec,) for spec in specs), *pairs]
    probes = [Architecture((unit * slots)[:slots]) for unit in units]
    probes += [draw() for _ in units]
    drawn = (draw() for _ in range(20 * _UNSEEN))
    unseen = [a for a in dict.fromkeys(drawn) if a not in [*probes, baseline]][:_UNSEEN]
    # The weights of one block of each kind in every slot, and the caches of a group.
    lengths = config.profile_lengths
    everything = Architecture(specs * slots)
    weights = inference_footprint([everything], config.model, vocabulary, lengths).weights
    group = inference_footprint([baseline] * (_GROUP + 1), config.model, vocabulary, lengths)
    replace(group, weights=weights).require(device, "Measuring the latency table")
    baseline_ms, ratios, spread = _time(specs, probes + unseen, config, vocabulary, device)

    names = [str(spec) for spec in specs]
    handing = [str(writer) for writer, _ in pairs]  # the blocks that get a handover price

    def table(prices: Sequence[int], **details: Any) -> CostTable:
        return CostTable(
            metric="latency",
            tick=float(f"{baseline_ms / _BASELINE_TICKS:.4g}"),
            base=prices[0],
            blocks=dict(zip(names, prices[1:], strict=False)),
            handover=dict(zip(handing, prices[1 + len(names) :], strict=True)),
            **details,
        )

    # A table that prices one item at 1 counts how often that item occurs.
    counters = [table(row) for row in np.eye(1 + len(names) + len(handing), dtype=int).tolist()]
    counts = np.array([[counter.ticks(a) for counter in counters] for a in [*probes, baseline]])
    fitted = _fit(counts, np.append(ratios[: len(probes)], 1.0))
    prices = np.rint(fitted * _BASELINE_TICKS).astype(int).tolist()
    predicted = np.array([table(prices).fraction(a, baseline) for a in unseen])
    errors = np.abs(predicted / ratios[len(probes) :] - 1)
    check = {
        "strings": len(unseen),
        "mean_error": float(errors.mean()) if unseen else None,
        "max_error": float(errors.max()) if unseen else None,
        "spread": spread,
        "repeats": config.profile.repeats,
        "seconds": time.perf_counter() - started,
    }
    shapes = table_shapes(config, vocabulary)
    return table(
        prices, shapes=shapes, hardware=hardware(device, config.eval.precision), check=check
    )


def _time(
    specs: list[BlockSpec],
    architectures: list[Architecture],
    config: Config,
    vocabulary: int,
    device: torch.device,
) -> tuple[float, np.ndarray, float]:
    """The baseline's milliseconds, each architecture's ratio to it, and the typical spread."""
    inference = Inference.of(config.eval)
    repeats = config.profile.repeats
    baseline, slots = config.search.baseline, config.search.slots
    network = inference.prepare(
        Supernet(specs, slots, config.model, vocabulary).at_dearest().to(device)
    )

    def segments(architecture: Architecture) -> Segments:
        path = [network.candidates.index(spec) for spec in architecture]
        return Segments(network, config.profile_lengths, inference, network.single(path))

    groups = [architectures[k : k + _GROUP] for k in range(0, len(architectures), _GROUP)]
    references, ratios = [], []
    with Bar("latency table", repeats * len(groups)) as bar:
        for group in groups:
            calls = [segments(architecture) for architecture in [baseline, *group]]
            reference, *timings = time_in_turn(calls, repeats, network.device, bar.advance)
            references.append(reference)
            ratios += [timing.relative_to(reference) for timing in timings]
    milliseconds, spread = np.median([(r.median_ms, r.spread) for r in references], axis=0)
    return float(milliseconds), np.array(ratios), float(spread)


def _fit(counts: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Non-negative least squares on relative errors: noise must not make a price negative."""
    return nnls(counts / times[:, None], np.ones(len(times)))[0]
