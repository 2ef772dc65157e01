"""Which strings unmodified llama.cpp can hold, and in which of its architectures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ..config import ModelConfig
from .layers import Fillers, Sizes, sizes, unusual_settings

MOST_LAYERS = 512  # llama.cpp's own limit
_NARROWEST = 32  # a zero feed-forward's width: one block of Q8_0


@dataclass(frozen=True)
class Family:
    """One of llama.cpp's architectures."""

    name: str
    recurrent: str = ""  # the letter of its other mixer. A model then needs both that and `s`.
    qk_norm: bool = False
    varies: tuple[str, ...] = ()  # the sizes that may differ from layer to layer
    needs_mixer: bool = True  # in every layer
    square: bool = False  # the heads together are as wide as the model
    tied: bool = False  # its output layer is always the embedding
    slides: bool = False  # it can attend over a sliding window
    periodic: bool = False  # attention stands at a fixed interval, and the other mixer between
    pairs: bool = False  # RoPE rotates neighbouring channels, and not the halves of a head
    fused: bool = False  # Q, K and V are one matrix


_ALL = "heads", "kv_heads", "inner"
LLAMA = Family("llama", pairs=True)
DECI = Family("deci", varies=_ALL, needs_mixer=False, pairs=True)
LFM2 = Family("lfm2", "c", qk_norm=True, varies=("kv_heads",), square=True, slides=True)
QWEN3 = Family("qwen3", qk_norm=True)
OPENELM = Family("openelm", qk_norm=True, varies=_ALL, tied=True, fused=True)
QWEN35 = Family("qwen35", "d", qk_norm=True, periodic=True)
GPT2 = Family("gpt2", square=True, fused=True)
MIMO2 = Family("mimo2")  # Each layer may have a window, and sinks.
TRAINED = LFM2, LLAMA, QWEN3, DECI, OPENELM, QWEN35  # of equally fast ones, the first is taken


class Part(NamedTuple):
    """A sublayer as it is stored. Sizes beyond those of its source are filled with zeros."""

    sizes: Sizes
    source: int | None  # its index in the string; None for a zero sublayer


@dataclass(frozen=True)
class Layout:
    family: Family
    layers: list[tuple[Part | None, Part]]  # the mixer, and the feed-forward

    @property
    def parts(self) -> list[Part]:
        return [part for layer in self.layers for part in layer if part]

    def work(self, config: ModelConfig, context: int) -> int:
        """About the multiply-adds of one token."""
        d, w = config.d_model, config.head_width
        return sum(
            3 * d * size.inner
            + 2 * d * w * (size.heads + size.kv_heads)
            + {"s": 2 * w * size.heads * context, "c": 4 * d * d}.get(size.letter, 0)
            for size, _ in self.parts
        )


def objection(architecture: Iterable[BlockSpec], config: ModelConfig) -> str | None:
    """Why llama.cpp cannot hold this model of ours, if it cannot."""
    if unusual := unusual_settings(config):
        return f"it has no such decoder as one with {', '.join(unusual)}, but has that of modern"
    blocks = list(architecture)
    for spec in blocks:
        if sizes(spec, config) is None:
            return f"it has no block like '{spec}' ({spec.kind.name})"
    if any(_lay_out(blocks, config, family) for family in TRAINED):
        return None
    letters = {spec.letter for spec in blocks}
    if letters >= {"c", "d"}:
        return "none of its architectures has both c and d"
    if letters & {"c", "d"} and "s" in letters and not config.qk_norm:
        return "beside c or d, its attention always has QK-norm (model.qk_norm=true)"
    if "c" in letters and not _is_square(config, blocks):
        return "beside c, its attention's heads together are as wide as the model"
    if len({sizes(spec, config) for spec in blocks if spec.letter == "d"}) > 1:
        return "all its d blocks have the same sizes"
    return f"it takes {MOST_LAYERS} layers at most"


def choose_layout(
    architecture: Architecture,
    config: ModelConfig,
    context: int,
    families: Sequence[Family] = TRAINED,
) -> Layout:
    """The layout with the least arithmetic, among those that `families` allow."""
    layouts = [_lay_out(list(architecture), config, family) for family in families]
    if not any(layouts):
        raise InputError(
            f"llama.cpp cannot hold {architecture}: {objection(architecture, config)}."
        )
    return min(filter(None, layouts), key=lambda layout: layout.work(config, context))


def narrow(
    candidates: Sequence[BlockSpec], config: ModelConfig, families: Sequence[Family] = TRAINED
) -> tuple[list[BlockSpec], Fillers]:
    """The largest set of candidates that one family holds in any order, and its zero sublayers.

    A block that would be padded to another's size is left out: that one costs the same.
    """
    held = ((_held_unpadded(candidates, config, family), family) for family in families)
    choices = [
        (kept, family)
        for kept, family in held
        if not family.periodic
        and _suits(family, config, ["s", *(spec.letter for spec in Architecture(kept))])
    ]
    kept, family = max(
        choices, key=lambda c: (len({s.letter for s in c[0]}), len(c[0]), len(c[1].varies))
    )
    return kept, _fillers(kept, config, family)


