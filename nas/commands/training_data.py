"""What a run trains on: a corpus, or labelled examples for a pretrained encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...evaluate.data import Corpus, Tokenizer
from ...evaluate.data.tokenization.special import SpecialTokens
from ...evaluate.data.tokenization.vocabulary import LEARNED
from ...evaluate.measure.memory import Footprint, model_footprint, outline
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import show_warning
from ...evaluate.runtime.world import World
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ..config.loading import Overrides, load_config
from ..config.schema import Config
from ..models.base import truncation_warnings
from ..models.trained import text_task
from ..runs.designs import Design
from ..runs.finetune_config import FinetuneSetup
from ..runs.pretrained import PretrainedEncoder
from ..runs.run import Result
from ..trials.finetuning import FinetuningContext
from ..trials.trial import TrialContext

_MOST_UNKNOWN = 0.25  # of the training tokens


@dataclass(frozen=True)
class TrainingData:
    config: Config  # as it is saved: with the data's full path, and all that follows from the data
    task: Any
    tokenizer: Tokenizer
    texts: dict[str, Any]  # by split: the task's tokens or rows
    summary: Result  # as a result describes the data
    warnings: list[str]
    # These are for fine-tuning.
    pretrained: PretrainedEncoder | None = None  # with as much of its head as suits the task
    head: str = "new"  # how much that is
    scored: Sequence[Any] = field(default=())  # the examples behind the rows under "valid"

    @property
    def identity(self) -> Result:
        """What a resumed run must share with it, beside the config and the summary."""
        return {"weights": self.pretrained.fingerprint} if self.pretrained else {}

    @property
    def scoring_steps(self) -> float:
        """The training steps that take as long as scoring a text's model does."""
        recipe, text = self.config.train, self.config.eval.scored_part(self.texts["valid"])
        return len(text) / (3 * recipe.batch_size * recipe.segment)

    def timing_steps(self, networks: float) -> float:
        """The same for timing so many networks."""
        recipe, lengths = self.config.train, self.config.profile_lengths
        tokens = networks * self.config.profile.repeats * lengths.batch_size * lengths.segment
        return tokens / (3 * recipe.batch_size * recipe.segment)

    def require_memory(self, design: Design, world: World, ranks: int = 1) -> None:
        """Refuse a training that would not fit when `ranks` share its batch."""
        recipe, doing = self.config.train, "Training"
        if self.pretrained:
            longest = max(len(row.tokens) for row in self.texts["train"])
            recipe, doing = recipe.model_copy(update={"segment": longest}), "Fine-tuning"
        vocabulary, device = self.task.vocabulary, pick_device(self.config.device)
        footprint = model_footprint(design.architecture, design.model, vocabulary, recipe, ranks)
        footprint.require(device, f"{doing} {design.architecture}", world.sharing_memory(device))
        if recipe.shard and ranks > 1:  # Each rank builds it whole, so that a seed means the same.
            weights = outline(design.architecture, design.model, vocabulary).parameters()
            built = Footprint(sum(w.nbytes for w in weights), 0, "", "Start fewer ranks on a node.")
            built.require(torch.device("cpu"), f"Building {design.architecture}", world.local_size)

    def context(self, checkpointer: Checkpointer) -> TrialContext:
        shared = self.config, self.texts, self.task, pick_device(self.config.device), checkpointer
        if self.pretrained:
            return FinetuningContext(*shared, self.pretrained, self.scored)
        return TrialContext(*shared)


