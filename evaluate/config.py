"""The settings of training, scoring and timing."""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator

from ..search_spaces import Span
from ..search_spaces.config import Settings
from ..search_spaces.kernels import has_bfloat16
from ..supernet.config import Precision

MASKED_SHARE = 0.15  # of the tokens, in masked language modelling


class SecondPhase(Settings):
    """BERT's last steps, on longer sequences. The factors apply to the first phase's settings."""

    share: float = Field(default=0.0, ge=0, lt=1)  # of the steps
    segment_factor: int = Field(default=4, ge=1)
    batch_factor: float = Field(default=0.5, gt=0)
    lr_factor: float = Field(default=2 / 3, gt=0)
    warmup_factor: float = Field(default=0.1, ge=0)


class TrainConfig(Settings):
    """The training recipe."""

    steps: int = Field(default=1000, ge=1)
    batch_size: int = Field(default=16, ge=1)
    segment: int = Field(default=64, ge=1)  # tokens in each row of a batch
    memory: int = Field(default=0, ge=0)  # tokens kept from earlier segments, as in Transformer-XL
    optimizer: Literal["adamw", "adam", "sgd", "lamb", "nvlamb", "muon"] = "adamw"
    lr: float = Field(default=6e-3, gt=0)
    # With Muon, the blocks' matrices take these two, and all other weights AdamW at `lr`.
    muon_lr: float = Field(default=0.02, gt=0)  # it follows the schedule in proportion to `lr`
    muon_momentum: float = Field(default=0.95, ge=0, lt=1)
    final_lr: float = Field(default=0.0, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)  # on matrices, not on gains and biases
    warmup: int = Field(default=50, ge=0)  # steps
    schedule: Literal["linear", "cosine", "root"] = "linear"
    hold: float = Field(default=0.5, ge=0, le=1)  # the share of the steps before the decay begins
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)  # for `translate`
    clip: float = Field(default=1.0, ge=0)  # the largest gradient norm; 0 for no limit
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # see `precision_on`
    tf32: bool = False  # on CUDA, float32 matmuls with TensorFloat-32's 10-bit mantissa
    accumulation: int = Field(default=1, ge=1)  # gradient accumulation: micro-batches on each rank
    activation_checkpointing: bool = False
    compile: Literal["auto"] | bool = "auto"
    shard: bool = False  # FSDP2: each rank holds a part of the weights and the optimizer's state
    second_phase: SecondPhase = SecondPhase()

    def precision_on(self, device: torch.device) -> str:
        """Under autocast, the weights stay in float32. `tf32` is a choice of float32."""
        if self.precision != "auto":
            return self.precision
        return "bfloat16" if has_bfloat16(device) and not self.tf32 else "float32"

    @property
    def phases(self) -> list["TrainConfig"]:
        """One recipe for each phase, with a schedule of its own."""
        second = self.second_phase
        second_steps = min(round(second.share * self.steps), self.steps - 1)
        first_steps = self.steps - second_steps
        first = self.model_copy(update={"steps": first_steps, "second_phase": SecondPhase()})
        changes = {
            "steps": second_steps,
            "segment": self.segment * second.segment_factor,
            "batch_size": max(1, round(self.batch_size * second.batch_factor)),
            "lr": self.lr * second.lr_factor,
            "muon_lr": self.muon_lr * second.lr_factor,
            "warmup": round(self.warmup * second.warmup_factor),
        }
        return [first, first.model_copy(update=changes)] if second_steps else [first]


class FinetuneConfig(Settings):
    """For the tasks that start from a pretrained model. The recipe is `train`."""

    epochs: float = Field(default=3, gt=0, le=1e6)  # unless train.steps is given
    keep: str | None = None  # the pretrained blocks to keep; default: all
    valid: str | None = None  # a file to score on, in place of the source's own
    max_examples: int | None = Field(default=None, ge=1)  # a fixed random subset, for training
    max_scored: int | None = Field(default=None, ge=1)  # the same for scoring
    by_query: bool = True  # whether an embedder or a reranker is scored by each query's ranking
    max_passages: int = Field(default=20_000, ge=1)  # among which the queries search
    pair_column: str | None = None
    label_column: str | None = None
    regression: bool | None = None  # default: if the labels are numbers, and not all whole
    stride: int = Field(default=128, ge=1)  # tokens from one window of a context to the next
    max_answer: int = Field(default=30, ge=1)  # tokens
    attention: str = "g"  # for `wikihop` and `hotpotqa`: the block in place of each pretrained one


class HealConfig(Settings):
    """Healing: a short distillation of the original model into the pruned one."""

    steps: int = Field(default=0, ge=0)
    # At most, of so many steps each. Another follows only as long as the last has paid.
    rounds: int = Field(default=1, ge=1, le=16)
    batch_size: int = Field(default=2, ge=1)  # windows
    lr: float = Field(default=1e-3, gt=0)
    rank: int | None = Field(default=8, ge=1, le=1024)  # of each LoRA; without, all weights train
    # The weight of the loss on the text's own targets. The divergence has the rest.
    cross_entropy: float = Field(default=0, ge=0, le=1)
    hidden: float = Field(default=0, ge=0)  # the weight of the last hidden states' squared error
    augment: bool = False  # for a model with a task: whether the texts are altered
    # The share of the windows that nothing is fitted to. A healing that is worse there is dropped.
    held_out: float = Field(default=0.1, ge=0, le=0.5)


class CheckpointConfig(Settings):
    every: int = Field(default=500, ge=0)  # steps; with 0, only at the end and on a signal


class EvalConfig(Settings):
    batch_size: int = Field(default=16, ge=1)
    segment: int | None = Field(default=None, ge=1)  # default: as in training
    memory: int | None = Field(default=None, ge=0)  # default: as in training
    clamp_len: int = Field(default=0, ge=0)
    same_length: bool = False
    max_tokens: int | None = Field(default=None, ge=1)  # score only the start of the split
    every: int = Field(default=0, ge=0)  # steps between validations in a training; 0 for none
    precision: Precision = "float32"
    cuda_graphs: bool = True
    beams: int = Field(default=4, ge=1, le=256)  # for `translate`
    length_penalty: float = Field(default=1.0, ge=0, le=10)  # a score is divided by length ** this
    probe_images: int = Field(default=4000, ge=0)  # for `image`: the most that a probe is fitted to

    @field_validator("precision", mode="before")
    @classmethod
    def _read_precision(cls, name: Any) -> Any:
        """Also takes llama.cpp's names for the precisions."""
        aliases = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "q8_0": "int8"}
        return aliases.get(str(name).lower(), name)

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


LARGEST_TIMED_BATCH = 2**16


class ProfileConfig(Settings):
    # The lengths are those of evaluation.
    batch_size: int | None = Field(default=None, ge=1, le=LARGEST_TIMED_BATCH)  # see `rows`
    sentence: int = Field(default=20, ge=2, le=1024)  # for `translate`: its tokens in each language
    repeats: int = Field(default=20, ge=3, le=10**6)

    def rows(self, decoding: bool = False) -> int:
        """The batch that is timed. Unless one is set, tokens are generated for a single reader."""
        return self.batch_size or (1 if decoding else 16)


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
        """For generation: a sliding window, so that no distance is longer than in evaluation."""
        return Span(self.memory if self.same_length else self.keys, self.clamp_len, True)

    @property
    def being_timed(self) -> str:
        """The subject of the error that a timing needs too much memory."""
        return f"Timing a batch of {self.batch_size:,} with {self.keys:,} tokens"

    @property
    def keys(self) -> int:
        """The most keys that a query attends to."""
        return self.memory + self.segment
