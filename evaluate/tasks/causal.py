"""Causal language modelling: predicting the next token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...search_spaces.transfer import to_device
from ...supernet.network import Network
from ..config import Lengths, TrainConfig
from ..data import Tokenizer
from ..data.tokenization.chat import ChatTokens
from ..measure.perplexity import score
from ..measure.recall import common_trigrams
from ..runtime.progress import Bar
from ..runtime.world import SINGLE_PROCESS, World
from ..streams import Inference
from ..training.dataloader import Batch, Batches, TextBatches
from .base import PretrainingTask, Record

_SAMPLED = 2**20  # tokens, in which conversations are looked for


@dataclass(frozen=True)
class _ChatBatch(Batch):
    weights: Tensor = field(kw_only=True)  # (rows, n), with a mean of 1 over the whole batch

    def losses(self, network: Network, memory: Any = None, route: Any = None) -> Tensor:
        losses = super().losses(network, memory, route)
        return losses * to_device(self.weights, losses)


@dataclass(frozen=True, eq=False, kw_only=True)
class ChatBatches(TextBatches):
    """Conversations packed into rows. The loss is the mean over the assistant's tokens."""

    chat: ChatTokens

    def take(self, step: int, rows: slice) -> Batch:
        learned = self.chat.learned(self.items, self.starts(step), self.get(step))
        weights = torch.from_numpy(learned[rows] / (learned.mean() or 1)).float()
        plain = super().take(step, rows)
        return _ChatBatch(plain.tokens, plain.targets, plain.share, weights=weights)


class CausalLM(PretrainingTask):
    chat: ChatTokens | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "CausalLM":
        return cls(vocabulary=vocabulary, chat=tokenizer.chat)

    def warnings(self, items: Any, recipe: TrainConfig) -> list[str]:
        if not self.chat:
            return []
        lengths = np.diff(np.flatnonzero(np.asarray(items[:_SAMPLED]) == self.chat.chat))
        context = recipe.phases[-1].segment + recipe.memory
        if not len(lengths) or np.median(lengths) <= context:
            return []
        return [
            f"Half of the conversations have over {np.median(lengths):,.0f} tokens, and the model "
            f"sees {context:,}, so it loses the question while it answers. Raise train.segment, "
            "or use --config modern-bpe."
        ]

    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        if self.chat:
            return ChatBatches(items, recipe, seed, name, chat=self.chat)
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
        found = score(network, tokens, lengths, inference, world, advance, common, self.chat)
        has_chats = self.chat and self.chat.end in np.asarray(tokens[:_SAMPLED])
        return found.as_dict() | ({"chat": True} if has_chats else {})
