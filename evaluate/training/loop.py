"""The loop of a trainer's steps, with its log, and the training of a new model from scratch."""

import math
import time
from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor

from ...search_spaces import Architecture, InputError
from ...supernet import Model, ModelConfig, admin
from ..runtime.rehearsal import repeated
from ..runtime.world import SINGLE_PROCESS, World
from .checkpoint_files import NotFiniteError, State
from .checkpointer import Loop
from .dataloader import Batches
from .loggers import Entry
from .sharding import is_sharded_in
from .trainer import M, ModuleTrainer, Trainer

_ADMIN_ROWS = 16  # in the batch that Admin initialization profiles


class LossLog:
    """Averages losses between log entries, so that the device is synchronized only at an entry."""

    def __init__(self, device: torch.device, world: World) -> None:
        self.device = device
        self.world = world
        self.losses: list[Tensor] = []  # this rank's shares

    def add(self, loss: Tensor) -> None:
        self.losses.append(loss)

    @staticmethod
    def due(step: int, steps: int) -> bool:
        """Whether to log: about a hundred times a run, and at least every 50 steps."""
        return step == steps or step % min(50, math.ceil(steps / 100)) == 0

    def take(self) -> float:
        """The mean loss since the last entry."""
        loss = self._all_reduce().mean().item()
        self.losses.clear()
        return loss

    def state(self) -> list[float]:
        return self._all_reduce().tolist() if self.losses else []

    def restore(self, state: list[float]) -> None:
        # The state is already summed over the ranks, so all but rank 0 take zeros.
        self.losses = list(torch.tensor(state, device=self.device) * self.world.is_rank0)

    def _all_reduce(self) -> Tensor:
        losses = self.world.sum(torch.stack(self.losses))
        if not math.isfinite(mean := losses.mean().item()):
            raise NotFiniteError(f"the loss is {mean}")
        return losses


class Training(Loop, Generic[M]):
    """A trainer's steps with their log, as a loop that the checkpointer can run."""

    def __init__(self, trainer: ModuleTrainer[M]) -> None:
        self.trainer = trainer
        self.model = trainer.network
        self.log = LossLog(trainer.device, trainer.world)
        self.last_step = trainer.recipe.steps
        self.steps_done = 0
        self.metrics = []
        self.seconds = 0.0  # spent in steps, including those before a resume
        self.every = self.skipped_validations = 0
        self.validate: Callable[[M], Entry] = lambda model: {}

    def watch(self, every: int, validate: Callable[[M], Entry]) -> "Training[M]":
        """Log what `validate` finds, after so many steps and at the end. It must change nothing."""
        self.every, self.validate = every, validate
        return self

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.last_step

    def step(self) -> None:
        started = time.perf_counter()
        self.log.add(self.trainer.step())
        self.steps_done += 1
        validates = self.every and (self.steps_done % self.every == 0 or self.finished)
        if validates or self.log.due(self.steps_done, self.last_step):
            self.metrics.append(self.log_entry())
        self.seconds += time.perf_counter() - started
        if validates:
            with repeated(1 + self.skipped_validations * self.finished):
                self.metrics[-1] |= self.validate(self.trainer.whole())

    @property
    def steps_left(self) -> int:
        return self.last_step - self.steps_done

    def skip(self, steps: int) -> int:
        if self.every:
            self.skipped_validations += (self.steps_done % self.every + steps) // self.every
        self.steps_done += steps
        self.trainer.steps_done += steps
        return self.trainer.step_tokens

    def launch(self) -> None:
        self.trainer.launch()

    def close(self) -> None:
        self.trainer.close()

    def go_on_from(self, earlier: "Training[M]") -> None:
        """Take over the progress of a loop that has run the same trainer."""
        self.steps_done, self.seconds = earlier.steps_done, earlier.seconds
        self.log, self.metrics = earlier.log, earlier.metrics

    def log_entry(self) -> Entry:
        return {"step": self.steps_done, "loss": self.log.take(), "lr": self.trainer.learning_rate}

    def state(self) -> State:
        progress = {"losses": self.log.state(), "metrics": self.metrics, "seconds": self.seconds}
        return progress | self.trainer.state()

    def restore(self, state: State) -> None:
        self.trainer.restore(state)
        self.log.restore(state["losses"])
        self.steps_done, self.metrics = state["step"], state["metrics"]
        self.seconds = state["seconds"]

    def describe(self, entry: Entry) -> str:
        known = (each["valid_loss"] for each in reversed(self.metrics) if "valid_loss" in each)
        valid = next((f", validation {loss:.3f}" for loss in known), "")
        return f"loss {entry['loss']:.3f}{valid}  {getattr(self.model, 'architecture', '')}"

    def diverged(self, what: str) -> InputError:
        return self.trainer.diverged(what, self.steps_done)


def new_training(
    architecture: Architecture,
    config: ModelConfig,
    vocabulary: int,
    batches: Batches,
    device: torch.device,
    world: World = SINGLE_PROCESS,
) -> Training[Model]:
    """Of a new model, with the seed and the recipe of `batches`."""
    torch.manual_seed(batches.seed)
    model = Model(architecture, config, vocabulary)
    if config.admin:
        first = batches.take(0, slice(0, min(batches.recipe.batch_size, _ADMIN_ROWS)))
        if not is_sharded_in(model, batches.recipe, world.size):
            model.to(device)
        admin.profile(model, lambda: first.losses(model))
    return Training(Trainer(model, batches, world, device=device))
