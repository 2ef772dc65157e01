"""ONNX graphs of a translator, and of a model that reads whole images.

Shapes: B rows, s source tokens, n pixels of an image.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import pad

from ...search_spaces import Span
from ...search_spaces.positions import Source
from ..network import Model
from ..route import Memory
from .onnx import ENCODER_INPUTS, Step, export_encoder, export_graph, require_close

_CHECKED_STEPS = 1, 3, 1, 1  # tokens in each call of the decoder


def encoder_file(path: Path) -> Path:
    return path.with_suffix(f".encoder{path.suffix}")


def _crossing(model: Model) -> list[Any]:
    return [block for block in model.each_block() if block.crosses]


class _SourceEncoder(nn.Module):
    """Sentences to the keys and values of each cross-attention, which no step projects again."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        source = self.model.encode(inputs[0], inputs[1] != 0)
        return [part for x in _crossing(self.model) for part in x.keys_and_values(source, False)]


class _TranslatorStep(Step):
    """It also takes the source: its attention mask (B, s), and then the encoder's outputs."""

    def forward(
        self, tokens: Tensor, position: Tensor, pasts: list[Tensor], source: Any = None
    ) -> Any:
        real, *parts = source
        mask = torch.zeros_like(real, dtype=torch.float32).masked_fill(real == 0, -torch.inf)
        pairs = {x.number: parts[2 * k : 2 * k + 2] for k, x in enumerate(_crossing(self.model))}
        encoded = Source(parts[0], mask[:, None, None], projected=pairs)
        return super().forward(tokens, position, pasts, encoded)


@torch.no_grad()
def write_translator(model: Model, facts: dict[str, Any], path: Path) -> dict[str, Any]:
    """The decoder goes to `path`, and the encoder beside it.

    `facts` has the `longest` source, and as `window` the longest translation.
    """
    encoder, span = _SourceEncoder(model.eval()), Span(facts["window"])
    keys = [f"source.{x.number}.{part}" for x in _crossing(model) for part in ("keys", "values")]
    sizes = model.vocabulary, 1
    encoded = export_encoder(encoder, ENCODER_INPUTS[:2], keys, *sizes, facts, encoder_file(path))

    random = torch.Generator().manual_seed(0)

    def padded(*lengths: int) -> tuple[list[Tensor], Source]:
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        tokens = torch.randint(model.vocabulary, real.shape, generator=random)
        return [real.long(), *encoder([tokens, real])], model.encode(tokens, real)

    step = _TranslatorStep(model, span, span.memory, padded(2)[1])
    batch, length = Dim("batch"), Dim("source_length")
    axes = [{0: batch, 1: length}, *[{0: batch, 2: length}] * len(keys)]
    token_axes = {0: batch, 1: Dim("length", max=facts["window"])}
    shapes = token_axes, None, step.past_shapes(batch)[1], axes
    inputs = [
        "tokens",
        "position",
        *(f"past.{name}" for name in step.names),
        "attention_mask",
        *keys,
    ]
    outputs = ["log_probabilities", "next_position", *(f"present.{name}" for name in step.names)]
    example = (
        torch.zeros(2, 3, dtype=torch.long),
        torch.tensor(2),
        step.pasts(2, 2),
        padded(4, 5)[0],
    )
    run = export_graph(step, example, shapes, inputs, outputs, facts, path)

    given, source = padded(3, 7, 5)
    state, differences = (
        [torch.tensor(0), *step.pasts(3, 0)],
        [torch.tensor(encoded["largest_difference"])],
    )
    tokens = torch.randint(model.vocabulary, (3, sum(_CHECKED_STEPS)), generator=random)
    whole = model(tokens, Memory(source=source))
    for part, expected in zip(
        tokens.split(_CHECKED_STEPS, 1), whole.split(_CHECKED_STEPS, 1), strict=True
    ):
        output, *state = run([part, *state, *given])
        differences.append((output - expected).abs().max())
    return facts | {"inputs": inputs, "outputs": outputs} | require_close(differences, facts)


class _WholeImages(nn.Module):
    """RGB bytes (B, side, side, 3) to the model's output. Each pixel takes its nearest colour."""

    def __init__(self, model: Model, palette: list[list[int]]) -> None:
        super().__init__()
        self.model, self.colours = model, nn.Buffer(torch.tensor(palette, dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        distances = self.colours.square().sum(1) - 2 * pixels.flatten(1, 2).float() @ self.colours.T
        return self.model(pad(distances.argmin(2)[:, :-1], (1, 0), value=len(self.colours)))


@torch.no_grad()
def write_whole_images(model: Model, facts: dict[str, Any], path: Path) -> dict[str, Any]:
    """`facts` has the `palette` and the images' `side`. At one length, no cache is needed."""
    module, random = _WholeImages(model.eval(), facts["palette"]), torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (5, facts["side"], facts["side"], 3), generator=random).byte()
    expected = module(pixels[2:])  # First, so that a sparse block's pattern is a constant.
    outputs = ["log_probabilities" if model.config.head == "tokens" else "logits"]
    run = export_graph(
        module, (pixels[:2],), ({0: Dim("batch")},), ["pixels"], outputs, facts, path
    )
    difference = (run([pixels[2:]])[0] - expected).abs().max()
    return facts | {"inputs": ["pixels"], "outputs": outputs} | require_close([difference], facts)
