"""What a pretrained model's sublayers cost, at each size, for one window with its logits."""

import copy
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...evaluate.measure.memory import Size, block_size, size_of
from ...evaluate.runtime.progress import Bar
from ...search_spaces import Architecture, Block, InputError
from ...search_spaces.architecture import BlockSpec
from ...supernet.pretrained.blocks import WindowedAttention
from ...supernet.pretrained.modeling_pruned import Sublayer
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.saving import build_pruned
from ...supernet.pretrained.sizes import spec_with, units_of
from ...supernet.pretrained.supernet import PretrainedSupernet
from ...supernet.pretrained.windowed import build_windowed
from ..config.schema import Config
from ..config.search import TIMED, Metric
from ..costs.pricing import counted_table, fit_prices, load_table, other_shapes
from ..costs.space import SupernetPath
from ..costs.table import CostTable

_TICKS = 100_000  # in the whole model's time


def make_table(supernet: PretrainedSupernet, config: Config) -> CostTable:
    lengths, precision = config.pruned_workload.lengths, config.eval.precision
    by_letter = {block.letter: block for block in supernet.each_block()}
    sizes = {
        str(spec): block_size(_outline(by_letter, spec), lengths, precision)
        for spec in supernet.candidates[: supernet.empty]
    }
    rows = [sizes[str(spec)] for spec in supernet.architecture]
    ends = Size(*np.subtract(size_of(supernet, lengths, precision), np.sum(rows, 0)).tolist())
    is_timed = (metric := metric_of(config)) in TIMED
    counted = counted_table("cache" if is_timed else metric, ends, sizes)
    table = _fit_table(supernet, config) if is_timed else counted
    return table.model_copy(update={"shapes": _shapes(supernet, config), "cache": counted.cache})


def metric_of(config: Config) -> Metric:
    """Windows for a cache budget alone need no timed table."""
    return "cache" if config.prune.context and not config.search.budget else config.search.cost


def read_table(path: Path, supernet: PretrainedSupernet, config: Config) -> CostTable:
    """The cost table of another pruning of this model, perhaps on another machine."""
    table = load_table(path)
    if reason := mismatch(table, supernet, config):
        raise InputError(f"The cost table {path} does not fit this pruning: {reason}.")
    return table


def mismatch(table: CostTable, supernet: PretrainedSupernet, config: Config) -> str | None:
    """Why the table cannot price this pruning, if it cannot."""
    ours = _shapes(supernet, config) | {"search.cost": metric_of(config)}
    theirs = table.shapes | {"search.cost": table.metric}
    if table.metric in TIMED:
        ours["runtime"], theirs["runtime"] = config.runtime, table.runtime
    if "d_model" in theirs:
        return "it is that of a search from scratch"
    if differences := other_shapes(ours | theirs, ours):
        return differences
    names = set(map(str, supernet.candidates[: supernet.empty]))
    if supernet.narrows and not (table.cache and names <= table.blocks.keys()):
        return "it prices only whole sublayers"
    if supernet.windows and not names <= table.blocks.keys():
        return "it lacks the prices of these windows"
    return None


def _shapes(supernet: PretrainedSupernet, config: Config) -> dict[str, Any]:
    lengths = config.pruned_workload.lengths.model_dump(include={"batch_size", "segment", "memory"})
    parameters = supernet.model.num_parameters()
    return lengths | {"parameters": parameters, "precision": config.eval.precision}


def _outline(by_letter: dict[str, Any], spec: BlockSpec) -> Block:
    """A block of the size `spec`, which allocates no weights."""
    if spec.letter == "w":
        return WindowedAttention.like(by_letter["s"], spec.settings.size)
    whole = by_letter[spec.letter]
    memo = {id(weight): torch.nn.Parameter(weight.to("meta")) for weight in whole.parameters()}
    sublayer = Sublayer(whole.letter, copy.deepcopy(whole.sublayer.parts, memo))
    if (units := units_of(sublayer, spec)) < sublayer.units:
        sublayer.narrow(torch.arange(units))
    return type(whole)(sublayer, whole.shape, whole.arguments)


