"""Exports a model to ONNX. A decoder's graph takes its KV cache and returns the next one.

`export_decoder` and `export_encoder` write a graph, and check it in ONNX Runtime at other shapes
than it was traced at. Above 1.5 GiB, the weights go into a `.data` file beside it. They return
the graph's metadata, the names of its inputs and outputs, and the largest difference in the check.
"""

import json
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim

from ...search_spaces import Arrangement, InputError, Span
from ...search_spaces.positions import Source
from ...search_spaces.windows import JoiningWindow, Window
from ..network import Model
from ..route import Memory

FORMAT_VERSION = 1
ENCODER_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]  # as tokenizers name them
_TOLERANCE = 1e-3  # in log-probabilities: a larger difference is not from rounding


class Step(nn.Module):
    """One call of a decoder, with its KV cache as plain tensors among the inputs and outputs."""

    def __init__(
        self, model: Model, span: Span, longest: int, source: Source | None = None
    ) -> None:
        super().__init__()
        self.model, self.span = model, span
        # One real step shows what each block caches, and projects the positions once and for all.
        memory = Memory(span, cached=True, source=source)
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
        """The dynamic length axis for each window size, and the dynamic axes of each past."""
        kept = {
            most: Dim(
                "kept" if most == self.span.memory else f"kept_of_{most}", min=0, max=max(3, most)
            )
            for most in {self.span.memory, *self.keeps}
        }
        pairs = zip(self.pasts(0, 0), self.keeps, strict=True)
        return kept, [{0: batch, past.ndim - 2: kept[keep]} for past, keep in pairs]

    def memory(
        self, position: Tensor, kept: int, pasts: list[Tensor]
    ) -> tuple[Memory, list[JoiningWindow]]:
        """A `Memory` that holds `pasts`, and its windows, which will hold the next cache."""
        memory = Memory(self.span, cached=True, seen=kept, forgotten=position - kept)
        windows = list(map(JoiningWindow, self.keeps, pasts))
        named = [(*key, window) for key, window in zip(self.windows, windows, strict=True)]
        for slot, name, value in *self.constants, *named:
            memory.caches.setdefault(slot, {})[name] = value
        return memory, windows

    def forward(
        self, tokens: Tensor, position: Tensor, pasts: list[Tensor], source: Any = None
    ) -> list[Tensor]:
        kept = pasts[self.keeps.index(max(self.keeps))].shape[-2] if pasts else 0
        memory, windows = self.memory(position, kept, pasts)
        memory.source = source
        output = self.model(tokens, memory)
        return [output, position + tokens.shape[1], *(window.rows for window in windows)]


class _Encoder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        tokens, real, segments = inputs
        return [self.model(tokens, arrangement=Arrangement(real != 0, segments))]


def longest_call(segment: int) -> int:
    """The most tokens that a decoder's graph takes at once."""
    return max(256, segment)


def write_model(model: Model, span: Span, segment: int, path: Path) -> dict[str, Any]:
    config = model.config
    if not config.encoder:
        return write_onnx(model, span, longest_call(segment), path)
    facts = {"architecture": str(model.architecture), "longest": config.max_length}
    sizes = model.vocabulary, config.segments
    return export_encoder(_Encoder(model), ENCODER_INPUTS, ["output"], *sizes, facts, path)


