"""Muon: Nesterov momentum, orthogonalised by five Newton-Schulz steps, for hidden matrices.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

PyTorch's Muon orthogonalises in bfloat16, one matrix at a time. That suits a GPU. On a CPU without
bfloat16 instructions it takes many times as long as the rest of the step, so there the same update
is computed in float32, for many matrices at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon, Optimizer

_LARGEST_BATCH = 2**17  # elements in a batch of Gram matrices, which should stay in the CPU's cache


def build_muon(matrices: list[Tensor], lr: float, weight_decay: float, momentum: float) -> Muon:
    device = matrices[0].device
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return (Muon if native else Float32Muon)(matrices, lr, weight_decay, momentum)


class Float32Muon(Muon):
    """Its state is PyTorch's, so a run can resume on another device.

    A matrix without a gradient, such as one off a supernet's path, keeps its weights and momentum.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_side = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_side[min(weight.shape)].append(weight)
            for side, weights in by_side.items():
                count = max(1, _LARGEST_BATCH // side**2)
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """For matrices whose shorter sides are equal. It overwrites the gradients."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        updates = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, updates, 1 - group["momentum"])
        torch._foreach_lerp_(updates, momenta, group["momentum"])
        grams = torch.stack([x.T @ x if _is_tall(x) else x @ x.T for x in updates])
        factors = newton_schulz(grams, group["ns_coefficients"], group["ns_steps"], group["eps"])
        kept = 1 - group["lr"] * group["weight_decay"]
        for weight, update, factor in zip(weights, updates, factors, strict=True):
            rate = group["lr"] * max(1, weight.shape[0] / weight.shape[1]) ** 0.5
            product = (update, factor.T) if _is_tall(update) else (factor, update)
            weight.addmm_(*product, beta=kept, alpha=-rate)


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
