"""The keys of config.json that transformers 4 and other runtimes read, and transformers 5 omits.

Without them, such a runtime silently takes its own defaults for RoPE and the layers' windows.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

FULL, SLIDING = "full_attention", "sliding_attention"


class Pattern(NamedTuple):
    """How a family says which layers have full attention: one in every so many."""

    key: str  # of that period
    is_first: bool  # whether the full layer opens its period, or ends it
    full_theta: str  # the keys of RoPE's base
    sliding_theta: str

    def layer_types(self, period: int, layers: int) -> list[str]:
        full = 0 if self.is_first else period - 1
        return [FULL if layer % period == full else SLIDING for layer in range(layers)]

    def period(self, layer_types: Sequence[str]) -> int | None:
        """None if the layers follow no period."""
        layers = len(layer_types)
        periods = range(1, layers + 2)
        return next((n for n in periods if self.layer_types(n, layers) == [*layer_types]), None)


PATTERNS = {
    "modernbert": Pattern(
        "global_attn_every_n_layers", True, "global_rope_theta", "local_rope_theta"
    ),
    "gemma3_text": Pattern("sliding_window_pattern", False, "rope_theta", "rope_local_base_freq"),
}


def pattern_of(config: Any) -> Pattern | None:
    """The pattern of a transformers config's family, if its layers follow it."""
    pattern = PATTERNS.get(config.model_type.removeprefix("pruned_"))
    return pattern if pattern and pattern.period(config.layer_types) else None


def add_older_keys(path: Path) -> None:
    content = json.loads(path.read_bytes())
    rope = content.get("rope_parameters") or {}
    if pattern := PATTERNS.get(content["model_type"]):
        for key in pattern.key, f"_{pattern.key}":
            content.pop(key, None)
        if period := pattern.period(content["layer_types"]):
            content[pattern.key] = period
        thetas = {FULL: pattern.full_theta, SLIDING: pattern.sliding_theta}
        content |= {key: rope[kind]["rope_theta"] for kind, key in thetas.items() if kind in rope}
        content |= _scaling(rope.get(FULL, {}), content["model_type"])
    elif "rope_theta" in rope:
        content |= {
            key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope
        }
        content |= _scaling(rope, content["model_type"])
    if "dtype" in content:
        content["torch_dtype"] = content["dtype"]
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _scaling(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    if (kind := rope.get("rope_type", "default")) == "default":
        return {}
    scaling = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")}
    if model_type == "phi3":  # transformers 4 refuses these there, and has the second at the top.
        unknown = "rope_type", "original_max_position_embeddings"
        scaling = {"type": kind} | {k: v for k, v in scaling.items() if k not in unknown}
    return {"rope_scaling": scaling}
