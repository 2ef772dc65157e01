"""An estimate of the peak memory of `prune`."""

from typing import Any

import torch

from ...evaluate.measure.memory import Footprint, advise
from ...evaluate.tasks.distill import LONGEST_KEPT_ROW
from ...evaluate.tasks.planted import MOST_SCORED
from ...evaluate.tasks.text_windows import TOKENS_AT_ONCE
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.modeling_pruned import Sublayer, sublayers
from ..config.schema import PruneConfig
from .sliding import window_sizes

SAMPLED_AT_ONCE, SAMPLING_CACHE = 96, 2**29  # at most: windows of own text, and their KV bytes
CALIBRATION_LENGTH = 128  # tokens, to which `narrow` cuts the rows of a long context
_FLOAT = 4


def pruning_footprint(outline: Any, settings: PruneConfig, dtype: torch.dtype) -> Footprint:
    """`outline` is the model on the meta device, and `dtype` the type that it will compute in.

    The weights are held once: each cast frees what it replaces, and the original is dropped before
    the smaller model is saved, as that is before it is read back. Only the refit and healing
    end with new matrices beside the original ones.
    """
    config, heal = outline.config, settings.heal
    stored = (config.dtype or torch.float32).itemsize
    narrows = settings.method == "narrow"
    healed = min(2, heal.rounds) if heal.steps else 0  # A round's model, and that of the last.
    added = sum(
        layer.weight.numel() * (healed + (narrows and not _is_shared(layer, sublayer)))
        for sublayer in sublayers(outline)
        for layer in sublayer.matrices
    )
    count = outline.num_parameters()
    weights = max(count * stored, (count + added) * dtype.itemsize)
    weights += weights // 8  # The allocator cannot fill every gap that a freed matrix leaves.
    casting = _FLOAT * max(weight.numel() for weight in outline.parameters())

    width, layers, vocabulary = config.hidden_size, config.num_hidden_layers, config.vocab_size
    inner = max(sublayer.width for sublayer in sublayers(outline))
    window = settings.window
    if family_of(config).task:  # Its windows are batches, and it predicts no tokens.
        window, vocabulary = max(window, TOKENS_AT_ONCE), 0
    layer = 12 * width + 4 * inner + 2 * config.num_attention_heads * settings.window
    if settings.context:  # Its kernel keeps no scores, but copies of the keys and values.
        layer = 20 * width + 5 * inner
    # For each token: logits and log-probabilities of two models, and the state behind each slot.
    tokens = max(settings.window, TOKENS_AT_ONCE)
    numbers = tokens * (5 * vocabulary + 2 * layers * width + layer)
    if settings.context:  # Few tokens are scored at once, but transformers checks a whole window.
        checked = max(window_sizes(settings, config))
        logits = max(5 * MOST_SCORED, 3 * checked) * vocabulary
        scores = 3 * config.num_attention_heads * checked**2
        numbers = logits + scores + tokens * (2 * layers * width + layer)
    if narrows:
        # The refit holds two residual streams, and two sets of moments with their sum and factors.
        windows = max(settings.calibration, 2 * settings.refit)
        length = min(window, CALIBRATION_LENGTH) if settings.context else window
        streams = windows * length * width * dtype.itemsize // _FLOAT
        numbers = max(numbers, streams + 6 * inner * (inner + width) + tokens * 2 * layer)
        if family_of(config).task:  # A backward pass, and each slot's directions.
            numbers = max(numbers, layers * (tokens * layer + 4 * width * width))
        sampled = min(SAMPLED_AT_ONCE, settings.calibration) * min(length, settings.window)
        numbers = max(numbers, min(SAMPLING_CACHE // _FLOAT, sampled * 2 * layers * width))
    if heal.steps:
        tokens = heal.batch_size * window
        adapters = 4 * (
            layers * heal.rank * (11 * width + 3 * inner) if heal.rank else count
        )  # with Adam's state
        scored = heal.batch_size * min(window, MOST_SCORED) if settings.context else tokens
        kept = layers * layer if window <= LONGEST_KEPT_ROW else 2 * (layers * width + layer)
        numbers = max(numbers, scored * 7 * vocabulary + tokens * kept + adapters)
    ways = {
        "choose a smaller model": True,
        "add --heal 0" if settings.context else "leave --heal out": heal.steps > 0,
        "add --precision bfloat16": dtype == torch.float32,
    }
    return Footprint(
        weights,
        casting + _FLOAT * numbers,
        "Lower --context."
        if settings.context
        else "Lower prune.window, prune.refit or prune.heal.batch_size.",
        advise(ways),
    )


def _is_shared(layer: Any, sublayer: Sublayer) -> bool:
    """Whether the refitted sublayer has this matrix in common with the original."""
    is_plain = isinstance(layer, torch.nn.Linear) and len(layer.weight) <= sublayer.width
    return is_plain and layer is not sublayer.matrices[-1]
