"""A Hugging Face model that answers questions with a span of their context."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from ....supernet.pretrained.heads import raw_output
from ..pretrained.base import Comparison, EncoderTask
from ..rows import Row, Template, by_example
from .data import Question
from .task import best_answer, squad_metrics, window_rows

_NEVER = -1e4  # a logit


class Answers(EncoderTask):
    """A row is the question and one window of its context. Its first token stands for no answer."""

    def encode(self, examples: Sequence[Question]) -> list[Row]:
        inner = self.tokenizer.backend_tokenizer
        inner.no_truncation()
        inner.no_padding()
        encode = lru_cache(64)(partial(inner.encode, add_special_tokens=False))
        template = _pair_template(inner)
        rows: list[Row] = []
        for number, example in enumerate(examples):
            question, context = encode(self.shortened(example.question)), encode(example.context)
            ids = question.ids, context.ids, np.array(context.offsets).reshape(-1, 2)
            windows = window_rows(
                example, number, *ids, template, self.longest, self.settings.stride
            )
            rows += map(self.checked, windows)
        return rows

    def targets(self, outputs: Tensor, scored: Tensor) -> Tensor:
        return outputs.masked_fill(~scored[..., None], _NEVER).mT.flatten(0, 1)

    def answers(
        self, examples: Sequence[Question], rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> list[Any]:
        """It abstains only if some of the examples have no answer."""
        abstains = any(example.answers == () for example in examples)
        return [
            best_answer(example.context, windows, self.settings.max_answer, abstains)["prediction"]
            for example, windows in zip(examples, by_example(rows, outputs), strict=True)
        ]

    def truths(self, examples: Sequence[Question]) -> list[Any]:
        return [example.answers for example in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        metrics = squad_metrics(truths, answers)
        return {"f1": metrics["f1"]} | metrics

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        return {"agreement": _each_f1([[answer] for answer in before], after)}

    def first_metric(
        self, truths: Sequence[Any], answers: Sequence[Any]
    ) -> Callable[[np.ndarray], float]:
        scores = _each_f1(truths, answers)
        return lambda sample: scores[sample].mean()

    def beside_library(self, model: Any, examples: Any, rows: Any, ours: Any) -> Comparison:
        """The first window of each context."""
        for example, [(_, logits), *_] in zip(examples, by_example(rows, ours), strict=True):
            if len(self.tokenizer.tokenize(example.question)) < self.longest // 2 - 2:
                cut = {"truncation": "only_second", "max_length": self.longest}
                texts = example.question, self.shortened(example.context)
                given = self.tokenizer(*texts, return_tensors="pt", **cut)
                yield example, logits, raw_output(model(**given))[0].float()


def _each_f1(truths: Sequence[Any], answers: Sequence[str]) -> np.ndarray:
    pairs = zip(truths, answers, strict=True)
    return np.array([squad_metrics([truth], [answer])["f1"] for truth, answer in pairs])


def _pair_template(tokenizer: Any) -> Template:
    """The special tokens and the token types that it gives two texts of one token each."""
    text = tokenizer.encode("a", add_special_tokens=False)
    text.truncate(1)
    pair = tokenizer.post_process(text, text)
    parts = zip(pair.ids, pair.special_tokens_mask, pair.type_ids, strict=True)
    return [(token if is_special else None, token_type) for token, is_special, token_type in parts]