def open_corpus(
    config: Config, splits: list[str], world: World, tokenizer: Tokenizer | None = None
) -> TrainingData:
    """With a trained model's `tokenizer`, or else with the one that the config describes."""
    if config.task_kind.finetunes:
        raise InputError(
            f"The task {config.task} needs pretrained weights: use 'parsearch finetune'."
        )
    if world.size > 1:  # Rank 0 fills the cache for those that share it.
        world.on_rank0(
            lambda: config.task_kind.corpus(config.data, tokenizer, True).describe(splits)
        )
    corpus = config.task_kind.corpus(config.data, tokenizer, may_grow=True)
    summary = corpus.describe(splits)
    unknown = _unknown_text(corpus) if tokenizer else []
    if any(theirs != summary["fingerprints"] for theirs in world.gather(summary["fingerprints"])):
        raise InputError(f"The ranks find different texts in {corpus.source}. Give all one copy.")
    changes = {"data.source": corpus.source, "model.vocabulary": _vocabulary_of(corpus, config)}
    config = load_config(config, changes | corpus.settings)
    task, texts = text_task(config, corpus.tokenizer), {s: corpus.tokens(s) for s in splits}
    warnings = unknown + task.warnings(texts["train"], config.train)
    return TrainingData(config, task, corpus.tokenizer, texts, summary, warnings)


def _unknown_text(corpus: Corpus) -> list[str]:
    """A warning on training text that the tokenizer cannot hold. Too much of it is refused."""
    share, pieces = corpus.unknown("train")
    if not pieces:
        return []
    text = (
        f"The model's tokenizer cannot hold {share:.2%} of the training tokens, such as "
        f"{', '.join(map(repr, pieces))}."
    )
    if share > _MOST_UNKNOWN:
        raise InputError(f"{text} Train from scratch on this text, or on it and the earlier one.")
    show_warning(warning := f"{text} They are all learned as one unknown token.")
    return [warning]


def open_examples(setup: FinetuneSetup, splits: list[str]) -> TrainingData:
    """Fit the task to the training examples, and encode them."""
    config, tokenizer = setup.config, setup.pretrained.tokenizer
    dataset = config.example_reader().dataset()
    train, valid = dataset.splits["train"], dataset.splits["valid"]
    task = config.task_kind.task_class.fit(
        train,
        config.finetune,
        vocabulary=config.model.vocabulary,
        marks=SpecialTokens.of(tokenizer),
        segments=config.model.segments,
    )
    changes = dataset.settings | {"data.source": dataset.source, "model": task.model_settings()}
    rows = task.encode(train, tokenizer, config.train.segment)
    if any(row.cut for row in rows) and setup.longest_row > config.train.segment:
        rows = task.encode(train, tokenizer, setup.longest_row)
        changes |= setup.for_rows_of(max(len(row.tokens) for row in rows))
    head = task.carry_head(setup.pretrained.trained_head(), setup.pretrained.name)
    for warning in head.warnings:
        show_warning(warning)
    config = setup.scheduled(load_config(config, changes), len(rows))
    texts, warnings = {"train": rows}, head.warnings
    if "valid" in splits:
        warnings = (
            truncation_warnings(rows, "training", "train.segment") + task.warnings(valid) + warnings
        )
        texts["valid"] = task.encode(valid, tokenizer, config.eval_lengths.segment)
    pretrained, summary = replace(setup.pretrained, head=head.weights), dataset.describe()
    return TrainingData(
        config, task, tokenizer, texts, summary, warnings, pretrained, head.state, valid
    )


def vocabulary_size(config: Config, overrides: Overrides) -> int:
    """For a command that trains nothing: what the config states, unless other data is given."""
    if config.model.vocabulary and not names_other_data(overrides):
        return config.model.vocabulary
    is_fixed = config.data.tokenizer not in ("auto", *LEARNED)
    if is_fixed and not config.task_kind.form:  # No text changes it, so the built-in one will do.
        config = load_config(config, {"data.source": None})
    return _vocabulary_of(config.task_kind.corpus(config.data), config)


def names_other_data(overrides: Overrides) -> bool:
    keys = overrides or {}
    return "model.vocabulary" not in keys and any(key.startswith("data") for key in keys)


def _vocabulary_of(corpus: Corpus, config: Config) -> int:
    if config.model.encoder:
        return SpecialTokens.of(corpus.tokenizer).vocabulary
    return corpus.vocabulary
