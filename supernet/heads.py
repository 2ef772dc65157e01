"""Output layers: the softmax over the vocabulary, and the heads of a fine-tuned encoder.

With cutoffs, the softmax is adaptive: Grave et al., "Efficient softmax approximation for GPUs",
2016, arXiv:1609.04309. Where the logits are too many to hold at once, the loss is a chunked
cross-entropy.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from ..search_spaces.layers import activation, build_norm, expansion
from ..search_spaces.transfer import to_device
from .config import ModelConfig
from .embedding import Embedding, matrices, rows_between

Table = tuple[Tensor, Tensor]  # a weight (tokens, width) and its bias

# Logits that are held at once. A CPU is fastest on chunks that fit its cache. On a GPU every chunk
# costs a dozen kernel launches, so there they are large: 1.6 GB with the softmax and its gradient.
MOST_LOGITS, MOST_LOGITS_ON_CUDA = 2**22, 2**27
_SMALLEST_CHUNK = 256  # in tokens of the vocabulary


def most_logits(device: torch.device) -> int:
    """How many logits to hold at once. The meta device counts as CUDA."""
    return MOST_LOGITS_ON_CUDA if device.type in ("cuda", "meta") else MOST_LOGITS


def linear_cross_entropy(x: Tensor, tables: Sequence[Table], targets: Tensor) -> Tensor:
    """The loss (rows,) of `targets` under the concatenated logits of all `tables`."""
    chunk = max(_SMALLEST_CHUNK, most_logits(x.device) // max(1, len(x)))
    if sum(len(bias) for _, bias in tables) > chunk:
        flat = [tensor for table in tables for tensor in table]
        return _ChunkedCrossEntropy.apply(x, targets, chunk, *flat)
    parts = [linear(x, weight, bias) for weight, bias in tables]
    logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return cross_entropy(precise(logits), targets, reduction="none")


def precise(logits: Tensor) -> Tensor:
    """Cast to float32 at least. A 16-bit softmax would lose more than all the layers before it."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Saves only each row's log-sum-exp, and recomputes the logits in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, targets: Tensor, chunk: int, *tables: Tensor) -> Tensor:
        total = precise(x.new_full([len(x)], -torch.inf))  # the log-sum-exp so far
        chosen = precise(x.new_zeros(len(x)))  # the target's logit
        for k, part, column, inside in _chunks(tables, chunk, targets):
            logits = precise(linear(x, tables[k][part], tables[k + 1][part]))
            chosen += (logits.gather(1, column) * inside)[:, 0]
            top = logits.amax(1, keepdim=True)
            total = torch.logaddexp(total, logits.sub_(top).exp_().sum(1).log_() + top[:, 0])
        kind = x.device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ctx.chunk = chunk
        ctx.dtype = torch.get_autocast_dtype(kind) if casts else x.dtype
        ctx.save_for_backward(x, targets, total, *tables)
        return total - chosen

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, targets, total, *tables = ctx.saved_tensors
        grad_x = precise(torch.zeros_like(x))
        x = x.to(ctx.dtype)
        learns = any(ctx.needs_input_grad[3:])
        grad_tables: list[Any] = [torch.empty_like(table) if learns else None for table in tables]
        for k, part, column, inside in _chunks(tables, ctx.chunk, targets):
            weight, bias = tables[k][part].to(ctx.dtype), tables[k + 1][part].to(ctx.dtype)
            error = precise(linear(x, weight, bias)).sub_(total[:, None]).exp_()
            error.scatter_add_(1, column, -inside.to(error.dtype)).mul_(upstream[:, None])
            error = error.to(ctx.dtype)
            grad_x += error @ weight
            if learns:
                grad_tables[k][part] = error.T @ x
                grad_tables[k + 1][part] = error.sum(0)
        return grad_x, None, None, *grad_tables


def _chunks(
    tables: Sequence[Tensor], chunk: int, targets: Tensor
) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """`tables` alternates weights and biases.

    Yields a weight's index, a chunk of it, each row's column (rows, 1) in that chunk, and whether
    the row's target is really there.
    """
    wanted = targets[:, None]
    for k in range(0, len(tables), 2):
        for start in range(0, len(tables[k]), chunk):
            size = min(chunk, len(tables[k]) - start)
            column = wanted.clamp(0, size - 1)
            yield k, slice(start, start + size), column, column == wanted
            wanted = wanted - size


class _Cluster(NamedTuple):
    weight: Tensor  # (tokens, width)
    bias: Tensor  # (tokens,)
    projection: Tensor | None  # (d, width)

    def project(self, x: Tensor) -> Tensor:
        return x if self.projection is None else x @ self.projection


