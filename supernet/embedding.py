"""Input embeddings: plain, adaptive, and BERT's.

Baevski and Auli, "Adaptive Input Representations for Neural Language Modeling", 2018,
arXiv:1809.10853.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from ..search_spaces import InputError
from ..search_spaces.layers import build_norm
from ..search_spaces.positions import PLAIN, Arrangement
from ..search_spaces.transfer import to_device
from .config import ModelConfig


def matrices(shapes: list[tuple[int, int]]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(torch.empty(shape)) for shape in shapes)


def rows_between(tokens: Tensor, start: int, end: int) -> Tensor:
    return ((tokens >= start) & (tokens < end)).nonzero()[:, 0]


class Embedding(nn.Module):
    """One table, or with `div_val` above 1 a narrower one for each cluster of rarer tokens."""

    def __init__(self, config: ModelConfig, vocabulary: int) -> None:
        super().__init__()
        self.d_model = config.d_model
        self.scaled = config.scale_embedding
        self.edges = config.cluster_edges(vocabulary) if config.div_val > 1 else [0, vocabulary]
        d_embed = config.d_embed or config.d_model
        shapes = [
            (end - start, d_embed // config.div_val**k)
            for k, (start, end) in enumerate(pairwise(self.edges))
        ]
        self.tables = matrices(shapes)
        projected = config.div_val > 1 or d_embed != config.d_model
        projections = [(config.d_model, width) for _, width in shapes] if projected else []
        self.projections = matrices(projections)

    def forward(self, tokens: Tensor, arrangement: Arrangement = PLAIN) -> Tensor:
        """(B, n) to (B, n, d). Tokens on the CPU are sorted into clusters with no device sync."""
        vectors = self.vectors(tokens)
        return vectors * self.d_model**0.5 if self.scaled else vectors

    def vectors(self, tokens: Tensor) -> Tensor:
        if len(self.tables) == 1:
            return self._look_up(tokens, 0)
        flat = tokens.flatten()
        x = self.tables[0].new_zeros(flat.shape[0], self.d_model)
        for k, (start, end) in enumerate(pairwise(self.edges)):
            inside = rows_between(flat, start, end)
            x[to_device(inside, x)] = self._look_up(flat[inside] - start, k).to(x.dtype)
        return x.unflatten(0, tokens.shape)

    def _look_up(self, rows: Tensor, cluster: int) -> Tensor:
        x = embedding(to_device(rows, self.tables[cluster]), self.tables[cluster])
        return linear(x, self.projections[cluster]) if self.projections else x


class EncoderEmbedding(Embedding):
    """BERT's: the normalised sum of the token, token type and position embeddings."""

    def __init__(self, config: ModelConfig, vocabulary: int) -> None:
        super().__init__(config, vocabulary)
        width = config.d_model
        learned = config.positions == "learned"
        self.segments = nn.Parameter(torch.empty(config.segments, width))
        self.places = nn.Parameter(torch.empty(config.max_length, width)) if learned else None
        self.norm = build_norm(config)

    def forward(self, tokens: Tensor, arrangement: Arrangement = PLAIN) -> Tensor:
        segments, places = arrangement.segments, arrangement.places
        if segments is not None and len(self.segments) == 1:
            # As in RoBERTa, both texts of a pair share one token type.
            segments = segments.clamp(max=0)
        x = self.vectors(tokens)
        x = x + (self.segments[0] if segments is None else embedding(segments, self.segments))
        if self.places is None:
            return self.norm(x)
        if places is not None:
            return self.norm(x + embedding(places.clamp(max=len(self.places) - 1), self.places))
        if tokens.shape[1] > len(self.places):
            raise InputError(
                f"The model has learned {len(self.places)} positions, and a row has "
                f"{tokens.shape[1]} tokens."
            )
        return self.norm(x + self.places[: tokens.shape[1]])
