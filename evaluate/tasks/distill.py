"""Healing: distils the original model (the teacher) into the pruned one (the student).

It trains the norms' gains, the biases, and a LoRA for each matrix, which is merged afterwards.
Without a rank for those, it trains all weights.

Hinton et al., "Distilling the Knowledge in a Neural Network", 2015.
Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021, arXiv:2106.09685.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import nll_loss
from transformers.pytorch_utils import Conv1D

from ...search_spaces import InputError
from ...supernet.pretrained.loading import cast
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.route import BlockRunner, route_runner, run_block
from ..config import HealConfig, TrainConfig
from ..runtime.world import SINGLE_PROCESS, World
from ..training.checkpoint_files import State
from ..training.checkpointer import DivergedError
from ..training.dataloader import Batch, Batches, DataLoader
from ..training.loggers import Entry
from ..training.loop import Training
from ..training.sharding import Shards
from ..training.trainer import ModuleTrainer
from .objective import Objective
from .planted import QUARTERS
from .text_windows import WindowBatch, Windows

LONGEST_KEPT_ROW = 2048  # tokens; longer ones get activation checkpointing


class LoRA(nn.Module):
    """A low-rank update to one layer's matrix, applied as a forward hook."""

    def __init__(self, layer: nn.Linear | Conv1D, rank: int) -> None:
        super().__init__()
        self.transposed = isinstance(layer, nn.Linear)  # GPT-2's matrices are (inputs, outputs).
        inputs, outputs = layer.weight.T.shape if self.transposed else layer.weight.shape
        self.down = nn.Parameter(torch.randn(inputs, rank) * inputs**-0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def add(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + inputs[0] @ self.down @ self.up

    def change(self) -> Tensor:
        """The update, in the shape of the layer's weight."""
        change = self.down @ self.up
        return change.T if self.transposed else change


def _relative_error(states: Tensor, wanted: Tensor) -> Tensor:
    """Squared, and for each token of (B, n, d) on its own, since a few have huge states."""
    states, wanted = states.to(wanted.device).float(), wanted.float()
    return ((states - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)).mean()


class Student(nn.ModuleList):
    """A copy of `pruned` that shares its matrices. Its submodules are only what healing trains."""

    def __init__(
        self, teacher: PretrainedNetwork, pruned: PretrainedNetwork, settings: HealConfig
    ) -> None:
        student = pruned.copy()
        layers = [m for m in student.blocks.modules() if isinstance(m, nn.Linear | Conv1D)]
        if rank := settings.rank:
            adapters = [LoRA(layer, rank).to(layer.weight.device) for layer in layers]
            weights = nn.ModuleList([student.blocks, student.head]).parameters()
            trained = [weight for weight in weights if weight.ndim == 1]
        else:
            student = PretrainedNetwork(copy.deepcopy(pruned.model), pruned.slides)
            layers, adapters, trained = [], [], list(student.model.parameters())
        for weight in trained:
            weight.data = weight.data.float()
        super().__init__([*adapters, nn.ParameterList(trained)])
        self.requires_grad_()
        self.networks = teacher, student  # in a tuple, or they would be submodules
        self.settings = settings
        self.run_block: BlockRunner = run_block
        self.hooked = [
            (layer, adapter, layer.register_forward_hook(adapter.add))
            for layer, adapter in zip(layers, adapters, strict=True)
        ]

    def forward(self, batch: WindowBatch, objective: Objective = Windows.objective) -> Tensor:
        """The mean divergence of its predictions from the teacher's, and from the text."""
        teacher, student = self.networks
        # A row that stands in for a longer one needs windows that are shorter too.
        route = student.route_at(batch.positions, batch.tokens.shape[1] // QUARTERS)
        teacher_route = teacher.route_at(batch.positions)
        with teacher.autocast():
            is_long = batch.tokens.shape[1] > LONGEST_KEPT_ROW
            with student.routed_by(route_runner(self.run_block, checkpointing=is_long)):
                states = student.hidden(batch.tokens, route=route)
            predicted = objective.predict(student.head, states, batch.scored)
            if self.settings.cross_entropy == 1 and not self.settings.hidden:
                return nll_loss(predicted.float(), batch.targets.to(predicted.device))
            with torch.no_grad(), teacher.routed_by(route_runner(self.run_block)):
                teacher_states = teacher.hidden(batch.tokens, route=teacher_route)
                wanted = objective.predict(teacher.head, teacher_states, batch.scored)
        loss = objective.divergence(predicted, wanted)
        if share := self.settings.cross_entropy:
            loss = loss.lerp(nll_loss(predicted, batch.targets.to(predicted.device)), share)
        if weight := self.settings.hidden:
            loss = loss + weight * _relative_error(states, teacher_states).to(loss)
        return loss

    def shard(self, batches: Iterable[WindowBatch]) -> Shards:
        """Shard both models and the LoRAs among the ranks, for a training on `batches`."""
        for batch in batches:  # The masks come from a pass of the model, which needs it whole.
            for network in self.networks:
                network.route_at(batch.positions)
                network.embedding.record(batch.tokens.shape[1])
        blocks = [block for network in self.networks for block in network.each_block()]
        shards = Shards([self, *self.networks], blocks, self.networks[0].device)
        self.run_block = shards.gathering(run_block)
        return shards

    @torch.no_grad()
    def merged(self) -> PretrainedNetwork:
        """A plain model, with each LoRA merged into its matrix. Training cannot go on after it."""
        teacher, student = self.networks
        for layer, adapter, hook in self.hooked:
            hook.remove()
            layer.weight = nn.Parameter((layer.weight + adapter.change()).to(teacher.dtype))
        cast(student.model, teacher.dtype).requires_grad_(False)
        return student


@dataclass(frozen=True)
class _DistillationBatch(Batch):
    parts: list[WindowBatch] = field(kw_only=True)
    objective: Objective = field(kw_only=True)
    spare_passes: int = 0  # whose losses do not count

    def losses(self, network: Any, memory: Any = None, route: Any = None) -> Tensor:
        losses = [network(part, self.objective) * len(part.targets) for part in self.parts]
        losses += [0 * network(self.parts[0], self.objective) for _ in range(self.spare_passes)]
        return torch.stack(losses).sum(0, keepdim=True) / len(self.targets)


@dataclass(frozen=True, eq=False)
class _DistillationBatches(Batches):
    """Its items are `Windows`. Those of one length make a part, which takes one pass."""

    in_step: World = SINGLE_PROCESS  # ranks that gather shards, and so must pass equally often

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.items.count / self.recipe.batch_size)

    def take(self, step: int, rows: slice) -> _DistillationBatch:
        size = self.recipe.batch_size
        numbers = range(step * size, (step + 1) * size)[rows]
        parts = list(self.items.batches(numbers))
        targets = torch.cat([part.targets for part in parts])
        share, objective = len(numbers) / size, self.items.objective
        spare = self.in_step.max(len(parts)) - len(parts)
        return _DistillationBatch(
            parts[0].tokens, targets, share, parts=parts, objective=objective, spare_passes=spare
        )


class Healing(Training[Student]):
    """The training loop that distils `teacher` into a copy of `pruned`."""

    def __init__(
        self,
        teacher: PretrainedNetwork,
        pruned: PretrainedNetwork,
        windows: Windows,
        settings: HealConfig,
        world: World = SINGLE_PROCESS,
        shard: bool = False,
    ) -> None:
        recipe = TrainConfig(
            steps=settings.steps,
            batch_size=settings.batch_size,
            lr=settings.lr,
            warmup=settings.steps // 20,
            hold=0,
            weight_decay=0,
            precision="float32",  # `Student` chooses where to autocast.
        )
        torch.manual_seed(windows.seed)
        student = Student(teacher, pruned, settings)
        batches = _DistillationBatches(windows, recipe, windows.seed)
        shards = None
        if shard and world.size > 1:
            [rows] = DataLoader(batches, world).rows
            shards = student.shard(
                part for step in range(settings.steps) for part in batches.take(step, rows).parts
            )
            batches = replace(batches, in_step=world)
        weights = list(student.parameters())
        # The sinks of layers with full attention get no gradient, nor does an unused pooler.
        unused = pruned.slides or not settings.rank
        super().__init__(ModuleTrainer(student, weights, batches, world, unused, shards=shards))

    def log_entry(self) -> Entry:
        return {"step": self.steps_done, "phase": "healing"} | super().log_entry()

    def state(self) -> State:
        """Without the gradient scaler, which is off, and the data loader, which the step fixes."""
        state = super().state()
        del state["scaler"], state["feed"]
        return {"step": state.pop("step"), "weights": state.pop("network")} | state

    def restore(self, state: State) -> None:
        position = {"taken": state["step"], "seen": 0, "inputs": {}}
        super().restore(state | {"network": state["weights"], "scaler": {}, "feed": position})

    def describe(self, entry: Entry) -> str:
        is_mixed = self.model.settings.cross_entropy or self.model.settings.hidden
        name = "loss" if is_mixed else "divergence from the original"
        return f"{name} {entry['loss']:.3f}"

    def diverged(self, what: str) -> InputError:
        return DivergedError(
            f"Healing diverged by step {self.steps_done}: {what}. Most likely prune.heal.lr "
            f"({self.trainer.recipe.lr:g}) is too high."
        )
