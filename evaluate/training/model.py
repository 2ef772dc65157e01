"""Trains one model."""

import time

import torch

from ...search_spaces import Architecture, InputError
from ...supernet import Model, ModelConfig, admin
from ..runtime.progress import Bar
from ..runtime.world import ALONE, Team
from .checkpointer import Entry, Loop, Workspace
from .checkpoints import State
from .dataloader import Batches
from .trainer import LossLog, Trainer

_PROFILED_ROWS = 16


class Training(Loop):
    def __init__(self, model: Model, batches: Batches, team: Team = ALONE) -> None:
        self.model = model
        self.trainer = Trainer(model, batches, team)
        self.log = LossLog(model.device, team)
        self.last_step = batches.recipe.steps
        self.steps_done, self.metrics = 0, []
        self.seconds = 0.0  # in steps, over all sittings

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.last_step

    def step(self) -> None:
        started = time.perf_counter()
        self.log.add(self.trainer.step())
        self.steps_done += 1
        if self.log.due(self.steps_done, self.last_step):
            rate = self.trainer.learning_rate
            self.metrics.append({"step": self.steps_done, "loss": self.log.take(), "lr": rate})
        self.seconds += time.perf_counter() - started

    def state(self) -> State:
        own = {"losses": self.log.state(), "metrics": self.metrics, "seconds": self.seconds}
        return own | self.trainer.state()

    def restore(self, state: State) -> None:
        self.trainer.restore(state)
        self.log.restore(state["losses"])
        self.steps_done, self.metrics = state["step"], state["metrics"]
        self.seconds = state["seconds"]

    def describe(self, entry: Entry) -> str:
        return f"loss {entry['loss']:.3f}  {self.model.architecture}"

    def diverged(self, what: str) -> InputError:
        return self.trainer.diverged(what, self.steps_done)


def train_model(
    architecture: Architecture,
    config: ModelConfig,
    vocabulary: int,
    batches: Batches,
    device: torch.device,
    workspace: Workspace,
    bar: Bar,
    name: str = "train",
) -> Training:
    """From scratch, with the seed and the recipe of `batches`."""
    torch.manual_seed(batches.seed)
    model = Model(architecture, config, vocabulary).to(device)
    if config.admin:
        first = batches.take(0, slice(0, min(batches.recipe.batch_size, _PROFILED_ROWS)))
        admin.profile(model, lambda: first.losses(model))
    training = Training(model, batches, workspace.team)
    workspace.drive(name, training, bar)
    training.model.eval()
    return training
