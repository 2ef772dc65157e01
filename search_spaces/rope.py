"""RoPE: rotary position embeddings. Neighbouring channels make a pair.

Shapes: B batch, t tokens, H heads, w head width.

Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", 2021, arXiv:2104.09864.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from .config import Shape
from .transfer import to_device

_AHEAD = 256  # extra positions in a cached table, so that many decoding steps share it


def angles(positions: Tensor, width: int, base: float = 10000) -> Tensor:
    """(t,) to (t, width / 2). In float64, as positions in a long stream outgrow float32."""
    planes = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device)
    return positions[:, None].double() * base ** (-planes / width)


def rotations(first: int, count: int, shape: Shape, device: torch.device) -> Tensor:
    """Cosines and sines (count, H, w / 2, 2), from the position `first` on."""
    start = first - first % _AHEAD
    table = _table(start, count + _AHEAD, shape.head_width, shape.n_heads, shape.rope_base, device)
    return table[first - start : first - start + count]


def rotations_at(positions: Tensor, shape: Shape) -> Tensor:
    """Cosines and sines for `positions` (t,) on the device, as in a CUDA graph or in ONNX."""
    theta = angles(positions, shape.head_width, shape.rope_base)
    # Whole turns are taken off first, so that float32 is precise enough for the rest.
    return _cos_sin((theta - (theta / math.tau).floor() * math.tau).float(), shape.n_heads)


def apply(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate `x` (B, t, any number of heads, w) by `cos_sin` (t, H, w / 2, 2)."""
    if x.dtype != cos_sin.dtype:  # 16-bit inputs are rotated in float32.
        precise = torch.promote_types(x.dtype, torch.float32)
        return apply(x.to(precise), cos_sin.to(precise)).to(x.dtype)
    if x.shape[2] != cos_sin.shape[-3]:  # All heads have the same table, so one can be broadcast.
        cos_sin = cos_sin[..., : x.shape[2] if x.shape[2] < cos_sin.shape[-3] else 1, :, :]
    pairs = x.unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Neither torch.compile nor ONNX has complex numbers.
        (a, b), (cos, sin) = pairs.unbind(-1), cos_sin.unbind(-1)
        rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(cos_sin))
    return rotated.flatten(-2)


def _cos_sin(theta: Tensor, heads: int) -> Tensor:
    """Repeated for each head, so that the product runs over contiguous memory."""
    pairs = torch.stack([theta.cos(), theta.sin()], -1).float()
    return pairs[:, None].expand(-1, heads, -1, -1).contiguous()


# Built outside inference mode, because training may get the cached table later.
@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _table(
    start: int, count: int, width: int, heads: int, base: float, device: torch.device
) -> Tensor:
    theta = angles(torch.arange(start, start + count), width, base)
    return to_device(_cos_sin(theta, heads), device)
