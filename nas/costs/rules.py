"""What one would build without a search: a known pattern, as deep as the budget allows."""

from collections.abc import Callable, Iterable
from functools import partial

from ...search_spaces import Architecture, interleaved, par, sandwich
from ...search_spaces.architecture import BlockSpec
from ...search_spaces.patterns import alternating, hybrid, translator
from ..config.search import SearchConfig
from .budgets import cache_limit
from .space import Space, SupernetPath
from .table import CostTable

Rule = Callable[[int], Architecture]  # from a number of sublayers
Fits = Callable[[Architecture], bool]

# The sandwich's 6 of 16 and PAR's 1 in 5 are their papers'.
RULES: dict[str, Rule] = {
    "shallower interleaved": alternating,
    "sandwich": lambda depth: sandwich(depth // 2, max(1, round(depth // 2 * 6 / 16))),
    "PAR rule": lambda depth: par(depth, min(5, depth)),
}
PLAIN = "plain"  # the deepest ordinary Transformer of a width, (sf)xN
HYBRID = "hybrid"  # a cheaper mixer in most layers, and attention in the others
DEEP_ENCODER = "deep encoder"  # a translator with one decoder layer (Kasai et al., 2020)
# What `compare` can add, by the names that it takes.
RIVALS = {
    "full": "full interleaved",
    "shallower": "shallower interleaved",
    "sandwich": "sandwich",
    "par": "PAR rule",
    "plain": PLAIN,
    "hybrid": HYBRID,
    "deep-encoder": DEEP_ENCODER,
}
_PERIODS = 3, 4, 6  # of a hybrid: one layer in so many has attention


def race_rules(space: Space, settings: SearchConfig) -> dict[SupernetPath, list[str]]:
    """The rule-made paths that enter a race, each with the names of the rules that make it."""
    slots, source_slots, made = space.slots, settings.source_slots, {}
    if settings.race.rule_made:
        made = rule_made(slots, space.allows, space.candidates, source_slots)
    with_plain = settings.widths or not settings.race.rule_made
    if with_plain and (plain := deepest_plain(slots, space.allows, source_slots)):
        made[PLAIN] = plain
    paths: dict[SupernetPath, list[str]] = {}
    for name, architecture in (made | hybrids(space.table, settings, space.allows)).items():
        paths.setdefault(space.path(architecture), []).append(name)
    return paths


def deepest_plain(slots: int, fits: Fits, source_slots: int = 0) -> Architecture | None:
    """The deepest `(sf)xN` that fits. `source_slots` are the slots of a translator's encoder."""
    if source_slots:
        most = min(source_slots // 2, (slots - source_slots) // 3)
        return next(filter(fits, (translator(n, n) for n in range(most, 0, -1))), None)
    return next(filter(fits, map(interleaved, range(slots // 2, 0, -1))), None)


def rule_made(
    slots: int, fits: Fits, candidates: Iterable[BlockSpec] = (), source_slots: int = 0
) -> dict[str, Architecture]:
    """For each rule, its deepest architecture of two or more blocks that fits, if one does."""
    if not source_slots:
        return _deepest(RULES | replacements(candidates), slots, fits)
    deep = (translator(layers, 1) for layers in range(source_slots // 2, 0, -1))
    deepest = {
        RIVALS["shallower"]: deepest_plain(slots, fits, source_slots),
        DEEP_ENCODER: next(filter(fits, deep), None),
    }
    return {name: architecture for name, architecture in deepest.items() if architecture}


def replacements(candidates: Iterable[BlockSpec]) -> dict[str, Rule]:
    """The interleaved model with another mixer in the place of every `s`."""
    return {
        f"interleaved {spec}": partial(alternating, attention=str(spec))
        for spec in candidates
        if spec.kind.attends and spec.letter != "r" and spec != BlockSpec("s")
    }


def hybrid_mixers(settings: SearchConfig) -> list[BlockSpec]:
    """The candidates with which a hybrid can stand in for attention."""
    specs = settings.candidates
    if settings.source_slots or settings.within or not {*Architecture("sf")} <= {*specs}:
        return []
    return [spec for spec in specs if spec.kind.attends and spec.letter not in "sr"]


def hybrids(table: CostTable, settings: SearchConfig, fits: Fits) -> dict[str, Architecture]:
    """For each of the `hybrid_mixers`, the deepest hybrid that fits.

    One layer in three has `s`. Where that would exceed a cache budget, it has the dearest kind of
    `s` that does not, such as one with grouped queries. Failing that, attention gets rarer.
    """
    most_cache, rules = cache_limit(table, settings), {}
    attentions = [spec for spec in settings.candidates if spec.letter == "s"]
    attentions.sort(key=lambda spec: (spec != BlockSpec("s"), -table.blocks[str(spec)]))
    for mixer in hybrid_mixers(settings):
        patterns: list[Rule] = [
            partial(hybrid, mixer=str(mixer), period=period, attention=str(attention))
            for period in _PERIODS
            for attention in attentions
        ]
        lean = (rule for rule in patterns if table.within(rule(settings.slots), None, most_cache))
        rules[f"{HYBRID} {mixer}"] = next(lean, patterns[-1])
    deepest = _deepest(rules, settings.slots, fits)
    return {name: widened(each, table, settings, fits) for name, each in deepest.items()}


def widened(
    architecture: Architecture, table: CostTable, settings: SearchConfig, fits: Fits
) -> Architecture:
    """With the dearest feed-forward among the candidates that fits in the place of every `f`."""
    kinds = [spec for spec in settings.candidates if spec.letter == "f"]
    kinds.sort(key=lambda spec: -table.blocks[str(spec)])
    versions = (
        Architecture(kind if spec.letter == "f" else spec for spec in architecture)
        for kind in kinds
    )
    return next(filter(fits, versions))


def _deepest(rules: dict[str, Rule], slots: int, fits: Fits) -> dict[str, Architecture]:
    found = {
        name: next(filter(fits, map(rule, range(slots, 1, -1))), None)
        for name, rule in rules.items()
    }
    return {name: architecture for name, architecture in found.items() if architecture}
