"""Fine-tuning an Image GPT to classify, on the sum of the class's loss and the pixels'."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ....search_spaces.positions import PLAIN, Arrangement
from ....search_spaces.transfer import to_device
from ....supernet.network import Network
from ...config import FinetuneConfig
from ...data import Tokenizer
from ...data.tokenization.palette import Palette
from ...training.dataloader import Batch
from ..classify.task import Classification, label_key
from ..finetuning import Row


@dataclass(frozen=True)
class _ImageBatch(Batch):
    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = network.head(hidden, network.embedding)
        losses = cross_entropy(logits, to_device(targets, logits), reduction="none")
        if not network.training:
            return losses
        return losses + network.token_loss(hidden[:, :-1], self.tokens[:, 1:]).mean(1)


class ImageClassification(Classification):
    """A row is the model's input in pretraining: the start, and all pixels but the last."""

    @classmethod
    def fit(
        cls, examples: Sequence[Any], settings: FinetuneConfig, **shared: Any
    ) -> Classification:
        return super().fit(examples, settings.model_copy(update={"regression": False}), **shared)

    def encode(self, examples: Sequence[Any], tokenizer: Tokenizer, length: int) -> list[Row]:
        assert isinstance(tokenizer, Palette)
        rows = []
        for number, example in enumerate(examples):
            ids = tokenizer.quantise(np.frombuffer(bytes.fromhex(example.pixels), np.uint8))
            tokens = np.append(tokenizer.size, ids[:-1]).astype(np.int32)
            target = self._classes.get(label_key(str(example.label)), -1)
            rows.append(Row(tokens, len(tokens), target, number))
        return rows

    def pad(self, rows: Sequence[Row]) -> tuple[Tensor, Arrangement]:
        return torch.from_numpy(np.stack([row.tokens for row in rows])).long(), PLAIN

    def batch(self, rows: Sequence[Row], share: float = 1.0) -> Batch:
        return _ImageBatch(self.pad(rows)[0], torch.tensor([row.target for row in rows]), share)
