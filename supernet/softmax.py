"""Cross-entropy behind a linear layer, a slab of the vocabulary at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

Product = Callable[[Tensor, Tensor, Tensor], Tensor]  # as `linear`
Table = tuple[Tensor, Tensor]  # a weight (tokens, width) and its bias

MOST_LOGITS = 2**22  # held at once
_LEAST_SLAB = 256


def linear_cross_entropy(
    x: Tensor, tables: Sequence[Table], targets: Tensor, product: Product = linear
) -> Tensor:
    """The loss (rows,) of `targets` under the logits of all `tables`, one behind the other."""
    slab = max(_LEAST_SLAB, MOST_LOGITS // max(1, len(x)))
    if sum(len(bias) for _, bias in tables) > slab:
        return _InSlabs.apply(x, targets, slab, product, *(t for table in tables for t in table))
    parts = [product(x, weight, bias) for weight, bias in tables]
    logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return cross_entropy(precise(logits), targets, reduction="none")


def precise(logits: Tensor) -> Tensor:
    """A softmax in 16 bits would lose more than all the layers before it."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _InSlabs(torch.autograd.Function):
    """Keeps each row's log-sum-exp alone, and computes the logits again for the gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, targets: Tensor, slab: int, product: Product, *tables: Tensor
    ) -> Tensor:
        total, chosen = precise(x.new_full([len(x)], -torch.inf)), precise(x.new_zeros(len(x)))
        for k, part, column, inside in _slabs(tables, slab, targets):
            logits = precise(product(x, tables[k][part], tables[k + 1][part]))
            chosen += (logits.gather(1, column) * inside)[:, 0]
            top = logits.amax(1, keepdim=True)
            total = torch.logaddexp(total, logits.sub_(top).exp_().sum(1).log_() + top[:, 0])
        kind = x.device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ctx.slab, ctx.dtype = slab, torch.get_autocast_dtype(kind) if casts else x.dtype
        ctx.save_for_backward(x, targets, total, *tables)
        return total - chosen

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, targets, total, *tables = ctx.saved_tensors
        to_x, x = precise(torch.zeros_like(x)), x.to(ctx.dtype)
        learns = any(ctx.needs_input_grad[4:])
        to_tables: list[Any] = [torch.empty_like(table) if learns else None for table in tables]
        for k, part, column, inside in _slabs(tables, ctx.slab, targets):
            weight, bias = tables[k][part].to(ctx.dtype), tables[k + 1][part].to(ctx.dtype)
            error = precise(linear(x, weight, bias)).sub_(total[:, None]).exp_()
            error.scatter_add_(1, column, -inside.to(error.dtype)).mul_(upstream[:, None])
            error = error.to(ctx.dtype)
            to_x += error @ weight
            if learns:
                to_tables[k][part], to_tables[k + 1][part] = error.T @ x, error.sum(0)
        return to_x, None, None, None, *to_tables


def _slabs(
    tables: Sequence[Tensor], slab: int, targets: Tensor
) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """`tables` alternates weights and biases.

    Yields a weight's index, a slab of it, each row's column (rows, 1) in that slab, and whether
    the row's target is really there.
    """
    wanted = targets[:, None]
    for k in range(0, len(tables), 2):
        for start in range(0, len(tables[k]), slab):
            size = min(slab, len(tables[k]) - start)
            column = wanted.clamp(0, size - 1)
            yield k, slice(start, start + size), column, column == wanted
            wanted = wanted - size
