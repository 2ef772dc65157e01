"""What blocks are made of: norms, the feed-forward's activation, and a causal convolution.

RMSNorm: Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019, arXiv:1910.07467.
SwiGLU: Shazeer, "GLU Variants Improve Transformer", 2020, arXiv:2002.05202.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .config import Shape


def build_norm(
    shape: Shape, kind: Literal["layer", "rms"] | None = None, width: int | None = None
) -> nn.Module:
    """Every norm of a network is built here. By default it is the model's kind, at its width."""
    width = width or shape.d_model
    if (kind or shape.norm_type) == "rms":
        return RMSNorm(width, shape.norm_eps)
    return nn.LayerNorm(width, shape.norm_eps, bias=shape.bias)


def expansion(shape: Shape, inner: int) -> nn.Linear:
    """A feed-forward's up projection, whose output `activation` turns into `inner` channels."""
    channels = 2 * inner if shape.activation == "swiglu" else inner
    return nn.Linear(shape.d_model, channels, shape.bias)


def activation(shape: Shape) -> nn.Module:
    """The model's activation function. It may work in place."""
    if shape.activation == "swiglu":
        return SwiGLU()
    return nn.GELU() if shape.activation == "gelu" else nn.ReLU(inplace=True)


class SwiGLU(nn.Module):
    """(..., 2 · inner) to (..., inner). The first half is the gate."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return silu(gate) * value


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast, a projection's output has 16 bits.
        return super().forward(x.to(self.weight.dtype))


class CausalConvolution(nn.Module):
    """A short depthwise convolution over tokens. The last tap weighs the current token."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        bound = kernel**-0.5
        self.taps = nn.Parameter(torch.empty(kernel, channels).uniform_(-bound, bound))

    def forward(self, x: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """`x` (B, n, channels) follows the inputs `earlier` (B, kernel − 1, channels), or zeros.

        Returns the outputs, and the `earlier` of the next call.
        """
        kept = len(self.taps) - 1
        if earlier is None:
            earlier = x.new_zeros(x.shape[0], kept, x.shape[2])
        joined = torch.cat([earlier.to(x.dtype), x], 1)
        # A sum of shifted copies: with so few taps, that beats a transpose and `conv1d`.
        length, taps = x.shape[1], self.taps.to(x.dtype)
        y = joined[:, :length] * taps[0]
        for k in range(1, len(taps)):
            y.addcmul_(joined[:, k : k + length], taps[k])
        return y, joined[:, -kept:]
