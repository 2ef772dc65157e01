"""The sizes that a pretrained model's sublayers can take, as blocks of an architecture string.

A size is a number of units: channels, key-value groups, or heads where all share one group.
"""

import math
from typing import Any

from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec, parse_blocks
from .families import has_windows, layer_windows
from .modeling_pruned import Sublayer, sublayers

INNER_NAMES = "n_inner", "hidden_dim", "intermediate_size"  # a feed-forward's width in a config
_QUANTIZED_BLOCK = 32  # channels: Q8_0 quantizes a row in blocks of so many
_FEED_FORWARD_SIZES = 12  # roughly


def allowed_sizes(sublayer: Sublayer) -> list[int]:
    """The numbers of units that it may keep, from none to all."""
    units = sublayer.units
    if sublayer.letter == "f":
        step = 2 ** max(0, round(math.log2(units / _FEED_FORWARD_SIZES)))
        step = max(step, _QUANTIZED_BLOCK) if units >= 2 * _QUANTIZED_BLOCK else step
    elif sublayer.width >= 2 * _QUANTIZED_BLOCK:
        unit_width = sublayer.width // units
        step = math.lcm(unit_width, _QUANTIZED_BLOCK) // unit_width
    else:
        step = 1
    return [*range(0, units, step), units]


def feed_forward_sizes(sublayer: Sublayer) -> list[int]:
    """As `allowed_sizes`, but a mixer is not narrowed."""
    return allowed_sizes(sublayer) if sublayer.letter == "f" else all_or_nothing(sublayer)


def all_or_nothing(sublayer: Sublayer) -> list[int]:
    return [0, sublayer.units]


def spec_with(sublayer: Sublayer, units: int) -> BlockSpec:
    """`sublayer` with so many of its units: `i` with none, and its plain letter with all."""
    if not units:
        return BlockSpec("i")
    return BlockSpec(sublayer.letter) if units == sublayer.units else _sized(sublayer, units)


def window_spec(window: int | None) -> BlockSpec:
    """An attention over so many tokens, or over all."""
    return parse_blocks(f"w[size={window}]" if window else "s")[0]


def units_of(sublayer: Sublayer, spec: BlockSpec) -> int:
    """The inverse of `spec_with`."""
    options = dict(spec.options)
    if "heads" in options:
        return options["heads"] * sublayer.units // sublayer.heads[0]
    return 0 if spec.kind.skips else options.get("inner", sublayer.units)


def architecture_of(model: Any, slides: bool = False) -> Architecture:
    """With options wherever a sublayer has other sizes than the model's config gives it.

    A window that the model was trained with is an `s`, except with `slides`.
    """
    config = model.config
    if slides or has_windows(config):
        mixers = map(window_spec, layer_windows(config))
        return Architecture(spec for mixer in mixers for spec in (mixer, BlockSpec("f")))
    inner = next(filter(None, (getattr(config, name, None) for name in INNER_NAMES)), None)
    has_widths = hasattr(config, "sublayer_widths")

    def is_as_configured(sublayer: Sublayer) -> bool:
        if sublayer.letter == "s":
            return sublayer.heads[0] == config.num_attention_heads
        return sublayer.letter == "c" or not has_widths or sublayer.width == inner

    return Architecture(
        BlockSpec(each.letter) if is_as_configured(each) else _sized(each, each.units)
        for each in sublayers(model)
    )


def _sized(sublayer: Sublayer, units: int) -> BlockSpec:
    if sublayer.letter == "f":
        return BlockSpec("f", (("inner", units),))
    heads, groups = sublayer.heads
    options = ("heads", heads * units // sublayer.units), ("kv_heads", min(groups, units))
    return BlockSpec("s", options)
