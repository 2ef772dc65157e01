"""RoPE: rotary position embeddings.

Where it can, it is applied to packed QKV in one product, in which V gets the angle 0. Neighbouring
channels make a pair.

Shapes: B batch, t tokens, H heads, w head width.

Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", 2021, arXiv:2104.09864.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from .config import Shape
from .transfer import beside

_AHEAD = 256  # extra positions in a cached table, so that many decoding steps share it


def angles(positions: Tensor, width: int, base: float = 10000) -> Tensor:
    """(t,) to (t, width / 2). In float64, as positions in a long stream outgrow float32."""
    planes = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device)
    return positions[:, None].double() * base ** (-planes / width)


def rotations(first: int, count: int, shape: Shape, device: torch.device) -> Tensor:
    """Cosines and sines (count, 3, H, w / 2, 2) for Q, K and V, from the position `first` on."""
    start = first - first % _AHEAD
    table = _table(start, count + _AHEAD, shape.head_width, shape.n_heads, shape.rope_base, device)
    return table[first - start : first - start + count]


def rotations_at(positions: Tensor, shape: Shape) -> Tensor:
    """The same for positions on the device, as in a CUDA graph or in ONNX."""
    unbounded = angles(positions, shape.head_width, shape.rope_base)
    return _cos_sin((unbounded - (unbounded / math.tau).floor() * math.tau).float(), shape.n_heads)


def apply(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate `x` (B, t, ..., w) by `cos_sin` (t, ..., w / 2, 2)."""
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
    if cos_sin.dtype != pairs.dtype:
        cos_sin = cos_sin.to(pairs.dtype)
    if torch.compiler.is_compiling():  # Neither torch.compile nor ONNX has complex numbers.
        (a, b), (cos, sin) = pairs.unbind(-1), cos_sin.unbind(-1)
        rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(cos_sin))
    return rotated.flatten(-2).to(x.dtype)


def _cos_sin(theta: Tensor, heads: int) -> Tensor:
    """Expanded over parts and heads, so that the product runs over contiguous memory."""
    theta = torch.stack([theta, theta, torch.zeros_like(theta)], 1)[:, :, None]
    pairs = torch.stack([theta.cos(), theta.sin()], -1).float()
    return pairs.expand(-1, -1, heads, -1, -1).contiguous()


# Built outside inference mode, because training may get the cached table later.
@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _table(
    start: int, count: int, width: int, heads: int, base: float, device: torch.device
) -> Tensor:
    return beside(_cos_sin(angles(torch.arange(start, start + count), width, base), heads), device)
