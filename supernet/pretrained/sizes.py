"""The sizes that a pretrained model's sublayers can take, as blocks of an architecture string."""

import math
from collections.abc import Sequence
from typing import Any

from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec
from .modeling_pruned import Sublayer, sublayers

INNER_NAMES = "n_inner", "hidden_dim", "intermediate_size"  # a feed-forward's width in a config
_BLOCK = 32  # channels: Q8_0 quantizes a row in blocks of so many
_RUNGS = 12  # of a feed-forward, roughly


def ladder(sublayer: Sublayer) -> list[int]:
    """The numbers of units that it may keep, from none to all."""
    units = sublayer.units
    if sublayer.letter == "f":
        step = 2 ** max(0, round(math.log2(units / _RUNGS)))
        step = max(step, _BLOCK) if units >= 2 * _BLOCK else step
    else:
        each = sublayer.width // units
        step = math.lcm(each, _BLOCK) // each if sublayer.width >= 2 * _BLOCK else 1
    return [*range(0, units, step), units]


def block(sublayer: Sublayer, units: int) -> BlockSpec:
    """`sublayer` with `units` of its units."""
    if not units:
        return BlockSpec("i")
    return BlockSpec(sublayer.letter) if units == sublayer.units else _sized(sublayer, units)


def architecture_with(whole: Sequence[Sublayer], units: Sequence[int]) -> Architecture:
    return Architecture(block(*pair) for pair in zip(whole, units, strict=True))


def architecture_of(model: Any) -> Architecture:
    """With options wherever a sublayer has other sizes than the model's config gives it."""
    config = model.config
    inner = next(filter(None, (getattr(config, name, None) for name in INNER_NAMES)), None)

    def is_usual(own: Sublayer) -> bool:
        if own.letter == "s":
            return own.heads[0] == config.num_attention_heads
        return own.letter == "c" or not hasattr(config, "sublayer_widths") or own.width == inner

    return Architecture(
        BlockSpec(own.letter) if is_usual(own) else _sized(own, own.units)
        for own in sublayers(model)
    )


def _sized(sublayer: Sublayer, units: int) -> BlockSpec:
    if sublayer.letter == "f":
        return BlockSpec("f", (("inner", units),))
    heads, groups = sublayer.heads
    options = ("heads", heads * units // sublayer.units), ("kv_heads", min(groups, units))
    return BlockSpec("s", options)
