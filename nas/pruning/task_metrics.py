"""The assessment of a classifier, tagger, answerer or embedder, by its task's own metrics."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...evaluate.data.cache import digest
from ...evaluate.measure.runtimes import Runtime
from ...evaluate.measure.runtimes.pytorch import PyTorch
from ...evaluate.runtime import rehearsal
from ...evaluate.tasks.classify.pretrained import classifier_for
from ...evaluate.tasks.embed import Embeddings
from ...evaluate.tasks.examples import Dataset, ExampleReader
from ...evaluate.tasks.pretrained.base import EncoderTask, RowWindows, stacked
from ...evaluate.tasks.pretrained.chance import require_above_chance, require_same_order
from ...evaluate.tasks.pretrained.library import require_same_outputs
from ...evaluate.tasks.pretrained.report import compare_answers
from ...evaluate.tasks.ranking.data import are_queries, fill_corpus
from ...evaluate.tasks.ranking.task import for_examples
from ...evaluate.tasks.registry import READERS
from ...evaluate.tasks.span.pretrained import Answers
from ...evaluate.tasks.tag.task import Tags
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import family_of, longest_input
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.sentence_models import SentenceModel
from ..config.loading import load_config
from ..config.schema import Config
from ..runs.results import PruneResult
from ..runs.run import Result
from .assessment import Assessment

_LONGEST, _LONGEST_WITH_QUESTION = 512, 384  # tokens in a row, by default
_REHEARSED = 200  # examples
_LENGTHS = 4  # that are timed
_SELECTED, _MOST_SELECTED = 0.2, 2000  # the examples on which `keep` chooses: a share, and a count


def reader_for(model_config: Any) -> type[ExampleReader]:
    task = family_of(model_config).task or ""
    return READERS["rerank" if task == "classify" and model_config.num_labels == 1 else task]


def open_task(name: str, model_config: Any, tokenizer: Any, config: Config) -> EncoderTask:
    """`name` is the model whose files have the settings of an embedder or a reranker."""
    sentence_model = SentenceModel.open(name, model_config, tokenizer)
    if sentence_model:
        sentence_model.set_prompts(config.prune.query_prefix, config.prune.passage_prefix)
    # A copy, because truncating changes a tokenizer, and the model is saved with this one.
    tokenizer = copy.deepcopy(sentence_model.library.tokenizer if sentence_model else tokenizer)
    kinds: dict[str, type[EncoderTask]] = {"embed": Embeddings, "tag": Tags, "span": Answers}
    kind = kinds.get(family_of(model_config).task or "") or classifier_for(model_config)
    return kind(model_config, tokenizer, config.prune.window, config.finetune, sentence_model)


def default_window(name: str) -> int:
    """The tokens to which the model's library cuts a text, within the model's positions."""
    model_config = loading.load_config(name)
    tokenizer = loading.load_tokenizer(name, model_config)
    positions = longest_input(model_config)
    if sentence_model := SentenceModel.open(name, model_config, tokenizer):
        return min(sentence_model.library.max_seq_length, positions)
    default = _LONGEST_WITH_QUESTION if family_of(model_config).task == "span" else _LONGEST
    return min(tokenizer.model_max_length, default, positions)


def scoring_runtime(config: Config) -> Runtime:
    is_int8 = config.eval.precision == "int8"  # Each runtime rounds in its own way.
    return config.timer() if is_int8 else PyTorch(config.eval, config.device)


class Scorer:
    """Answers some examples with any of the task's models, in the precision that is timed."""

    def __init__(
        self, task: EncoderTask, examples: Sequence[Any], passages: Sequence[str], config: Config
    ) -> None:
        """If the examples are an embedder's queries, they search among `passages`."""
        self.task = task = for_examples(task, examples, passages)
        self.examples, self.passages = examples, passages
        self.truths, self.rows = task.truths(examples), task.encode(examples)
        if not self.rows:
            raise InputError("None of the texts to score on has a token.")
        self.runtime = scoring_runtime(config)
        self.stands_for = 1.0  # how many times as many tokens the real run has
        self._before: list[Any] | None = None

    def rehearsed(self, config: Config) -> "Scorer":
        """For a dry run: on a few of the examples."""
        few = self.examples[: reader_for(self.task.config).within(self.examples, _REHEARSED)]
        scorer = Scorer(self.task, few, fill_corpus(few, [], 0) if self.passages else (), config)
        whole, part = (sum(len(row.tokens) for row in each.rows) for each in (self, scorer))
        scorer.stands_for = whole / part
        return scorer

    def answers(self, model: PretrainedNetwork) -> list[Any]:
        return self.task.answers(self.examples, self.rows, self._outputs(model))

    def _outputs(self, model: PretrainedNetwork) -> list[np.ndarray]:
        with rehearsal.repeated(self.stands_for):
            rehearsal.count_tokens(round(self.stands_for * sum(len(r.tokens) for r in self.rows)))
            return self.task.run(self.runtime.forward(model), self.rows)

    def score_original(self, original: PretrainedNetwork, checks_labels: bool = True) -> None:
        """Keep its answers for `compare`, and refuse labels that they do not fit."""
        outputs = self._outputs(original)
        self._before = self.task.answers(self.examples, self.rows, outputs)
        if checks_labels:
            require_same_order(self.task.label_pairs(self.examples, self.rows, outputs))
            require_above_chance(self.task, self.truths, self._before)

    def compare(self, original: PretrainedNetwork, model: PretrainedNetwork) -> Result:
        """The metrics of both. The answers of `original` are computed only once."""
        self._before = self._before or self.answers(original)
        after = self._before if model is original else self.answers(model)
        scores = compare_answers(self.task, self.truths, self._before, after)
        counts = {"examples": len(self.examples), "labelled": scores.pop("labelled")}
        if are_queries(self.examples):
            counts["passages"] = len(self.passages or self.rows)
        cut = len({row.example for row in self.rows if row.cut})
        return scores | {"scored": counts | {"truncated": cut, "window": self.task.longest}}


