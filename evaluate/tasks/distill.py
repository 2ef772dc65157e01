"""Tasks on a pretrained model: its loss on windows of a text, and healing by distillation.

Healing distils the original model (the teacher) into the pruned one (the student). It trains the
norms' gains, the biases, and a LoRA for each matrix, which is merged after training.

Hinton et al., "Distilling the Knowledge in a Neural Network", 2015.
Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021, arXiv:2106.09685.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from transformers.pytorch_utils import Conv1D

from ...search_spaces import InputError
from ...supernet.heads import precise
from ...supernet.pretrained.loading import cast
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config import MASKED_SHARE, HealConfig, TrainConfig
from ..training.checkpointer import Entry, State
from ..training.dataloader import Batch, Batches
from ..training.trainer import DivergedError, ModuleTrainer, Training

TOKENS_AT_ONCE = 512  # in a batch for evaluation


class WindowBatch(NamedTuple):
    tokens: Tensor  # (B, n), as the model gets them
    scored: Tensor  # (B, n): true at the positions that have a target
    targets: Tensor  # one for each of those positions


class TextWindows:
    """A text's non-overlapping windows, shuffled by `seed`. Numbers past the last wrap round.

    Each has `length` tokens, including the special tokens that the tokenizer puts round a text.
    """

    def __init__(
        self, text: np.ndarray, tokenizer: Any, length: int, masked: bool, seed: int, name: str
    ) -> None:
        self.text = text
        self.length = length
        self.masked = masked
        self.seed = seed
        self.mask = tokenizer.mask_token_id
        if masked and self.mask is None:
            raise InputError(
                "The tokenizer has no mask token, which a masked language model needs."
            )
        sample = tokenizer("a", return_special_tokens_mask=True)
        ordinary = np.flatnonzero(np.array(sample["special_tokens_mask"]) == 0)
        self.prefix = sample["input_ids"][: ordinary[0]]
        self.suffix = sample["input_ids"][ordinary[-1] + 1 :] if masked else []
        self.inner = length - len(self.prefix) - len(self.suffix)  # tokens of text in a window
        self.targets = max(1, round(MASKED_SHARE * self.inner)) if masked else self.inner
        self.count = (len(text) - 1) // self.inner
        if self.count < 1:
            raise InputError(
                f"The {name} text has {len(text):,} tokens, too few for one window of {length}. "
                "Give more text, or lower prune.window."
            )
        self.order = np.random.default_rng(seed).permutation(self.count)

    def get(self, numbers: Sequence[int]) -> WindowBatch:
        rows = [self._window(number) for number in numbers]
        tokens, scored, targets = (
            torch.from_numpy(np.stack(part)) for part in zip(*rows, strict=True)
        )
        return WindowBatch(tokens, scored, targets[scored])

    def batches(self, numbers: range) -> Iterator[WindowBatch]:
        size = max(1, TOKENS_AT_ONCE // self.length)
        return (self.get(numbers[k : k + size]) for k in range(0, len(numbers), size))

    def _window(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        start = self.order[number % self.count] * self.inner
        size = self.inner if self.masked else self.inner + 1  # One more is the last target.
        words = self.text[start : start + size]
        row = np.array([*self.prefix, *words, *self.suffix], np.int64)
        if not self.masked:
            return row[:-1], np.arange(self.length) >= len(self.prefix), row[1:]
        scored = np.zeros(self.length, bool)
        random = np.random.default_rng([self.seed, number])
        scored[len(self.prefix) + random.choice(self.inner, self.targets, replace=False)] = True
        return np.where(scored, self.mask, row), scored, row


def log_probabilities(supernet: PretrainedSupernet, hidden: Tensor, batch: WindowBatch) -> Tensor:
    """(targets, vocabulary)."""
    return precise(supernet.head(hidden[batch.scored.to(hidden.device)])).log_softmax(-1)


def target_loss(log_probs: Tensor, batch: WindowBatch) -> Tensor:
    return torch.nn.functional.nll_loss(log_probs, batch.targets.to(log_probs.device))


@torch.inference_mode()
def path_losses(
    supernet: PretrainedSupernet, text_windows: TextWindows, numbers: range, paths: Sequence[Kept]
) -> list[float]:
    """Each path's loss on the windows `numbers`, in nats a token."""
    totals = np.zeros(len(paths))
    for batch in text_windows.batches(numbers):
        for index, hidden in supernet.each_hidden(batch.tokens, paths):
            loss = target_loss(log_probabilities(supernet, hidden, batch), batch)
            totals[index] += loss.item() * len(batch.tokens)
    return (totals / len(numbers)).tolist()


