"""Muon: Nesterov momentum, orthogonalised by five Newton-Schulz steps, for hidden matrices.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

PyTorch's Muon takes one matrix at a time, in bfloat16. On a GPU that is mostly launches, and a CPU
without bfloat16 instructions takes many times as long as for the rest of the step. Both classes
here compute the same update for many matrices at once. Their state is PyTorch's, so a run can
resume on another device.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon, Optimizer

from ...search_spaces.kernels import has_bfloat16
from .sharding import is_sharded, local, on_whole_matrices

_LARGEST_BATCH = 2**17  # elements in a batch of Gram matrices, which should stay in the CPU's cache
_LARGEST_STACK, _LARGEST_STACK_ON_CPU = 2**26, 2**22  # elements in a stack of whole matrices


def build_muon(matrices: list[Tensor], lr: float, weight_decay: float, momentum: float) -> Muon:
    stacks = matrices[0].is_cuda or is_sharded(matrices[0])
    return (StackedMuon if stacks else Float32Muon)(matrices, lr, weight_decay, momentum)


class _BatchedMuon(Muon):
    """A matrix without a gradient, such as one off a supernet's path, is left as it is."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """It overwrites the gradients."""
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[self._kind(weight)].append(weight)
            for weights in alike.values():
                count = max(1, self._batch_size(weights[0]))
                for start in range(0, len(weights), count):
                    self._add_momentum(weights[start : start + count], group["momentum"])
                    self._update(weights[start : start + count], group)

    def _add_momentum(self, weights: list[Any], momentum: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [local(self.state[weight]["momentum_buffer"]) for weight in weights]
        gradients = [local(weight.grad) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)

    def _kind(self, weight: Tensor) -> Hashable:
        """Equal for matrices that may share a batch."""
        raise NotImplementedError

    def _batch_size(self, weight: Tensor) -> int:
        raise NotImplementedError

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Step along the orthogonalised gradients."""
        raise NotImplementedError


class StackedMuon(_BatchedMuon):
    """For a GPU, and for sharded weights: it stacks the matrices of one shape.

    The learning rate may be a tensor, as a CUDA graph needs.
    """

    def _kind(self, weight: Tensor) -> Hashable:
        return weight.shape

    def _batch_size(self, weight: Any) -> int:
        ranks = weight.device_mesh.size() if is_sharded(weight) else 1
        most = _LARGEST_STACK if weight.is_cuda else _LARGEST_STACK_ON_CPU
        return ranks * max(1, most // weight.numel() // ranks)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        gradients = [weight.grad for weight in weights]
        updates = on_whole_matrices(partial(_orthogonalised, group=group), gradients)
        updates = updates.to(weights[0].dtype).contiguous().mul_(_rate(weights[0], group))
        rows = list(map(local, weights))
        torch._foreach_mul_(rows, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(rows, updates.unbind())


def _orthogonalised(stack: Tensor, group: dict[str, Any]) -> Tensor:
    """(count, r, c), by Newton-Schulz steps. In bfloat16 they are taken on the matrices."""
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalised(stack.mT, group).mT
    coefficients, steps, eps = group["ns_coefficients"], group["ns_steps"], group["eps"]
    if not has_bfloat16(stack.device):
        return newton_schulz(stack @ stack.mT, coefficients, steps, eps) @ stack
    a, b, c = coefficients
    x = stack.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=eps)
    for _ in range(steps):
        grams = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(grams, grams, grams, beta=b, alpha=c), x, beta=a)
    return x


class Float32Muon(_BatchedMuon):
    """For a CPU: it stacks only the Gram matrices, and copies no gradient."""

    def _kind(self, weight: Tensor) -> Hashable:
        return min(weight.shape)

    def _batch_size(self, weight: Tensor) -> int:
        return _LARGEST_BATCH // min(weight.shape) ** 2

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        updates = [weight.grad for weight in weights]
        grams = torch.stack([x.T @ x if _is_tall(x) else x @ x.T for x in updates])
        factors = newton_schulz(grams, group["ns_coefficients"], group["ns_steps"], group["eps"])
        kept = 1 - group["lr"] * group["weight_decay"]
        for weight, update, factor in zip(weights, updates, factors, strict=True):
            product = (update, factor.T) if _is_tall(update) else (factor, update)
            weight.addmm_(*product, beta=kept, alpha=-_rate(weight, group))


def _rate(matrix: Tensor, group: dict[str, Any]) -> Any:
    return group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def newton_schulz(grams: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """From the Gram matrices XXᵀ (batch, r, r), the factors F for which FX is nearly orthogonal.

    A step multiplies X by a polynomial in XXᵀ. So the steps can be taken on those small, square
    matrices, whatever X's longer side, which float32 is precise enough for and bfloat16 is not.
    """
    a, b, c = coefficients
    squared_norms = grams.diagonal(0, 1, 2).sum(1).clamp(min=eps**2)[:, None, None]
    grams = grams / squared_norms
    factors = None
    for step in range(steps):
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        polynomial.diagonal(0, 1, 2).add_(a)
        factors = polynomial * squared_norms.rsqrt() if factors is None else polynomial @ factors
        if step < steps - 1:
            grams = polynomial @ grams @ polynomial
    assert factors is not None
    return factors


class Combined(Optimizer):
    """Several optimizers as one, each for its own parameter groups."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self.parts:
            # Loading a checkpoint replaces both the groups and the state.
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = self.state
            part.step()
