"""What a user would build without a search, as deep as a budget allows."""

from collections.abc import Callable

from ...search_spaces import Architecture, par, sandwich
from ...search_spaces.patterns import alternating

# Each takes a number of sublayers. The sandwich's 6 of 16 and PAR's 1 in 5 are their papers'.
RULES: dict[str, Callable[[int], Architecture]] = {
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


def rule_made(slots: int, fits: Callable[[Architecture], bool]) -> dict[str, Architecture]:
    """For each rule, its deepest architecture of two or more blocks that fits, if one does."""
    found = {}
    for name, rule in RULES.items():
        if deepest := next(filter(fits, map(rule, range(slots, 1, -1))), None):
            found[name] = deepest
    return found
