"""What an architecture needs, counted without allocating its weights."""

from dataclasses import dataclass

import torch

from ...search_spaces import Architecture
from ...supernet import Model, ModelConfig
from ...supernet.config import Precision
from ..config import Lengths


@dataclass(frozen=True)
class Size:
    parameters: int
    flops: int  # for one token in a forward pass, with keys and values cached
    cache_bytes: int  # what the blocks keep for a batch, over memory and segment
    input_bytes: int  # what is kept instead without a cache: the attention blocks' inputs


def measure_size(
    architecture: Architecture,
    config: ModelConfig,
    vocabulary: int,
    lengths: Lengths,
    precision: Precision = "float32",
) -> Size:
    with torch.device("meta"):
        model = Model(architecture, config, vocabulary)
    blocks = model.each_block()
    row_bytes = (2 if precision == "bfloat16" else 4) * lengths.batch_size * (not config.encoder)
    return Size(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        flops=model.head.flops(model.embedding) + sum(b.flops(lengths.keys) for b in blocks),
        cache_bytes=row_bytes * sum(block.cache_size(lengths.keys) for block in blocks),
        input_bytes=row_bytes * architecture.attention_count * lengths.keys * config.d_model,
    )
