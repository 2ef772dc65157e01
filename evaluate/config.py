"""The settings of training, scoring and timing."""

from typing import Literal

import numpy as np
from pydantic import Field

from ..search_spaces import Span
from ..search_spaces.settings import Settings
from ..supernet.config import Precision


class TrainConfig(Settings):
    steps: int = Field(default=1000, ge=1)
    batch_size: int = Field(default=16, ge=1)
    segment: int = Field(default=64, ge=1)  # tokens in each row of a batch
    memory: int = Field(default=0, ge=0)  # tokens remembered from earlier segments
    optimizer: Literal["adamw", "adam", "sgd", "lamb", "nvlamb"] = "adamw"
    lr: float = Field(default=6e-3, gt=0)
    final_lr: float = Field(default=0.0, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)  # on matrices, not on gains and biases
    warmup: int = Field(default=50, ge=0)  # steps
    schedule: Literal["linear", "cosine"] = "linear"
    hold: float = Field(default=0.5, ge=0, le=1)  # the share of the steps before the decay begins
    clip: float = Field(default=1.0, ge=0)  # the largest gradient norm; 0 for no limit
    precision: Literal["float32", "bfloat16", "float16"] = "float32"  # the last two by autocast
    accumulation: int = Field(default=1, ge=1)  # pieces that each process cuts its rows into
    activation_checkpointing: bool = False
    compile: Literal["auto"] | bool = "auto"


class HealConfig(Settings):
    steps: int = Field(default=0, ge=0)
    batch_size: int = Field(default=2, ge=1)  # windows
    lr: float = Field(default=1e-3, gt=0)
    rank: int = Field(default=8, ge=1, le=1024)  # of the change to each matrix


class CheckpointConfig(Settings):
    every: int = Field(default=500, ge=0)  # steps; with 0, only at the end and on a signal


class EvalConfig(Settings):
    batch_size: int = Field(default=16, ge=1)
    segment: int | None = Field(default=None, ge=1)  # default: as in training
    memory: int | None = Field(default=None, ge=0)  # default: as in training
    clamp_len: int = Field(default=0, ge=0)
    same_length: bool = False
    max_tokens: int | None = Field(default=None, ge=1)  # score only the start of the split
    precision: Precision = "float32"
    cuda_graphs: bool = True

    def scored_part(self, tokens: np.ndarray) -> np.ndarray:
        return tokens if self.max_tokens is None else tokens[: self.max_tokens + 1]

    def lengths(self, train: TrainConfig) -> "Lengths":
        return Lengths(
            batch_size=self.batch_size,
            segment=self.segment or train.segment,
            memory=train.memory if self.memory is None else self.memory,
            clamp_len=self.clamp_len,
            same_length=self.same_length,
        )


class ProfileConfig(Settings):
    batch_size: int = Field(default=16, ge=1)  # the lengths are those of evaluation
    repeats: int = Field(default=20, ge=3)


class Lengths(Settings):
    """The shapes at which a score or a time was taken."""

    batch_size: int
    segment: int
    memory: int = 0
    clamp_len: int = 0
    same_length: bool = False

    @property
    def span(self) -> Span:
        return Span(self.memory, self.clamp_len, self.same_length)

    @property
    def window(self) -> Span:
        """For generation: it slides, so that no distance arises that the model has not met."""
        return Span(self.memory if self.same_length else self.keys, self.clamp_len, True)

    @property
    def keys(self) -> int:
        return self.memory + self.segment
