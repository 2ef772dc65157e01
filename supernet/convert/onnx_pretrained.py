"""Exports a transformers model to ONNX, with the inputs and outputs that our own models have."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache

from ..pretrained.families import cache_argument, family_of, longest_input, takes_token_types
from .onnx import checked, export
from .onnx_tasks import write_task_onnx

_CHECKED_LENGTH = 9


def _logits(model: Any, tokens: Tensor, cache: DynamicCache) -> Tensor:
    return model(tokens, use_cache=True, **{cache_argument(model): cache}).logits


class _Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, position: Tensor, pasts: list[Tensor]) -> list[Tensor]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = _logits(self.model, tokens, cache)
        presents = (part for layer in cache.layers for part in (layer.keys, layer.values))
        return [logits.log_softmax(-1), position + tokens.shape[1], *presents]


class _Encoding(_Step):
    def forward(self, tokens: Tensor, real: Tensor, segments: Tensor) -> Tensor:  # type: ignore[override]
        types = {"token_type_ids": segments} if takes_token_types(self.model.config) else {}
        return self.model(tokens, attention_mask=real, **types).logits.log_softmax(-1)


@torch.no_grad()
def write_pretrained_onnx(
    model: Any, name: str, path: Path, precision: str = "float32", pooling: nn.Module | None = None
) -> dict[str, Any]:
    """As `write_onnx`, for a model in float32 on the CPU. Its cache keeps every token.

    `precision` and `pooling` are for a model with a task.
    """
    if family_of(model.config).task:
        return write_task_onnx(model, name, path, precision, pooling)
    config, random = model.config, torch.Generator().manual_seed(0)
    facts = {"architecture": name, "longest": config.max_position_embeddings}
    length = min(_CHECKED_LENGTH, longest_input(config))
    tokens = torch.randint(config.vocab_size, (2, length), generator=random)
    rows = {0: Dim("batch"), 1: Dim("length")}
    if not model.can_generate():
        inputs = ["input_ids", "attention_mask", "token_type_ids"]
        real = (torch.arange(tokens.shape[1]) < torch.tensor([[tokens.shape[1]], [4]])).long()
        given, encoding = (tokens, real, torch.zeros_like(tokens)), _Encoding(model).eval()
        export(encoding, given, (rows,) * 3, inputs, ["output"], facts, path)
        [found] = _run(path)(dict(zip(inputs, (each.numpy() for each in given), strict=True)))
        return checked(facts, inputs, ["output"], np.abs(found - encoding(*given).numpy()).max())
    cache = DynamicCache()
    expected = _logits(model, tokens, cache).log_softmax(-1)
    pasts = [part[:, :, :2].clone() for own in cache.layers for part in (own.keys, own.values)]
    names = [f"{layer}.{part}" for layer in range(len(cache.layers)) for part in ("keys", "values")]
    inputs = ["tokens", "position", *(f"past.{name}" for name in names)]
    outputs = ["log_probabilities", "next_position", *(f"present.{name}" for name in names)]
    shapes = rows, None, [{0: rows[0], 2: Dim("kept", min=0)}] * len(pasts)
    example = tokens[:, :3].clone(), torch.tensor(2), pasts
    export(_Step(model).eval(), example, shapes, inputs, outputs, facts, path)
    run, parts = _run(path), []
    state = [np.array(0, np.int64), *(past[:, :, :0].numpy() for past in pasts)]
    for segment in tokens.tensor_split([length // 2, length // 2 + 1], 1):
        output, *state = run(dict(zip(inputs, [segment.numpy(), *state], strict=True)))
        parts.append(output)
    return checked(
        facts, inputs, outputs, np.abs(np.concatenate(parts, 1) - expected.numpy()).max()
    )


def _run(path: Path) -> Any:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda given: session.run(None, given)
