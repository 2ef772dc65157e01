"""Which inputs a linear layer can do without, and its best weights on those that are left.

Shapes: T tokens, n inputs, d outputs. A matrix is (n, d) here. Everything is in float32.

Hassibi and Stork, "Second Order Derivatives for Network Pruning: Optimal Brain Surgeon" (1992).
Meng et al., "OSSCAR: One-Shot Structured Pruning in Vision and Language Models with Combinatorial
Optimization" (2024), arXiv:2403.12983.
"""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular

_DAMPING = 0.01  # times the mean of the Gram matrix's diagonal
_DAMPINGS = 0.003, 0.03, 0.3, 3.0  # from which held-out tokens choose
_MIXTURES = 128  # of the outputs, on which they do
_LEAST_VARIANCE = 1e-4  # over the mean square: float32 cannot tell less from none
_REMOVALS = 96  # the most steps in which units are removed


class Moments:
    """Weighted sums over tokens: of the inputs, of their products, and of those with targets."""

    def __init__(self) -> None:
        self.weight = self.inputs = self.gram = self.targets = self.cross = torch.zeros(())

    def add(self, inputs: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        """`inputs` (T, n), `weights` (T,), `targets` (T, d)."""
        weighted = (inputs * weights[:, None]).T
        self.weight = self.weight + weights.sum()
        self.inputs = self.inputs + weighted.sum(1)
        self.gram = self.gram.addmm_(weighted, inputs) if self.gram.ndim else weighted @ inputs
        if targets is not None:
            self.targets = self.targets + weights @ targets
            self.cross = self.cross + weighted @ targets

    def __add__(self, other: "Moments") -> "Moments":
        total = Moments()
        vars(total).update({name: sums + vars(other)[name] for name, sums in vars(self).items()})
        return total

    @property
    def mean(self) -> Tensor:
        return self.inputs / self.weight

    def damped(self, damping: float, centred: bool) -> Tensor:
        """The Gram matrix (n, n). For a layer with a bias, it is that of the centred inputs."""
        gram = self.gram.addr(self.inputs, self.mean, alpha=-1) if centred else self.gram.clone()
        gram.diagonal().add_(damping * self.gram.diagonal().mean().clamp(min=1e-20))
        return gram


class Nested(NamedTuple):
    """A layer as a sum of terms, of which the first k are its least-squares fit on k inputs.

    For inputs h, the terms are the rows of `outputs`, times `whitening @ h - shift`.
    """

    order: Tensor  # of the units, from the last to be removed to the first
    whitening: Tensor  # (n, n)
    shift: Tensor  # (n,)
    outputs: Tensor  # (n, d)


def nest(
    moments: Moments, matrix: Tensor, units: int, centred: bool, directions: Tensor | None = None
) -> Nested:
    """Order the inputs by importance, and orthogonalise each against the earlier, by Cholesky.

    The order is for errors times `directions` (d, d). The best fit on given inputs is the same.
    """
    gram = moments.damped(_DAMPING, centred)
    weighted = matrix if directions is None else matrix @ directions.to(matrix)
    order = removal_order(gram, weighted, units).flip(0)
    channels = torch.arange(len(gram), device=gram.device).view(units, -1)[order].flatten()
    factor = cholesky(gram[channels[:, None], channels])
    del gram
    permutation = torch.eye(len(factor), device=factor.device)[channels]
    whitening = solve_triangular(factor, permutation, upper=False, out=permutation)
    shift = whitening @ moments.mean * centred
    return Nested(order, whitening, shift, factor.T @ matrix[channels])


def removal_order(gram: Tensor, matrix: Tensor, units: int) -> Tensor:
    """Greedily remove the unit whose loss adds the least error. A unit is consecutive inputs."""
    inverse = _solve_definite(gram, torch.eye(len(gram), dtype=gram.dtype, device=gram.device))
    matrix = matrix.clone()
    size = len(gram) // units
    channels = torch.arange(len(gram), device=gram.device).view(units, size)
    left = torch.arange(units, device=gram.device)
    order = []
    while len(left):
        remaining = channels[left]
        blocks, rows = inverse[remaining[:, :, None], remaining[:, None]], matrix[remaining]
        errors = (rows * (torch.linalg.inv(blocks) @ rows)).sum((1, 2))
        ranked = left[errors.argsort(stable=True)]
        gone, left = ranked.tensor_split([max(1, units // _REMOVALS)])
        order.append(gone)
        removed = channels[gone].flatten()
        gain = torch.linalg.solve(inverse[removed[:, None], removed], inverse[removed]).T
        matrix.addmm_(gain, matrix[removed], alpha=-1)
        inverse.addmm_(gain, inverse[removed], alpha=-1)
    return torch.cat(order)


def ridge(fitted: Moments, held_out: Moments, centred: bool) -> tuple[Tensor, Tensor]:
    """The matrix and bias that predict the targets, fitted to all tokens.

    They have the damping that does best on the held-out ones, and are zero if none does better.
    """
    fit, check = _projected(fitted), _projected(held_out)
    errors = [_errors(check, *_solve(fit, damping, centred)).sum() for damping in _DAMPINGS]
    least, best = torch.stack(errors).min(0)
    if not least < 0:
        return torch.zeros_like(fitted.cross), torch.zeros_like(fitted.targets)
    return _solve(fitted + held_out, _DAMPINGS[best], centred)


def lines(batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The slope and intercept (d,) that predict each target from its own input.

    A batch has inputs (T, d), weights (T,) and targets (T, d).
    """
    weight = sums = torch.zeros(())
    for x, weights, y in batches:
        weight, sums = weight + weights.sum(), sums + weights @ torch.stack([x, y, x * x, x * y])
    x, y, square, product = sums / weight
    slope = (product - x * y) / (square - x * x).maximum(_LEAST_VARIANCE * square + 1e-20)
    return slope, y - slope * x


def _projected(moments: Moments) -> Moments:
    """The moments for a few random mixtures of the targets, which suffice to rank the fits."""
    size = len(moments.targets)
    if size <= _MIXTURES:
        return moments
    mixing = torch.randn(size, _MIXTURES, generator=torch.Generator().manual_seed(0))
    mixing, mixed = mixing.to(moments.cross), copy.copy(moments)
    mixed.cross, mixed.targets = moments.cross @ mixing, moments.targets @ mixing
    return mixed


def _solve(moments: Moments, damping: float, centred: bool) -> tuple[Tensor, Tensor]:
    cross = moments.cross.addr(moments.mean, moments.targets, alpha=-centred)
    matrix = _solve_definite(moments.damped(damping, centred), cross)
    return matrix, (moments.targets / moments.weight - moments.mean @ matrix) * centred


def _solve_definite(gram: Tensor, right: Tensor) -> Tensor:
    """As `cholesky_solve`, which has no kernel for MPS in PyTorch 2.11."""
    factor = cholesky(gram)
    return solve_triangular(factor.T, solve_triangular(factor, right, upper=False), upper=True)


def _errors(moments: Moments, matrix: Tensor, bias: Tensor) -> Tensor:
    """For each output, how much the squared error exceeds that of predicting zero."""
    linear = (matrix * (moments.gram @ matrix - 2 * moments.cross)).sum(0)
    return linear + bias * (moments.weight * bias + 2 * (moments.inputs @ matrix - moments.targets))
