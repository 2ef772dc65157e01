"""What the tasks share. Rows of one length make a batch, so that nothing is ever padded.

Shapes: B rows, n tokens, T targets, k classes or values.
"""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ....search_spaces import InputError
from ....supernet.pretrained.sentence_models import SentenceModel
from ...config import FinetuneConfig
from ..base import Record
from ..objective import Objective
from ..rows import Row, chunks, run_in_batches
from ..text_windows import TOKENS_AT_ONCE, WindowBatch, Windows, require_rows

# A trained classifier is sure of most texts. Softened, those too show what pruning changes.
TEMPERATURE = 2
_TOKENIZED_AT_ONCE = 256
_LONGEST_TOKEN = 64  # characters, on average over a row
_RANDOM = 0.08  # the share of an augmented row's tokens that become any of the vocabulary
AS_TENSORS = {"convert_to_tensor": True, "show_progress_bar": False}  # for sentence-transformers

Comparison = Iterator[tuple[Any, np.ndarray, Any]]  # an example, our output, and the library's


@dataclass(eq=False)
class EncoderTask(Objective, ABC):
    """A subclass has the task's outputs and its metrics. The original is always the teacher."""

    config: Any
    tokenizer: Any
    longest: int  # tokens in a row
    settings: FinetuneConfig
    sentence_model: SentenceModel | None = None  # of an embedder or a reranker

    has_targets = False
    is_continuous: ClassVar[bool] = False  # It predicts values, and not log-probabilities.
    checks_chance: ClassVar[bool] = True  # Labels that the original does not predict are refused.

    @abstractmethod
    def encode(self, examples: Sequence[Any]) -> list[Row]: ...

    @abstractmethod
    def answers(
        self, examples: Sequence[Any], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Any]:
        """Each example's prediction. `outputs` has one for each row."""

    @abstractmethod
    def truths(self, examples: Sequence[Any]) -> list[Any]:
        """Each example's label, or None. Labels that the model does not have are refused."""

    @abstractmethod
    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        """The first metric is the one that `prune.keep` is a share of."""

    @abstractmethod
    def beside_library(self, model: Any, examples: Any, rows: Any, ours: Any) -> Comparison:
        """`ours`, the outputs for `rows`, beside those of the users' library for `model`."""

    def predictions(
        self, examples: Sequence[Any], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Record]:
        """The answers, as `predict` gives them."""
        return [{"prediction": answer} for answer in self.answers(examples, rows, outputs)]

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        """For each example, how well two models' answers agree. The main measure comes first."""
        return {"agreement": np.array([a == b for a, b in zip(before, after, strict=True)], float)}

    def first_metric(
        self, truths: Sequence[Any], answers: Sequence[Any]
    ) -> Callable[[np.ndarray], float]:
        """The first metric as a function of the examples' indices, for the bootstrap."""

        def of_sample(sample: np.ndarray) -> float:
            metrics = self.metrics([truths[k] for k in sample], [answers[k] for k in sample])
            return next(iter(metrics.values()))

        return of_sample

    def hits(self, truth: Any, answer: Any) -> Iterator[tuple[str, bool]]:
        """Each class that an example has, and whether the answer finds it."""
        return iter(())

    def outputs(self, raw: Tensor, scored: Tensor) -> Tensor:
        """(B, ...), from what the model returns."""
        return raw

    def targets(self, outputs: Tensor, scored: Tensor) -> Tensor:
        """(T, k): the logits or values on which two models are compared."""
        return outputs

    def predict(self, head: nn.Module, hidden: Tensor, scored: Tensor) -> Tensor:
        scored = scored.to(hidden.device)
        predicted = self.targets(self.outputs(head(hidden).float(), scored), scored).float()
        return predicted if self.is_continuous else (predicted / TEMPERATURE).log_softmax(-1)

    def divergence(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        if self.is_continuous:
            return (predicted - wanted).square().sum(1).mean() / 2
        return super().divergence(predicted, wanted)

    def probe(self, predicted: Tensor, random: torch.Generator) -> Tensor:
        """Uses a random sign for every class. A sampled class would nearly always be the same."""
        signs = torch.randn(predicted.shape, generator=random, device=predicted.device).sign()
        weights = 1 if self.is_continuous else (predicted.detach() / 2).exp()
        return (predicted * signs * weights).sum()

    def comparison_with(self, wanted: Tensor, targets: Tensor) -> Callable[[Tensor], list[float]]:
        return lambda predicted: [self.divergence(predicted, wanted).item()] * 2

    def tokenized(self, *texts: Sequence[str]) -> Iterator[Any]:
        """The encodings of texts or pairs, a few at a time: each still holds what was cut off."""
        given = {"truncation": True, "max_length": self.longest}
        for start in range(0, len(texts[0]), _TOKENIZED_AT_ONCE):
            parts = (column[start : start + _TOKENIZED_AT_ONCE] for column in texts)
            shortened = ([self.shortened(text) for text in part] for part in parts)
            yield from self.tokenizer(*shortened, **given).encodings

    def shortened(self, text: str) -> str:
        """`text` without the part far beyond a row, whose tokens could fill the memory."""
        most = _LONGEST_TOKEN * self.longest
        return text[-most:] if self.tokenizer.truncation_side == "left" else text[:most]

    def row_of(self, encoding: Any, example: int, scored: Any = None, places: Any = None) -> Row:
        """By default, every token is scored."""
        tokens, types = np.array([encoding.ids, encoding.type_ids], np.int32)
        scored = np.ones(len(tokens), bool) if scored is None else np.array(scored, bool)
        cut = bool(encoding.overflowing)
        return self.checked(Row(tokens, example, types, cut=cut, scored=scored, places=places))

    def checked(self, row: Row) -> Row:
        """Refuse a row that the model cannot read. Zero its token types if the model gets none."""
        if not len(row.tokens):
            number = row.example + 1
            raise InputError(f"The model's tokenizer finds no token in example {number:,}.")
        require_rows(row.tokens, self.tokenizer, self.config.vocab_size)
        has_types = "token_type_ids" in self.tokenizer.model_input_names
        return row if has_types else row._replace(types=np.zeros_like(row.types))

    def pipeline(self, name: str, model: Any) -> Any:
        # It logs an error for every class that is not its own. The caller restores the verbosity.
        transformers.logging.set_verbosity(logging.CRITICAL)
        return transformers.pipeline(name, model=model, tokenizer=self.tokenizer, device="cpu")

    def label_pairs(
        self, examples: Sequence[Any], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[tuple[str, str]]:
        """Each label that is given as a number, by the model's name for it, beside the answer."""
        return []

    @torch.inference_mode()
    def run(
        self, forward: Callable[[Tensor], Tensor], rows: Sequence[Row], shown: bool = True
    ) -> list[np.ndarray]:
        """A model's output for each row. `forward` takes tokens (B, n, 2) to its raw output."""

        def compute(batch: list[Row]) -> np.ndarray:
            tokens, scored = stacked(batch, range(len(batch)))
            outputs = self.outputs(forward(tokens).float().cpu(), scored)
            if not outputs.isfinite().all():
                raise InputError("The model's outputs are not finite. Check its weights.")
            return outputs.numpy()

        batches = by_length(rows, range(len(rows)))
        np.random.default_rng(0).shuffle(batches)  # Or short rows first would mislead the bar.
        return run_in_batches(compute, rows, batches, "score", shown)


def by_length(rows: Sequence[Row], order: Sequence[int]) -> list[list[int]]:
    """The rows' indices in batches of one length, each in this order."""
    groups = defaultdict(list)
    for index in order:
        groups[len(rows[index].tokens)].append(index)
    batches = []
    for length, group in groups.items():
        batches += chunks(group, max(1, TOKENS_AT_ONCE // length))
    return batches


def stacked(rows: Sequence[Row], group: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The ids with their token types (B, n, 2), and `scored` (B, n)."""
    tokens = np.stack([np.column_stack([rows[k].tokens, rows[k].types]) for k in group])
    scored = np.stack([rows[k].scored for k in group])
    return torch.from_numpy(tokens).long(), torch.from_numpy(scored)


class RowWindows(Windows):
    """Calibration and healing data for an encoder's task. Each "window" is a batch of rows."""

    at_once = 1
    objective: EncoderTask

    def __init__(self, task: EncoderTask, rows: Sequence[Row], seed: int) -> None:
        random = np.random.default_rng(seed)
        self.objective, self.rows, self.seed = task, rows, seed
        self.groups = by_length(rows, random.permutation(len(rows)).tolist())
        self.count, self.order = len(self.groups), random.permutation(len(self.groups))
        self.length = round(np.mean([len(row.tokens) for row in rows]))
        self.targets = max(1, len(rows) // self.count)

    def get(self, numbers: Sequence[int]) -> WindowBatch:
        [number] = numbers
        tokens, scored = stacked(self.rows, self.groups[self.order[number % self.count]])
        return WindowBatch(tokens, scored, torch.zeros(len(tokens)))


class AugmentedRows(RowWindows):
    """Up to half of each row is a run of tokens from other rows. Special tokens stay in place.

    A model is sure of the texts that it was trained on, so healing on those teaches little. It can
    label any text, and altered ones lie nearer to the borders between its classes.

    Tang et al., "Distilling Task-Specific Knowledge from BERT into Simple Neural Networks" (2019),
    arXiv:1903.12136.
    """

    def __init__(self, plain: RowWindows) -> None:
        vars(self).update(vars(plain))
        tokenizer = plain.objective.tokenizer
        size = min(len(tokenizer), plain.objective.config.vocab_size)
        self.special = tokenizer.all_special_ids
        self.vocabulary = np.setdiff1d(np.arange(size), self.special)
        ids = np.concatenate([row.tokens for row in self.rows])
        self.text = ids[~np.isin(ids, self.special)]

    def get(self, numbers: Sequence[int]) -> WindowBatch:
        batch, random = super().get(numbers), np.random.default_rng([self.seed, *numbers])
        for ids in batch.tokens.numpy()[..., 0]:
            if count := len(places := np.flatnonzero(~np.isin(ids, self.special))):
                size = random.integers((count + 1) // 2 + 1)
                start, source = (random.integers(n - size + 1) for n in (count, len(self.text)))
                ids[places[start : start + size]] = self.text[source : source + size]
                drawn = places[random.random(count) < _RANDOM]
                ids[drawn] = random.choice(self.vocabulary, len(drawn))
        return batch
