"""The settings of a network, whatever its architecture."""

from typing import Literal, get_args

from pydantic import Field, model_validator

from ..search_spaces.config import Shape

Precision = Literal["float32", "bfloat16", "int8"]  # of inference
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
    head: Literal["tokens", "label", "span"] = "tokens"
    labels: int = Field(default=1, ge=1)
    pooler: bool = False  # the masked-LM head keeps BERT's pooler, for fine-tuning

    def cluster_edges(self, vocabulary: int) -> list[int]:
        """0, the cutoffs that leave some tokens for their tail, and the vocabulary's size."""
        return [0, *(cutoff for cutoff in self.cutoffs if cutoff < vocabulary), vocabulary]

    @model_validator(mode="after")
    def _check_clusters(self) -> "ModelConfig":
        if list(self.cutoffs) != sorted(set(self.cutoffs)) or min(self.cutoffs, default=1) < 1:
            raise ValueError(f"cutoffs must be positive and rising, not {list(self.cutoffs)}")
        if self.div_val ** len(self.cutoffs) > (self.d_embed or self.d_model):
            raise ValueError(f"div_val {self.div_val} leaves the last cluster no width")
        return self
