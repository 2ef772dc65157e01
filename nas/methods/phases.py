"""Trains a supernet in alternating phases: weights on one part of the text, logits on the rest.

The logits are the architecture parameters, one for each slot and candidate. The schedule is that of
Mandava, Migacz and Fit Florea, "Pay Attention when Required" (2020), arXiv:2009.04534.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...evaluate.runtime import rehearsal
from ...evaluate.runtime.world import SINGLE_PROCESS, World
from ...evaluate.training.checkpoint_files import NotFiniteError, State
from ...evaluate.training.checkpointer import Loop
from ...evaluate.training.dataloader import Batches, DataLoader
from ...evaluate.training.loggers import Entry
from ...evaluate.training.loop import LossLog
from ...evaluate.training.optim import optimizer_state, restore_optimizer
from ...evaluate.training.trainer import Trainer
from ...search_spaces import InputError
from ...supernet import Supernet
from ...supernet.network import Route
from ..config.search import ARCHITECTURE, WARM_UP, WEIGHTS, PhaseConfig
from ..costs.space import Space, SupernetPath


class Method(ABC):
    """How routes are drawn, and how the logits get their gradient."""

    mixes = False  # whether a route holds all candidates

    def __init__(self, supernet: Supernet, space: Space, settings: PhaseConfig) -> None:
        self.supernet, self.space, self.settings = supernet, space, settings
        self.temperature = settings.temperature[0]
        self.host_logits: np.ndarray | None = None  # a CPU copy: weight steps need no device sync

    @abstractmethod
    def route(self) -> Route:
        """A route for one step on the weights."""

    @abstractmethod
    def logits_gradient(self, loader: DataLoader, trainer: Trainer) -> Tensor:
        """Set the gradient of the logits, and of nothing else, from the next batch of `loader`.

        All ranks get the same gradient. Returns this rank's share of the batch's loss.
        """

    @abstractmethod
    def state(self) -> State:
        """The random state, and whatever else later steps depend on."""

    @abstractmethod
    def restore(self, state: State) -> None: ...

    @abstractmethod
    def probabilities(self) -> np.ndarray:
        """(slots, candidates), without noise."""

    def converged(self, phase_steps: int, step_in_phase: int) -> bool:
        return False

    def logits(self) -> np.ndarray:
        if self.host_logits is None:
            self.host_logits = self.supernet.logits.detach().cpu().numpy().astype(np.float64)
        return self.host_logits


def plan(steps: int, settings: PhaseConfig) -> list[tuple[str, int]]:
    """The phases in order, with their lengths. However few the steps, both kinds get some."""
    frozen = min(max(1, round(settings.frozen * steps)), steps - 1)
    phases = [(WARM_UP, frozen)]
    cycles = min(settings.cycles, steps - frozen)
    for number in range(cycles):
        cycle = len(range(frozen + number, steps, cycles))  # the rest, dealt out evenly
        on_logits = max(1, math.ceil(round(settings.share * cycle, 6)))
        phases += [(WEIGHTS, cycle - on_logits), (ARCHITECTURE, on_logits)]
    return [(phase, length) for phase, length in phases if length]


class Alternation(Loop):
    """The supernet's training loop: one optimizer for the weights, and one for the logits."""

    def __init__(
        self,
        method: Method,
        fitted: Batches,
        held_out: Batches,
        world: World = SINGLE_PROCESS,
        rules: Sequence[SupernetPath] = (),
    ) -> None:
        """`rules` are the rule-made paths, which take turns in `rule_share` of the weight steps."""
        settings, supernet = method.settings, method.supernet
        self.method, self.rules = method, rules if settings.rule_share else ()
        self.steps = fitted.recipe.steps
        phases = plan(self.steps, settings)
        self.schedule = [(phase, length, k) for phase, length in phases for k in range(length)]
        weight_steps = sum(length for phase, length in phases if phase != ARCHITECTURE)
        recipe = fitted.recipe.model_copy(update={"steps": weight_steps})
        all_blocks = method.mixes and not self.rules
        self.trainer = Trainer(supernet, replace(fitted, recipe=recipe), world, all_blocks)
        self.loader = DataLoader(held_out, world)
        self.optimizer = torch.optim.Adam(
            [supernet.logits], settings.lr, weight_decay=settings.weight_decay
        )
        self.log = LossLog(supernet.device, world)
        self.steps_done = 0
        self.metrics = []
        self.converged = False

    @property
    def finished(self) -> bool:
        return self.converged or self.steps_done == self.steps

    def step(self) -> None:
        method = self.method
        phase, length, k = self.schedule[self.steps_done]
        first, last = method.settings.temperature
        method.temperature = first * (last / first) ** (self.steps_done / (self.steps - 1))
        self.log.add(self.update(phase))
        self.steps_done += 1
        # A dry run cannot know when the logits would settle.
        self.converged = (
            phase == ARCHITECTURE and method.converged(length, k) and not rehearsal.current()
        )
        if self.converged or k == length - 1 or self.log.due(self.steps_done, self.steps):
            self.metrics.append(self._entry(self.steps_done, phase, self.log.take()))

    @property
    def steps_left(self) -> int:
        return self.steps - self.steps_done

    def skip(self, steps: int) -> int:
        if steps and not self.metrics:  # The plots need an entry before the last.
            self.metrics.append(self._entry(self.steps_done, WARM_UP, self.log.take()))
        self.steps_done += steps
        return self.trainer.step_tokens

    def update(self, phase: str) -> Tensor:
        if phase != ARCHITECTURE:
            return self.trainer.step(self._route())
        with self.trainer.matmul_precision():
            loss = self.method.logits_gradient(self.loader, self.trainer)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.method.host_logits = None
        if not np.isfinite(self.method.logits()).all():
            raise NotFiniteError("the loss on held-out text is not finite")
        return loss

    def state(self) -> State:
        return {
            "step": self.steps_done,
            "converged": self.converged,
            "losses": self.log.state(),
            "metrics": self.metrics,
            "weights": self.trainer.state(),
            "optimizer": optimizer_state(self.optimizer, self.method.supernet),
            "feed": self.loader.state(),  # the stored name of the data loader's state
            "method": self.method.state(),
            "temperature": self.method.temperature,
        }

    def restore(self, state: State) -> None:
        method = self.method
        self.steps_done, self.converged = state["step"], state["converged"]
        self.log.restore(state["losses"])
        self.metrics = state["metrics"]
        self.trainer.restore(state["weights"])
        restore_optimizer(self.optimizer, method.supernet, state["optimizer"])
        self.loader.restore(state["feed"], method.supernet.device)
        method.restore(state["method"])
        method.temperature = state["temperature"]
        method.host_logits = None

    def describe(self, entry: Entry) -> str:
        return "loss {loss:.3f}  {phase}  {architecture}".format(**entry)

    def diverged(self, what: str) -> InputError:
        return self.trainer.diverged(what, self.steps_done)

    def _route(self) -> Route:
        share, step = self.method.settings.rule_share, self.trainer.steps_done
        if self.rules and (turn := int(share * step)) < int(share * (step + 1)):
            return self.method.supernet.single(self.rules[turn % len(self.rules)])
        return self.method.route()

    def _entry(self, step: int, phase: str, loss: float) -> Entry:
        method = self.method
        return {
            "step": step,
            "phase": phase,
            "loss": loss,
            "lr": self.trainer.learning_rate,
            "temperature": method.temperature,
            "architecture": str(method.space.architecture(method.space.best(method.logits())[0])),
            "probabilities": method.probabilities().round(4).tolist(),
        }
