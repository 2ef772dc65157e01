"""LFM2's gated short convolution: a mixer of the last few tokens, without attention or positions.

It computes out(C ⊙ conv(B ⊙ u)), where B, C and u are projections of the input.
"""

from pydantic import Field
from torch import Tensor, nn

from ...config import Shape
from ...layers import CausalConvolution
from ..base import State, register
from .base import Recurrent


@register
class ShortConvolution(Recurrent):
    letter = "c"
    name = "gated short convolution"
    replayable = True

    class Options(Recurrent.Options):
        kernel: int = Field(default=3, ge=2, le=64)  # the tokens that it sees, its own included

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        width = shape.d_model
        self.expand = nn.Linear(width, 3 * width, bias=False)
        self.convolution = CausalConvolution(width, options.kernel)
        self.out = nn.Linear(self.directions * width, width, bias=False)

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"inputs": (self.options.kernel - 1, self.shape.d_model)}

    def scan(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        input_gate, output_gate, value = self.expand(x).chunk(3, -1)
        mixed, inputs = self.convolution(input_gate * value, state.get("inputs"))
        return output_gate * mixed, {"inputs": inputs}

    def flops(self, keys: int) -> int:
        width = self.shape.d_model
        return self.directions * 2 * width * (4 * width + self.options.kernel)

    def activations(self, queries: int, keys: int) -> int:
        return self.directions * 8 * self.shape.d_model * queries
