"""The one training step and loop, for pretraining, fine-tuning, supernets, the race and healing.

`ModuleTrainer` makes one step, and `Trainer` adds what a network of blocks needs. `Training` is the
loop that the checkpointer runs. Autocast, DDP, compilation and activation checkpointing are all
applied here, outside the network.
"""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Generic, TypeVar
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...search_spaces import Architecture, InputError
from ...supernet import Model, ModelConfig, Supernet, admin
from ...supernet.network import N, Route, run_route
from ..runtime.progress import Bar
from ..runtime.world import SINGLE_PROCESS, World
from .checkpointer import Checkpointer, Entry, Loop, NotFiniteError, State
from .compile import route_runner
from .dataloader import Batches, DataLoader, MicroBatch
from .optim import (
    build_optimizer,
    learning_rate,
    optimizer_state,
    restore_optimizer,
    set_learning_rate,
)

M = TypeVar("M", bound=nn.Module)

_ADMIN_ROWS = 16  # in the batch that Admin initialization profiles


class DivergedError(InputError):
    """The loss or the weights became NaN or infinite."""


class ModuleTrainer(Generic[M]):
    """The training step for any module. Each batch computes its own loss."""

    def __init__(
        self,
        network: M,
        weights: list[nn.Parameter],
        batches: Batches,
        world: World = SINGLE_PROCESS,
        unused_weights: bool = False,  # whether a step may leave some weights without a gradient
        matrices: Collection[Tensor] = (),  # the weights that Muon would train
    ) -> None:
        self.network = network
        self.weights = weights
        self.world = world
        self.recipe = batches.recipe
        self.device = weights[0].device
        self.loaders = [
            DataLoader(replace(batches, recipe=phase), world) for phase in self.recipe.phases
        ]
        self.optimizer = build_optimizer(self.weights, self.recipe, matrices)
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=self.recipe.precision == "float16"
        )
        self.objective: nn.Module = _Objective(self)
        if world.size > 1:
            self.objective = DistributedDataParallel(
                self.objective, find_unused_parameters=unused_weights
            )
        self.steps_done = 0

    @property
    def loader(self) -> DataLoader:
        """The data loader of the phase that the latest step is in."""
        return self.loaders[0 if self.steps_done <= self.loaders[0].batches.recipe.steps else -1]

    @property
    def learning_rate(self) -> float:
        """The learning rate of the latest step."""
        before = 0 if self.loader is self.loaders[0] else self.loaders[0].batches.recipe.steps
        return learning_rate(self.loader.batches.recipe, self.steps_done - before - 1)

    def step(self, route: Route | None = None) -> Tensor:
        """One update. Returns this rank's share of the batch's mean loss, without a device sync."""
        if not self.network.training:
            self.network.train()
        self.steps_done += 1
        set_learning_rate(self.optimizer, self.learning_rate)
        micro_batches = self.loader.next()
        losses = []
        for micro_batch in micro_batches:
            with self._gradient_sync(micro_batch is micro_batches[-1]), self.matmul_precision():
                self.seed_dropout(self.loader, micro_batch)
                losses.append(self.objective(micro_batch, route))
                # DDP averages gradients over the ranks, but the shares must be summed.
                self.scaler.scale(losses[-1] * self.world.size).backward()
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.weights, self.recipe.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return torch.stack(losses).detach().sum()

    def loss(self, micro_batch: MicroBatch, route: Route | None, penalised: bool = False) -> Tensor:
        """The micro-batch's share of its batch's mean loss, in the recipe's precision."""
        casting: AbstractContextManager = nullcontext()
        if (precision := self.recipe.precision) != "float32":
            casting = torch.autocast(self.device.type, getattr(torch, precision))
        with casting:
            return micro_batch.loss(self.network, route)

    @contextmanager
    def matmul_precision(self) -> Iterator[None]:
        """Turn on TF32 if the recipe asks. The switch is global, and evaluation must not get it."""
        if not self.recipe.tf32:
            yield
            return
        matmul = torch.backends.cuda.matmul
        before, matmul.allow_tf32 = matmul.allow_tf32, True
        try:
            yield
        finally:
            matmul.allow_tf32 = before

    def seed_dropout(self, loader: DataLoader, micro_batch: MicroBatch) -> None:
        """Seed dropout from (seed, step, row), so that no RNG state is saved or sent to ranks."""
        key = loader.batches.seed, loader.taken, micro_batch.first_row, loader is self.loader
        seed = hash(key) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type in ("cuda", "mps"):
            getattr(torch, self.device.type).manual_seed(seed)

    def state(self) -> State:
        named = [*self.network.named_parameters(), *self.network.named_buffers()]
        return {
            "step": self.steps_done,
            "network": dict(named),
            "optimizer": optimizer_state(self.optimizer, self.network),
            "scaler": self.scaler.state_dict(),
            "feed": self.loader.state(),  # the data loader's stored key
        }

    def restore(self, state: State) -> None:
        self.steps_done = state["step"]
        with torch.no_grad():
            for name, tensor in (*self.network.named_parameters(), *self.network.named_buffers()):
                tensor.copy_(state["network"][name])
        restore_optimizer(self.optimizer, self.network, state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        self.loader.restore(state["feed"], self.device)

    def diverged(self, what: str, step: int) -> DivergedError:
        return DivergedError(f"Training diverged by step {step}: {what}. {self._advice()}")

    def _advice(self) -> str:
        recipe = self.recipe
        muon = f" or train.muon_lr ({recipe.muon_lr:g})" if recipe.optimizer == "muon" else ""
        return f"Most likely train.lr ({recipe.lr:g}){muon} is too high."

    def _gradient_sync(self, wanted: bool) -> AbstractContextManager:
        """With gradient accumulation, DDP need only all-reduce after the last micro-batch."""
        if isinstance(self.objective, DistributedDataParallel) and not wanted:
            return self.objective.no_sync()
        return nullcontext()


class Trainer(ModuleTrainer[N]):
    """For a network of blocks: adds compilation, and the blocks' auxiliary losses and constraints.

    A supernet's logits are left to the search's own optimizer.
    """

    def __init__(
        self, network: N, batches: Batches, world: World = SINGLE_PROCESS, all_blocks: bool = True
    ) -> None:
        """`all_blocks` says whether every step's route runs every block."""
        weights = network.weights() if isinstance(network, Supernet) else list(network.parameters())
        blocks = network.each_block()
        # Without attention, the position weights get no gradient, nor does a kept pooler.
        attention = [block.attends and not block.recurrent for block in blocks]
        all_used = all(block.static for block in blocks) and any(attention)
        all_used &= all_blocks and not network.config.pooler
        matrices = [matrix for block in blocks for matrix in block.matrices()]
        super().__init__(network, weights, batches, world, not all_used, matrices)
        self.run_route = route_runner(network, self.recipe)

    def step(self, route: Route | None = None) -> Tensor:
        loss = super().step(route)
        self.network.constrain()
        return loss

    def loss(self, micro_batch: MicroBatch, route: Route | None, penalised: bool = False) -> Tensor:
        """If `penalised`, the blocks' auxiliary losses go into the gradient, but not the value."""
        with self.network.routed_by(self.run_route if torch.is_grad_enabled() else run_route):
            loss = super().loss(micro_batch, route)
        if (penalty := self.network.take_penalty()) is None or not penalised:
            return loss
        return loss + (penalty - penalty.detach()) * micro_batch.batch.share

    def _advice(self) -> str:
        recipe = self.recipe
        cause = super()._advice()
        if recipe.precision == "float16":
            return (
                "Most likely float16 overflowed: set train.precision=bfloat16, or lower train.lr."
            )
        if not recipe.clip:
            return f"{cause} Lower it, or limit the gradient with train.clip=1."
        if self.steps_done <= max(100, recipe.warmup):
            return f"{cause} Lower it, or raise train.warmup."
        if self.network.config.norm == "post":
            stable = "model.admin=true or model.norm=pre, which are more stable"
            return f"{cause} Lower it, or set {stable}."
        return cause


class _Objective(nn.Module):
    """What DDP wraps: the weights without a supernet's logits, and the loss as `forward`."""

    def __init__(self, trainer: ModuleTrainer) -> None:
        super().__init__()
        self.weights = nn.ParameterList(trainer.weights)
        self.loss = WeakMethod(trainer.loss)  # A cycle would keep a finished training in memory.

    def forward(self, micro_batch: MicroBatch, route: Route | None) -> Tensor:
        return self.loss()(micro_batch, route, True)  # type: ignore[misc]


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

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.last_step

    def step(self) -> None:
        started = time.perf_counter()
        self.log.add(self.trainer.step())
        self.steps_done += 1
        if self.log.due(self.steps_done, self.last_step):
            self.metrics.append(self.log_entry())
        self.seconds += time.perf_counter() - started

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
        return f"loss {entry['loss']:.3f}  {getattr(self.model, 'architecture', '')}"

    def diverged(self, what: str) -> InputError:
        return self.trainer.diverged(what, self.steps_done)


def train_model(
    architecture: Architecture,
    config: ModelConfig,
    vocabulary: int,
    batches: Batches,
    device: torch.device,
    checkpointer: Checkpointer,
    bar: Bar,
    name: str = "train",
) -> Training[Model]:
    """Train a new model from scratch, with the seed and the recipe of `batches`."""
    torch.manual_seed(batches.seed)
    model = Model(architecture, config, vocabulary).to(device)
    if config.admin:
        first = batches.take(0, slice(0, min(batches.recipe.batch_size, _ADMIN_ROWS)))
        admin.profile(model, lambda: first.losses(model))
    training = Training(Trainer(model, batches, checkpointer.world))
    checkpointer.run_loop(name, training, bar)
    training.model.eval()
    return training
