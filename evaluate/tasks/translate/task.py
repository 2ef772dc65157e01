"""Translation with an encoder and a decoder: batches by length, the loss, and BLEU.

Shapes: B sentences, s source tokens, n target tokens.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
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
from ...config import Lengths, TrainConfig
from ...data import Tokenizer
from ...data.tokenization.vocabulary import restore_tokenizer
from ...measure.perplexity import Score
from ...runtime.extras import require
from ...runtime.progress import Bar
from ...runtime.world import SINGLE_PROCESS, World
from ...streams import Inference
from ...training.dataloader import Batch, Batches
from ..base import PretrainingTask, Record
from ..rows import ExampleBatches, chunks, longest_first, pad_tokens, run_in_batches
from .data import encode_sentence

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
    """Its items are the ids of `data.Pairs`. A pair that is cut in two is left out."""

    tokenizer: dict[str, Any]  # as it is stored, so that a worker can score BLEU
    beams: int = 1
    length_penalty: float = 1.0
    adjustable = "beams", "length_penalty"

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "Translation":
        return cls(vocabulary=vocabulary, tokenizer=tokenizer.stored())

    @cached_property
    def restored_tokenizer(self) -> Tokenizer:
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
        lengths = np.diff(pairs).max(1)
        return _PairBatches(pairs, recipe, seed, name, task=self, lengths=lengths, tokens=items)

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
        source, real = pad_tokens((items[start + 1 : mid + 1] for start, mid, _ in pairs), self.end)
        targets, wanted = pad_tokens((items[mid + 1 : end + 1] for _, mid, end in pairs), self.end)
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
            for (start, middle, end), text in zip(pairs, translations, strict=True):
                source, reference = tokens[start + 1 : middle], tokens[middle + 1 : end]
                rows.append((int(start), self._text(source), self._text(reference), text))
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

    def predict(self, prepared: Network, sentences: Sequence[str], batch_size: int) -> list[str]:
        """An empty sentence stays empty."""
        sources = [encode_sentence(text, self.restored_tokenizer) for text in sentences if text]
        translate, batches = partial(self._translate, prepared), longest_first(sources, batch_size)
        translations = iter(run_in_batches(translate, sources, batches, "translate"))
        return [next(translations) if text else "" for text in sentences]

    def _translate(self, prepared: Network, sources: Sequence[np.ndarray]) -> list[str]:
        tokens, real = pad_tokens((np.append(source, self.end) for source in sources), self.end)
        search = BeamSearch(self.start, self.end, self.beams, self.length_penalty)
        limits = [longest_translation(len(source)) for source in sources]
        best = search.translate(prepared, tokens, real, limits)
        return [self._text(hypothesis.tokens) for hypothesis in best]

    def _text(self, ids: Any) -> str:
        return " ".join(self.restored_tokenizer.decode(ids).split())

    def _sorted(self, items: np.ndarray, size: int) -> list[np.ndarray]:
        """The pairs in batches, from the longest sources on."""
        pairs = self.index(items)
        return chunks(pairs[np.argsort(pairs[:, 0] - pairs[:, 1], kind="stable")], size)


def longest_translation(source: int) -> int:
    return 2 * source + 10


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


@dataclass(frozen=True, eq=False, kw_only=True)
class _PairBatches(ExampleBatches):
    """Its items are from `Translation.index`. A batch's loss is the mean over its target tokens."""

    tokens: np.ndarray  # the ids that the items point into
    pool: int = 32

    def take(self, step: int, rows: slice) -> Batch:
        pairs = self.items[self.indices(step)]
        targets = pairs[:, 2] - pairs[:, 1]
        share = float(targets[rows].sum() / targets.sum())
        return self.task.batch(self.tokens, pairs[rows], share, self.recipe.label_smoothing)
