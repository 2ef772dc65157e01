"""What a pretrained model's sublayers cost, and which choices of them the budget allows."""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from ...evaluate.config import Lengths
from ...evaluate.measure.latency import synchronize
from ...evaluate.measure.runtimes import Workload
from ...evaluate.runtime.device import hardware
from ...evaluate.runtime.progress import Bar
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import parse_blocks
from ...supernet.pretrained.saving import build_pruned, letters
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config.schema import Config
from ..costs.budgets import budget_limit
from ..costs.layered import LayeredSpace
from ..costs.pricing import fit_prices
from ..costs.space import Space, SupernetPath
from ..costs.table import CostTable

CANDIDATES = parse_blocks("sfi")
EMPTY = 2  # the index of the identity
_TICKS = 10_000  # in the whole model's latency
_WARM_UP = 2


def make_table(supernet: PretrainedSupernet, config: Config) -> CostTable:
    """The prices for one window, with logits at every position."""
    metric = config.search.cost
    model = supernet.model
    shapes = {"batch_size": 1, "segment": supernet.length, "memory": 0}
    if metric == "decode" or (metric == "latency" and config.runtime != "torch"):
        return _fit_table(supernet, config).model_copy(update={"shapes": shapes})
    if metric == "latency":
        base, *prices = _milliseconds(supernet, config.prune.repeats)
        tick = float(f"{(base + len(supernet.layers) * sum(prices)) / _TICKS:.4g}")
        blocks = {letter: round(ms / tick) for letter, ms in zip("sf", prices, strict=True)}
        machine = hardware(model.device, config.eval.precision)
        return CostTable(
            metric=metric,
            tick=tick,
            base=round(base / tick),
            blocks=blocks,
            shapes=shapes,
            hardware=machine,
        )
    weights = [[w for part in supernet.modules(k) for w in part.parameters()] for k in (0, 1)]
    if metric == "parameters":
        s, f = (sum(weight.numel() for weight in own) for own in weights)
        base = model.num_parameters() - len(supernet.layers) * (s + f)
    elif metric == "flops":
        s, f, base = (
            sum(2 * weight.numel() for weight in own if weight.ndim == 2)
            for own in (*weights, supernet.head.parameters())
        )
        s += 4 * model.config.num_attention_heads * _head_width(supernet) * supernet.length
    else:
        s, f, base = cache_bytes(supernet), 0, 0
    return CostTable(metric=metric, tick=1, base=base, blocks={"s": s, "f": f}, shapes=shapes)


def workload(config: Config) -> Workload:
    return Workload(Lengths(batch_size=1, segment=config.prune.window), config.workload.decoding)


def _fit_table(supernet: PretrainedSupernet, config: Config) -> CostTable:
    """From the times of whole models, where the runtime's sublayers cannot be timed one by one."""
    runtime, layers, repeats = config.timer(), len(supernet.layers), config.prune.repeats
    fillers = runtime.pretrained_fillers(supernet.model.config)
    # One layer, only the attentions, and only the feed-forwards behind the first attention.
    probes = [(True, True) + (False, False) * (layers - 1), (True, False) * layers]
    probes.append((True, True) + (False, True) * (layers - 1))
    models = [supernet.model, *(build_pruned(supernet, kept) for kept in probes)]
    with Bar("latency table", repeats) as bar:
        timings = runtime.time(models, workload(config), repeats, bar.advance)
    strings = [Architecture(letters(kept)) for kept in (supernet.whole, *probes)]
    specs = list(dict.fromkeys([*CANDIDATES[:EMPTY], *(fillers.blocks if fillers else [])]))
    counted = [Counter(fillers.pad(each) if fillers else each) for each in strings]
    counts = np.array([[1, *(own[spec] for spec in specs)] for own in counted])
    ratios = np.array([timing.relative_to(timings[0]) for timing in timings])
    base, *prices = np.rint(_TICKS * fit_prices(counts, ratios)).astype(int).tolist()
    return CostTable(
        metric=config.search.cost,
        tick=float(f"{timings[0].median_ms / _TICKS:.4g}"),
        base=base,
        blocks={str(spec): max(1, price) for spec, price in zip(specs, prices, strict=True)},
        runtime=runtime.name,
        fillers=fillers,
        hardware=runtime.hardware(),
    )


def cache_bytes(supernet: PretrainedSupernet) -> int:
    """The KV cache of one attention sublayer, for one window. An encoder keeps none."""
    config = supernet.model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    numbers = 2 * heads * _head_width(supernet) * supernet.length
    return 0 if supernet.family.masked else numbers * supernet.model.dtype.itemsize


