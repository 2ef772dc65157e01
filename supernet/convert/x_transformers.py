"""An architecture as the arguments of an x-transformers `Decoder`."""

from typing import Any

from ...search_spaces import Architecture, InputError
from .. import ModelConfig

_LAYERS = {"s": "a", "r": "a", "f": "f"}
_ROPE_BASE = 10000


def decoder_arguments(architecture: Architecture, config: ModelConfig) -> dict[str, Any]:
    """All but the activation, which x-transformers takes as a module; see `as_python`."""
    if config.encoder or config.admin:
        raise InputError("The format x-transformers is for plain decoders: no encoder, no ADMIN.")
    residual = _check(architecture)
    inner = [spec.settings.width(config) for spec in architecture if spec.letter == "f"]
    ratios = tuple(_ratio(width, config.d_model) for width in inner or [config.inner_width])
    arguments = {
        "dim": config.d_model,
        "custom_layers": tuple(_LAYERS[spec.letter] for spec in architecture),
        "heads": config.n_heads,
        "attn_dim_head": config.head_width,
        "ff_mult": ratios if len(set(ratios)) > 1 else ratios[0],
        "pre_norm": config.norm == "pre",
        "pre_norm_has_final_norm": config.final_norm,
        "rotary_pos_emb": True,
        "rotary_emb_dim": config.head_width - config.head_width % 2,
        "residual_attn": residual,
        "attn_flash": not residual,
    }
    dropouts = {"attn_dropout": config.attention_dropout} | dict.fromkeys(
        ["ff_dropout", "ff_sublayer_dropout", "attn_sublayer_dropout"], config.dropout
    )
    return arguments | _conventions(config) | {name: p for name, p in dropouts.items() if p}


def _conventions(config: ModelConfig) -> dict[str, Any]:
    """The arguments for RMSNorm, SwiGLU, grouped queries and the like, if the model has them."""
    arguments: dict[str, Any] = {}
    if config.norm_type == "rms":
        arguments["use_rmsnorm"] = True
    if config.activation == "swiglu":
        arguments |= {"ff_glu": True, "ff_swish": True}
    if not config.bias:
        arguments["ff_no_bias"] = True
    if config.kv_heads:
        arguments["attn_kv_heads"] = config.kv_heads
    if config.qk_norm:  # There it scales to the length 1, and not to an RMS of 1.
        arguments |= {"attn_qk_norm": True, "attn_qk_norm_scale": config.head_width**0.5}
    if config.rope_base != _ROPE_BASE:  # There the base is multiplied by factor ** (w / (w - 2)).
        exponent = 1 - 2 / config.head_width
        arguments["rotary_base_rescale_factor"] = (config.rope_base / _ROPE_BASE) ** exponent
    return arguments


def as_python(arguments: dict[str, Any], config: ModelConfig) -> str:
    """What goes between the brackets of `Decoder(...)`."""
    lines = [f"{name}={value!r}," for name, value in arguments.items()]
    if config.activation == "relu":
        lines.append("ff_custom_activation=torch.nn.ReLU(),")
    return "\n".join(lines)


def differences(config: ModelConfig) -> list[str]:
    notes = []
    if config.positions != "rotary":
        notes.append(
            "x-transformers has no Transformer-XL positions, so these arguments use rotary ones."
        )
    if config.qk_norm:
        notes.append("With these arguments, x-transformers' QK-norm has no learned gains.")
    return notes


def _check(architecture: Architecture) -> bool:
    """Refuses what cannot be expressed. Returns whether attention is residual."""
    refusal = f"x-transformers cannot express {architecture}"
    if not len(architecture):
        raise InputError(f"{refusal}: it needs at least one layer.")
    for spec in architecture:
        if spec.letter not in _LAYERS or (spec.options and spec.letter != "f"):
            raise InputError(f"{refusal}: it has no block like '{spec}'.")
    # The first attention has no scores to read, so it is the same either way.
    later = set([spec.letter for spec in architecture if spec.kind.attends][1:])
    if len(later) > 1:
        raise InputError(
            f"{refusal}: there, attention is residual in all layers or in none. Search with "
            "--set search.blocks=sfi or rfi."
        )
    return later == {"r"}


def _ratio(inner: int, d_model: int) -> float:
    """x-transformers rounds `d_model * ratio` down, which must not lose a unit."""
    ratio = inner / d_model
    return ratio if int(d_model * ratio) == inner else (inner + 0.5) / d_model
