"""The output layer: a softmax over the vocabulary, plain or adaptive (Grave et al.)."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..search_spaces.blocks.base import activation
from ..search_spaces.transfer import beside
from .config import ModelConfig
from .embedding import Embedding, matrices, rows_between
from .softmax import Product, linear_cross_entropy, precise


class _Cluster(NamedTuple):
    weight: Tensor  # (tokens, width)
    bias: Tensor  # (tokens,)
    projection: Tensor | None  # (d, width)

    def project(self, x: Tensor) -> Tensor:
        return x if self.projection is None else x @ self.projection


class Head(nn.Module):
    """The first cluster scores the frequent tokens and one gate for each tail of rarer ones.

    Tied weights stay with the embedding, which is passed in, so no tensor has two names.
    """

    def __init__(self, config: ModelConfig, embedding: Embedding) -> None:
        super().__init__()
        self.edges = config.cluster_edges(embedding.edges[-1])
        self.sizes = [end - start for start, end in pairwise(self.edges)]
        tails = len(self.sizes) - 1
        widths = [
            embedding.tables[min(k, len(embedding.tables) - 1)].shape[1] for k in range(tails + 1)
        ]
        own_projections = widths[: 1 if config.tie_projections else None]
        self.tables = matrices([] if config.tie_embeddings else [t.shape for t in embedding.tables])
        self.projections = matrices(
            [(config.d_model, width) for width in own_projections if embedding.projections]
        )
        self.bias = nn.Parameter(torch.zeros(self.edges[-1]))
        self.gates = nn.Linear(widths[0], tails) if tails else None
        self.product: Product = linear
        width = config.d_model
        self.transform = _bert_transform(config) if config.encoder else nn.Identity()
        self.pooler = nn.Linear(width, width) if config.pooler else None

    def _clusters(self, embedding: Embedding) -> list[_Cluster]:
        tables = list(self.tables or embedding.tables)
        if len(tables) < len(self.sizes):
            tables = list(tables[0].split(self.sizes))
        clusters = []
        for k, (table, bias) in enumerate(zip(tables, self.bias.split(self.sizes), strict=True)):
            projection = None
            if k < len(self.projections):
                projection = self.projections[k]
            elif embedding.projections:
                projection = embedding.projections[min(k, len(embedding.projections) - 1)]
            clusters.append(_Cluster(table, bias, projection))
        return clusters

    def _logits(self, x: Tensor, cluster: _Cluster) -> Tensor:
        return precise(self.product(cluster.project(x), cluster.weight, cluster.bias))

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        """(..., d) to log-probabilities (..., vocabulary)."""
        first, *tails = self._clusters(embedding)
        x = self.transform(x)
        top = self._logits(x, first)
        if self.gates is None:
            return top.log_softmax(-1)
        top = torch.cat([top, self.gates(first.project(x))], -1).log_softmax(-1)
        frequent, *gates = top.split([self.sizes[0]] + [1] * len(tails), -1)
        rare = [g + self._logits(x, t).log_softmax(-1) for g, t in zip(gates, tails, strict=True)]
        return torch.cat([frequent, *rare], -1)

    def loss(self, x: Tensor, targets: Tensor, embedding: Embedding) -> Tensor:
        """(..., d) and (...) to each token's loss in nats. A tail sees only its own tokens."""
        first, *tails = self._clusters(embedding)
        x, flat = self.transform(x).flatten(0, -2), targets.flatten()
        rows = [rows_between(flat, start, end) for start, end in pairwise(self.edges[1:])]
        top = flat
        for k, inside in enumerate(rows):
            top = top.index_fill(0, inside, self.sizes[0] + k)
        tables = [(first.weight, first.bias)]
        if self.gates is not None:
            tables.append((self.gates.weight, self.gates.bias))
        loss = linear_cross_entropy(first.project(x), tables, beside(top, x), self.product)
        for tail, inside, start in zip(tails, rows, self.edges[1:-1], strict=True):
            wanted, inside = beside(flat[inside] - start, x), beside(inside, x)
            tables = [(tail.weight, tail.bias)]
            within = linear_cross_entropy(tail.project(x[inside]), tables, wanted, self.product)
            loss = loss.index_add(0, inside, within)
        return loss.view(targets.shape)

    def flops(self, embedding: Embedding) -> int:
        """For one token's full distribution."""
        weights = [w for c in self._clusters(embedding) for w in (c.weight, c.projection)]
        layers = self.gates, *self.transform.modules()
        weights += [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        return sum(2 * weight.numel() for weight in weights if weight is not None)


def _bert_transform(config: ModelConfig) -> nn.Module:
    width = config.d_model
    norm = nn.LayerNorm(width, config.norm_eps)
    return nn.Sequential(nn.Linear(width, width), activation(config), norm)