@torch.inference_mode()
def path_damage(
    supernet: PretrainedSupernet, text_windows: TextWindows, numbers: range, paths: Sequence[Kept]
) -> list[list[float]]:
    """For each path, its rise in loss over the unpruned model, and its KL divergence from it."""
    totals = np.zeros((1 + len(paths), 2))
    for batch in text_windows.batches(numbers):
        for index, hidden in supernet.each_hidden(batch.tokens, [supernet.whole, *paths]):
            log_probs = log_probabilities(supernet, hidden, batch)
            if index == 0:
                original = log_probs.exp()
            # Row by row, because one long sum in float32 would drown the small differences.
            cross_entropy = -(original[:, None] @ log_probs[..., None]).mean()
            loss = target_loss(log_probs, batch)
            totals[index] += len(batch.tokens) * np.array([loss.item(), cross_entropy.item()])
    return ((totals[1:] - totals[0]) / len(numbers)).tolist()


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


def _predict(supernet: PretrainedSupernet, kept: Kept, batch: WindowBatch) -> Tensor:
    return log_probabilities(supernet, supernet.hidden(batch.tokens, kept), batch)


class Student(nn.ModuleList):
    """The pruned model. Its submodules are only what healing trains.

    It shares the teacher's frozen matrices, so they are in memory only once.
    """

    def __init__(self, teacher: PretrainedSupernet, kept: Kept, rank: int) -> None:
        model = teacher.model
        matrices = {id(weight): weight for weight in model.parameters() if weight.ndim > 1}
        student = PretrainedSupernet(copy.deepcopy(model, matrices), teacher.length)
        used = nn.ModuleList(m for k, stays in enumerate(kept) if stays for m in student.modules(k))
        layers = [m for m in used.modules() if isinstance(m, nn.Linear | Conv1D)]
        adapters = [LoRA(layer, rank).to(model.device) for layer in layers]
        vectors = [w for w in used.append(student.head).parameters() if w.ndim == 1]
        for vector in vectors:
            vector.data = vector.data.float()
        super().__init__([*adapters, nn.ParameterList(vectors)])
        self.requires_grad_()
        self.teacher = teacher
        self.supernet = student
        self.kept = kept
        self.hooked = [
            (layer, adapter, layer.register_forward_hook(adapter.add))
            for layer, adapter in zip(layers, adapters, strict=True)
        ]

    def forward(self, batch: WindowBatch) -> Tensor:
        """The mean KL divergence of its predictions from the teacher's."""
        teacher = self.teacher
        model = teacher.model
        with torch.no_grad():
            target = _predict(teacher, teacher.whole, batch)
        with torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16):
            log_probs = _predict(self.supernet, self.kept, batch)
        return kl_div(log_probs, target, reduction="batchmean", log_target=True)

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
    scored: Tensor = field(kw_only=True)

    def losses(self, network: Any, memory: Any = None, route: Any = None) -> Tensor:
        return network(WindowBatch(self.tokens, self.scored, self.targets))[None]


class _DistillationBatches(Batches):
    """Its items are `TextWindows`."""

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.items.count / self.recipe.batch_size)

    def take(self, step: int, rows: slice) -> Batch:
        size = self.recipe.batch_size
        tokens, scored, targets = self.items.get(range(step * size, (step + 1) * size)[rows])
        return _DistillationBatch(tokens, targets, len(tokens) / size, scored=scored)


class Healing(Training[Student]):
    """The training loop that distils `teacher` into the student with the blocks `kept`."""

    def __init__(
        self, teacher: PretrainedSupernet, kept: Kept, windows: TextWindows, settings: HealConfig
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
        student = Student(teacher, kept, settings.rank)
        batches = _DistillationBatches(windows, recipe, windows.seed)
        super().__init__(ModuleTrainer(student, list(student.parameters()), batches))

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
        return f"divergence from the original {entry['loss']:.3f}"

    def diverged(self, what: str) -> InputError:
        return DivergedError(
            f"Healing diverged by step {self.steps_done}: {what}. Most likely prune.heal.lr "
            f"({self.trainer.recipe.lr:g}) is too high."
        )
