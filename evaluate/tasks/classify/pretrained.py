"""A Hugging Face classifier or reranker: one label, several labels, or a number."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....search_spaces import InputError
from ...data.notes import listing
from ...runtime.progress import show_note
from ..base import Record
from ..pretrained.base import AS_TENSORS, Comparison, EncoderTask
from ..rows import Row
from .data import Example, as_number
from .task import classification_metrics, correlations, label_key, likeliest_label


def names_of(config: Any) -> list[str]:
    return [str(config.id2label[k]) for k in range(config.num_labels)]


def matched(labels: Collection[str], config: Any) -> dict[str, str]:
    """The model's name for each label: the same in any case, or else that with its number."""
    names = names_of(config)
    by_name = {label_key(name): name for name in names}
    if not (unknown := sorted(label for label in labels if label_key(label) not in by_name)):
        return {label: by_name[label_key(label)] for label in labels}
    numbered = {str(number): name for number, name in enumerate(names)}
    if numbered.keys() >= set(labels):
        meanings = listing(f"{label} for {numbered[label]!r}" for label in sorted(labels, key=int))
        show_note(f"The labels are taken as the model's numbers: {meanings}.")
        return numbered
    strange = [label for label in unknown if label not in numbered] or unknown
    raise InputError(
        f"The model has no label {listing(map(repr, strange))}. Its own are "
        f"{listing(map(repr, names))}. Rename them, or leave the labels out: none are needed."
    )


def by_number(labels: Collection[str | None], config: Any) -> bool:
    """Whether the labels are the model's numbers, and not its names."""
    names = set(map(label_key, names_of(config)))
    return any(label_key(label) not in names for label in labels if label)


def set_metrics(truths: Sequence[frozenset], answers: Sequence[frozenset]) -> dict[str, float]:
    """Micro-averaged over the members of all sets."""
    right = sum(len(truth & answer) for truth, answer in zip(truths, answers, strict=True))
    true, given = sum(map(len, truths)), sum(map(len, answers))
    return {
        "f1": 2 * right / (true + given) if true + given else 1.0,
        "precision": right / given if given else 0.0,
        "recall": right / true if true else 0.0,
    }


class Classifier(EncoderTask):
    """A row is a text or a pair, and the model gives one vector of logits for it."""

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        if len({len(example.texts) for example in examples}) > 1:
            raise InputError("Some examples are single texts and some are pairs. Give one kind.")
        first, *second = zip(*(example.texts for example in examples), strict=True)
        # `CrossEncoder` takes only pairs, and `pipeline` knows no prompts.
        prompt = self.sentence_model.default_prompt if self.sentence_model and second else ""
        encodings = self.tokenized([prompt + text for text in first], *second)
        return [self.row_of(encoding, number) for number, encoding in enumerate(encodings)]

    def activated(self, logits: np.ndarray) -> np.ndarray:
        """A reranker's scores, as `CrossEncoder.predict` gives them."""
        if self.sentence_model is None:
            return logits
        return self.sentence_model.library.activation_fn(torch.tensor(logits)).numpy()

    def beside_library(self, model: Any, examples: Any, rows: Any, ours: Any) -> Comparison:
        texts = [list(map(self.shortened, example.texts)) for example in examples]
        if self.sentence_model and len(texts[0]) == 2:
            with self.sentence_model.running(model, self.longest) as library:
                for example, pair, logits in zip(examples, texts, ours, strict=True):
                    wanted = library.predict([pair], **AS_TENSORS)
                    yield example, self.activated(logits), wanted.float().flatten()
            return
        classify = self.pipeline("text-classification", model)
        settings = {"function_to_apply": "none", "truncation": True, "max_length": self.longest}
        for example, text_or_pair, logits in zip(examples, texts, ours, strict=True):
            given = dict(zip(("text", "text_pair"), text_or_pair, strict=False))
            scores = classify(given, top_k=None, **settings)
            theirs = sorted((str(each["label"]), each["score"]) for each in scores)
            by_name = sorted(zip(names_of(self.config), logits, strict=True))
            yield example, np.array([score for _, score in by_name]), [score for _, score in theirs]


class Labels(Classifier):
    """One label for each example."""

    def label_pairs(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        if not by_number([example.label for example in examples], self.config):
            return []
        pairs = zip(self.truths(examples), self.answers(examples, rows, outputs), strict=True)
        return [pair for pair in pairs if pair[0] is not None]

    def answers(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        names = names_of(self.config)
        return [names[logits.argmax()] for logits in outputs]

    def predictions(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Record]:
        names = names_of(self.config)
        return [likeliest_label(logits, names) for logits in outputs]

    def truths(self, examples: Sequence[Example]) -> list[Any]:
        names = matched({example.label for example in examples if example.label}, self.config)
        return [example.label and names[example.label] for example in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        return classification_metrics(truths, answers, names_of(self.config))

    def hits(self, truth: Any, answer: Any) -> Iterator[tuple[str, bool]]:
        yield truth, truth == answer


class SeveralLabels(Classifier):
    """Multi-label classification: each label is a binary choice."""

    def targets(self, outputs: Tensor, scored: Tensor) -> Tensor:
        return torch.stack([outputs, torch.zeros_like(outputs)], -1).flatten(0, 1)

    def answers(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        names = np.array(names_of(self.config))
        return [frozenset(names[logits > 0].tolist()) for logits in outputs]

    def predictions(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Record]:
        answers = self.answers(examples, rows, outputs)
        return [{"prediction": ",".join(sorted(answer))} for answer in answers]

    def truths(self, examples: Sequence[Example]) -> list[Any]:
        def parts(label: str | None) -> list[str]:
            return [part.strip() for part in re.split("[,;|]", label or "") if part.strip()]

        names = matched({part for e in examples for part in parts(e.label)}, self.config)
        return [e.label and frozenset(names[part] for part in parts(e.label)) for e in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        return set_metrics(truths, answers)

    def hits(self, truth: Any, answer: Any) -> Iterator[tuple[str, bool]]:
        return ((label, label in answer) for label in truth)


class Numbers(Classifier):
    """Regression, or a reranker's score."""

    is_continuous = True

    def answers(self, examples: Any, rows: Any, outputs: Sequence[np.ndarray]) -> list[Any]:
        return [float(self.activated(values)[0]) for values in outputs]

    def truths(self, examples: Sequence[Example]) -> list[Any]:
        labels = {example.label for example in examples if example.label}
        if words := sorted(label for label in labels if as_number(label) is None):
            raise InputError(
                f"The model gives a number, and these labels are none: {listing(map(repr, words))}."
                " Change them, or leave the labels out: none are needed."
            )
        return [example.label and as_number(example.label) for example in examples]

    def metrics(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        return correlations(truths, answers)

    def agreement(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, np.ndarray]:
        """Each example's part in Spearman's correlation of the two."""
        from scipy.stats import rankdata

        gaps = rankdata(before) - rankdata(after)
        return {"agreement": 1 - 6 * gaps**2 / max(1, len(gaps) ** 2 - 1)}


def classifier_for(config: Any) -> type[Classifier]:
    if config.num_labels == 1 or config.problem_type == "regression":
        return Numbers
    return SeveralLabels if config.problem_type == "multi_label_classification" else Labels
