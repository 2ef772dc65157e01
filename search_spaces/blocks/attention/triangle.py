"""Causal attention for training on a CPU, at lengths where the fused kernel is wasteful.

That kernel computes whole tiles of 512 keys, masked or not, and computes them again in the
backward pass. This one goes down the causal triangle in bands of queries, skips the keys after each
band, and saves the probabilities.
"""

from typing import Any

import torch
from torch import Tensor

_BAND = 64  # queries
LENGTHS = range(3 * _BAND, 513)


def pays(query: Tensor) -> bool:
    """Whether to use `TriangleAttention` in place of the fused kernel."""
    return _learning_on_cpu(query) and query.shape[2] in LENGTHS


def is_short(query: Tensor) -> bool:
    """Whether to use `short_attention` in place of the fused kernel."""
    return _learning_on_cpu(query) and query.shape[2] < LENGTHS.start


def _learning_on_cpu(query: Tensor) -> bool:
    eager = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    return eager and query.requires_grad and query.is_cpu and query.dtype == torch.float32


def short_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """The plain formula, for rows too short for bands. Shapes are as in `TriangleAttention`."""
    shape = query.shape
    query, key, value = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
    weights = torch.baddbmm(mask, query * shape[3] ** -0.5, key.mT).softmax(-1)
    return weights.bmm(value).view(shape)


class TriangleAttention(torch.autograd.Function):
    """Queries, keys and values (B, H, n, w) and the additive mask (n, n), to (B, H, n, w)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        batch, heads, length, width = query.shape
        query, key, value = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
        output = query.new_empty(batch, length, heads, width).transpose(1, 2)
        kept = []
        for band, seen in _bands(length):
            scores = mask[band, seen].baddbmm(query[:, band], key[:, seen].mT, alpha=width**-0.5)
            kept.append(torch.softmax(scores, -1, out=scores))
            output[:, :, band] = (scores @ value[:, seen]).unflatten(0, (batch, heads))
        ctx.save_for_backward(query, key, value, *kept)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        shape = upstream.shape
        upstream = upstream.flatten(0, 1)
        grad_query = torch.empty_like(query)
        grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
        scale = shape[3] ** -0.5
        for (band, seen), weights in zip(_bands(shape[2]), kept, strict=True):
            grad_weights = upstream[:, band] @ value[:, seen].mT
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            torch.mul(grad_scores @ key[:, seen], scale, out=grad_query[:, band])
            grad_key[:, seen].add_(grad_scores.mT @ query[:, band], alpha=scale)
            grad_value[:, seen].add_(weights.mT @ upstream[:, band])
        return grad_query.view(shape), grad_key.view(shape), grad_value.view(shape), None


def _bands(length: int) -> list[tuple[slice, slice]]:
    """Each band of queries, and the keys that it can see."""
    return [(slice(k, k + _BAND), slice(k + _BAND)) for k in range(0, length, _BAND)]