def _head_width(supernet: PretrainedSupernet) -> int:
    config = supernet.model.config
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@torch.inference_mode()
def _milliseconds(supernet: PretrainedSupernet, repeats: int) -> list[float]:
    """The times of embedding plus head, one attention and one feed-forward, inside the model."""
    device = supernet.model.device
    rounds = []
    tokens = torch.randint(supernet.model.config.vocab_size, (1, supernet.length))

    def now() -> float:
        synchronize(device)
        return 1000 * time.perf_counter()

    with Bar("latency table", _WARM_UP + repeats) as bar:
        for _ in range(_WARM_UP + repeats):
            start = now()
            x = supernet.embed(tokens)
            timestamps = [now()]
            for slot in range(len(supernet)):
                x = supernet.step(slot, x)
                timestamps.append(now())
            supernet.head(x)
            spans = np.diff(timestamps)
            rounds.append([now() - start - spans.sum(), spans[::2].mean(), spans[1::2].mean()])
            bar.advance()
    return np.median(rounds[_WARM_UP:], axis=0).tolist()


@dataclass(frozen=True)
class PruningBudget:
    """A choice fits if it costs `ticks` at most, and keeps an attention."""

    table: CostTable
    ticks: int
    slots: int

    @classmethod
    def of(cls, table: CostTable, config: Config) -> "PruningBudget":
        slots = config.search.slots
        count = config.prune.drop_attention
        if count is not None:  # A table that prices only attention, at 1, counts those sublayers.
            counter = CostTable(metric="cache", tick=1, base=0, blocks={"s": 1, "f": 0})
            return cls(counter, slots // 2 - count, slots)
        ticks = budget_limit(table, config.search) or 0
        whole = table.ticks(config.search.baseline)
        if ticks < (least := table.ticks(Architecture("s"))):
            raise InputError(
                f"No pruned model fits the budget {config.search.budget}. The least possible one "
                f"is {np.ceil(1000 * least / whole) / 1000}, or {table.describe(least)}; embedding "
                f"and head alone take {table.base / whole:.3f} of the model."
            )
        if ticks >= whole:
            raise InputError(
                f"The whole model, at {table.describe(whole)}, fits the budget "
                f"{config.search.budget}, so nothing need go. Give a lower one, such as 0.8."
            )
        return cls(table, ticks, slots)

    def price(self, slot: int) -> int:
        return self.table.blocks["sf"[slot % 2]]

    def fits(self, kept: Kept) -> bool:
        return self._ticks(kept) <= self.ticks

    def removable(self, kept: Kept) -> list[int]:
        """The slots that would save something, and are not the last attention."""
        last = sum(kept[::2]) == 1
        return [
            k for k, stays in enumerate(kept) if stays and self.price(k) and (k % 2 or not last)
        ]

    def space(self, anchor: int) -> Space:
        """The choices that keep the attention in slot `anchor`, and leave little of the budget."""
        menu = np.zeros((self.slots, len(CANDIDATES)), bool)
        for slot, row in enumerate(menu):
            row[slot % 2] = True
            row[EMPTY] = slot != anchor and self.price(slot) > 0
        # With zero sublayers, the smallest saving may be that of a whole layer.
        kind, step = (LayeredSpace, sum) if self.table.fillers else (Space, max)
        floor = self.ticks - step([self.price(0), self.price(1)]) + 1
        return kind(CANDIDATES, self.slots, self.table, self.ticks, False, menu, floor)

    def refill(self, kept: Kept) -> Kept:
        """Put back each sublayer whose place a zero one of the same cost would take."""
        for slot in range(self.slots) if self.table.fillers else ():
            fuller = (*kept[:slot], True, *kept[slot + 1 :])
            if self._ticks(fuller) <= self._ticks(kept):
                kept = fuller
        return kept

    def _ticks(self, kept: Kept) -> int:
        return self.table.ticks(Architecture(letters(kept)))


def as_kept(path: SupernetPath) -> Kept:
    return tuple(choice != EMPTY for choice in path)


def as_path(kept: Kept) -> SupernetPath:
    return tuple(slot % 2 if stays else EMPTY for slot, stays in enumerate(kept))


def without(kept: Kept, *slots: int) -> Kept:
    return tuple(stays and slot not in slots for slot, stays in enumerate(kept))
