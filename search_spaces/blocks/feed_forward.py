"""The position-wise feed-forward block."""

from pydantic import Field
from torch import Tensor, nn

from ..config import Shape
from ..layers import activation, expansion
from .base import Context, Sublayer, register


@register
class FeedForward(Sublayer):
    letter = "f"
    name = "feed-forward"
    replayable = True

    class Options(Sublayer.Options):
        inner: int | None = Field(default=None, ge=1, le=2**20)  # default: the model's d_inner
        scale: float = Field(default=1.0, gt=0, le=64)  # times `inner`: it suits any model width

        def width(self, shape: Shape) -> int:
            return max(1, round(self.scale * (self.inner or shape.inner_width)))

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        inner = options.width(shape)
        self.expand = expansion(shape, inner)
        self.activation = activation(shape)
        self.contract = nn.Linear(inner, shape.d_model, shape.bias)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        # With a 2-D input the result is not a view, so the in-place activation costs the
        # backward pass no copies.
        inner = self.activation(self.expand(x.flatten(0, 1)))
        return self.contract(self.drop(inner)).view_as(x)

    def sections(self) -> dict[str, list[int]]:
        inner = self.contract.in_features
        halves = self.expand.out_features // inner  # two for SwiGLU
        return {"expand": [inner] * halves, "contract": [self.shape.d_model]}

    def activations(self, queries: int, keys: int) -> int:
        # SwiGLU also saves both halves of its input, and the gate's SiLU.
        gated = 3 * self.contract.in_features if self.shape.activation == "swiglu" else 0
        return super().activations(queries, keys) + queries * gated
