"""The method `par`: every slot runs a Gumbel-softmax mixture of all its candidates.

Mandava, Migacz and Fit Florea, "Pay Attention when Required" (2020), arXiv:2009.04534.
Wu et al., "FBNet: Hardware-Aware Efficient ConvNet Design via Differentiable Neural Architecture
Search" (2019), arXiv:1812.03443.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...evaluate.training.checkpoint_files import State
from ...evaluate.training.dataloader import DataLoader
from ...evaluate.training.trainer import Trainer
from ...search_spaces import InputError
from ...supernet import Supernet, gumbel_softmax
from ...supernet.network import Route, Slot
from ...supernet.supernet import gumbel_like
from ..config.search import ParConfig
from ..costs.space import Space
from ..costs.table import CostTable
from .phases import Method

_NEGLIGIBLE = 0.01  # a weight at which a budgeted mixture leaves a candidate out
_NUDGE = 1e-5  # of the logits, in a finite difference


class SoftMixture(Method):
    settings: ParConfig
    mixes = True

    def __init__(self, supernet: Supernet, space: Space, settings: ParConfig, seed: int) -> None:
        super().__init__(supernet, space, settings)
        self.generator = torch.Generator().manual_seed(seed)
        self.argmax: list[int] = []
        self.unchanged = 0  # steps for which the argmax has stayed the same

    def route(self) -> Route:
        return self._mixture(self._weights().detach())

    def logits_gradient(self, loader: DataLoader, trainer: Trainer) -> Tensor:
        supernet, weights = self.supernet, self._weights()
        if not supernet.training:
            supernet.train()
        # The micro-batches' gradients accumulate in `mix`, and go on to the logits together.
        mix = weights.detach().requires_grad_()
        losses = []
        scale = trainer.scaler.scale(mix.new_ones(()))
        with _frozen(trainer.weights):
            for micro_batch in loader.next():
                trainer.seed_dropout(loader, micro_batch)
                losses.append(trainer.loss(micro_batch, self._mixture(mix)))
                (losses[-1] * self._penalty(mix) * scale).backward()
        assert mix.grad is not None
        gradient = trainer.world.sum(mix.grad) / scale
        if trainer.scaler.is_enabled():  # After a float16 overflow, this step's gradient is 0.
            gradient = gradient.where(gradient.isfinite().all(), 0)
        weights.backward(gradient)
        return torch.stack(losses).detach().sum()

    def state(self) -> State:
        return {"random": self.generator.get_state(), "argmax": self.argmax, "for": self.unchanged}

    def restore(self, state: State) -> None:
        self.generator.set_state(state["random"])
        self.argmax, self.unchanged = state["argmax"], state["for"]

    def probabilities(self) -> np.ndarray:
        logits = np.where(self.space.menu, self.logits(), -np.inf)
        return torch.from_numpy(logits).softmax(-1).numpy()

    def converged(self, phase_steps: int, step_in_phase: int) -> bool:
        before, self.argmax = self.argmax, self.supernet.allowed_logits.argmax(-1).tolist()
        self.unchanged = min(self.unchanged, step_in_phase) + 1 if before == self.argmax else 0
        stable = self.settings.stable
        return stable is not None and self.unchanged >= stable * phase_steps

    def _weights(self) -> Tensor:
        return gumbel_softmax(self.supernet.allowed_logits, self.temperature, self.generator)

    def _mixture(self, weights: Tensor) -> Route:
        return self.supernet.mixture(weights)

    def _penalty(self, weights: Tensor) -> Tensor | float:
        """FBNet's latency term, which multiplies the loss."""
        if not self.settings.latency_loss:
            return 1.0
        table = self.space.table
        microseconds = 1000 * table.tick * expected_ticks(table, self.supernet, weights)
        return self.settings.alpha * microseconds.log() ** self.settings.beta


class BudgetedMixture(SoftMixture):
    """The Gumbel softmax is over whole strings that fill the budget, and not over each slot.

    A slot mixes its candidates by their marginals. So the budget steers the search without a
    penalty, and no slot can gain by taking a block that the others would have to pay for.

    Paulus et al., "Gradient Estimation with Stochastic Softmax Tricks" (2020), arXiv:2006.08063.
    """

    mixes = False

    def __init__(self, supernet: Supernet, space: Space, settings: ParConfig, seed: int) -> None:
        super().__init__(supernet, space, settings, seed)
        if space.grid:
            raise InputError(
                "search.par.within_budget needs exact marginals, and this space is too large for "
                "them. Set it to false, or take fewer blocks or slots."
            )

    def logits(self) -> np.ndarray:
        return self.space.even_blocks + super().logits()

    def probabilities(self) -> np.ndarray:
        return self.space.marginals(self.logits())

    def _weights(self) -> Tensor:
        logits = self.supernet.logits.float()
        noisy = (logits + gumbel_like(logits, self.generator)) / self.temperature
        return Marginals.apply(noisy, self.space)

    def _mixture(self, weights: Tensor) -> Route:
        route = []
        rows = zip(self.supernet.grid, weights, weights.detach().cpu() > _NEGLIGIBLE, strict=True)
        for blocks, mix, wanted in rows:
            kept = wanted.nonzero()[:, 0].tolist()
            route.append(Slot([blocks[k] for k in kept], mix[kept] / mix[kept].sum()))
        return route


class Marginals(torch.autograd.Function):
    """A space's marginals. Their Jacobian is symmetric, so one finite difference applies it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, space: Space) -> Tensor:
        ctx.space, ctx.logits = space, space.even_blocks + logits.cpu().double().numpy()
        return logits.new_tensor(space.marginals(ctx.logits))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        direction = upstream.cpu().double().numpy()
        step = _NUDGE / (np.abs(direction).max() or 1)
        ahead, behind = (ctx.space.marginals(ctx.logits + s * direction) for s in (step, -step))
        return upstream.new_tensor((ahead - behind) / (2 * step)), None


@contextmanager
def _frozen(weights: Sequence[Tensor]) -> Iterator[None]:
    """Skip the gradients of `weights`, and the activations that only those gradients need."""
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


def expected_ticks(table: CostTable, supernet: Supernet, weights: Tensor) -> Tensor:
    """The mean cost of the paths that `weights` (slots, candidates) would draw, slot by slot."""
    specs = supernet.candidates
    prices, handovers = (
        weights.new_tensor([by_name.get(str(spec), 0) for spec in specs])
        for by_name in (table.blocks, table.handover)
    )
    reads = weights.new_tensor([spec.kind.reads_scores for spec in specs])
    writes = weights.new_tensor([spec.kind.writes_scores for spec in specs])
    total = weights.new_tensor(table.base)
    pending = weights.new_zeros(())  # the expected handover price of the latest attention scores
    for row in weights:
        total = total + row @ (prices + reads * pending)
        pending = row @ (handovers + (1 - writes) * pending)
    return total
