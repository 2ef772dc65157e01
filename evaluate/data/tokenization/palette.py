"""Image GPT's tokenizer: each pixel becomes the nearest colour of a k-means palette.

Chen et al., "Generative Pretraining from Pixels", 2020.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....search_spaces.errors import InputError
from .tokenizer import Tokenizer

DEFAULT_SIZE = 512
_LARGEST = 4096
_SAMPLE = 100_000  # pixels that the palette is fitted to
_ROUNDS = 20


class Palette(Tokenizer):
    """For square RGB images of `side` pixels. Its ids are in raster order."""

    kind = "palette"
    unit = "byte"

    def __init__(self, colours: Sequence[Sequence[int]], side: int) -> None:
        self.colours = np.array(colours, np.uint8).reshape(-1, 3)
        self.side = int(side)
        self.size = len(self.colours)

    @classmethod
    def learn(cls, images: Sequence[np.ndarray], size: int | None) -> "Palette":
        """Fit a palette to images (side, side, 3). If they have few colours, it has just those."""
        from scipy.cluster.vq import kmeans2  # It takes a second to load.

        if (size := size or DEFAULT_SIZE) > _LARGEST:
            raise InputError(
                f"A palette has {_LARGEST:,} colours at most: lower data.max_vocabulary."
            )
        random, side = np.random.default_rng(0), len(images[0])
        chosen = random.permutation(len(images))[: max(256, 10 * _SAMPLE // side**2)]
        pixels = random.permutation(np.reshape([images[k] for k in chosen], (-1, 3)))[:_SAMPLE]
        colours, counts = np.unique(pixels, axis=0, return_counts=True)
        if len(colours) > size:
            first = colours[random.choice(len(colours), size, False, counts / counts.sum())]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A centre without pixels stays where it is.
                centres = kmeans2(
                    pixels.astype(float), first.astype(float), _ROUNDS, minit="matrix"
                )
            colours = np.unique(centres[0].round().astype(np.uint8), axis=0)
        return cls(colours.tolist(), side)

    def quantise(self, pixels: np.ndarray) -> np.ndarray:
        """(side, side, 3) to (side²,)."""
        colours = self.colours.astype(np.float32)  # These sums are whole numbers, and so exact.
        products = pixels.reshape(-1, 3).astype(np.float32) @ colours.T
        return ((colours**2).sum(1) - 2 * products).argmin(1)

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        """(..., side²) to (..., side, side, 3)."""
        return self.colours[ids].reshape(*ids.shape[:-1], self.side, self.side, 3)

    def encode(self, text: str) -> np.ndarray:
        raise InputError("This model reads images, and no text.")

    def state(self) -> dict[str, Any]:
        return {"colours": self.colours.tolist(), "side": self.side}

    def _decode(self, ids: list[int]) -> str:
        return " ".join(f"#{self.colours[number].tobytes().hex()}" for number in ids)
