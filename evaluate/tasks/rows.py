"""Rows: the input sequences that tasks make of separate examples, and their batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..runtime.progress import Bar
from ..training.dataloader import Batch, Batches, by_length

# A row's parts: the id of a special token or None for a text, each with its token type.
Template = Sequence[tuple[int | None, int]]


class Row(NamedTuple):
    """One input sequence. An example may make several, as one with a long context does."""

    tokens: np.ndarray  # (n,), with the special tokens
    example: int  # the index of the example that it was made from
    types: Any = None  # (n,): the token types
    target: Any = None  # what fine-tuning needs for the loss
    cut: bool = False  # whether the text was truncated
    scored: Any = None  # (n,): true at the positions that the task reads
    places: Any = None  # where those tokens are in the example: words, or character offsets


def fill_template(template: Template, *texts: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the token types of a row with these texts' ids."""
    remaining = iter(texts)
    parts = [next(remaining) if token is None else [token] for token, _ in template]
    types = np.repeat([token_type for _, token_type in template], list(map(len, parts)))
    return np.concatenate(parts).astype(np.int32), types.astype(np.int8)


def padded(rows: Iterable[Any], filler: int) -> Tensor:
    """(rows, longest) integers."""
    return pad_sequence([torch.tensor(np.asarray(row, np.int64)) for row in rows], True, filler)


def pad_tokens(rows: Iterable[np.ndarray], padding: int) -> tuple[Tensor, Tensor | None]:
    """(rows, longest) tokens, and which of them are real, unless all are."""
    tokens = padded(rows, -1)
    real = tokens >= 0
    return tokens.where(real, padding), None if real.all() else real


def chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def longest_first(sequences: Sequence[Any], size: int) -> list[list[int]]:
    """The sequences' indices, in batches that need little padding."""
    return chunks(sorted(range(len(sequences)), key=lambda k: -len(sequences[k])), size)


def run_in_batches(
    compute: Callable[[list[Any]], Iterable[Any]],
    items: Sequence[Any],
    batches: Sequence[Sequence[int]],
    label: str,
    shown: bool = True,
) -> list[Any]:
    """Each item's output, in the items' order. `batches` has the indices that are run together."""
    outputs: dict[int, Any] = {}
    with Bar(label, len(items) if shown else None) as bar:
        for batch in batches:
            outputs.update(zip(batch, compute([items[k] for k in batch]), strict=True))
            bar.advance(len(batch))
    return [outputs[k] for k in range(len(items))]


def by_example(rows: Sequence[Row], outputs: Sequence[Any]) -> Iterator[list[tuple[Row, Any]]]:
    """Each example's rows, with their outputs."""
    groups = groupby(zip(rows, outputs, strict=True), lambda pair: pair[0].example)
    return (list(group) for _, group in groups)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExampleBatches(Batches):
    """An epoch has every item. Some are repeated to fill its last batch."""

    task: Any  # whose `batch` makes a batch of some items
    lengths: np.ndarray | None = None  # of the items, if they differ
    pool: int = 8  # batches whose items are sorted by length together, to save padding

    @property
    def same_shapes(self) -> bool:
        return self.lengths is None

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.items) / self.recipe.batch_size)

    def indices(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.per_epoch)
        return _epoch_order(self, epoch)[index]

    def take(self, step: int, rows: slice) -> Batch:
        chosen = [self.items[k] for k in self.indices(step)[rows]]
        return self.task.batch(chosen, len(chosen) / self.recipe.batch_size)


@lru_cache(maxsize=4)
def _epoch_order(batches: ExampleBatches, epoch: int) -> np.ndarray:
    """(steps, batch size) indices."""
    size, seed = batches.recipe.batch_size, batches.seed
    if batches.lengths is not None:
        return by_length(batches.lengths, size, batches.pool, seed, epoch)
    order = np.random.default_rng([seed, epoch]).permutation(len(batches.items))
    return np.resize(order, (batches.per_epoch, size))