def _fit_table(supernet: PretrainedSupernet, config: Config) -> CostTable:
    """From the times of a few whole models. The sizes between theirs are interpolated."""
    runtime, repeats = config.timer(), config.prune.repeats
    fillers = runtime.pretrained_fillers(supernet.model.config)
    probes = [[supernet.candidates[choice] for choice in path] for path in probe_paths(supernet)]
    with Bar("latency table", repeats) as bar:
        networks = [supernet, *(_probe_network(supernet, blocks) for blocks in probes[1:])]
        timings = runtime.time(networks, config.pruned_workload, repeats, bar.advance)
    architectures = map(Architecture, probes)
    counters = [Counter(fillers.pad(each) if fillers else each) for each in architectures]
    timed = [spec for counter in counters for spec in counter]
    specs = list(dict.fromkeys([*timed, *(fillers.blocks if fillers else [])]))
    counts = np.array([[1, *(counter[spec] for spec in specs)] for counter in counters])
    ratios = np.array([timing.relative_to(timings[0]) for timing in timings])
    base, *fitted = _TICKS * fit_prices(counts, ratios)
    prices = dict(zip(specs, fitted, strict=True))
    slots = zip(supernet.sublayers, supernet.sizes, strict=True)
    for sublayer, sizes in {each.letter: (each, sizes[1:]) for each, sizes in slots}.values():
        known = [units for units in sizes if spec_with(sublayer, units) in timed]
        measured = [prices[spec_with(sublayer, units)] for units in known]
        rising = np.minimum.accumulate(measured[::-1])[::-1]  # Noise must not make less cost more.
        prices |= {spec_with(sublayer, units): np.interp(units, known, rising) for units in sizes}
    return CostTable(
        metric=config.search.cost,
        tick=float(f"{timings[0].median_ms / _TICKS:.4g}"),
        base=round(base),
        blocks={str(spec): max(1, round(price)) for spec, price in prices.items()},
        runtime=runtime.name,
        fillers=fillers,
        hardware=runtime.hardware(),
    )


def probe_paths(supernet: PretrainedSupernet) -> list[SupernetPath]:
    """The models that a table times, the whole one first."""
    return _sliding_probes(supernet) if supernet.windows else _probes(supernet)


def _probes(supernet: PretrainedSupernet) -> list[SupernetPath]:
    """The whole model, one layer, and the model with one kind of sublayer gone or smaller."""
    letters, whole = [sublayer.letter for sublayer in supernet.sublayers], supernet.whole
    first_layer = supernet.layer_of(letters.index("s"))  # It always stays.
    others = [slot for slot in range(len(whole)) if supernet.layer_of(slot) != first_layer]
    probes = [whole, supernet.without(whole, *others)]
    for letter in dict.fromkeys(letters):
        probes.append(supernet.without(whole, *(k for k in others if letters[k] == letter)))
        choices = supernet.choices[letters.index(letter)][1:]
        for size in choices[0], choices[len(choices) // 2 if letter == "f" else 0]:
            probes.append(tuple(size if letters[k] == letter else c for k, c in enumerate(whole)))
    return list(dict.fromkeys(probes))


def _sliding_probes(supernet: PretrainedSupernet) -> list[SupernetPath]:
    """Each window with the fewest and the most full layers, and two widths of the feed-forwards.

    Filling a long context takes long, so no probe lacks a sublayer, as no result will. They fix the
    differences between prices, and not how the rest divides.
    """
    full, windows = supernet.full_layers, supernet.windows
    narrower = [supernet.candidates[choice] for choice in supernet.choices[1][1:-1]]
    probes = [supernet.sliding_path(kept, w) for w in windows for kept in (full[:1], full)]
    for width in [*narrower[:1], *narrower[len(narrower) // 2 :][:1]]:
        probes.append(supernet.sliding_path(full[:1], windows[0], width))
    return list(dict.fromkeys([supernet.whole, *probes]))


def _probe_network(supernet: PretrainedSupernet, blocks: list[BlockSpec]) -> PretrainedNetwork:
    """Only its time counts, so a narrowed matrix can be any part of the whole one's memory."""
    probe = supernet.copy()
    for sublayer, whole, spec in zip(probe.sublayers, supernet.sublayers, blocks, strict=True):
        if 0 < (units := units_of(whole, spec)) < whole.units:
            sublayer.narrow(torch.arange(units))
            for layer, source in zip(sublayer.matrices, whole.matrices, strict=True):
                shared = source.weight.data.flatten()[: layer.weight.numel()]
                layer.weight.data = shared.view_as(layer.weight)
    pruned = build_pruned(probe, blocks)
    return build_windowed(pruned, blocks) if any(s.letter == "w" for s in blocks) else pruned
