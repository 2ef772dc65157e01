"""Translation with an encoder and a decoder: batches by length, the loss, and BLEU.

Shapes: B sentences, s source tokens, n target tokens.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....search_spaces import InputError
from ....search_spaces.positions import Arrangement
from ....search_spaces.transfer import to_device
from ....supernet import Memory
from ....supernet.beam import BeamSearch
from ....supernet.heads import Head
from ....supernet.network import Network, Route
from ...config import EvalConfig, Lengths, TrainConfig
from ...data import Tokenizer
from ...data.tokenization.vocabulary import restore_tokenizer
from ...measure.perplexity import Score
from ...runtime.extras import require
from ...runtime.progress import Bar
from ...runtime.world import SINGLE_PROCESS, World
from ...streams import Inference
from ...training.dataloader import Batch, Batches, by_length
from ..base import PretrainingTask, Record
from .data import encode_sentence

_POOL = 32  # batches whose pairs are sorted by length together, to save padding
_SHOWN = 3  # translations in a result
_WITHOUT_SPACES = "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"
_LEAST_SHARE = 0.1  # of the letters, from which a script counts
_NO_TARGET = -1


@dataclass(frozen=True, kw_only=True)
class _PairBatch(Batch):
    """`tokens` and `targets` are the decoder's, and `arrangement` is the source's padding."""

    source: Tensor  # (B, s)
    smoothing: float = 0.0

    def losses(
        self, network: Network, memory: Memory | None = None, route: Route | None = None
    ) -> Tensor:
        inputs = self.tokens, memory, route, self.arrangement
        return network(*inputs, targets=self.targets, criterion=self.criterion, source=self.source)

    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        places = (targets.flatten() != _NO_TARGET).nonzero()[:, 0]
        hidden, targets = hidden.flatten(0, 1)[to_device(places, hidden)], targets.flatten()[places]
        losses = network.token_loss(hidden, targets)
        if not (self.smoothing and network.training):
            return losses
        assert isinstance(network.head, Head)
        lead = network.head.lead_over_mean(hidden, targets, network.embedding)
        return losses + self.smoothing * lead


class Translation(PretrainingTask):
    """Its items are the ids of `data.Pairs`. A pair that a cut has halved belongs to no side."""

    tokenizer: dict[str, Any]  # as it is stored, so that a worker can score BLEU
    beams: int = 1
    length_penalty: float = 1.0

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "Translation":
        return cls(vocabulary=vocabulary, tokenizer=tokenizer.stored())

    def with_settings(self, settings: EvalConfig) -> "Translation":
        return self.model_copy(update=settings.model_dump(include={"beams", "length_penalty"}))

    @cached_property
    def words(self) -> Tokenizer:
        return restore_tokenizer(self.tokenizer)

    @property
    def start(self) -> int:
        return self.vocabulary - 2

    @property
    def end(self) -> int:
        return self.vocabulary - 1

    def index(self, items: np.ndarray) -> np.ndarray:
        """(pairs, 3): where each whole pair has its start, its source's end and its own end."""
        starts, ends = np.flatnonzero(items == self.start), np.flatnonzero(items == self.end)
        first = np.searchsorted(ends, starts)
        whole = first + 1 < len(ends)
        return np.column_stack([starts[whole], ends[first[whole]], ends[first[whole] + 1]])

    def batches(
        self, items: Any, recipe: TrainConfig, seed: int, name: str = "training text"
    ) -> Batches:
        pairs = self.index(items)
        pairs = pairs[np.diff(pairs).max(1, initial=0) <= recipe.segment]
        if not len(pairs):
            raise InputError(
                f"The {name} has no pair with at most {recipe.segment} tokens in each language. "
                "Give more pairs, or raise train.segment."
            )
        return _PairBatches(items, recipe, seed, name, task=self, pairs=pairs)

    def warnings(self, items: Any, recipe: TrainConfig) -> list[str]:
        long = np.diff(self.index(items)).max(1, initial=0) > recipe.segment
        text = (
            f"{long.sum():,} of {len(long):,} training pairs are left out, as longer than "
            f"train.segment ({recipe.segment} tokens)."
        )
        return [text] if long.any() else []

    def in_order(self, items: Any, lengths: Lengths) -> Iterator[Batch]:
        return (self.batch(items, pairs) for pairs in self._sorted(items, lengths.batch_size))

    def batch(
        self, items: np.ndarray, pairs: np.ndarray, share: float = 1.0, smoothing: float = 0.0
    ) -> _PairBatch:
        source, real = self._pad([items[start + 1 : middle + 1] for start, middle, _ in pairs])
        targets, wanted = self._pad([items[middle + 1 : end + 1] for _, middle, end in pairs])
        tokens = targets.roll(1, 1).index_fill(1, torch.tensor([0]), self.start)
        targets = targets if wanted is None else targets.where(wanted, _NO_TARGET)
        padding = Arrangement(real)
        return _PairBatch(tokens, targets, share, padding, source=source, smoothing=smoothing)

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
        """The loss on the references' tokens, and BLEU and chrF of the beam search."""
        prepared, groups = inference.prepare(network), self._sorted(tokens, lengths.batch_size)
        if not groups:
            raise InputError("There is no whole pair to score. Raise eval.max_tokens.")
        rows, total = [], 0.0
        for pairs in groups[world.rank :: world.size]:
            total += float(self.batch(tokens, pairs).losses(prepared).sum())
            sources = [tokens[start + 1 : middle] for start, middle, _ in pairs]
            translations = self._translate(prepared, sources)
            for (start, middle, end), source, text in zip(
                pairs, sources, translations, strict=True
            ):
                reference = self._text(tokens[middle + 1 : end])
                rows.append((int(start), self._text(source), reference, text))
            if bar:
                bar.advance(world.size * int((pairs[:, 2] - pairs[:, 0]).sum()))
        rows = sorted(tuple(row) for part in world.gather(rows) for row in part)
        count = sum(int((pairs[:, 2] - pairs[:, 1]).sum()) for pairs in groups)
        names = "source", "reference", "translation"
        return (
            Score(sum(world.gather(total)) / count, count, lengths).as_dict()
            | corpus_scores([row[3] for row in rows], [row[2] for row in rows])
            | {"sentences": len(rows), "beams": self.beams}
            | {"samples": [dict(zip(names, row[1:], strict=True)) for row in rows[:_SHOWN]]}
        )

    def predict(
        self,
        prepared: Network,
        sentences: Sequence[str],
        batch_size: int,
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[str]:
        """An empty sentence stays empty."""
        sources = {k: encode_sentence(text, self.words) for k, text in enumerate(sentences) if text}
        order = sorted(sources, key=lambda k: -len(sources[k]))
        by_index: dict[int, str] = {}
        for first in range(0, len(order), batch_size):
            chosen = order[first : first + batch_size]
            texts = self._translate(prepared, [sources[k] for k in chosen])
            by_index.update(zip(chosen, texts, strict=True))
            advance(len(chosen))
        return [by_index.get(k, "") for k in range(len(sentences))]

    def _translate(self, prepared: Network, sources: Sequence[np.ndarray]) -> list[str]:
        tokens, real = self._pad([np.append(source, self.end) for source in sources])
        search = BeamSearch(self.start, self.end, self.beams, self.length_penalty)
        limits = [2 * len(source) + 10 for source in sources]
        return [
            self._text(each.tokens) for each in search.translate(prepared, tokens, real, limits)
        ]

    def _text(self, ids: Any) -> str:
        return " ".join(self.words.decode(ids).split())

    def _sorted(self, items: np.ndarray, size: int) -> list[np.ndarray]:
        """The pairs in batches, from the longest sources on."""
        pairs = self.index(items)
        pairs = pairs[np.argsort(pairs[:, 0] - pairs[:, 1], kind="stable")]
        return [pairs[first : first + size] for first in range(0, len(pairs), size)]

    def _pad(self, rows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        """(B, longest) tokens, and which of them are real, unless all are."""
        sizes = torch.tensor([len(row) for row in rows])
        real = torch.arange(int(sizes.max())) < sizes[:, None]
        tokens = torch.full(real.shape, self.end)
        tokens[real] = torch.from_numpy(np.concatenate(rows).astype(np.int64))
        return tokens, None if real.all() else real


def corpus_scores(translations: Sequence[str], references: Sequence[str]) -> Record:
    sacrebleu = require("sacrebleu", "translate", "Translation")
    bleu = sacrebleu.BLEU(force=True, tokenize=_bleu_tokenizer(references))
    metrics = {"bleu": bleu, "chrf": sacrebleu.CHRF()}
    scores = {k: m.corpus_score(translations, [references]).score for k, m in metrics.items()}
    return scores | {"signatures": {k: str(m.get_signature()) for k, m in metrics.items()}}


def _bleu_tokenizer(references: Sequence[str]) -> str:
    """sacrebleu's for the references' script, since a column called "target" names no language."""
    letters = Counter(c for text in references for c in text if c.isalpha())
    scripts = Counter[str]()
    for letter, count in letters.items():
        scripts[unicodedata.name(letter, "").partition(" ")[0]] += count
    others = sum(scripts[name] for name in _WITHOUT_SPACES)
    if _LEAST_SHARE * scripts.total() >= scripts["CJK"] + others:
        return "13a"
    # Its own for Japanese needs MeCab and a dictionary, so that is counted by characters.
    return "char" if others > _LEAST_SHARE * (scripts["CJK"] + others) else "zh"


@dataclass(frozen=True, eq=False)
class _PairBatches(Batches):
    """An epoch has every pair. A batch's loss is the mean over its target tokens."""

    task: Translation = field(kw_only=True)
    pairs: np.ndarray = field(kw_only=True)  # as from `Translation.index`

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.pairs) / self.recipe.batch_size)

    def take(self, step: int, rows: slice) -> Batch:
        epoch, index = divmod(step, self.per_epoch)
        pairs = self.pairs[_epoch(self, epoch)[index]]
        targets = pairs[:, 2] - pairs[:, 1]
        share = float(targets[rows].sum() / targets.sum())
        return self.task.batch(self.items, pairs[rows], share, self.recipe.label_smoothing)


@lru_cache(maxsize=4)
def _epoch(batches: _PairBatches, epoch: int) -> np.ndarray:
    lengths = np.diff(batches.pairs).max(1)
    return by_length(lengths, batches.recipe.batch_size, _POOL, batches.seed, epoch)
