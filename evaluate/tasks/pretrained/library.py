"""Holds a task's outputs to those of the library that its users run.

That is `SentenceTransformer` for an embedder, `CrossEncoder` for a reranker, and transformers'
`pipeline` for the others. An answerer has no pipeline, so its tokenizer and model are called.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import softmax

from ....search_spaces import InputError
from ....supernet.pretrained.heads import raw_output
from ....supernet.pretrained.loading import refusing
from ....supernet.pretrained.network import PretrainedNetwork
from ...data.notes import excerpt
from ..rows import Row
from .base import EncoderTask
from .embeddings import Embeddings
from .labels import Classifier, names_of
from .spans import Answers
from .tags import Tags

Pairs = Iterator[tuple[Any, np.ndarray, Any]]  # an example, our output, and the library's

_CHECKED = 4  # examples, beside the longest
_TOLERANCE, _IN_16_BITS = 1e-3, 0.05  # of the largest output


@torch.inference_mode()
def require_same_outputs(
    task: EncoderTask,
    theirs: EncoderTask,
    network: PretrainedNetwork,
    examples: Sequence[Any],
    what: str,
    outputs: Callable[[list[Row]], list[np.ndarray]] | None = None,
) -> None:
    """Refuse unless the library gives for `network`, on the CPU, what `task` does.

    The library gets the tokenizer and the settings of `theirs`, which may be of a saved copy.
    `outputs` computes the task's for some rows, by default with `network`.
    """
    longest = max(examples, key=lambda example: len(str(example)))
    chosen = [*examples[:_CHECKED], longest]
    rows = task.encode(chosen)
    ours = outputs(rows) if outputs else task.run(network.library_output, rows, shown=False)
    compare = next(_COMPARISONS[kind] for kind in type(task).__mro__ if kind in _COMPARISONS)
    tolerance = _TOLERANCE if network.dtype == torch.float32 else _IN_16_BITS
    with refusing(f"Cannot run {what} in its library"):
        for example, found, wanted in compare(theirs, network.model, chosen, rows, ours):
            wanted = np.asarray(wanted, np.float32)
            scale = max(float(np.abs(wanted).max(initial=0)), 1)
            if found.shape != wanted.shape or not np.allclose(found, wanted, 0, tolerance * scale):
                library = "sentence-transformers" if theirs.sentence_model else "transformers"
                raise InputError(
                    f"For {excerpt(str(example[1]), 60)}, {what} gives another output in {library} "
                    "than here. It has a setting that parsearch does not follow."
                )


def _embeddings(
    task: Embeddings, model: Any, examples: list[Any], rows: list[Row], ours: list[np.ndarray]
) -> Pairs:
    assert task.sentence_model
    with task.sentence_model.running(model, task.longest) as library:
        for row, (text, is_query), vector in zip(rows, task.texts(examples), ours, strict=True):
            encode = library.encode_query if is_query else library.encode_document
            encode = library.encode if task.sentence_model.default_prompt else encode
            wanted = encode(task.shortened(text), convert_to_tensor=True, show_progress_bar=False)
            yield examples[row.example], vector, task.as_compared(wanted.float())


def _labels(
    task: Classifier, model: Any, examples: list[Any], rows: list[Row], ours: list[np.ndarray]
) -> Pairs:
    texts = [list(map(task.shortened, example.texts)) for example in examples]
    if task.sentence_model and len(texts[0]) == 2:
        with task.sentence_model.running(model, task.longest) as library:
            for example, pair, logits in zip(examples, texts, ours, strict=True):
                wanted = library.predict([pair], convert_to_tensor=True, show_progress_bar=False)
                yield example, task.activated(logits), wanted.float().flatten()
        return
    classify = _pipeline("text-classification", task, model)
    settings = {"function_to_apply": "none", "truncation": True, "max_length": task.longest}
    for example, own, logits in zip(examples, texts, ours, strict=True):
        given = dict(zip(("text", "text_pair"), own, strict=False))
        scores = classify(given, top_k=None, **settings)
        by_name = sorted((str(each["label"]), each["score"]) for each in scores)
        found = sorted(zip(names_of(task.config), logits, strict=True))
        yield example, np.array([score for _, score in found]), [score for _, score in by_name]


def _tags(
    task: Tags, model: Any, examples: list[Any], rows: list[Row], ours: list[np.ndarray]
) -> Pairs:
    """The probability of each token's likeliest tag."""
    tag = _pipeline("token-classification", task, model)
    for row, logits in zip(rows, ours, strict=True):
        if not row.cut:
            tokens = tag(" ".join(examples[row.example].texts), ignore_labels=[])
            found = softmax(logits, 1).max(1)[[token["index"] for token in tokens]]
            yield examples[row.example], found, [token["score"] for token in tokens]


def _spans(
    task: Answers, model: Any, examples: list[Any], rows: list[Row], ours: list[np.ndarray]
) -> Pairs:
    """The first window of each context."""
    for number, example in enumerate(examples):
        first = next(k for k, row in enumerate(rows) if row.example == number)
        if len(task.tokenizer.tokenize(example.question)) < task.longest // 2 - 2:
            cut = {"truncation": "only_second", "max_length": task.longest}
            texts = example.question, task.shortened(example.context)
            given = task.tokenizer(*texts, return_tensors="pt", **cut)
            yield example, ours[first], raw_output(model(**given))[0].float()


def _pipeline(name: str, task: EncoderTask, model: Any) -> Any:
    # It logs an error for every class that is not its own. The caller restores the verbosity.
    transformers.logging.set_verbosity(logging.CRITICAL)
    return transformers.pipeline(name, model=model, tokenizer=task.tokenizer, device="cpu")


_COMPARISONS: dict[type, Callable[..., Pairs]] = {
    Embeddings: _embeddings,
    Classifier: _labels,
    Tags: _tags,
    Answers: _spans,
}
