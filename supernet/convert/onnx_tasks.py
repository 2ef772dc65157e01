"""Exports a classifier, tagger, answerer or embedder to ONNX, under transformers' own names."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim

from ..pretrained.families import family_of, longest_input, takes_token_types
from .onnx import checked, export, quietly

_OUTPUTS = {"span": ["start_logits", "end_logits"], "embed": ["last_hidden_state"]}
_POOLED = "sentence_embedding"
_LARGEST_INLINE = 2**30  # bytes of weights. A file with them inside cannot exceed 2 GiB.


class _Graph(nn.Module):
    def __init__(self, model: Any, pooling: nn.Module | None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self.inputs = [
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * takes_token_types(model.config),
        ]
        self.outputs = _OUTPUTS.get(family_of(model.config).task or "", ["logits"])

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        output = self.model(**dict(zip(self.inputs, given, strict=True)))
        found = [output[name] for name in self.outputs]
        return found if self.pooling is None else [*found, self.pooling(found[0], given[1])]


@torch.no_grad()
def write_task_onnx(
    model: Any, name: str, path: Path, precision: str, pooling: nn.Module | None
) -> dict[str, Any]:
    """The float32 graph is checked at another shape than it was traced at, before any rounding."""
    graph = _Graph(model, pooling).eval()
    outputs = [*graph.outputs, *[_POOLED] * (pooling is not None)]
    longest = longest_input(model.config)
    facts = {"architecture": name, "longest": longest}
    random = torch.Generator().manual_seed(0)

    def padded(*lengths: int) -> list[Tensor]:
        real = (torch.arange(min(max(lengths), longest)) < torch.tensor(lengths)[:, None]).long()
        tokens = torch.randint(model.config.vocab_size, real.shape, generator=random)
        return [tokens, real, torch.zeros_like(real)][: len(graph.inputs)]

    axes = [{0: Dim("batch"), 1: Dim("length")}] * len(graph.inputs)
    export(graph, (padded(9, 4),), (axes,), graph.inputs, outputs, facts, path)
    given = padded(3, 7, 5)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = session.run(None, {k: v.numpy() for k, v in zip(graph.inputs, given, strict=True)})
    pairs = zip(found, graph(given), strict=True)
    difference = max(np.abs(theirs - ours.numpy()).max() for theirs, ours in pairs)
    result = checked(facts, graph.inputs, outputs, difference)
    if precision == "int8":
        quantize(path)
    return result | {"precision": precision}


def run_session(session: Any, tokens: Tensor, pooled: bool = False) -> Tensor:
    """As `raw_output`, for tokens (B, n, 2) without padding; or else the `pooled` vectors."""
    ids, types = (np.ascontiguousarray(each.numpy()) for each in tokens.unbind(-1))
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}
    names = [each.name for each in session.get_outputs() if (each.name == _POOLED) == pooled]
    found = session.run(names, {each.name: given[each.name] for each in session.get_inputs()})
    return torch.from_numpy(found[0] if len(found) == 1 else np.stack(found, -1))


def quantize(path: Path) -> None:
    """ONNX Runtime's dynamic quantization of the products with weights, in place."""
    from onnxruntime.quantization import quantize_dynamic

    graph, beside = onnx.load(path), path.with_name(f"{path.name}.data")
    del graph.graph.value_info[:]  # The quantizer transposes weights, and then trips over these.
    is_large = beside.exists() and beside.stat().st_size > _LARGEST_INLINE
    with TemporaryDirectory() as folder, quietly():
        onnx.save(graph, plain := Path(folder, "model.onnx"), save_as_external_data=is_large)
        beside.unlink(missing_ok=True)
        # Seven bits, because without VNNI the kernel adds pairs of products in 16 bits.
        settings = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_large}
        quantize_dynamic(plain, path, ["MatMul"], **settings)
    if is_large:  # It comes private to its owner.
        shutil.copymode(path, beside)