class TaskMetrics(Assessment):
    def __init__(self, config: Config, task: EncoderTask, dataset: Dataset) -> None:
        self.task, self.name = task, family_of(task.config).task or ""
        train, valid = dataset.splits["train"], dataset.splits["valid"]
        fitted, searched = (dataset.passages.get(split, []) for split in ("train", "valid"))
        for_examples(task, train, ()).truths(train)  # It refuses labels that the model lacks.
        self.scored = Scorer(task, valid, searched, config)
        self._checked = [query.pairs()[0] for query in valid] if are_queries(valid) else valid
        self.data = dataset.describe() | {"chosen_on": "train", "scored_on": "valid"}
        unseen = valid
        if config.prune.keep:
            held, train = self._hold_out(train)
            # Among fewer passages than at the end, a budget would seem to keep more than it does.
            corpus = fitted and fill_corpus(held, fitted, len(searched))
            self.selecting = Scorer(task, held, corpus, config)
            self.data["fingerprints"]["train"] = digest([*train, *fitted])
            unseen = [*valid, *held]
        if fitted:  # A passage that answers a scored query is fitted to only for another query.
            answers = {text for each in unseen for text in each.texts[1:]}
            fitted = fill_corpus(
                train, [text for text in fitted if text not in answers], len(fitted)
            )
        rows = for_examples(task, train, fitted).encode(train)
        if not rows:
            raise InputError(f"None of the texts of {dataset.source} has a token.")
        self.longest = max(len(row.tokens) for row in (*rows, *self.scored.rows))
        self.sample = stacked(self.scored.rows, [0])[0]
        lengths = config.prune.lengths or timed_lengths([len(r.tokens) for r in self.scored.rows])
        self.config = load_config(config, {"data.source": dataset.source, "prune.lengths": lengths})
        self._set_windows(RowWindows(task, rows, config.seed))

    def require_same_as_library(self, original: PretrainedNetwork) -> None:
        require_same_outputs(self.task, self.task, original, self._checked, "the original")

    def score_original(self, original: PretrainedNetwork, checks_labels: bool) -> None:
        self.scored.score_original(original, checks_labels)

    def require_saved(self, folder: Path, saved: PretrainedNetwork) -> None:
        tokenizer = loading.load_tokenizer(folder, saved.model.config)
        saved_task = open_task(str(folder), saved.model.config, tokenizer, self.config)
        require_same_outputs(self.task, saved_task, saved, self._checked, "the saved model")

    def before_healing(
        self, original: PretrainedNetwork, pruned: PretrainedNetwork, checkpointer: Checkpointer
    ) -> Result:
        scores = checkpointer.once("prune-metrics", lambda: self.scored.compare(original, pruned))
        library = "sentence-transformers" if self.task.sentence_model else "transformers"
        return scores | {
            "task": self.name,
            "library": library,
            "metrics_unhealed": scores["metrics_after"],
        }

    def before_any_healing(self, earlier: PruneResult, now: Result) -> Result:
        is_same = earlier.data["fingerprints"]["valid"] == self.data["fingerprints"]["valid"]
        return {"metrics_unhealed": earlier.metrics_unhealed} if is_same else {}

    def at_the_end(
        self, original: PretrainedNetwork, pruned: PretrainedNetwork, healed: bool
    ) -> Result:
        return self.scored.compare(original, pruned) if healed else {}

    def save_files(self, folder: Path) -> None:
        if self.task.sentence_model:
            self.task.sentence_model.save(folder)

    def _hold_out(self, examples: list[Any]) -> tuple[list[Any], list[Any]]:
        """The first of the shuffled examples, with all that share their texts; and the rest."""
        reader = reader_for(self.task.config)
        keys = list(map(reader.group, examples))
        sizes = Counter(keys)
        wanted = min(reader.within(examples, _MOST_SELECTED), math.ceil(_SELECTED * len(keys)))
        count = 1 + int(np.cumsum(list(sizes.values())).searchsorted(wanted))
        if count >= len(sizes):
            raise InputError("--keep needs more texts: some to fit to, and others to choose on.")
        held = set(list(sizes)[:count])
        pairs = list(zip(keys, examples, strict=True))
        return [e for key, e in pairs if key in held], [e for key, e in pairs if key not in held]


def as_point(scores: Result) -> Result:
    """What a front or a comparison shows of `Scorer.compare`'s result."""
    return {
        "score": scores["metrics_after"][scores["task_metric"]],
        "metrics": scores["metrics_after"],
        "kept": scores["kept"],
        "interval": scores["intervals"]["kept"],
        "examples": scores["scored"]["examples"],
    }


def timed_lengths(lengths: Sequence[int]) -> list[int]:
    """The mean of the shortest quarter, of the next, and so on."""
    parts = np.array_split(np.sort(lengths), min(_LENGTHS, len(lengths)))
    return [round(part.mean()) for part in parts]
