"""Windows of one length, cut from a text or from conversations, for a pretrained model."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import InputError
from ..config import MASKED_SHARE
from ..data.conversations import Conversation
from .chat_templates import encode_chat
from .objective import Objective
from .rows import chunks

TOKENS_AT_ONCE = 512  # in a batch for evaluation

Window = tuple[np.ndarray, np.ndarray, np.ndarray]  # its tokens, `scored`, and every next token


def require_rows(ids: np.ndarray, tokenizer: Any, rows: int) -> None:
    """A tokenizer may have tokens that its model lacks, as Gemma 3's does. None may occur."""
    if len(tokenizer) > rows and (largest := int(np.max(ids, initial=0))) >= rows:
        raise InputError(
            f"The text has the token {tokenizer.convert_ids_to_tokens(largest)!r}, whose id is "
            f"{largest:,}, but the model has only {rows:,} tokens. Remove it from the text, or "
            "give the model's own tokenizer."
        )


class WindowBatch(NamedTuple):
    tokens: Tensor  # (B, n), as the model gets them
    scored: Tensor  # (B, n): true at the positions that have a target
    targets: Tensor  # one for each of those positions
    positions: Tensor | None = None  # (n,): the tokens' places in a longer context


class Windows(ABC):
    """`count` windows in an order that `seed` fixes. Numbers past the last wrap round."""

    length: int
    count: int
    seed: int
    order: np.ndarray
    targets: int  # in a window, on average
    objective: Objective = Objective()

    @property
    def at_once(self) -> int:
        """The number of windows in a batch."""
        return max(1, TOKENS_AT_ONCE // self.length)

    @abstractmethod
    def get(self, numbers: Sequence[int]) -> WindowBatch: ...

    def reshuffled(self, by: int) -> "Windows":
        """The same windows under a seed that is `by` higher."""
        other = copy.copy(self)
        other.seed += by
        other.order = np.sort(self.order)[np.random.default_rng(other.seed).permutation(self.count)]
        return other

    def split(self, held_out: int) -> tuple["Windows", "Windows"]:
        """All but the last `held_out` of their order, and those."""
        parts = copy.copy(self), copy.copy(self)
        for part, order in zip(parts, np.split(self.order, [self.count - held_out]), strict=True):
            part.order, part.count = order, len(order)
        return parts

    def batches(self, numbers: range) -> Iterator[WindowBatch]:
        return map(self.get, chunks(numbers, self.at_once))


class EvenWindows(Windows):
    """Windows of one length, each of which is one row."""

    text: np.ndarray  # the ids that they are cut from

    @abstractmethod
    def window(self, number: int) -> Window: ...

    def get(self, numbers: Sequence[int]) -> WindowBatch:
        rows = [self.window(number) for number in numbers]
        tokens, scored, targets = (
            torch.from_numpy(np.stack(part)) for part in zip(*rows, strict=True)
        )
        return WindowBatch(tokens, scored, targets[scored])


class TextWindows(EvenWindows):
    """A text's non-overlapping windows, shuffled by `seed`.

    Each has `length` tokens, including the special tokens that the tokenizer puts round a text.
    """

    def __init__(
        self, text: np.ndarray, tokenizer: Any, length: int, masked: bool, seed: int, name: str
    ) -> None:
        self.text = text
        self.length = length
        self.masked = masked
        self.seed = seed
        self.mask = tokenizer.mask_token_id
        if masked and self.mask is None:
            raise InputError(
                "The tokenizer has no mask token, which a masked language model needs."
            )
        sample = tokenizer("a", return_special_tokens_mask=True)
        ordinary = np.flatnonzero(np.array(sample["special_tokens_mask"]) == 0)
        self.prefix = sample["input_ids"][: ordinary[0]]
        self.suffix = sample["input_ids"][ordinary[-1] + 1 :] if masked else []
        self.inner = length - len(self.prefix) - len(self.suffix)  # tokens of text in a window
        self.targets = max(1, round(MASKED_SHARE * self.inner)) if masked else self.inner
        self.count = (len(text) - 1) // self.inner
        if self.count < 1:
            raise InputError(
                f"The {name} text has {len(text):,} tokens, too few for one window of {length}. "
                "Give more text, or lower prune.window or --context."
            )
        self.order = np.random.default_rng(seed).permutation(self.count)

    def window(self, number: int) -> Window:
        start = self.order[number % self.count] * self.inner
        size = self.inner if self.masked else self.inner + 1  # One more is the last target.
        words = self.text[start : start + size]
        row = np.array([*self.prefix, *words, *self.suffix], np.int64)
        if not self.masked:
            return row[:-1], np.arange(self.length) >= len(self.prefix), row[1:]
        scored = np.zeros(self.length, bool)
        random = np.random.default_rng([self.seed, number])
        scored[len(self.prefix) + random.choice(self.inner, self.targets, replace=False)] = True
        return np.where(scored, self.mask, row), scored, row


class ChatWindows(EvenWindows):
    """Conversations in the model's chat template. The targets are the assistant's tokens.

    A window begins with its conversation, or goes on with a long one, behind the BOS token that
    began it. The next conversations fill it up, unscored.
    """

    def __init__(
        self, chats: Sequence[Conversation], tokenizer: Any, length: int, seed: int, name: str
    ) -> None:
        self.chats = chats
        self.length = length
        self.seed = seed
        encoded = [encode_chat(chat, tokenizer) for chat in chats]
        self.text = np.concatenate([np.zeros(0, np.int64), *(ids for ids, _ in encoded)])
        self.spans = []  # each window's start in the text, its `scored`, and its prefix
        begin = 0
        for ids, answers in encoded:
            bos = ids[:1] if ids[:1].tolist() == [tokenizer.bos_token_id] else ids[:0]
            for start in [0, *range(length, len(ids), length - len(bos))]:
                prefix = bos if start else bos[:0]
                room = length - len(prefix)
                if (scored := answers[start + 1 : start + 1 + room]).any():
                    scored = np.pad(scored, (len(prefix), room - len(scored)))
                    self.spans.append((begin + start, scored, prefix))
            begin += len(ids)
        self.count = len(self.spans)
        if not self.count:
            raise InputError(f"The {name} conversations have no answer of the assistant to score.")
        self.targets = round(sum(scored.sum() for _, scored, _ in self.spans) / self.count)
        self.order = np.random.default_rng(seed).permutation(self.count)

    def window(self, number: int) -> Window:
        start, scored, prefix = self.spans[self.order[number % self.count]]
        places = range(start, start + self.length + 1 - len(prefix))
        row = np.concatenate([prefix, self.text.take(places, mode="wrap")])
        return row[:-1], scored, row[1:]


class ShortWindows(EvenWindows):
    """The windows of `source` in pieces of `length`: all their first ones, then the second ones.

    Every token is scored. A piece begins with its window's first token, which may be a BOS.
    """

    def __init__(self, source: EvenWindows, length: int) -> None:
        self.source, self.seed = source, source.seed
        self.length = self.targets = min(length, source.length)
        self.count = source.count * (source.length // self.length)

    def window(self, number: int) -> Window:
        piece, number = divmod(number % self.count, self.source.count)
        tokens, _, following = self.source.window(number)
        row = np.append(tokens[0], following[piece * self.length : (piece + 1) * self.length])
        return row[:-1], np.ones(self.length, bool), row[1:]


class MixedWindows(EvenWindows):
    """The windows of `first`, with those of `second` spread evenly between them, as its `share`."""

    def __init__(self, first: EvenWindows, second: EvenWindows, share: float) -> None:
        self.first, self.second, self.share = first, second, share
        self.length, self.seed, self.targets = first.length, first.seed, first.targets
        self.count = first.count + second.count

    def window(self, number: int) -> Window:
        before, through = (math.floor(k * self.share) for k in (number, number + 1))
        if through > before:
            return self.second.window(before)
        return self.first.window(number - before)
