"""What blocks are made of: norms, the feed-forward's activation, and a causal convolution.

RMSNorm: Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019, arXiv:1910.07467.
SwiGLU: Shazeer, "GLU Variants Improve Transformer", 2020, arXiv:2002.05202.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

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
    """The layer whose output `activation` turns into `inner` channels."""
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
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)  # Under autocast, a projection's output has 16 bits.
        if _learning_eagerly_on_cpu(x):
            return _RMSNorm.apply(x, self.weight, self.eps)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    """PyTorch has no fused CPU kernel for it, and autograd's backward pass is up to 3× slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(len(gain)).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, gain, scale)
        return unit * gain

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        unit, gain, scale = ctx.saved_tensors
        product = (upstream * unit).contiguous()
        grad_gain = product.flatten(0, -2).sum(0)
        along = (product @ (gain / -len(gain)))[..., None]
        grad_x = torch.mul(upstream, gain, out=product).addcmul_(unit, along).mul_(scale)
        return grad_x, grad_gain, None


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
        convolve = _Convolution.apply if _learning_eagerly_on_cpu(x) else _convolve
        return convolve(joined, self.taps.to(x.dtype)), joined[:, -kept:]


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    """As a sum of shifted copies: with so few taps, that beats a transpose and `conv1d`."""
    length = x.shape[1] - len(taps) + 1
    y = x[:, :length] * taps[0]
    for k in range(1, len(taps)):
        y.addcmul_(x[:, k : k + length], taps[k])
    return y


class _Convolution(torch.autograd.Function):
    """Autograd would fill a tensor with zeros for the gradient of each shifted copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        return _convolve(x, taps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, taps = ctx.saved_tensors
        grad_x, grad_taps = torch.zeros_like(x), torch.empty_like(taps)
        for k, tap in enumerate(taps):
            shifted = slice(k, k + upstream.shape[1])
            grad_x[:, shifted].addcmul_(upstream, tap)
            grad_taps[k] = (upstream * x[:, shifted]).sum((0, 1))
        return grad_x, grad_taps


def _learning_eagerly_on_cpu(x: Tensor) -> bool:
    """Whether a backward pass written by hand pays. A compiler fuses the plain formula better."""
    return x.requires_grad and x.is_cpu and not torch.compiler.is_compiling()
