"""Tasks on a pretrained model: its loss on windows of a text, and healing by distillation.

Healing distils the original model (the teacher) into the pruned one (the student). It trains the
norms' gains, the biases, and a LoRA for each matrix, which is merged after training.

Hinton et al., "Distilling the Knowledge in a Neural Network", 2015.
Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021, arXiv:2106.09685.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import nll_loss
from transformers.pytorch_utils import Conv1D

from ...search_spaces import InputError
from ...supernet.pretrained.loading import cast
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config import HealConfig, TrainConfig
from ..runtime.world import SINGLE_PROCESS, World
from ..training.checkpointer import Entry, State
from ..training.dataloader import Batch, Batches
from ..training.trainer import DivergedError, ModuleTrainer, Training
from .objective import Objective
from .text_windows import WindowBatch, Windows


@torch.inference_mode()
def path_losses(
    supernet: PretrainedSupernet, text_windows: Windows, numbers: range, paths: Sequence[Kept]
) -> list[float]:
    """Each path's loss on the windows `numbers`, in nats a token."""
    if not text_windows.objective.has_targets:
        return [loss for loss, _ in path_damage(supernet, text_windows, numbers, paths)]
    totals, targets = np.zeros(len(paths)), 0
    for batch in text_windows.batches(numbers):
        for index, hidden in supernet.each_hidden(batch.tokens, paths):
            found = text_windows.objective.predict(supernet.head, hidden, batch.scored)
            totals[index] += nll_loss(found, batch.targets.to(found.device), reduction="sum").item()
        targets += len(batch.targets)
    return (totals / targets).tolist()


@torch.inference_mode()
def path_damage(
    supernet: PretrainedSupernet, text_windows: Windows, numbers: range, paths: Sequence[Kept]
) -> list[list[float]]:
    """For each path, its rise in loss over the unpruned model, and its divergence from it."""
    objective, totals, targets = text_windows.objective, np.zeros((1 + len(paths), 2)), 0
    for batch in text_windows.batches(numbers):
        for index, hidden in supernet.each_hidden(batch.tokens, [supernet.whole, *paths]):
            found = objective.predict(supernet.head, hidden, batch.scored)
            if index == 0:
                measure = objective.against(found, batch.targets)
            totals[index] += len(batch.targets) * np.array(measure(found))
        targets += len(batch.targets)
    return ((totals[1:] - totals[0]) / targets).tolist()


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


def predict(
    supernet: PretrainedSupernet, kept: Kept, batch: WindowBatch, objective: Objective
) -> Tensor:
    return objective.predict(supernet.head, supernet.hidden(batch.tokens, kept), batch.scored)


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    """Squared, and for each token of (B, n, d) on its own, since a few have huge states."""
    found, wanted = found.to(wanted.device).float(), wanted.float()
    return ((found - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)).mean()


class Student(nn.ModuleList):
    """The pruned model. Its submodules are only what healing trains.

    It has the slots `kept` of `start`, by default of the teacher, and shares their matrices.
    `cross_entropy` and `hidden` weigh parts of its loss, as in `HealConfig`.
    """

    def __init__(
        self,
        teacher: PretrainedSupernet,
        kept: Kept,
        rank: int,
        start: PretrainedSupernet | None = None,
        cross_entropy: float = 0,
        hidden: float = 0,
    ) -> None:
        student = (start or teacher).copy()
        used = nn.ModuleList(m for k, stays in enumerate(kept) if stays for m in student.modules(k))
        layers = [m for m in used.modules() if isinstance(m, nn.Linear | Conv1D)]
        adapters = [LoRA(layer, rank).to(layer.weight.device) for layer in layers]
        vectors = [w for w in used.append(student.head).parameters() if w.ndim == 1]
        for vector in vectors:
            vector.data = vector.data.float()
        super().__init__([*adapters, nn.ParameterList(vectors)])
        self.requires_grad_()
        self.teacher = teacher
        self.supernet = student
        self.kept = kept
        self.cross_entropy, self.hidden = cross_entropy, hidden
        self.hooked = [
            (layer, adapter, layer.register_forward_hook(adapter.add))
            for layer, adapter in zip(layers, adapters, strict=True)
        ]

    def forward(self, batch: WindowBatch, objective: Objective = Windows.objective) -> Tensor:
        """The mean divergence of its predictions from the teacher's, and from the text."""
        teacher, student = self.teacher, self.supernet
        with teacher.autocast():
            with torch.no_grad():
                theirs = teacher.hidden(batch.tokens, teacher.whole)
                wanted = objective.predict(teacher.head, theirs, batch.scored)
            ours = student.hidden(batch.tokens, self.kept)
            found = objective.predict(student.head, ours, batch.scored)
        loss = objective.divergence(found, wanted)
        if self.cross_entropy:
            loss = loss.lerp(nll_loss(found, batch.targets.to(found.device)), self.cross_entropy)
        if self.hidden:
            loss = loss + self.hidden * _relative_error(ours, theirs).to(loss)
        return loss

    @torch.no_grad()
    def merged(self) -> PretrainedSupernet:
        """A plain model, with each LoRA merged into its matrix. Training cannot go on after it."""
        dtype = self.teacher.model.dtype
        for layer, adapter, hook in self.hooked:
            hook.remove()
            layer.weight = nn.Parameter((layer.weight + adapter.change()).to(dtype))
        cast(self.supernet.model, dtype).requires_grad_(False)
        return self.supernet


@dataclass(frozen=True)
class _DistillationBatch(Batch):
    parts: list[WindowBatch] = field(kw_only=True)
    objective: Objective = field(kw_only=True)

    def losses(self, network: Any, memory: Any = None, route: Any = None) -> Tensor:
        losses = [network(part, self.objective) * len(part.targets) for part in self.parts]
        return torch.stack(losses).sum(0, keepdim=True) / len(self.targets)


class _DistillationBatches(Batches):
    """Its items are `Windows`."""

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.items.count / self.recipe.batch_size)

    def take(self, step: int, rows: slice) -> Batch:
        size = self.recipe.batch_size
        numbers = range(step * size, (step + 1) * size)[rows]
        parts = list(self.items.batches(numbers))
        targets = torch.cat([part.targets for part in parts])
        share, objective = len(numbers) / size, self.items.objective
        return _DistillationBatch(parts[0].tokens, targets, share, parts=parts, objective=objective)


class Healing(Training[Student]):
    """The training loop that distils `teacher` into the student with the blocks `kept`."""

    def __init__(
        self,
        teacher: PretrainedSupernet,
        kept: Kept,
        windows: Windows,
        settings: HealConfig,
        start: PretrainedSupernet | None = None,
        world: World = SINGLE_PROCESS,
    ) -> None:
        recipe = TrainConfig(
            steps=settings.steps,
            batch_size=settings.batch_size,
            lr=settings.lr,
            warmup=settings.steps // 20,
            hold=0,
            weight_decay=0,
        )
        torch.manual_seed(windows.seed)
        student = Student(
            teacher, kept, settings.rank, start, settings.cross_entropy, settings.hidden
        )
        batches = _DistillationBatches(windows, recipe, windows.seed)
        super().__init__(ModuleTrainer(student, list(student.parameters()), batches, world))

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
        is_mixed = self.model.cross_entropy or self.model.hidden
        name = "loss" if is_mixed else "divergence from the original"
        return f"{name} {entry['loss']:.3f}"

    def diverged(self, what: str) -> InputError:
        return DivergedError(
            f"Healing diverged by step {self.steps_done}: {what}. Most likely prune.heal.lr "
            f"({self.trainer.recipe.lr:g}) is too high."
        )