class Head(nn.Module):
    """The language-model head. Without cutoffs it has one cluster, and is a plain softmax.

    The first cluster scores the frequent tokens, and one gate for each tail of rarer ones.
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
        projected_widths = widths[:1] if config.tie_projections else widths
        if not embedding.projections:
            projected_widths = []
        self.tables = matrices([] if config.tie_embeddings else [t.shape for t in embedding.tables])
        self.projections = matrices([(config.d_model, width) for width in projected_widths])
        zeros = torch.zeros(self.edges[-1])
        # Without a bias the zeros are neither learned nor stored, and the products stay the same.
        self.bias = nn.Parameter(zeros) if config.bias else nn.Buffer(zeros, persistent=False)
        self.gates = nn.Linear(widths[0], tails, config.bias) if tails else None
        width = config.d_model
        self.transform: nn.Module = nn.Identity()
        if config.encoder:  # BERT's layer before the softmax.
            layers = expansion(config, width), activation(config), build_norm(config)
            self.transform = nn.Sequential(*layers)
        self.pooler = nn.Linear(width, width) if config.pooler else None

    def clusters(self, embedding: Embedding) -> list[_Cluster]:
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
        return precise(linear(cluster.project(x), cluster.weight, cluster.bias))

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        """(..., d) to log-probabilities (..., vocabulary)."""
        first, *tails = self.clusters(embedding)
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
        first, *tails = self.clusters(embedding)
        x = self.transform(x).flatten(0, -2)
        flat = targets.flatten()
        rows = [rows_between(flat, start, end) for start, end in pairwise(self.edges[1:])]
        top = flat  # In the first cluster, a rare token's target is its tail's gate.
        for k, inside in enumerate(rows):
            top = top.index_fill(0, inside, self.sizes[0] + k)
        tables = [(first.weight, first.bias)]
        if self.gates is not None:
            bias = self.gates.bias
            tables.append((self.gates.weight, x.new_zeros(len(tails)) if bias is None else bias))
        loss = linear_cross_entropy(first.project(x), tables, to_device(top, x))
        for tail, inside, start in zip(tails, rows, self.edges[1:-1], strict=True):
            wanted, inside = to_device(flat[inside] - start, x), to_device(inside, x)
            tables = [(tail.weight, tail.bias)]
            within = linear_cross_entropy(tail.project(x[inside]), tables, wanted)
            loss = loss.index_add(0, inside, within)
        return loss.view(targets.shape)

    def plain_loss(self, x: Tensor, targets: Tensor, embedding: Embedding) -> Tensor:
        """As `loss`, for (rows, d) and a plain softmax. It holds all logits, for the compiler."""
        [only] = self.clusters(embedding)
        return cross_entropy(self._logits(self.transform(x), only), targets, reduction="none")

    def lead_over_mean(self, x: Tensor, targets: Tensor, embedding: Embedding) -> Tensor:
        """(rows,): each target's logit minus the mean of all logits, for a plain softmax.

        Label smoothing by ε adds ε times this to the loss, so it needs no pass over the logits.
        """
        [only] = self.clusters(embedding)
        targets = to_device(targets, x)
        leads = nn.functional.embedding(targets, only.weight) - only.weight.mean(0)
        return (only.project(x) * leads).sum(1) + only.bias[targets] - only.bias.mean()

    def flops(self, embedding: Embedding) -> int:
        """The FLOPs of one token's whole distribution."""
        weights = [w for c in self.clusters(embedding) for w in (c.weight, c.projection)]
        layers = self.gates, *self.transform.modules()
        weights += [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        return sum(2 * weight.numel() for weight in weights if weight is not None)


class PooledHead(Head):
    """Image GPT's classifier: (B, n, d) to (B, labels), from the mean state.

    Its `loss` is still that of the next pixel.
    """

    def __init__(self, config: ModelConfig, embedding: Embedding) -> None:
        super().__init__(config, embedding)
        self.output = nn.Linear(config.d_model, config.labels)

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        return precise(self.output(x.mean(1)))

    def flops(self, embedding: Embedding) -> int:
        return 0  # It works once for a row, not for each token.


class Readout(nn.Module):
    """A fine-tuned encoder's linear head: (B, n, d) to logits (B, n, outputs)."""

    def __init__(self, config: ModelConfig, outputs: int) -> None:
        super().__init__()
        self.output = nn.Linear(config.d_model, outputs)

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        return precise(self.output(x))

    def flops(self, embedding: Embedding) -> int:
        return 2 * self.output.weight.numel()


class LabelHead(Readout):
    """BERT's classifier: (B, n, d) to (B, labels), from the first token. One label: regression."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.labels)
        self.pooler = nn.Linear(config.d_model, config.d_model)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        return precise(self.output(self.dropout(self.pooler(x[:, 0]).tanh())))

    def flops(self, embedding: Embedding) -> int:
        return 0  # It works once for a row, not for each token.


def build_head(config: ModelConfig, embedding: Embedding) -> Head | Readout:
    match config.head:
        case "label":
            return LabelHead(config)
        case "span":  # The logits that an answer starts and ends at each token.
            return Readout(config, 2)
        case "linked":  # For an encoder with global tokens, which are among the n.
            return Readout(config, config.labels)
    return PooledHead(config, embedding) if config.head == "pooled" else Head(config, embedding)
