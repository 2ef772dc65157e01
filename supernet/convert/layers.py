"""A string as the layers of a stock decoder: in each a mixer, and then a feed-forward.

A sublayer whose weights are zero adds nothing to the residual stream. So any string can be padded
into such layers, at the cost of that sublayer's time.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec, parse_blocks
from ...search_spaces.blocks.attention.dense import attention_shape, kv_heads
from ...search_spaces.blocks.base import is_built_in
from ...search_spaces.config import Settings
from ..config import ModelConfig

# What Llama and its successors have in common.
_CONVENTIONS = {
    "encoder": False,
    "norm": "pre",
    "norm_type": "rms",
    "activation": "swiglu",
    "bias": False,
    "positions": "rotary",
    "final_norm": True,
}


class Sizes(NamedTuple):
    """The sizes of a block that stock decoders have: `s`, `c`, `d` or `f`."""

    letter: str
    heads: int = 0
    kv_heads: int = 0  # in a `d`, the heads of the keys
    inner: int = 0
    kernel: int = 0


def sizes(spec: BlockSpec, config: ModelConfig) -> Sizes | None:
    """The sizes of a built-in `s`, `c`, `d` or `f`, and None for any other block."""
    options = spec.settings
    match spec.letter if is_built_in(spec.letter) else None:
        case "s":
            shape = attention_shape(options, config)
            return Sizes("s", shape.n_heads, kv_heads(options, shape))
        case "c":
            return Sizes("c", kernel=options.kernel)
        case "d":
            heads = options.heads or config.n_heads
            return Sizes("d", heads, options.key_heads or heads, kernel=options.kernel)
        case "f":
            return Sizes("f", inner=options.width(config))
    return None


def is_portable(spec: BlockSpec, config: ModelConfig) -> bool:
    """Whether modeling_parsearch.py has this block."""
    if spec.letter == "w" and is_built_in("w"):
        return not spec.settings.globals
    return spec.letter == "r" or sizes(spec, config) is not None


def unusual_settings(config: ModelConfig) -> list[str]:
    """The settings in which the model differs from a Llama decoder, each as `model.key=value`."""
    values = config.model_dump()
    unusual = {key: values[key] for key, usual in _CONVENTIONS.items() if values[key] != usual}
    if config.cutoffs:
        unusual["cutoffs"] = list(config.cutoffs)
    if config.d_embed not in (None, config.d_model):
        unusual["d_embed"] = config.d_embed
    return [f"model.{key}={str(value).lower()}" for key, value in unusual.items()]


class Sublayer(NamedTuple):
    spec: BlockSpec
    source: int | None  # its index in the string; None for a zero sublayer


class Layer(NamedTuple):
    mixer: Sublayer | None
    feed_forward: Sublayer


class Fillers(Settings):
    """The zero sublayers with which a runtime completes a string's layers."""

    mixer: str | None  # None: a layer needs none, unless it is the first
    feed_forward: str
    attention: str  # for a first layer that needs a mixer, or a string that has no attention

    @property
    def blocks(self) -> list[BlockSpec]:
        return parse_blocks((self.mixer or "") + self.feed_forward + self.attention)

    def layers(self, architecture: Iterable[BlockSpec]) -> list[Layer]:
        *mixers, feed_forward, attention = (Sublayer(spec, None) for spec in self.blocks)
        layers: list[Layer] = []
        for sublayer in (Sublayer(spec, k) for k, spec in enumerate(architecture)):
            if sublayer.spec.kind.attends:
                layers.append(Layer(sublayer, feed_forward))
            elif layers and layers[-1].feed_forward.source is None:
                layers[-1] = Layer(layers[-1].mixer, sublayer)
            else:
                needed = None if layers else attention  # The first layer always has a mixer.
                layers.append(Layer(mixers[0] if mixers else needed, sublayer))
        if not Architecture(mixer.spec for mixer, _ in layers if mixer).attention_count:
            layers.append(Layer(attention, feed_forward))
        return layers

    def pad(self, architecture: Iterable[BlockSpec]) -> Architecture:
        """The string that the runtime computes."""
        layers = self.layers(architecture)
        return Architecture(part.spec for layer in layers for part in layer if part)
