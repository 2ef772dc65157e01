"""A training step of transformers' Qwen3, with parsearch's batches, clipping and optimizer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import Qwen3Config, Qwen3ForCausalLM

from ...evaluate.training.dataloader import DataLoader, TextBatches
from ...evaluate.training.optim import build_optimizer
from ...search_spaces.transfer import to_device
from ...supernet import ModelConfig


@dataclass
class Qwen3Step:
    """With `fused`, Muon gets Q, K and V as one matrix and the gate and up projections as another.

    That is as in parsearch. Without it, it gets transformers' seven smaller matrices.
    """

    shape: ModelConfig
    layers: int
    vocabulary: int
    batches: TextBatches
    device: torch.device
    fused: bool = False
    compiled: bool = False  # each layer, and the head with the loss

    def __post_init__(self) -> None:
        self.model = Qwen3ForCausalLM(self._config()).train().to(self.device)
        self.loader = DataLoader(self.batches)
        self.groups: dict[Tensor, list[Tensor]] = {}
        layers = [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)][:-1]
        matrices: list[Tensor] = [layer.weight for layer in layers]
        for k in range(0, len(matrices), 7) if self.fused else ():
            for parts in matrices[k : k + 3], matrices[k + 4 : k + 6]:
                whole = nn.Parameter(torch.cat(parts).detach())
                for part, rows in zip(parts, whole.detach().chunk(len(parts)), strict=True):
                    part.data = rows
                self.groups[whole] = parts
        inside = {part for parts in self.groups.values() for part in parts}
        every = *self.model.parameters(), *self.groups
        self.weights: list[Any] = [weight for weight in every if weight not in inside]
        self.optimizer = build_optimizer(
            self.weights, self.batches.recipe, [*matrices, *self.groups]
        )
        self.loss = torch.compile(_loss, dynamic=False) if self.compiled else _loss
        for layer in self.model.model.layers if self.compiled else ():
            layer.compile(dynamic=False)

    def _config(self) -> Qwen3Config:
        shape = self.shape
        return Qwen3Config(
            vocab_size=self.vocabulary,
            hidden_size=shape.d_model,
            intermediate_size=shape.inner_width,
            num_hidden_layers=self.layers,
            num_attention_heads=shape.n_heads,
            num_key_value_heads=shape.kv_heads or shape.n_heads,
            head_dim=shape.head_width,
            tie_word_embeddings=True,
            use_cache=False,
            attn_implementation="sdpa",
        )

    def __call__(self) -> None:
        casts = self.batches.recipe.precision_on(self.device) == "bfloat16"
        for batch, *_ in self.loader.next():
            tokens, targets = (to_device(t, self.device) for t in (batch.tokens, batch.targets))
            with torch.autocast(self.device.type, torch.bfloat16, casts):
                hidden = self.model.model(tokens).last_hidden_state
                loss = self.loss(self.model.lm_head, hidden, targets)
            (loss * batch.share).backward()
        for whole, parts in self.groups.items():
            whole.grad = torch.cat([part.grad for part in parts if part.grad is not None])
            for part in parts:
                part.grad = None
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(head(hidden).flatten(0, 1).float(), targets.flatten())
