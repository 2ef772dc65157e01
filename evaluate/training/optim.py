"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..config import TrainConfig


def learning_rate(recipe: TrainConfig, step: int) -> float:
    """The rate of step `step`, counted from 0: warm-up, hold, then decay."""
    if step < recipe.warmup:
        return recipe.lr * (step + 1) / recipe.warmup
    if recipe.schedule == "root":  # NVIDIA's for BERT, which counts from the first step.
        start = recipe.hold * recipe.steps
    else:
        start = max(recipe.warmup, recipe.hold * recipe.steps)
    done = max(0.0, step - start) / max(1.0, recipe.steps - start)
    left = {
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "root": math.sqrt(max(0.0, 1 - done)),
    }[recipe.schedule]
    return recipe.final_lr + (recipe.lr - recipe.final_lr) * left


def build_optimizer(parameters: list[nn.Parameter], recipe: TrainConfig) -> Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    match recipe.optimizer:
        case "adamw":
            return AdamW(groups, recipe.lr, fused=True)
        case "adam":
            return Adam(groups, recipe.lr, fused=True)
        case "sgd":
            return SGD(groups, recipe.lr, momentum=0.9)
        case "lamb" | "nvlamb":
            return Lamb(groups, recipe.lr, nvidia=recipe.optimizer == "nvlamb")


def optimizer_state(optimizer: Optimizer, network: nn.Module) -> dict[str, Any]:
    """By the weights' names. The settings are not in it: they come from the config."""
    named = network.named_parameters()
    return {name: optimizer.state[weight] for name, weight in named if weight in optimizer.state}


def restore_optimizer(optimizer: Optimizer, network: nn.Module, state: dict[str, Any]) -> None:
    names = {weight: name for name, weight in network.named_parameters()}
    order = [names[weight] for group in optimizer.param_groups for weight in group["params"]]
    by_index = {index: state[name] for index, name in enumerate(order) if name in state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})


class Lamb(Optimizer):
    """Adam's direction, scaled for each tensor to the size of its weights (You et al.).

    As Transformer-XL uses it, there is no bias correction and a weight norm counts as 10 at most.
    NVIDIA's for BERT (`nvidia`) first clips the global gradient norm to 1, corrects the bias, has
    no cap, and leaves biases and norms out of the trust ratio.

    It uses multi-tensor (foreach) operations, and overwrites the gradients to need no more memory.
    """

    BETAS = 0.9, 0.999
    EPSILON = 1e-6

    def __init__(self, params: Iterable[Any], lr: float, nvidia: bool = False) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self.nvidia = nvidia

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        active = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        if self.nvidia:
            nn.utils.clip_grad_norm_([weight for weights in active for weight in weights], 1.0)
        for group, weights in zip(self.param_groups, active, strict=True):
            if not weights:
                continue
            updates = self._directions(weights)
            if group["weight_decay"]:
                torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            if self.nvidia and all(weight.ndim < 2 for weight in group["params"]):
                torch._foreach_add_(weights, updates, alpha=-group["lr"])
            else:
                ratios = self._trust_ratios(weights, updates)
                torch._foreach_addcmul_(weights, updates, ratios, value=-group["lr"])

    def _directions(self, weights: list[Any]) -> list[Tensor]:
        """Adam's m / (√v + ε), in place of the gradients."""
        states, gradients = [self.state[w] for w in weights], [w.grad for w in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            state["step"] += 1  # Each has its own, because a supernet's path leaves weights out.
        means, squares = [s["mean"] for s in states], [s["square"] for s in states]
        first, second = self.BETAS
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, gradients, gradients, value=1 - second)
        directions = gradients
        torch._foreach_copy_(directions, squares)
        if self.nvidia:
            torch._foreach_div_(directions, [1 - second ** s["step"] for s in states])
        torch._foreach_sqrt_(directions)
        torch._foreach_add_(directions, self.EPSILON)
        torch._foreach_reciprocal_(directions)
        torch._foreach_mul_(directions, means)
        if self.nvidia:
            torch._foreach_div_(directions, [1 - first ** s["step"] for s in states])
        return directions

    def _trust_ratios(self, weights: list[Tensor], updates: list[Tensor]) -> tuple[Tensor, ...]:
        sizes, update_sizes = (torch.stack(torch._foreach_norm(t)) for t in (weights, updates))
        if not self.nvidia:
            sizes = sizes.clamp(max=10)
        return torch.where((sizes > 0) & (update_sizes > 0), sizes / update_sizes, 1.0).unbind()
