"""Optimizers and learning-rate schedules.

LAMB: You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2019,
arXiv:1904.00962.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..config import TrainConfig
from .checkpoint_files import placed_like
from .muon import Combined, build_muon
from .sharding import local, whole_norms


def learning_rate(recipe: TrainConfig, step: int) -> float:
    """The rate of step `step`, counted from 0: warm-up, hold, then decay."""
    if step < recipe.warmup:
        return recipe.lr * (step + 1) / recipe.warmup
    if recipe.schedule == "root":  # NVIDIA's for BERT: the decay does not wait for the warm-up.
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


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    """Give each group the schedule's `rate`, which Muon's group multiplies by its factor."""
    for group in optimizer.param_groups:
        own = rate * group.get("lr_factor", 1.0)
        if isinstance(group["lr"], Tensor):  # A CUDA graph reads it.
            group["lr"].fill_(own)
        else:
            group["lr"] = own


def build_optimizer(
    parameters: list[nn.Parameter], recipe: TrainConfig, matrices: Collection[Tensor] = ()
) -> Optimizer:
    """`matrices` are those of the parameters that Muon trains, if the recipe has it."""
    for_muon = set(matrices) if recipe.optimizer == "muon" else set()
    hidden: list[Tensor] = [p for p in parameters if p in for_muon]
    parameters = [p for p in parameters if p not in for_muon]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    match recipe.optimizer:
        case "muon" if hidden:
            muon = build_muon(hidden, recipe.muon_lr, recipe.weight_decay, recipe.muon_momentum)
            muon.param_groups[0]["lr_factor"] = recipe.muon_lr / recipe.lr
            return Combined(muon, AdamW(groups, recipe.lr, fused=True))
        case "adamw" | "muon":
            return AdamW(groups, recipe.lr, fused=True)
        case "adam":
            return Adam(groups, recipe.lr, fused=True)
        case "sgd":
            return SGD(groups, recipe.lr, momentum=0.9)
        case "lamb" | "nvlamb":
            return Lamb(groups, recipe.lr, nvidia=recipe.optimizer == "nvlamb")


def optimizer_state(optimizer: Optimizer, network: nn.Module) -> dict[str, Any]:
    """Keyed by parameter name. The hyperparameters are left out: they come from the config."""
    named = network.named_parameters()
    return {name: optimizer.state[weight] for name, weight in named if weight in optimizer.state}


def restore_optimizer(optimizer: Optimizer, network: nn.Module, state: dict[str, Any]) -> None:
    names = {weight: name for name, weight in network.named_parameters()}
    order = [weight for group in optimizer.param_groups for weight in group["params"]]
    by_index = {
        index: {key: placed_like(weight, stored) for key, stored in state[names[weight]].items()}
        for index, weight in enumerate(order)
        if names[weight] in state
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})


class Lamb(Optimizer):
    """LAMB: Adam's update, scaled for each tensor by the trust ratio ‖weight‖ / ‖update‖.

    The default is Transformer-XL's variant: no bias correction, and weight norms capped at 10.
    NVLAMB (`nvidia`) first clips the global gradient norm to 1, has bias correction and no cap,
    and applies no trust ratio to biases and norms.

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
            updates, rows = self._directions(weights), list(map(local, weights))
            if group["weight_decay"]:
                torch._foreach_add_(updates, rows, alpha=group["weight_decay"])
            if self.nvidia and all(weight.ndim < 2 for weight in group["params"]):
                torch._foreach_add_(rows, updates, alpha=-group["lr"])
            else:
                ratios = self._trust_ratios(weights, [weight.grad for weight in weights])
                torch._foreach_addcmul_(rows, updates, ratios, value=-group["lr"])

    def _directions(self, weights: list[Any]) -> list[Tensor]:
        """Adam's m / (√v + ε), in place of the gradients."""
        states = [self.state[weight] for weight in weights]
        gradients = [local(weight.grad) for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            state["step"] += 1  # Counted for each tensor, as a supernet's path leaves some out.
        means = [local(state["mean"]) for state in states]
        squares = [local(state["square"]) for state in states]
        beta1, beta2 = self.BETAS
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, value=1 - beta2)
        directions = gradients
        torch._foreach_copy_(directions, squares)
        if self.nvidia:
            torch._foreach_div_(directions, [1 - beta2 ** s["step"] for s in states])
        torch._foreach_sqrt_(directions)
        torch._foreach_add_(directions, self.EPSILON)
        torch._foreach_reciprocal_(directions)
        torch._foreach_mul_(directions, means)
        if self.nvidia:
            torch._foreach_div_(directions, [1 - beta1 ** s["step"] for s in states])
        return directions

    def _trust_ratios(self, weights: list[Tensor], updates: list[Tensor]) -> tuple[Tensor, ...]:
        norms, update_norms = whole_norms(weights), whole_norms(updates)
        if not self.nvidia:
            norms = norms.clamp(max=10)
        return torch.where((norms > 0) & (update_norms > 0), norms / update_norms, 1.0).unbind()