def _held_unpadded(
    candidates: Sequence[BlockSpec], config: ModelConfig, family: Family
) -> list[BlockSpec]:
    fixed = [name for name in Sizes._fields if name not in family.varies]
    first: dict[str, list[int]] = {}
    kept = set()
    for spec in sorted(candidates, key=lambda spec: len(spec.options)):
        if not spec.kind.skips:
            size = sizes(spec, config)
            if not size or size.letter not in family.recurrent + "sf":
                continue
            if family.square and size.letter == "s" and size.heads != _square_heads(config):
                continue
            shared = [getattr(size, name) for name in fixed]
            if first.setdefault(size.letter, shared) != shared:
                continue
        kept.add(spec)
    return [spec for spec in candidates if spec in kept]


def _suits(family: Family, config: ModelConfig, letters: Iterable[str]) -> bool:
    present = set(letters)
    return (
        present - {"s", "f"} == set(family.recurrent)
        and ("s" not in present or family.qk_norm == config.qk_norm)
        and (config.tie_embeddings or not family.tied)
        and (not family.square or _is_square(config, []))
    )


def _square_heads(config: ModelConfig) -> int:
    return config.d_model // config.head_width


def _is_square(config: ModelConfig, blocks: Iterable[BlockSpec]) -> bool:
    heads = [size.heads for size in _of_letter("s", blocks, config).values()]
    return not config.d_model % config.head_width and max(heads, default=0) <= _square_heads(config)


def _of_letter(
    letter: str, blocks: Iterable[BlockSpec], config: ModelConfig
) -> dict[BlockSpec, Sizes]:
    return {s: size for s in blocks if (size := sizes(s, config)) and size.letter == letter}


def _fillers(blocks: Sequence[BlockSpec], config: ModelConfig, family: Family) -> Fillers:
    """The smallest zero sublayers that the family allows beside `blocks`."""

    def like_the_largest(letter: str, otherwise: str) -> str:
        by_spec = _of_letter(letter, blocks, config)
        return str(max(by_spec, key=by_spec.__getitem__, default=otherwise))

    feed_forward, attention = f"f[inner={_NARROWEST}]", "s[heads=1]"
    if "inner" not in family.varies:
        feed_forward = like_the_largest("f", feed_forward)
    if "heads" not in family.varies:
        attention = "s[kv_heads=1]"
    if "kv_heads" not in family.varies:
        attention = like_the_largest("s", attention)
    mixer = like_the_largest(family.recurrent, family.recurrent) or attention
    return Fillers(
        mixer=mixer if family.needs_mixer else None, feed_forward=feed_forward, attention=attention
    )


def _lay_out(blocks: list[BlockSpec], config: ModelConfig, family: Family) -> Layout | None:
    if not _suits(family, config, (spec.letter for spec in blocks)):
        return None
    if not all(sizes(spec, config) for spec in blocks):
        return None
    if family.square and not _is_square(config, blocks):
        return None
    if len(set(_of_letter("d", blocks, config).values())) > 1:
        return None
    fillers = _fillers(blocks, config, family)
    stored = _stored_sizes([*blocks, *fillers.blocks], config, family)
    layers = [
        (mixer and Part(stored[mixer.spec], mixer.source), Part(stored[mlp.spec], mlp.source))
        for mixer, mlp in fillers.layers(blocks)
    ]
    if family.periodic:
        zeros = [Part(stored[spec], None) for spec in fillers.blocks]
        intervals = range(2, len(layers) + 1)
        layers = min((_at_interval(layers, k, *zeros) for k in intervals), key=len)
    return Layout(family, layers) if len(layers) <= MOST_LAYERS else None


def _stored_sizes(
    blocks: list[BlockSpec], config: ModelConfig, family: Family
) -> dict[BlockSpec, Sizes]:
    """Each block's sizes as stored: padded to the largest where all layers must agree."""
    stored = _of_letter("d", blocks, config)
    for letter, size in ("f", "inner"), ("c", "kernel"):
        by_spec = _of_letter(letter, blocks, config)
        stored |= (
            by_spec if size in family.varies else {spec: max(by_spec.values()) for spec in by_spec}
        )
    attention = _of_letter("s", blocks, config)
    if "heads" in family.varies:
        return stored | attention
    heads = _square_heads(config) if family.square else max(a.heads for a in attention.values())
    for spec, block_sizes in attention.items():
        alike = [block_sizes] if "kv_heads" in family.varies else list(attention.values())
        stored[spec] = Sizes("s", heads, _fewest_groups(alike, heads))
    return stored


def _fewest_groups(attentions: list[Sizes], heads: int) -> int:
    """The key-value heads with which `heads` query heads have room for each of `attentions`."""
    return next(
        groups
        for groups in range(1, heads + 1)
        if not heads % groups
        and all(
            a.kv_heads * math.ceil(a.heads / a.kv_heads / (heads // groups)) <= groups
            for a in attentions
        )
    )


def _at_interval(
    layers: list[tuple[Part | None, Part]],
    interval: int,
    mixer: Part,
    feed_forward: Part,
    attention: Part,
) -> list[tuple[Part | None, Part]]:
    """Insert zero layers, so that only the last of every `interval` layers attends."""
    padded: list[tuple[Part | None, Part]] = []
    for layer in layers:
        attends = layer[0] is not None and layer[0].sizes.letter == "s"
        while attends != ((len(padded) + 1) % interval == 0):
            padded.append((mixer if attends else attention, feed_forward))
        padded.append(layer)
    return padded
