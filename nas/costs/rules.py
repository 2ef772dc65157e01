"""What a user would build without a search, as deep as a budget allows."""

from collections.abc import Callable, Iterable
from functools import partial

from ...search_spaces import Architecture, par, sandwich
from ...search_spaces.patterns import alternating
from ...search_spaces.spec import BlockSpec

Rule = Callable[[int], Architecture]  # from a number of sublayers

# The sandwich's 6 of 16 and PAR's 1 in 5 are their papers'.
RULES: dict[str, Rule] = {
    "shallower interleaved": alternating,
    "sandwich": lambda depth: sandwich(depth // 2, max(1, round(depth // 2 * 6 / 16))),
    "PAR rule": lambda depth: par(depth, min(5, depth)),
}
# What `compare` can add, by the names that it takes.
RIVALS = {
    "full": "full interleaved",
    "shallower": "shallower interleaved",
    "sandwich": "sandwich",
    "par": "PAR rule",
}


def rule_made(
    slots: int, fits: Callable[[Architecture], bool], candidates: Iterable[BlockSpec] = ()
) -> dict[str, Architecture]:
    """For each rule, its deepest architecture of two or more blocks that fits, if one does."""
    found = {}
    for name, rule in (RULES | replacements(candidates)).items():
        if deepest := next(filter(fits, map(rule, range(slots, 1, -1))), None):
            found[name] = deepest
    return found


def replacements(candidates: Iterable[BlockSpec]) -> dict[str, Rule]:
    """The interleaved model with another kind of attention in the place of every `s`."""
    return {
        f"interleaved {spec}": partial(alternating, attention=str(spec))
        for spec in candidates
        if spec.kind.attends and spec.letter not in "sr"
    }
