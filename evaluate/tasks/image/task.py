"""Image GPT: predicting an image's pixels in raster order, from a start token on; and classifying.

Shapes: B images, n pixels of an image.

Chen et al., "Generative Pretraining from Pixels", 2020.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....search_spaces import InputError, Span
from ....search_spaces.positions import PLAIN, Arrangement
from ....supernet.network import Model, Network
from ...config import FinetuneConfig, Lengths, TrainConfig
from ...data import Tokenizer
from ...data.tokenization.palette import Palette
from ...measure.perplexity import Score
from ...runtime.progress import Bar
from ...runtime.world import SINGLE_PROCESS, World
from ...streams import Inference, draw_token
from ...training.dataloader import Batch, Batches
from ..base import PretrainingTask, Record
from ..classify.task import Classification, LabelBatch
from ..rows import ExampleBatches, Row, chunks, padded
from .probe import Labelled, probe_layers


class PixelModelling(PretrainingTask):
    """Its items are the ids of `data.Images`. An image that is cut in two is left out."""

    palette_state: dict[str, Any]
    probe_images: int = 0
    adjustable = ("probe_images",)

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "PixelModelling":
        return cls(vocabulary=vocabulary, palette_state=tokenizer.state())

    @cached_property
    def palette(self) -> Palette:
        return Palette(**self.palette_state)

    def images(self, items: np.ndarray) -> np.ndarray:
        """A view (images, 1 + n) of the whole images in `items`, each after its marker."""
        length = self.palette.side**2 + 1
        items = items[int(np.argmax(np.append(items[:length] >= self.palette.size, True))) :]
        return items[: len(items) // length * length].reshape(-1, length)

    def batch(self, images: Any, share: float = 1.0) -> Batch:
        rows = torch.from_numpy(np.array(images, np.int64)).clamp(max=self.palette.size)
        return Batch(rows[:, :-1], rows[:, 1:], share)

    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        if not len(images := self.images(items)):
            raise InputError(f"The {name} has no whole image. Give more.")
        return ExampleBatches(images, recipe, seed, name, task=self)

    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        return map(self.batch, chunks(self.images(items), lengths.batch_size))

    @torch.inference_mode()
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
        """In nats a pixel."""
        if not (count := len(self.images(tokens))):
            raise InputError("There is no whole image to score. Raise eval.max_tokens.")
        prepared, total = inference.prepare(network), 0.0
        for number, batch in enumerate(self.in_order(tokens, lengths)):
            if number % world.size == world.rank:
                total += float(batch.losses(prepared).sum())
            if bar:
                bar.advance(batch.tokens.numel())
        pixels = count * self.palette.side**2
        score = Score(sum(world.gather(total)) / pixels, pixels, lengths)
        return score.as_dict() | {"images": count}

    def probe(
        self, model: Model, fitted: np.ndarray, scored: np.ndarray, lengths: Lengths
    ) -> Record:
        parts = self._labelled(fitted, self.probe_images), self._labelled(scored, None)
        return probe_layers(model, *parts, lengths.batch_size)

    def _labelled(self, items: np.ndarray, most: int | None) -> Labelled:
        images = self.images(items)
        images = images[np.flatnonzero(images[:, 0] > self.palette.size)[:most]]
        pixels = torch.from_numpy(self.palette.colours[images[:, 1:]]).flatten(1).float()
        labels = torch.from_numpy(images[:, 0].astype(np.int64))
        return Labelled(self.batch(images).tokens, pixels, labels)

    def complete(
        self, prepared: Network, given: Tensor, seed: int, sampling: tuple[float, int | None, float]
    ) -> np.ndarray:
        """The ids (B, n) of images that begin with `given` (B, fewer than n).

        `sampling` is the temperature, top-k and top-p.
        """
        length, start = self.palette.side**2, self.palette.size
        stream = Inference(cuda_graphs=False).stream(prepared, Span(length))
        generator = torch.Generator().manual_seed(seed)
        parts = [torch.cat([torch.full((len(given), 1), start), given], 1)]
        for _ in range(length - given.shape[1]):
            scores = stream.next_token(parts[-1])[:, :start].cpu()
            parts.append(torch.stack([draw_token(row, generator, *sampling) for row in scores]))
        return torch.cat(parts, 1)[:, 1:].numpy()


class _ImageLabelBatch(LabelBatch):
    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        losses = super().criterion(network, hidden, targets)
        if not network.training:
            return losses
        return losses + network.token_loss(hidden[:, :-1], self.tokens[:, 1:]).mean(1)


class ImageClassification(Classification):
    """Fine-tunes on the sum of the class's loss and the pixels'.

    A row is the model's input in pretraining: the start, and all pixels but the last.
    """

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
            rows.append(Row(tokens, number, target=self.target(example)))
        return rows

    def pad(self, rows: Sequence[Row]) -> tuple[Tensor, Arrangement]:
        return padded((row.tokens for row in rows), 0), PLAIN

    def batch(self, rows: Sequence[Row], share: float = 1.0) -> Batch:
        targets = torch.tensor([row.target for row in rows])
        return _ImageLabelBatch(self.pad(rows)[0], targets, share)
