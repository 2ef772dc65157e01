"""What a pretrained model's sublayers cost, at each size, for one window with its logits."""

import copy
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...evaluate.config import Lengths
from ...evaluate.measure.runtimes import Workload
from ...evaluate.runtime.progress import Bar
from ...search_spaces import InputError
from ...supernet.pretrained.modeling_pruned import Sublayer, matrix_of
from ...supernet.pretrained.saving import build_pruned
from ...supernet.pretrained.sizes import architecture_with, block, ladder
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config.schema import Config
from ..config.search import TIMED
from ..costs.pricing import fit_prices
from ..costs.table import CostTable

_TICKS = 100_000  # in the whole model's time


def make_table(supernet: PretrainedSupernet, config: Config) -> CostTable:
    """Narrower sublayers are priced only for the method that makes them."""
    metric = config.search.cost
    kinds = {own.letter: own for own in supernet.sublayers}
    narrows = config.prune.method == "narrow"
    sizes = {k: ladder(own)[1:] if narrows else [own.units] for k, own in kinds.items()}
    cut = {str(block(own, n)): _cut(own, n) for k, own in kinds.items() for n in sizes[k]}
    if metric in TIMED:
        table = _fit_table(supernet, sizes, config)
    else:
        blocks = {name: count(own, supernet, metric) for name, own in cut.items()}
        base = total(supernet, metric) - sum(blocks[own.letter] for own in supernet.sublayers)
        table = CostTable(metric=metric, tick=1, base=base, blocks=blocks)
    cache = {name: count(own, supernet, "cache") for name, own in cut.items()}
    return table.model_copy(update={"shapes": _shapes(supernet, config), "cache": cache})


def read_table(path: Path, supernet: PretrainedSupernet, config: Config) -> CostTable:
    """That of another pruning of this model, perhaps on another machine."""
    table = CostTable.load(path / "costs.json" if path.is_dir() else path)
    if reason := misfit(table, supernet, config):
        raise InputError(f"The cost table {path} does not fit this pruning: {reason}.")
    return table


def misfit(table: CostTable, supernet: PretrainedSupernet, config: Config) -> str | None:
    """Why the table cannot price this pruning, if it cannot."""
    ours = _shapes(supernet, config) | {"search.cost": config.search.cost}
    theirs = table.shapes | {"search.cost": table.metric}
    if table.metric in TIMED:
        ours["runtime"], theirs["runtime"] = config.runtime, table.runtime
    if "d_model" in theirs:
        return "it is that of a search from scratch"
    for name, value in ours.items():
        if theirs.get(name, value) != value:
            return f"{name} is {theirs[name]} there and {value} here"
    sizes = {str(block(own, units)) for own in supernet.sublayers[:2] for units in ladder(own)[1:]}
    if config.prune.method == "narrow" and not (table.cache and sizes <= table.blocks.keys()):
        return "it prices only whole sublayers"
    return None


def workload(config: Config) -> Workload:
    if segments := config.prune.lengths:
        lengths = Lengths(batch_size=config.profile.batch_size, segment=round(np.mean(segments)))
        return Workload(lengths, segments=segments)
    return Workload(Lengths(batch_size=1, segment=config.prune.window), config.workload.decoding)


def total(supernet: PretrainedSupernet, metric: str) -> int:
    """The whole model's parameters, FLOPs a token or bytes of KV cache."""
    if metric == "parameters":
        return supernet.model.num_parameters()
    head = sum(2 * weight.numel() for weight in supernet.head.parameters() if weight.ndim == 2)
    own = sum(count(sublayer, supernet, metric) for sublayer in supernet.sublayers)
    return own + head * (metric == "flops")


def count(own: Sublayer, supernet: PretrainedSupernet, metric: str) -> int:
    if metric == "parameters":
        return sum(weight.numel() for part in own.parts for weight in part.parameters())
    attended = own.width * supernet.length * (own.letter == "s")
    if metric == "flops":
        return 4 * attended + sum(2 * matrix_of(layer).numel() for layer in own.matrices)
    if not attended or supernet.family.masked:  # An encoder keeps no cache.
        return 0
    heads, groups = own.heads
    return 2 * attended * groups // heads * supernet.model.dtype.itemsize


