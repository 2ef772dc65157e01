"""A network's loss on a text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import InputError
from ...search_spaces.transfer import to_device
from ...supernet.network import Network, Route
from ..config import Lengths
from ..data.tokenization.chat import ChatTokens
from ..runtime.world import SINGLE_PROCESS, World
from ..streams import DEFAULT, Inference
from ..training.dataloader import Batches, DataLoader
from .recall import copyable

_MEMORIES_PER_STREAM = 10  # If the text allows, a stream is at least this many memories long.


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    tokens: int
    lengths: Lengths
    recall: dict[str, Any] | None = None  # the loss on the tokens that can only be copied

    def as_dict(self) -> dict[str, Any]:
        return {
            "loss": self.loss,
            "perplexity": math.exp(min(self.loss, 700)),
            "bits_per_token": self.loss / math.log(2),
            "tokens": self.tokens,
            "settings": self.lengths.model_dump(),
        } | ({"recall": self.recall} if self.recall else {})


def score(
    network: Network,
    tokens: np.ndarray,
    lengths: Lengths,
    inference: Inference = DEFAULT,
    world: World = SINGLE_PROCESS,
    advance: Callable[[int], None] = lambda tokens: None,
    common: np.ndarray | None = None,
    chat: ChatTokens | None = None,
) -> Score:
    """Score every token but the first exactly once.

    The text is cut into contiguous streams of whole segments, one for each row of the batch, and
    each starts with an empty memory. A short text gets fewer streams, so that those cold starts
    stay rare. The last stream is padded, and the padding is not scored.

    With the training text's `common` trigrams, recall is scored too. With `chat`, only the tokens
    that a chat model learns count.
    """
    count = len(tokens) - 1
    segment = lengths.segment
    if count < 1:
        raise InputError(f"Cannot score a text of {len(tokens)} tokens: it takes two or more.")
    shortest_stream = max(1, _MEMORIES_PER_STREAM * lengths.memory)
    rows_used = min(lengths.batch_size, max(1, count // shortest_stream))
    length = math.ceil(count / (rows_used * segment)) * segment
    starts = np.arange(0, count, length)[:, None]
    rank_starts = starts[world.rank :: world.size]
    stream = inference.stream(inference.prepare(network), lengths.span)
    # MPS has no float64.
    sum_device = torch.device("cpu") if network.device.type == "mps" else network.device
    total = torch.zeros((), dtype=torch.float64, device=sum_device)
    copied = torch.zeros(2, dtype=torch.float64, device=sum_device)  # summed loss, and tokens
    scored = 0
    end = length if len(rank_starts) else 0  # A rank may get no stream.
    for offset in range(0, end, segment):
        positions = rank_starts + offset + np.arange(-min(offset, lengths.memory), segment + 1)
        visible = np.asarray(tokens[positions.clip(max=count)], dtype=np.int64)
        rows = torch.from_numpy(visible[:, -segment - 1 :])
        losses = stream.loss(rows[:, :-1], rows[:, 1:]).to(sum_device)
        real = positions[:, -segment:] <= count
        if chat:
            real &= chat.learned(tokens, rank_starts[:, 0] + offset, rows.numpy())
        total += _sum_where(losses, real)
        scored += int(real.sum())
        if common is not None:
            chosen = real & copyable(visible, segment, lengths.span, common)
            copied[0] += _sum_where(losses, chosen)
            copied[1] += chosen.sum()
        advance(int((starts + offset + np.arange(segment) < count).sum()))
    if not (count := int(world.sum(torch.tensor(scored)))):
        raise InputError("The text to score has no answer. Give more, or raise eval.max_tokens.")
    loss = world.sum(total.cpu()).item() / count
    recall = None if common is None else _recall(world.sum(copied.cpu()), count)
    return Score(loss, count, lengths.model_copy(update={"batch_size": len(starts)}), recall)


def _sum_where(losses: Tensor, chosen: np.ndarray) -> Tensor:
    return losses.where(to_device(torch.from_numpy(chosen), losses), 0).sum(dtype=torch.float64)


def _recall(copied: Tensor, scored: int) -> dict[str, Any]:
    summed, tokens = copied.tolist()
    loss = summed / tokens if tokens else None
    return {"loss": loss, "share": tokens / scored, "tokens": int(tokens)}


@torch.inference_mode()
def sample_loss(
    network: Network,
    batches: Batches,
    count: int,
    route: Route | None = None,
    world: World = SINGLE_PROCESS,
) -> float:
    """The mean loss on the first `count` batches, or on one epoch if that is less."""
    if network.training:
        network.eval()
    loader = DataLoader(batches, world)
    losses = torch.zeros(min(count, batches.per_epoch), device=network.device)
    for loss in losses:
        for micro_batch in loader.next():
            loss += micro_batch.loss(network, route)
    return world.sum(losses).mean().item()
