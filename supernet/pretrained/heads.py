"""The heads of transformers' language models, classifiers, taggers, answerers and embedders.

Shapes: B rows, n tokens, d model width.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..heads import precise
from .families import PARSEARCH, family_of, takes_token_types
from .modeling_pruned import layers_of


def model_inputs(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """`tokens` is (B, n), or (B, n, 2) with each one's token type."""
    tokens = tokens.to(model.device)
    if tokens.ndim == 2:
        return {"input_ids": tokens}
    ids, types = (column.contiguous() for column in tokens.unbind(-1))
    inputs = {"input_ids": ids}
    return inputs | {"token_type_ids": types} if takes_token_types(model.config) else inputs


def raw_output(output: Any) -> Tensor:
    """The logits; for answers (B, n, 2), of start and end; for an embedder (B, n, d)."""
    if "start_logits" in output:
        return torch.stack([output["start_logits"], output["end_logits"]], -1)
    return output["logits" if "logits" in output else "last_hidden_state"]


class PretrainedHead(nn.Module):
    """All that a model does behind its last layer."""

    def logits(self, hidden: Tensor) -> Tensor:
        """The last layer's output (..., d) to the model's `raw_output`."""
        raise NotImplementedError

    def forward(self, hidden: Tensor, embedding: nn.Module | None = None) -> Tensor:
        return self.logits(hidden)

    def flops(self, embedding: nn.Module | None = None) -> int:
        return sum(2 * weight.numel() for weight in self.parameters() if weight.ndim == 2)


class LanguageHead(PretrainedHead):
    """Gives log-probabilities, as the head of any other network does."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(*map(model.get_submodule, family_of(model.config).head))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.layers(hidden)

    def forward(self, hidden: Tensor, embedding: nn.Module | None = None) -> Tensor:
        return precise(self.logits(hidden)).log_softmax(-1)


class TaskHead(PretrainedHead):
    """The model without its embeddings and layers, on the same weights.

    So each family's pooling and classifier run as transformers has them.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        # The memo for deepcopy, which takes what it finds here in place of a copy.
        memo: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
        memo[id(layers_of(model))] = nn.ModuleList()
        self.is_parsearch = model.config.model_type == PARSEARCH
        if not self.is_parsearch:
            memo[id(model.base_model.embeddings)] = _PassEmbeddings()
        self.rest = copy.deepcopy(model, memo)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.is_parsearch:
            return raw_output(self.rest.head(self.rest.final_norm(hidden), {}))
        return raw_output(self.rest(inputs_embeds=hidden))


class _PassEmbeddings(nn.Module):
    """In place of the embeddings, it returns `inputs_embeds`, however that is passed."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return kwargs["inputs_embeds"] if "inputs_embeds" in kwargs else args[1]
