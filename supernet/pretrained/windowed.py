"""Makes a model with sliding windows in some layers, in a class that transformers has.

Llama's class has no windows, so a Llama becomes a `GraniteSWA`, which also has sinks. The other
families keep their class, and have no sinks.

Shapes: B rows, H heads, n tokens.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...search_spaces import InputError
from ...search_spaces.architecture import BlockSpec
from .blocks import FIRST_TOKENS, WindowedAttention
from .families import WINDOWS_VERSION, WITH_SINKS, layer_windows, longest_input
from .network import PretrainedNetwork
from .older_keys import FULL, SLIDING
from .saving import assemble, config_settings

_CLASSES = {
    "llama": "GraniteSWAForCausalLM",
    "mistral": "MinistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
_NO_SINK = -1e4  # a logit
_LEAST_SHARE = 0.05  # of a head's attention on the first tokens, beyond twice their even share
_SAMPLED_QUERIES = 256  # of a row
_SEARCHED_NATS, _BISECTIONS = 20, 24


def require_windowable(config: Any, context: int, name: str) -> None:
    kind = config.model_type
    if kind not in _CLASSES:
        raise InputError(
            f"{name} is a model of the type '{kind}', which cannot get sliding windows. The types "
            f"that can are {', '.join(_CLASSES)}."
        )
    if context > (most := longest_input(config)):
        raise InputError(f"{name} takes {most:,} tokens at most. Lower --context from {context:,}.")
    if all(layer_windows(config)) or context > _full_reach(config):
        raise InputError(
            f"{name} has a window of {config.sliding_window:,} tokens in every layer already, so "
            "no full attention is left to choose from."
        )
    if not hasattr(transformers, _CLASSES[kind]):
        raise InputError(
            f"With windows, {name} needs the class {_CLASSES[kind]}, which transformers "
            f"{transformers.__version__} lacks. Upgrade transformers."
        )


def _full_reach(config: Any) -> int:
    """The tokens that a full layer has learned to see. A Mistral may have one window for all."""
    window = config.sliding_window if config.model_type == "mistral" else None
    return min(filter(None, [window, longest_input(config)]))


def windowed_config(config: Any, slides: Sequence[bool], window: int) -> Any:
    """`slides` says for each layer whether it has the window."""
    model_class = getattr(transformers, _CLASSES[config.model_type])
    head_width = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    settings = config_settings(config) | {
        "layer_types": [SLIDING if each else FULL for each in slides],
        "sliding_window": window,
        "max_position_embeddings": _full_reach(config),
        "head_dim": head_width,
        "windows_version": WINDOWS_VERSION,
    }
    if "use_sliding_window" in settings:
        settings["use_sliding_window"] = True
    if model_class.config_class.model_type == WITH_SINKS:
        settings["attention_multiplier"] = head_width**-0.5
    return model_class.config_class(**settings, architectures=[model_class.__name__])


def build_windowed(
    network: PretrainedNetwork, blocks: Sequence[BlockSpec], rows: Iterable[Tensor] = ()
) -> PretrainedNetwork:
    """The network with a window wherever `blocks` has a `w`. It shares the weights.

    Its sinks, if it has any, are fitted to `rows` of tokens (B, n). Without rows they are 0.
    """
    slides = [spec.letter == "w" for spec in blocks[::2]]
    [window] = {spec.settings.size for spec in blocks if spec.letter == "w"}
    config, sinks = windowed_config(network.model.config, slides, window), {}
    if config.model_type == WITH_SINKS:
        for layer, logits in enumerate(sink_logits(network, rows, window)):
            weight = network.sublayers[2 * layer].matrices[0].weight
            logits = logits if slides[layer] else torch.full_like(logits, _NO_SINK)
            # Rounded now, because what is scored must be what is saved.
            sinks[f"{layer}.self_attn.sinks"] = logits.to(config.dtype).to(weight, copy=True)
    model_class = getattr(transformers, config.architectures[0])
    return assemble(network, [True] * len(blocks), model_class, config, sinks)


@torch.no_grad()
def sink_logits(network: PretrainedNetwork, rows: Iterable[Tensor], window: int) -> Tensor:
    """(layers, H): with these, a head's sink takes the share that the first tokens took.

    A head that does not park on them gets no sink. It would take from the first token's attention
    to itself, by which the lowest layers turn that token into the sink of the full layers.
    """
    layers, heads = len(network.blocks) // 2, network.config.n_heads
    shares, even_shares, totals = [], [], []

    def observe(query: Tensor, key: Tensor) -> None:
        places = torch.arange(key.shape[2], device=key.device)
        sampled = places[window + FIRST_TOKENS :: math.ceil(len(places) / _SAMPLED_QUERIES)]
        distances = sampled[:, None] - places
        key = key.float().repeat_interleave(heads // key.shape[1], 1)
        scores = (query[:, :, sampled].float() @ key.mT).masked_fill(distances < 0, -torch.inf)
        shares.append(scores.softmax(-1)[..., :FIRST_TOKENS].sum(-1).cpu())
        even_shares.append((FIRST_TOKENS / (sampled + 1)).mean().item())
        totals.append(scores.masked_fill(distances >= window, -torch.inf).logsumexp(-1).cpu())

    for tokens in rows:
        x = network.embedding(tokens)
        for block in network.each_block():
            x = WindowedAttention.like(block)(x, observe=observe) if block.attends else block(x)
    if not shares:
        return torch.zeros(layers, heads)

    def by_head(observed: list[Tensor]) -> Tensor:
        """(layers, H, queries), from a (B, H, queries) for each batch and layer."""
        return torch.stack(observed).unflatten(0, (-1, layers)).permute(1, 3, 0, 2, 4).flatten(2)

    share = by_head(shares).mean(-1)
    parks = share > _LEAST_SHARE + 2 * even_shares[0]
    return _logit_with_share(by_head(totals), share).where(parks, _NO_SINK)


def _logit_with_share(totals: Tensor, share: Tensor) -> Tensor:
    """By bisection, the logit (...) whose mean weight beside the log-sums (..., n) is `share`."""
    low, high = totals.amin(-1) - _SEARCHED_NATS, totals.amax(-1) + _SEARCHED_NATS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_low = (middle[..., None] - totals).sigmoid().mean(-1) < share
        low, high = middle.where(is_low, low), high.where(is_low, middle)
    return low