def _shapes(supernet: PretrainedSupernet, config: Config) -> dict[str, Any]:
    size = workload(config).lengths.batch_size
    lengths = {"batch_size": size, "segment": supernet.length, "memory": 0}
    weights = supernet.model.num_parameters()
    return lengths | {"parameters": weights, "precision": config.eval.precision}


def _cut(own: Sublayer, units: int) -> Sublayer:
    """A copy with so many units, and with shapes in place of weights."""
    weights = [weight for part in own.parts for weight in part.parameters()]
    shapes = {id(weight): torch.nn.Parameter(weight.to("meta")) for weight in weights}
    found = Sublayer(own.letter, copy.deepcopy(own.parts, shapes))
    if units < own.units:
        found.narrow(torch.arange(units))
    return found


def _fit_table(
    supernet: PretrainedSupernet, sizes: dict[str, list[int]], config: Config
) -> CostTable:
    """From the times of whole models. Sizes between those that are timed are interpolated."""
    runtime, repeats = config.timer(), config.prune.repeats
    fillers = runtime.pretrained_fillers(supernet.model.config)
    probes = _probes(supernet, sizes)
    with Bar("latency table", repeats) as bar:
        models = [supernet.model, *(_probe_model(supernet, kept) for kept in probes[1:])]
        timings = runtime.time(models, workload(config), repeats, bar.advance)
    strings = [architecture_with(supernet.sublayers, kept) for kept in probes]
    counted = [Counter(fillers.pad(each) if fillers else each) for each in strings]
    timed = [spec for own in counted for spec in own]
    specs = list(dict.fromkeys([*timed, *(fillers.blocks if fillers else [])]))
    counts = np.array([[1, *(own[spec] for spec in specs)] for own in counted])
    ratios = np.array([timing.relative_to(timings[0]) for timing in timings])
    base, *fitted = _TICKS * fit_prices(counts, ratios)
    prices = dict(zip(specs, fitted, strict=True))
    for letter, own in {own.letter: own for own in supernet.sublayers}.items():
        known = [units for units in sizes[letter] if block(own, units) in timed]
        # Noise must not make a narrower one dearer.
        rising = np.minimum.accumulate([prices[block(own, units)] for units in known][::-1])[::-1]
        prices |= {block(own, units): np.interp(units, known, rising) for units in sizes[letter]}
    return CostTable(
        metric=config.search.cost,
        tick=float(f"{timings[0].median_ms / _TICKS:.4g}"),
        base=round(base),
        blocks={str(spec): max(1, round(price)) for spec, price in prices.items()},
        runtime=runtime.name,
        fillers=fillers,
        hardware=runtime.hardware(),
    )


def _probes(supernet: PretrainedSupernet, sizes: dict[str, list[int]]) -> list[Kept]:
    """The whole model, one layer, and the model with one kind of sublayer gone or narrowed."""
    letters = [own.letter for own in supernet.sublayers]
    whole = [own.units for own in supernet.sublayers]
    first = letters.index("s")
    layer = first, first + 1  # It always stays.
    probes = [whole, [units * (slot in layer) for slot, units in enumerate(whole)]]
    for letter, own in sizes.items():
        for size in 0, own[0], own[len(own) // 2 if letter == "f" else 0]:
            pairs = enumerate(zip(letters, whole, strict=True))
            probes.append(
                [
                    size if k == letter and (size or slot not in layer) else n
                    for slot, (k, n) in pairs
                ]
            )
    return list(dict.fromkeys(map(tuple, probes)))


def _probe_model(supernet: PretrainedSupernet, kept: Kept) -> Any:
    """Only its time counts, so a narrowed matrix can be any part of the whole one's memory."""
    probe = supernet.copy()
    for own, whole, units in zip(probe.sublayers, supernet.sublayers, kept, strict=True):
        if 0 < units < own.units:
            own.narrow(torch.arange(units))
            for layer, source in zip(own.matrices, whole.matrices, strict=True):
                shared = source.weight.data.flatten()[: layer.weight.numel()]
                layer.weight.data = shared.view_as(layer.weight)
    return build_pruned(probe, kept)
