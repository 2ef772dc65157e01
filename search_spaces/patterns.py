"""Architectures by rule: interleaved, hybrid, sandwich and PAR, and deeper ones from a given one.

Press et al., "Improving Transformer Models by Reordering their Sublayers", 2020, arXiv:1911.03864.
Mandava et al., "Pay Attention when Required" (PAR), 2020, arXiv:2009.04534.
"""

from .architecture import MAX_BLOCKS, Architecture, BlockSpec
from .errors import InputError

# The encoders of the PAR and RealFormer papers, which commands take by name.
NAMED = {
    "bert": "(sf)x12",
    "bert-small": "(sf)x4",
    "bert-base": "(sf)x12",
    "bert-large": "(sf)x24",
    "bert-xlarge": "(sf)x36",
    "par-bert": "(sff)x5(f)x9",
    "distilbert": "(sf)x6",
    "realformer": "(rf)x12",
}


def interleaved(layers: int) -> Architecture:
    """The ordinary Transformer: `(sf)xL`."""
    return sandwich(layers, 0)


def translator(encoder_layers: int, decoder_layers: int) -> Architecture:
    """The ordinary encoder and decoder: `(sf)xE|(sxf)xD`."""
    return Architecture("sf" * encoder_layers + "|" + "sxf" * decoder_layers)


def alternating(sublayers: int, attention: str = "s") -> Architecture:
    """`sfsf…`, which ends with `s` if `sublayers` is odd."""
    return Architecture("".join(([attention, "f"] * sublayers)[:sublayers]))


def hybrid(sublayers: int, mixer: str, period: int = 3, attention: str = "s") -> Architecture:
    """Layers with `mixer`, of which every `period`-th has attention instead: `cfcfsfcf…`."""
    layers = [mixer, "f"] * (period - 1) + [attention, "f"]
    return Architecture("".join((layers * sublayers)[:sublayers]))


def sandwich(layers: int, coefficient: int) -> Architecture:
    """Press et al.'s sandwich: `(s)xK (sf)x(L-K) (f)xK`."""
    if layers < 1 or not 0 <= coefficient <= layers:
        raise InputError(
            f"A pattern needs at least one layer and a coefficient from 0 to the number of "
            f"layers, not {layers} and {coefficient}."
        )
    return Architecture("s" * coefficient + "sf" * (layers - coefficient) + "f" * coefficient)


def par(sublayers: int, ratio: float = 5) -> Architecture:
    """PAR's rule: one sublayer in `ratio` attends, evenly spaced over the first two thirds."""
    if not 1 < ratio <= sublayers:
        raise InputError(f"The PAR ratio must be above 1 and at most {sublayers}, not {ratio}.")
    attention = int(sublayers // ratio)
    front = 2 * sublayers // 3
    stride = max(1, (front + front // attention) // attention)
    # With a single attention block the stride can pass the end.
    return Architecture(("s".ljust(stride, "f") * attention).ljust(sublayers, "f")[:sublayers])


def repeated(architecture: Architecture, sublayers: int) -> Architecture:
    """Repeat it to `sublayers` blocks. A partial copy goes before the last, so both ends stay."""
    blocks = _to_deepen(architecture, sublayers)
    copies, rest = divmod(sublayers, len(blocks))
    return Architecture(blocks * (copies - 1) + blocks[:rest] + blocks)


def stretched(architecture: Architecture, sublayers: int) -> Architecture:
    """Each block at its relative depth, so that every run of blocks grows in proportion."""
    blocks = _to_deepen(architecture, sublayers)
    places = ((2 * k + 1) * len(blocks) // (2 * sublayers) for k in range(sublayers))
    return Architecture(blocks[place] for place in places)


def _to_deepen(architecture: Architecture, sublayers: int) -> tuple[BlockSpec, ...]:
    if not 0 < len(architecture) <= sublayers <= MAX_BLOCKS:
        raise InputError(
            f"{architecture} has {len(architecture)} blocks, so it cannot grow to {sublayers:,}. "
            f"The limit is {MAX_BLOCKS:,}."
        )
    return architecture.blocks
