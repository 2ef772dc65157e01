"""Distils a pretrained model into its pruned self, through few parameters.

Those are the gains and biases, and a low-rank change to each matrix that is merged in at the end.
"""

import copy
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from transformers.pytorch_utils import Conv1D

from ...search_spaces import InputError
from ...supernet.pretrained.loading import cast
from ...supernet.pretrained.supernet import Kept, Slots
from ..config import HealConfig, TrainConfig
from ..runtime.world import ALONE
from ..training.checkpointer import Entry, Loop
from ..training.checkpoints import State
from ..training.optim import build_optimizer, learning_rate, optimizer_state, restore_optimizer
from ..training.trainer import DivergedError, LossLog
from .excerpts import Excerpt, Excerpts, log_probabilities


class _Adapter(nn.Module):
    def __init__(self, layer: nn.Linear | Conv1D, rank: int) -> None:
        super().__init__()
        self.transposed = isinstance(layer, nn.Linear)  # GPT-2's matrices are (inputs, outputs).
        inputs, outputs = layer.weight.T.shape if self.transposed else layer.weight.shape
        self.down = nn.Parameter(torch.randn(inputs, rank) * inputs**-0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def add(self, _: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
        return output + given[0] @ self.down @ self.up

    def change(self) -> Tensor:
        change = self.down @ self.up
        return change.T if self.transposed else change


def _predict(slots: Slots, kept: Kept, excerpt: Excerpt) -> Tensor:
    return log_probabilities(slots, slots.hidden(excerpt.tokens, kept), excerpt)


class Healing(Loop):
    """The teacher stays as it is. The student shares its matrices, so the model is held once."""

    def __init__(
        self, teacher: Slots, kept: Kept, excerpts: Excerpts, settings: HealConfig
    ) -> None:
        self.teacher, self.kept, self.excerpts = teacher, kept, excerpts
        model = teacher.model
        matrices = {id(weight): weight for weight in model.parameters() if weight.ndim > 1}
        self.student = student = Slots(copy.deepcopy(model, matrices), teacher.length)
        used = nn.ModuleList(m for k, stays in enumerate(kept) if stays for m in student.modules(k))
        self.layers = [m for m in used.modules() if isinstance(m, nn.Linear | Conv1D)]
        torch.manual_seed(excerpts.seed)
        self.adapters = [_Adapter(layer, settings.rank).to(model.device) for layer in self.layers]
        pairs = zip(self.layers, self.adapters, strict=True)
        self.hooks = [layer.register_forward_hook(adapter.add) for layer, adapter in pairs]
        vectors = [w for w in used.append(student.head).parameters() if w.ndim == 1]
        for vector in vectors:
            vector.data = vector.data.float()
        self.learned = nn.ModuleList([*self.adapters, nn.ParameterList(vectors)]).requires_grad_()
        self.recipe = TrainConfig(
            steps=settings.steps,
            batch_size=settings.batch_size,
            lr=settings.lr,
            warmup=settings.steps // 20,
            hold=0,
            weight_decay=0,
        )
        self.optimizer = build_optimizer(list(self.learned.parameters()), self.recipe)
        self.log = LossLog(model.device, ALONE)
        self.steps_done, self.metrics, self.seconds = 0, [], 0.0

    @property
    def finished(self) -> bool:
        return self.steps_done == self.recipe.steps

    def step(self) -> None:
        started, size, teacher = time.perf_counter(), self.recipe.batch_size, self.teacher
        rate, model = learning_rate(self.recipe, self.steps_done), teacher.model
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        excerpt = self.excerpts.get(range(self.steps_done * size, (self.steps_done + 1) * size))
        with torch.no_grad():
            wanted = _predict(teacher, teacher.whole, excerpt)
        with torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16):
            found = _predict(self.student, self.kept, excerpt)
        loss = kl_div(found, wanted, reduction="batchmean", log_target=True)
        loss.backward()
        nn.utils.clip_grad_norm_(self.learned.parameters(), self.recipe.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.log.add(loss.detach())
        self.steps_done += 1
        if self.log.due(self.steps_done, self.recipe.steps):
            entry = {
                "step": self.steps_done,
                "phase": "healing",
                "loss": self.log.take(),
                "lr": rate,
            }
            self.metrics.append(entry)
        self.seconds += time.perf_counter() - started

    @torch.no_grad()
    def merged(self) -> Slots:
        """The student as a plain model. No step can follow."""
        dtype = self.teacher.model.dtype
        for layer, adapter, hook in zip(self.layers, self.adapters, self.hooks, strict=True):
            hook.remove()
            layer.weight = nn.Parameter((layer.weight + adapter.change()).to(dtype))
        cast(self.student.model, dtype).requires_grad_(False)
        return self.student

    def state(self) -> State:
        return {
            "step": self.steps_done,
            "weights": self.learned.state_dict(),
            "optimizer": optimizer_state(self.optimizer, self.learned),
            "losses": self.log.state(),
            "metrics": self.metrics,
            "seconds": self.seconds,
        }

    def restore(self, state: State) -> None:
        self.learned.load_state_dict(state["weights"])
        restore_optimizer(self.optimizer, self.learned, state["optimizer"])
        self.log.restore(state["losses"])
        self.steps_done, self.metrics = state["step"], state["metrics"]
        self.seconds = state["seconds"]

    def describe(self, entry: Entry) -> str:
        return f"divergence from the original {entry['loss']:.3f}"

    def diverged(self, what: str) -> InputError:
        return DivergedError(
            f"Healing diverged by step {self.steps_done}: {what}. Most likely prune.heal.lr "
            f"({self.recipe.lr:g}) is too high."
        )
