"""Exports a transformers model to ONNX, and quantizes the graph.

A language model gets the inputs and outputs that our own models have. A classifier, tagger,
answerer or embedder keeps transformers' names.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache

from ..pretrained.families import (
    cache_argument,
    family_of,
    layer_windows,
    longest_input,
    own_window,
    takes_token_types,
)
from ..pretrained.older_keys import FULL, SLIDING
from ..pretrained.saving import is_stock
from .onnx import ENCODER_INPUTS, export_decoder, export_encoder, quietly

_CHECKED_LENGTH = 9
_OUTPUTS = {"span": ["start_logits", "end_logits"], "embed": ["last_hidden_state"]}
_POOLED = "sentence_embedding"
_LARGEST_INLINE = 2**30  # bytes of weights. A file with them inside cannot exceed 2 GiB.


class _Step(nn.Module):
    """One call of a decoder. Its KV cache is empty without `pasts`.

    In a stock class, a layer with a sliding window returns only the keys that it will need.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.is_stock = model, is_stock(model)
        self.windows = layer_windows(model.config)

    def keep(self, layer: int) -> int | None:
        """The most keys in the layer's cache."""
        window = self.windows[layer] if self.is_stock else None
        return window and window - 1

    def forward(self, tokens: Tensor, position: Tensor, pasts: list[Tensor]) -> list[Tensor]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(keys, values, layer)
        given: dict[str, Any] = {cache_argument(self.model): cache}
        if pasts and self.is_stock and any(self.windows):
            # transformers would take every layer's cache to be as long as the first's.
            given["position_ids"] = position + torch.arange(tokens.shape[1])[None]
            kept = {
                window: keys.shape[2] for window, keys in zip(self.windows, pasts[::2], strict=True)
            }
            given["attention_mask"] = {
                SLIDING if window else FULL: _causal_mask(tokens.shape[1], length, window)
                for window, length in kept.items()
            }
        logits = self.model(tokens, use_cache=True, **given).logits
        presents = (
            part[:, :, -keep:] if (keep := self.keep(number)) else part
            for number, layer in enumerate(cache.layers)
            for part in (layer.keys, layer.values)
        )
        return [logits.log_softmax(-1), position + tokens.shape[1], *presents]


def _causal_mask(length: int, kept: int, window: int | None) -> Tensor:
    """(1, 1, length, kept + length), to be added to the scores."""
    distances = kept + torch.arange(length)[:, None] - torch.arange(kept + length)
    is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
    return torch.where(is_hidden, torch.finfo(torch.float32).min, 0.0)[None, None]


class _Encoder(nn.Module):
    def __init__(self, model: Any, pooling: nn.Module | None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self.task = family_of(model.config).task
        self.inputs = ENCODER_INPUTS if takes_token_types(model.config) else ENCODER_INPUTS[:2]
        self.outputs = _OUTPUTS.get(self.task, ["logits"]) if self.task else ["output"]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        # A masked language model's graph takes token types even if the model has none.
        output = self.model(**dict(zip(self.inputs, inputs, strict=False)))
        if self.task is None:
            return [output.logits.log_softmax(-1)]
        tensors = [output[name] for name in self.outputs]
        return tensors if self.pooling is None else [*tensors, self.pooling(tensors[0], inputs[1])]


@torch.no_grad()
def write_pretrained_onnx(
    model: Any, name: str, path: Path, precision: str = "float32", pooling: nn.Module | None = None
) -> dict[str, Any]:
    """Export a model that is in float32 on the CPU. The graph is checked before it is quantized.

    `precision` and `pooling` are for a model with a task.
    """
    config, task = model.config, family_of(model.config).task
    facts = {"architecture": name, "longest": longest_input(config)}
    if not task and model.can_generate():
        return _write_decoder(model, facts, path)
    encoder = _Encoder(model, pooling)
    inputs = encoder.inputs if task else ENCODER_INPUTS
    outputs = encoder.outputs if pooling is None else [*encoder.outputs, _POOLED]
    types = config.type_vocab_size if takes_token_types(config) else 1
    result = export_encoder(encoder, inputs, outputs, config.vocab_size, types, facts, path)
    if task and precision == "int8":
        quantize(path)
    return result


def _write_decoder(model: Any, facts: dict[str, Any], path: Path) -> dict[str, Any]:
    step, random = _Step(model), torch.Generator().manual_seed(0)
    window = own_window(model.config) or 0  # The check goes beyond it, for two segments.
    length = min(_CHECKED_LENGTH + window, longest_input(model.config))
    tokens = torch.randint(model.config.vocab_size, (2, length), generator=random)
    expected, _, *cache = step(tokens, torch.tensor(0), [])
    pasts = [part[:, :, :2].clone() for part in cache]
    names = [f"{layer}.{part}" for layer in range(len(pasts) // 2) for part in ("keys", "values")]
    rows = {0: Dim("batch"), 1: Dim("length")}
    keeps = [step.keep(number // 2) for number in range(len(pasts))]
    kept = {keep: Dim(f"kept_of_{keep}" if keep else "kept", min=0) for keep in keeps}
    shapes = rows, None, [{0: rows[0], 2: kept[keep]} for keep in keeps]
    middle = max(length // 2, length - _CHECKED_LENGTH // 2 - 1)
    segments = slice(middle), slice(middle, middle + 1), slice(middle + 1, None)
    checks = [(tokens[:1, segment], expected[:1, segment]) for segment in segments]
    return export_decoder(step, names, pasts, shapes, checks, facts, path)


def run_session(session: Any, tokens: Tensor, pooled: bool = False) -> Tensor:
    """The graph's `raw_output` or its `pooled` vectors, for tokens (B, n, 2) without padding."""
    ids, types = (np.ascontiguousarray(each.numpy()) for each in tokens.unbind(-1))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}
    names = [each.name for each in session.get_outputs() if (each.name == _POOLED) == pooled]
    outputs = session.run(names, {each.name: inputs[each.name] for each in session.get_inputs()})
    return torch.from_numpy(outputs[0] if len(outputs) == 1 else np.stack(outputs, -1))


def quantize(path: Path) -> None:
    """ONNX Runtime's dynamic quantization of the products with weights, in place."""
    from onnxruntime.quantization import quantize_dynamic

    graph, data_file = onnx.load(path), path.with_name(f"{path.name}.data")
    del graph.graph.value_info[:]  # The quantizer transposes weights, and then trips over these.
    is_large = data_file.exists() and data_file.stat().st_size > _LARGEST_INLINE
    with TemporaryDirectory() as folder, quietly():
        onnx.save(graph, plain := Path(folder, "model.onnx"), save_as_external_data=is_large)
        data_file.unlink(missing_ok=True)
        # Seven bits, because without VNNI the kernel adds pairs of products in 16 bits.
        settings = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_large}
        quantize_dynamic(plain, path, ["MatMul"], **settings)
    if is_large:  # Only its owner could read it.
        shutil.copymode(path, data_file)
