"""Exports a model to ONNX. A decoder's graph takes its KV cache and returns the next one."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from ...search_spaces import Arrangement, InputError, Span
from ...search_spaces.windows import JoiningWindow, Window
from ..network import Memory, Model

FORMAT_VERSION = 1
_TOLERANCE = 1e-3  # in log-probabilities: a larger difference is not from rounding


class Step(nn.Module):
    """One call of a decoder, with its KV cache as plain tensors among the inputs and outputs."""

    def __init__(self, model: Model, span: Span, longest: int) -> None:
        super().__init__()
        self.model, self.span = model, span
        # One real step shows what each block caches, and projects the positions once and for all.
        memory = Memory(span, cached=True)
        with torch.no_grad():
            model.hidden(torch.zeros(1, longest, dtype=torch.long), memory)
        items = [(slot, *item) for slot, cache in memory.caches.items() for item in cache.items()]
        self.windows = {
            (slot, name): kept for slot, name, kept in items if isinstance(kept, Window)
        }
        self.constants = [item for item in items if not isinstance(item[2], Window)]
        self.keeps = [window.keep for window in self.windows.values()]
        self.names = [f"{slot}.{name}" for slot, name in self.windows]

    def pasts(self, batch: int, length: int) -> list[Tensor]:
        shapes = (window.rows.shape for window in self.windows.values())
        return [torch.zeros(batch, *shape[1:-2], length, shape[-1]) for shape in shapes]

    def past_shapes(self, batch: Any) -> tuple[dict[int, Any], list[dict[int, Any]]]:
        """The dynamic axis for each length that is kept, and all such axes of each past."""
        kept = {
            most: torch.export.Dim(
                "kept" if most == self.span.memory else f"kept_of_{most}", min=0, max=max(3, most)
            )
            for most in {self.span.memory, *self.keeps}
        }
        pairs = zip(self.pasts(0, 0), self.keeps, strict=True)
        return kept, [{0: batch, past.ndim - 2: kept[keep]} for past, keep in pairs]

    def memory(
        self, position: Tensor, kept: int, pasts: list[Tensor]
    ) -> tuple[Memory, list[JoiningWindow]]:
        """The memory that `pasts` stand for, and its windows, which will hold the next ones."""
        memory = Memory(self.span, cached=True, seen=kept, forgotten=position - kept)
        windows = list(map(JoiningWindow, self.keeps, pasts))
        named = [(*key, window) for key, window in zip(self.windows, windows, strict=True)]
        for slot, name, value in *self.constants, *named:
            memory.caches.setdefault(slot, {})[name] = value
        return memory, windows

    def forward(self, tokens: Tensor, position: Tensor, pasts: list[Tensor]) -> list[Tensor]:
        kept = pasts[self.keeps.index(max(self.keeps))].shape[-2] if pasts else 0
        memory, windows = self.memory(position, kept, pasts)
        output = self.model(tokens, memory)
        return [output, position + tokens.shape[1], *(window.rows for window in windows)]


def longest_call(segment: int) -> int:
    """The most tokens that a decoder's graph takes at once."""
    return max(256, segment)


def write_model(model: Model, span: Span, segment: int, path: Path) -> dict[str, Any]:
    if model.config.encoder:
        return write_encoder_onnx(model, model.config.max_length, path)
    return write_onnx(model, span, longest_call(segment), path)


def write_onnx(model: Model, span: Span, longest: int, path: Path) -> dict[str, Any]:
    """Write `path`, and above 1.5 GiB a `.data` file too. A call takes up to `longest` tokens.

    Returns the names of the inputs and outputs, and the largest difference from `model`.
    """
    step = Step(model.eval(), span, longest).eval()
    inputs = ["tokens", "position", *(f"past.{name}" for name in step.names)]
    outputs = ["log_probabilities", "next_position", *(f"present.{name}" for name in step.names)]
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=longest)
    shapes = {0: batch, 1: length}, None, step.past_shapes(batch)[1]
    example = torch.zeros(2, 3, dtype=torch.long), torch.tensor(5), step.pasts(2, 2)
    facts = {"architecture": str(model.architecture), "window": span.memory, "longest": longest}
    export(step, example, shapes, inputs, outputs, facts, path)
    return checked(facts, inputs, outputs, _largest_difference(step, longest, path, inputs))