@torch.no_grad()
def write_onnx(model: Model, span: Span, longest: int, path: Path, **facts: Any) -> dict[str, Any]:
    """Export a decoder. A call of the graph takes up to `longest` tokens."""
    step = Step(model.eval(), span, longest)
    batch = Dim("batch")
    shapes = {0: batch, 1: Dim("length", max=longest)}, None, step.past_shapes(batch)[1]
    facts |= {"architecture": str(model.architecture), "window": span.memory, "longest": longest}
    # It is checked on single tokens and segments, until the cache has overflowed.
    lengths = [1, 2, *[longest] * (span.memory // longest + 1), 1]
    memory, random = Memory(span, cached=True), torch.Generator().manual_seed(0)
    segments = (torch.randint(model.vocabulary, (1, n), generator=random) for n in lengths)
    checks = ((tokens, model(tokens, memory)) for tokens in segments)
    return export_decoder(step, step.names, step.pasts(2, 2), shapes, checks, facts, path)


def export_decoder(
    step: nn.Module,
    names: list[str],
    pasts: list[Tensor],
    shapes: tuple[Any, ...],
    checks: Iterable[tuple[Tensor, Tensor]],
    facts: dict[str, Any],
    path: Path,
) -> dict[str, Any]:
    """`step` is called as a `Step` is. `pasts` are examples of its cache, for 2 rows of 2 tokens.

    `checks` are the consecutive segments of one row, each with its log-probabilities.
    """
    inputs = ["tokens", "position", *(f"past.{name}" for name in names)]
    outputs = ["log_probabilities", "next_position", *(f"present.{name}" for name in names)]
    example = torch.zeros(2, 3, dtype=torch.long), torch.tensor(5), pasts
    run = export_graph(step, example, shapes, inputs, outputs, facts, path)
    state = [torch.tensor(0), *(past[:1, ..., :0, :] for past in pasts)]
    differences = []
    for tokens, expected in checks:
        output, *state = run([tokens, *state])
        differences.append((output - expected).abs().max())
    return facts | {"inputs": inputs, "outputs": outputs} | require_close(differences, facts)


@torch.no_grad()
def export_encoder(
    encoder: nn.Module,
    inputs: list[str],
    outputs: list[str],
    vocabulary: int,
    token_types: int,
    facts: dict[str, Any],
    path: Path,
) -> dict[str, Any]:
    """`encoder` maps a list of `inputs`, the first of `ENCODER_INPUTS`, to one of `outputs`."""
    longest, random = facts["longest"], torch.Generator().manual_seed(0)

    def padded(*lengths: int) -> list[Tensor]:
        real = torch.arange(min(max(lengths), longest)) < torch.tensor(lengths)[:, None]
        tokens = torch.randint(vocabulary, real.shape, generator=random)
        types = torch.randint(token_types, real.shape, generator=random)
        return [tokens, real.long(), types][: len(inputs)]

    axes = [{0: Dim("batch"), 1: Dim("length", max=longest)}] * len(inputs)
    run = export_graph(encoder, (padded(3, 2),), (axes,), inputs, outputs, facts, path)
    batch = padded(3, 7, 5)
    differences = [(a - b).abs().max() for a, b in zip(run(batch), encoder(batch), strict=True)]
    return facts | {"inputs": inputs, "outputs": outputs} | require_close(differences, facts)


def export_graph(
    module: nn.Module,
    example: tuple[Any, ...],
    shapes: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    facts: dict[str, Any],
    path: Path,
) -> Callable[[list[Tensor]], list[Tensor]]:
    """Write the graph, with `facts` as its metadata. Returns a function that runs the file."""
    program = trace(module.eval(), example, shapes, inputs, outputs, facts["architecture"])
    record = {"format_version": FORMAT_VERSION} | facts
    program.model.metadata_props["parsearch"] = json.dumps(record)
    # This marks the file's end as ours, however long a tokenizer makes the record.
    program.model.metadata_props["parsearch.format_version"] = str(FORMAT_VERSION)
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(tensors: list[Tensor]) -> list[Tensor]:
        arrays = {name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, arrays)]

    return run


def trace(
    module: nn.Module,
    example: tuple[Any, ...],
    shapes: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    name: str,
) -> Any:
    try:
        with quietly(), torch.no_grad():
            program = torch.onnx.export(
                module,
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


def require_close(differences: list[Tensor], facts: dict[str, Any]) -> dict[str, float]:
    difference = float(torch.stack(differences).max())
    if not difference < _TOLERANCE:
        raise InputError(
            f"In ONNX Runtime, {facts['architecture']} differs by {difference:.2g}. A block of "
            "your own must keep all that changes between segments in a Window."
        )
    return {"largest_difference": difference}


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
