"""The settings of a network, whatever its architecture."""

import math
from typing import Literal, get_args

from pydantic import Field, ValidationError, model_validator

from ..search_spaces.config import Shape
from ..search_spaces.errors import InputError

Precision = Literal["float32", "bfloat16", "float16", "int8"]  # of inference
PRECISIONS = get_args(Precision)


class ModelConfig(Shape):
    vocabulary: int | None = Field(default=None, ge=1)  # for commands that read no data
    d_embed: int | None = Field(default=None, ge=1)  # default: d_model
    cutoffs: tuple[int, ...] = ()  # the first token of each adaptive-softmax tail
    div_val: int = Field(default=1, ge=1)  # each tail's embeddings are this many times narrower
    scale_embedding: bool = True  # a decoder's embeddings are multiplied by sqrt(d_model)
    tie_embeddings: bool = True  # the output layer uses the embedding tables
    tie_projections: bool = True  # the tails' output layers use the embeddings' projections
    final_norm: bool = True  # a pre-norm network ends with a norm
    init_std: float | None = Field(default=None, gt=0)  # default: 0.8 / sqrt(d_model)
    segments: int = Field(default=2, ge=1, le=256)  # an encoder's token types
    # These three come from the task and the imported model.
    head: Literal["tokens", "label", "span", "pooled", "linked"] = "tokens"
    labels: int = Field(default=1, ge=1)
    pooler: bool = False  # the masked-LM head keeps BERT's pooler, for fine-tuning

    def cluster_edges(self, vocabulary: int) -> list[int]:
        """0, the cutoffs that leave some tokens for their tail, and the vocabulary's size."""
        return [0, *(cutoff for cutoff in self.cutoffs if cutoff < vocabulary), vocabulary]

    def at_width(self, width: int) -> "ModelConfig":
        """The same model with another `d_model`, and heads of as nearly the same width as can be.

        A `d_inner` that is set, and the number of key-value heads, keep their proportion.
        """
        if width == self.d_model:
            return self
        ratio = width / self.d_model
        if self.d_head:
            heads = max(1, round(ratio * self.n_heads))
        else:  # RoPE needs an even head width.
            even = self.positions == "rotary" and width % 2 == 0
            heads = _nearest_divisor(width // 2 if even else width, ratio * self.n_heads)
        changes = {"d_model": width, "n_heads": heads}
        if self.kv_heads:
            changes["kv_heads"] = _nearest_divisor(heads, heads * self.kv_heads / self.n_heads)
        if self.d_inner:
            changes["d_inner"] = max(1, round(ratio * self.d_inner))
        try:
            return self.model_validate(self.model_dump() | changes)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"The model cannot have the width {width}: {problem}.") from None

    @model_validator(mode="after")
    def _check_clusters(self) -> "ModelConfig":
        if list(self.cutoffs) != sorted(set(self.cutoffs)) or min(self.cutoffs, default=1) < 1:
            raise ValueError(f"cutoffs must be positive and rising, not {list(self.cutoffs)}")
        if self.div_val ** len(self.cutoffs) > (self.d_embed or self.d_model):
            raise ValueError(f"div_val {self.div_val} leaves the last cluster no width")
        return self


def _nearest_divisor(number: int, wanted: float) -> int:
    divisors = [k for k in range(1, number + 1) if number % k == 0]
    return min(divisors, key=lambda k: abs(math.log(k / wanted)))
