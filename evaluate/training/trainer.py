"""The one training step, for pretraining, fine-tuning, supernets, the race and healing.

`ModuleTrainer` makes one step, and `Trainer` adds what a network of blocks needs. Autocast, DDP or
FSDP2, compilation, activation checkpointing and CUDA graphs are all applied here, outside the
network.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...supernet import Supernet
from ...supernet.network import N, Route
from ...supernet.route import route_runner, run_block
from ..runtime.world import SINGLE_PROCESS, World
from .checkpoint_files import State, placed_like
from .checkpointer import DivergedError
from .compile import Compiled, compiles, compiling
from .cuda_graph import GraphedStep, is_worth_capturing
from .dataloader import Batches, DataLoader, MicroBatch
from .optim import (
    build_optimizer,
    learning_rate,
    optimizer_state,
    restore_optimizer,
    set_learning_rate,
)
from .sharding import Shards, is_sharded_in

M = TypeVar("M", bound=nn.Module)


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
        shards: Shards | None = None,  # if the weights are sharded already
    ) -> None:
        self.network = network
        self.shards = shards
        self.weights = weights
        self.world = world
        self.recipe = batches.recipe
        self.device = weights[0].device
        self.precision = self.recipe.precision_on(self.device)
        self.loaders = [
            DataLoader(replace(batches, recipe=phase), world) for phase in self.recipe.phases
        ]
        self.optimizer = build_optimizer(self.weights, self.recipe, matrices)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")
        self.objective: nn.Module = _Objective(self)
        if world.size > 1 and not shards:
            self.objective = DistributedDataParallel(
                self.objective, find_unused_parameters=unused_weights
            )
        self.steps_done = 0
        self.step_tokens = 0  # of the latest step, on all ranks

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
        return self._update(self._next_batch(), route)

    def launch(self) -> None:
        """Start the next `step` on the device, if it can run there beside those of other models."""

    def whole(self) -> M:
        """The network, or a copy with whole weights if they are sharded. All ranks must call it."""
        return self.shards.whole_copy(self.network) if self.shards else self.network

    def close(self) -> None:
        """After the last step: sharded weights become whole again."""
        if self.shards:
            self.optimizer.state.clear()
            self.shards.gather()
            self.shards = None

    def _next_batch(self) -> list[MicroBatch]:
        if not self.network.training:
            self.network.train()
        self.steps_done += 1
        set_learning_rate(self.optimizer, self.learning_rate)
        micro_batches = self.loader.next()
        self.step_tokens = self.world.size * sum(
            part.batch.tokens.numel() for part in micro_batches
        )
        return micro_batches

    def _update(self, micro_batches: list[MicroBatch], route: Route | None = None) -> Tensor:
        losses = []
        for micro_batch in micro_batches:
            with self._gradient_sync(micro_batch is micro_batches[-1]), self.matmul_precision():
                self.seed_dropout(self.loader, micro_batch)
                loss = partial(self.objective, micro_batch, route)
                losses.append(self.shards(loss) if self.shards else loss())
                # DDP and FSDP2 average gradients over the ranks, but the shares must be summed.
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
        if self.precision != "float32":
            casting = torch.autocast(self.device.type, getattr(torch, self.precision))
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
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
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
                tensor.copy_(placed_like(tensor, state["network"][name]))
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
        self,
        network: N,
        batches: Batches,
        world: World = SINGLE_PROCESS,
        all_blocks: bool = True,
        device: torch.device | None = None,
    ) -> None:
        """`all_blocks` says whether every step's route runs every block.

        The network is moved to `device`. With `train.shard`, only this rank's shards ever are.
        """
        recipe, blocks, shards = batches.recipe, network.each_block(), None
        device = device or network.device
        precision = recipe.precision_on(device)
        if is_sharded_in(network, recipe, world.size):
            dtype = None if precision == "float32" else getattr(torch, precision)
            shards = Shards([network], blocks, device, dtype)
        elif network.device != device:
            network.to(device)
        weights = network.weights() if isinstance(network, Supernet) else list(network.parameters())
        # Without attention, the position weights get no gradient, nor does a kept pooler.
        attention = [block.attends and not block.recurrent for block in blocks]
        all_used = all(block.static for block in blocks) and any(attention)
        all_used &= all_blocks and not network.config.pooler
        matrices = [matrix for block in blocks for matrix in block.matrices()]
        super().__init__(network, weights, batches, world, not all_used, matrices, shards)
        self.compiled = Compiled(recipe.compile is True) if compiles(network, batches) else None
        self.graph: GraphedStep | None = None
        if self.compiled and world.size == 1 and is_worth_capturing(network, batches):
            self.graph = GraphedStep(self.optimizer, self.device)

    def step(self, route: Route | None = None) -> Tensor:
        if self.graph and self.graph.is_running:
            return self.graph.join()
        if self.graph and self.compiled and self.compiled.whole and route is None:
            return self.graph(self._update, self._next_batch())
        return super().step(route)

    def launch(self) -> None:
        if self.graph and self.graph.graph:
            self.graph.launch(self._next_batch())

    def go_on_with(self, batches: Batches) -> None:
        """Take another text or schedule from here on. The batches must keep their shape."""
        [loader] = self.loaders
        self.recipe, loader.batches = batches.recipe, batches

    def restore(self, state: State) -> None:
        super().restore(state)
        if self.graph:  # The optimizer's state is in new tensors.
            self.graph = GraphedStep(self.optimizer, self.device)

    def _update(self, micro_batches: list[MicroBatch], route: Route | None = None) -> Tensor:
        loss = super()._update(micro_batches, route)
        self.network.constrain()
        return loss

    def loss(self, micro_batch: MicroBatch, route: Route | None, penalised: bool = False) -> Tensor:
        """If `penalised`, the blocks' auxiliary losses go into the gradient, but not the value."""
        with self._as_trained() if torch.is_grad_enabled() else nullcontext():
            loss = super().loss(micro_batch, route)
        if (penalty := self.network.take_penalty()) is None or not penalised:
            return loss
        return loss + (penalty - penalty.detach()) * micro_batch.batch.share

    @contextmanager
    def _as_trained(self) -> Iterator[None]:
        """Inside, the network runs its blocks and its loss as the recipe says."""
        compiled = self.compiled
        block, loss = (compiled.block, compiled.loss) if compiled else (run_block, None)
        gathering = self.shards.gathering(block) if self.shards else block
        route = route_runner(gathering, self.recipe.activation_checkpointing)
        with self.network.routed_by(route, loss), compiling() if compiled else nullcontext():
            yield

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
