"""The position-wise feed-forward block."""

from torch import Tensor, nn

from ..config import Shape
from ..kinds import FeedForwardKind
from .base import Context, Sublayer, activation, register


@register
class FeedForward(FeedForwardKind, Sublayer):
    def __init__(self, shape: Shape, options: FeedForwardKind.Options) -> None:
        super().__init__(shape, options)
        inner = options.inner or shape.inner_width
        self.expand = nn.Linear(shape.d_model, inner)
        self.activation = activation(shape)
        self.contract = nn.Linear(inner, shape.d_model)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        # With a 2-D input the result is not a view, so the in-place activation costs the
        # backward pass no copies.
        inner = self.activation(self.expand(x.flatten(0, 1)))
        return self.contract(self.drop(inner)).view_as(x)
