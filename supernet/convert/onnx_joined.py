"""ONNX graphs for timing, joined from blocks that are each traced once.

Tracing takes seconds for each block, and a cost table needs dozens of networks. A joined graph has
the operations of an exported one: ONNX Runtime merges the mask and RoPE's table, which every block
brings along.

Shapes: B batch, n tokens, m tokens in the memory, d model width, H heads.
"""

import hashlib
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from ...search_spaces import Architecture, Context, Span
from ...search_spaces.architecture import BlockSpec
from ...search_spaces.blocks.base import Carried
from ..config import ModelConfig
from ..network import Model
from ..route import Slot, run_slot
from .onnx import Step, trace

_SHARED = "tokens", "position", "memory"  # the inputs that all blocks have in common
_LARGEST_CONSTANT = 1024  # in bytes. A larger one is a weight, which blocks must not share.


class _Ends(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, x: Tensor) -> list[Tensor]:
        model = self.model
        return [model.embedding(tokens), model.head(model.final_norm(x), model.embedding)]


class _Block(Step):
    """The graph of a model's only block.

    `memory` (B, 1, m, 1) is there for its shape. `scores` holds the carried scores, if any.
    """

    wanted = False  # whether a later block reads its scores

    def forward(  # type: ignore[override]
        self,
        tokens: Tensor,
        position: Tensor,
        memory: Tensor,
        x: Tensor,
        scores: list[Tensor],
        pasts: list[Tensor],
    ) -> list[Tensor]:
        kept, windows = self.memory(position, memory.shape[2], pasts)
        # The length is that of `tokens`, which all blocks share, so that their masks are merged.
        placement = self.model.positions.place(
            x, tokens.shape[1], self.span, kept.seen, cached=True, offset=kept.forgotten
        )
        carried = Carried(scores[0], torch.ones(())) if scores else None
        context = Context(placement, None, kept.caches.get(0), carried, self.wanted)
        y, carried, *_ = run_slot(Slot(self.model.each_block()), x, context)
        return [y, *([carried.scores] if carried else []), *(window.rows for window in windows)]


class Joiner:
    """Builds the graphs of decoders with one config. A call takes up to `longest` tokens."""

    def __init__(self, config: ModelConfig, vocabulary: int, span: Span, longest: int) -> None:
        self.config, self.span, self.longest = config, span, longest
        self.rows = {0: Dim("batch"), 1: Dim("length", max=longest)}
        self.example = torch.zeros(2, 3, dtype=torch.long), torch.zeros(2, 3, config.d_model)
        ends = _Ends(Model(Architecture([]), config, vocabulary)).eval()
        names = ["tokens", "x"], ["y", "log_probabilities"]
        self.ends = trace(ends, self.example, (self.rows,) * 2, *names, "the head").model_proto
        self.blocks: dict[tuple[BlockSpec, bool, bool], onnx.ModelProto] = {}

    def join(self, architecture: Architecture) -> bytes:
        joined = onnx.ModelProto(
            ir_version=self.ends.ir_version, opset_import=self.ends.opset_import
        )
        links, specs = {"x": "embedded"}, list(architecture)
        for k, spec in enumerate(specs):
            later = next((other for other in specs[k + 1 :] if other.kind.writes_scores), None)
            wanted = bool(spec.kind.writes_scores and later and later.kind.reads_scores)
            key = spec, spec.kind.reads_scores and "scores" in links, wanted
            if key not in self.blocks:
                self.blocks[key] = self._trace(*key)
            outputs = {"y": f"{k}.y", "next_scores": f"{k}.scores"}
            _append(joined.graph, self.blocks[key].graph, f"{k}.", links | outputs)
            links |= {"x": outputs["y"]} | ({"scores": outputs["next_scores"]} if wanted else {})
        _append(joined.graph, self.ends.graph, "", links | {"y": "embedded"})
        return joined.SerializeToString()

    def _trace(self, spec: BlockSpec, reads: bool, wanted: bool) -> onnx.ModelProto:
        model = Model(Architecture([spec]), self.config, 2).worst_case().eval()
        block = _Block(model, self.span, self.longest).eval()
        block.wanted = wanted
        lengths, past_shapes = block.past_shapes(self.rows[0])
        scores = [torch.zeros(2, self.config.n_heads, 3, 5)] if reads else []
        (tokens, x), pasts = self.example, block.pasts(2, 2)
        example = tokens, torch.tensor(5), torch.zeros(2, 1, 2, 1), x, scores, pasts
        score_shapes = [{0: self.rows[0], 2: self.rows[1], 3: Dim.DYNAMIC}] if reads else []
        shapes = (
            self.rows,
            None,
            {0: self.rows[0], 2: lengths[self.span.memory]},
            self.rows,
            score_shapes,
            past_shapes,
        )
        inputs = [*_SHARED, "x", "scores"] if reads else [*_SHARED, "x"]
        inputs += [f"past.{name}" for name in block.names]
        outputs = ["y", "next_scores"] if wanted else ["y"]
        outputs += [f"present.{name}" for name in block.names]
        traced = trace(block, example, shapes, inputs, outputs, str(spec)).model_proto
        # Only what is computed from the same input can be merged.
        kept = zip(block.names, block.keeps, strict=True)
        whole = {f"past.{name}" for name, keep in kept if keep == self.span.memory}
        for node in traced.graph.node:
            if node.op_type == "Shape" and node.input[0] in whole:
                node.input[0] = "memory"
        return traced


def _append(
    joined: onnx.GraphProto, part: onnx.GraphProto, prefix: str, links: dict[str, str]
) -> None:
    """Add a copy of `part`. The inputs and outputs in `links` connect it to the other parts."""
    copy = onnx.GraphProto()
    copy.CopyFrom(part)
    names = links | {name: name for name in ("", *_SHARED)}
    for constant in copy.initializer:
        if constant.ByteSize() <= _LARGEST_CONSTANT:  # Equal ones get one name, or nothing merges.
            content = repr((constant.data_type, list(constant.dims), constant.raw_data))
            names[constant.name] = hashlib.sha256(content.encode()).hexdigest()
    _rename(copy, names, prefix)
    known = {*links.values(), *(value.name for value in (*joined.input, *joined.initializer))}
    joined.node.extend(copy.node)
    for field in "initializer", "input", "output":
        new = {value.name: value for value in getattr(copy, field) if value.name not in known}
        getattr(joined, field).extend(new.values())


def _rename(graph: onnx.GraphProto, names: dict[str, str], prefix: str) -> None:
    values: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
    for value in *values, *graph.node:
        value.name = names.get(value.name, prefix + value.name)
    for node in graph.node:
        for listed in node.input, node.output:
            listed[:] = [names.get(name, prefix + name) for name in listed]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names, prefix)