class _Encoding(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, real: Tensor, segments: Tensor) -> Tensor:
        return self.model(tokens, arrangement=Arrangement(real != 0, segments))


def write_encoder_onnx(model: Model, longest: int, path: Path) -> dict[str, Any]:
    """As `write_onnx`. The inputs have the names that Hugging Face's tokenizers give them."""
    step = _Encoding(model.eval()).eval()
    random = torch.Generator().manual_seed(0)
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    outputs = ["output"]
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=longest)}
    facts = {"architecture": str(model.architecture), "longest": longest}
    example = tuple(torch.full((2, 3), value) for value in (0, 1, 0))
    export(step, example, (sizes,) * 3, inputs, outputs, facts, path)
    length = min(longest, 16)
    given = [
        torch.randint(model.vocabulary, (3, length), generator=random),
        (torch.arange(length) < torch.tensor([[length], [length // 2], [1]])).long(),
        torch.randint(model.config.segments, (3, length), generator=random),
    ]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [output] = session.run(None, {name: t.numpy() for name, t in zip(inputs, given, strict=True)})
    with torch.inference_mode():
        return checked(facts, inputs, outputs, float(np.abs(output - step(*given).numpy()).max()))


def export(
    step: nn.Module,
    example: tuple[Any, ...],
    shapes: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    facts: dict[str, Any],
    path: Path,
) -> None:
    program = trace(step, example, shapes, inputs, outputs, facts["architecture"])
    record = {"format_version": FORMAT_VERSION} | facts
    program.model.metadata_props["parsearch"] = json.dumps(record)
    program.save(path)


def trace(
    step: nn.Module,
    example: tuple[Any, ...],
    shapes: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    name: str,
) -> Any:
    try:
        with quietly(), torch.no_grad():
            program = torch.onnx.export(
                step,
                example,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"PyTorch cannot export {name} to ONNX: {cause}") from None
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    # The exporter leaves axes unnamed when an argument is an empty list.
    each = [axes for given in shapes for axes in (given if isinstance(given, list) else [given])]
    for value, axes in zip(program.model.graph.inputs, each, strict=True):
        named = {k: axis.__name__ for k, axis in (axes or {}).items() if hasattr(axis, "__name__")}
        shape: Any = value.shape
        value.shape = type(shape)(named.get(k, size) for k, size in enumerate(shape))
    return program


def checked(
    facts: dict[str, Any], inputs: list[str], outputs: list[str], difference: float
) -> dict[str, Any]:
    if not difference < _TOLERANCE:
        raise InputError(
            f"In ONNX Runtime, {facts['architecture']} differs by {difference:.2g}. A block of "
            "your own must keep all that changes between segments in a Window."
        )
    return facts | {"inputs": inputs, "outputs": outputs, "largest_difference": float(difference)}


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporter. Its warnings are about its internals, and the result is checked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@torch.inference_mode()
def _largest_difference(step: Step, longest: int, path: Path, inputs: list[str]) -> float:
    """Over single tokens and segments, from an empty cache until it has overflowed."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    memory = Memory(step.span, cached=True)
    random = torch.Generator().manual_seed(0)
    state = [np.array(0, np.int64), *(past.numpy() for past in step.pasts(1, 0))]
    differences = []
    for length in [1, 2, *[longest] * (step.span.memory // longest + 1), 1]:
        tokens = torch.randint(step.model.vocabulary, (1, length), generator=random)
        output, *state = session.run(None, dict(zip(inputs, [tokens.numpy(), *state], strict=True)))
        differences.append(np.abs(output - step.model(tokens, memory).numpy()).max())
    return float(np.max(differences))
