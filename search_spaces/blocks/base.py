"""The interface of every block, and the usual residual wrapper."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..config import Shape
from ..context import Context
from ..kinds import Kind


def activation(shape: Shape) -> nn.Module:
    """It may overwrite its input."""
    return nn.GELU() if shape.activation == "gelu" else nn.ReLU(inplace=True)


class Block(Kind, nn.Module):
    """Maps hidden states (B, n, d) to hidden states. Subclass it, then `register` the class."""

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__()
        self.shape = shape
        self.options = options

    def forward(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    @property
    def static(self) -> bool:
        """Whether every step of training runs the same operations, on all its weights."""
        return self.replayable and self.traceable

    def initialise(self, shared: dict[Any, Any]) -> None:
        """Called after the network has drawn the weights. All its blocks get the same `shared`."""

    def constrain(self) -> None:
        """Called after each update of the weights."""

    def assume_dearest(self) -> None:
        """Called before random weights are timed, if the time depends on what is learned."""

    def flops(self, keys: int) -> int:
        """Twice the multiply-adds for one token that can see `keys` tokens."""
        return sum(2 * m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))

    def cache_size(self, keys: int) -> int:
        """The numbers kept for one sequence of `keys` tokens."""
        return 0

    def activations(self, queries: int, keys: int) -> int:
        """About how many numbers training keeps for the gradient of one row of a batch."""
        inputs = sum(m.in_features for m in self.modules() if isinstance(m, nn.Linear))
        return queries * (self.shape.d_model + inputs * (3 if self.shape.dropout else 1))

    def spared_on_cuda(self, queries: int, keys: int) -> int:
        """How many of those `activations` CUDA's fused kernels do without."""
        return 0


class Sublayer(Block):
    """A block of the form x + F(norm(x)) or norm(x + F(x)). Subclasses write F as `transform`."""

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__(shape, options)
        self.norm = nn.LayerNorm(shape.d_model, shape.norm_eps)
        self.shortcut = nn.Parameter(torch.ones(shape.d_model)) if shape.admin else None

    def transform(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def prepare(self, x: Tensor) -> Tensor:
        """The input as `transform` receives it."""
        return self.norm(x) if self.shape.norm == "pre" else x

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.shape.dropout) if self.training and self.shape.dropout else x

    def forward(self, x: Tensor, context: Context) -> Tensor:
        prepared = context.once(self.norm, lambda: self.prepare(x))
        shortcut = x if self.shortcut is None else x * self.shortcut
        y = shortcut + self.drop(self.transform(prepared, context))
        return y if self.shape.norm == "pre" else self.norm(y)
