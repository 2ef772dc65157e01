"""Causal language modelling: predicting the next token."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...supernet.network import Network
from ..config import Lengths, TrainConfig
from ..measure.perplexity import score
from ..measure.recall import common_trigrams
from ..runtime.progress import Bar
from ..runtime.world import SINGLE_PROCESS, World
from ..streams import Inference
from ..training.dataloader import Batch, Batches, TextBatches
from .base import PretrainingTask, Record


class CausalLM(PretrainingTask):
    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        return TextBatches(items, recipe, seed, name)

    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        """One stream, so that each segment has the one before as its memory."""
        for start in range(0, len(items) - 1, lengths.segment):
            row = torch.tensor(np.asarray(items[start : start + lengths.segment + 1], np.int64))
            yield Batch(row[None, :-1], row[None, 1:])

    def common_trigrams(self, training_text: np.ndarray) -> np.ndarray | None:
        return common_trigrams(training_text)

    def score(
        self,
        network: Network,
        tokens: np.ndarray,
        lengths: Lengths,
        inference: Inference,
        world: World = SINGLE_PROCESS,
        bar: Bar | None = None,
        common: np.ndarray | None = None,
    ) -> Record:
        advance = bar.advance if bar else lambda count: None
        return score(network, tokens, lengths, inference, world, advance, common).as_dict()
