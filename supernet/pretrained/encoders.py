"""One way to call transformers' classifiers, taggers, answerers and embedders.

Shapes: B rows, n tokens, d model width.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..inference import Int8Linear
from .families import OWN
from .modeling_pruned import layers_of


def takes_types(config: Any) -> bool:
    return getattr(config, "type_vocab_size", 0) > 1


def model_inputs(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """`tokens` is (B, n), or (B, n, 2) with each one's token type."""
    tokens = tokens.to(model.device)
    if tokens.ndim == 2:
        return {"input_ids": tokens}
    ids, types = (each.contiguous() for each in tokens.unbind(-1))
    return {"input_ids": ids} | ({"token_type_ids": types} if takes_types(model.config) else {})


def raw_output(output: Any) -> Tensor:
    """The logits; for answers (B, n, 2), of start and end; for an embedder (B, n, d)."""
    if "start_logits" in output:
        return torch.stack([output["start_logits"], output["end_logits"]], -1)
    return output["logits" if "logits" in output else "last_hidden_state"]


class _Given(nn.Module):
    """In place of the embeddings, it hands on `inputs_embeds`, however that is passed."""

    def forward(self, *given: Any, **named: Any) -> Tensor:
        return named["inputs_embeds"] if "inputs_embeds" in named else given[1]


class TaskHead(nn.Module):
    """All that a model does behind its last layer: it is the model, without embeddings and layers.

    So each family's pooling and classifier run as transformers has them, on the same weights.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        stand_ins: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
        stand_ins[id(layers_of(model))] = nn.ModuleList()
        self.is_own = model.config.model_type == OWN
        if not self.is_own:
            stand_ins[id(model.base_model.embeddings)] = _Given()
        self.rest = copy.deepcopy(model, stand_ins)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.is_own:
            return raw_output(self.rest.head(self.rest.final_norm(hidden), {}))
        return raw_output(self.rest(inputs_embeds=hidden))


def in_int8(model: Any) -> Any:
    """A copy whose layers' matrices are quantized. It shares all else."""
    stand_ins: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
    layers = (layer for layer in layers_of(model).modules() if type(layer) is nn.Linear)
    return copy.deepcopy(model, stand_ins | {id(layer): Int8Linear(layer) for layer in layers})
