"""The model of a run of `train`, `finetune` or `import`."""

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...evaluate.config import Lengths
from ...evaluate.data import Corpus, Tokenizer, load_tokenizer
from ...evaluate.measure import recall
from ...evaluate.measure.memory import inference_footprint, outline
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import atomic
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.world import SINGLE_PROCESS, World
from ...evaluate.streams import PROMPT_SEGMENT, Inference
from ...evaluate.tasks.base import PretrainingTask
from ...evaluate.tasks.examples import Dataset, ExampleReader
from ...evaluate.tasks.finetuning import FinetuningTask
from ...evaluate.tasks.registry import load_task, pretraining
from ...search_spaces import Architecture, InputError
from ...supernet import Model
from ...supernet.weights import read_model, write_network
from ..config.loading import Overrides, flatten, load_config
from ..config.schema import Config
from ..runs.run import Result
from ..trials.trial import scored_text
from .base import Prompt, SavedModel, truncation_warnings


class TrainedModel(SavedModel):
    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.run.folder)

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.run.result.architecture)

    def settings(self, command: str, overrides: Overrides) -> Config:
        stored, changes = self.run.config(), flatten(overrides or {})
        if "data.source" in changes:  # These belong to the run's own data.
            changes = {"finetune.valid": None, "finetune.max_scored": None} | changes
        config = load_config(stored, changes)
        for name in "tokenizer", "max_vocabulary":
            if getattr(config.data, name) != getattr(stored.data, name):
                raise InputError(f"A trained model keeps its tokenizer: leave data.{name} out.")
        for name, value in config.model:
            if value != (built := getattr(stored.model, name)):
                raise InputError(f"The model was built with model.{name}={built}, not {value}.")
        config.require_fit(self.architecture)
        return config

    def read(self) -> Model:
        """On the CPU, as it is stored."""
        self.run.config()  # This loads the plug-ins whose blocks the model may use.
        model = read_model(self.run.folder / "model.safetensors")
        if model.architecture != self.architecture:
            raise InputError(
                f"{self.name} is a run of {self.run.result.architecture}, but its "
                f"model.safetensors holds {model.architecture}."
            )
        return model

    def load(self, config: Config) -> Model:
        """On the config's device and in its precision, for inference."""
        return Inference.of(config.eval).prepare(self.read().to(pick_device(config.device)))

    def task(self, config: Config) -> Any:
        if config.task_kind.finetunes:
            return load_task(config.task, self.run.folder).with_settings(config.finetune)
        return text_task(config, self.tokenizer)

    def reader(self, config: Config) -> type[ExampleReader] | None:
        return config.task_kind.reader

    def corpus(self, config: Config) -> Corpus:
        if config.data.source is None:
            raise InputError(f"{self.name} was imported without data. Name a text with --data.")
        return config.task_kind.corpus(config.data, self.tokenizer)

    def scored_tokens(self, config: Config) -> np.ndarray:
        """Those that `score_text` takes by default."""
        corpus = self.corpus(config)
        return _tokens(corpus, self.split_to_score(corpus, config, None)[0])

    def score_text(self, config: Config, split: str | None) -> Result:
        corpus, task, kind = self.corpus(config), self.task(config), config.task_kind
        split, warnings = self.split_to_score(corpus, config, split)
        tokens, started = _tokens(corpus, split), time.perf_counter()
        require_inference_memory(self.architecture, config, config.eval_lengths, "Scoring")
        model, common = self.read().to(pick_device(config.device)), None
        if (self.run.folder / recall.FILE).is_file():
            common = recall.read_trigrams(self.run.folder)
        elif kind.streams and corpus.source == self.run.config().data.source:
            common = task.common_trigrams(corpus.tokens("train"))  # An imported run has none.
        result: Result = {"recall": None} if kind.streams else {}
        result |= score_tokens(task, model, tokens, config, common=common)
        if kind.form and split in ("valid", "test") and "train" in corpus.splits:
            scored = config.eval.scored_part(tokens)
            result |= task.probe(model, corpus.tokens("train"), scored, config.eval_lengths)
        result["seconds"] = time.perf_counter() - started
        if config.eval.precision != "float32":
            exact = load_config(config, {"eval.precision": "float32"})
            result["loss_change"] = (
                result["loss"] - score_tokens(task, model, tokens, exact)["loss"]
            )
        if width := self.run.result.chosen_width:
            result["d_model"] = width
        data = {"source": corpus.source, "notes": corpus.notes}
        return result | {"split": split, "data": data, "warnings": warnings}

    def score_examples(self, dataset: Dataset, config: Config) -> Result:
        task: FinetuningTask = self.task(config)
        [examples] = dataset.splits.values()
        warnings = task.warnings(examples)
        answers, truncated = self.predict(examples, config, which="scored")
        result = {"task": config.task} | task.report(examples, answers)
        return result | {"warnings": warnings + truncated}

    def predict(
        self,
        examples: Sequence[Any],
        config: Config,
        as_queries: bool = False,
        which: str = "given",
    ) -> tuple[list[Result], list[str]]:
        task: FinetuningTask = self.task(config)
        rows = task.encode(examples, self.tokenizer, config.eval_lengths.segment)
        answers = task.predict(self.load(config), examples, rows, config.eval.batch_size)
        return answers, truncation_warnings(rows, which, "eval.segment")

    def continues_text(self, config: Config) -> bool:
        return config.task_kind.streams

    def score_tasks(self, harness: Any, config: Config) -> Result:
        from ...evaluate.tasks.harness import TrainedLM

        span, inference = config.eval_lengths.window, Inference.of(config.eval)
        lengths = Lengths(
            batch_size=config.eval.batch_size, segment=PROMPT_SEGMENT, memory=span.memory
        )
        require_inference_memory(self.architecture, config, lengths, "Scoring")
        model = TrainedLM(self.load(config), self.tokenizer, span, inference, lengths.batch_size)
        return {"tasks": harness.score(model)}

    def prompt(self, text: str, config: Config, chat: bool) -> Prompt:
        if chat and not self.tokenizer.chat:
            raise InputError(
                f"{self.name} has not learned to chat. Leave --chat out, or train it on "
                "conversations with 'train --from'."
            )
        if config.model.encoder:
            raise InputError(
                f"{self.name} is an encoder, which cannot continue a text. Try 'finetune'."
            )
        if config.model.encoder_decoder:
            raise InputError(
                f"{self.name} is a translator. Use 'parsearch predict {self.name} --text …'."
            )
        tokenizer, span = self.tokenizer, config.eval_lengths.window
        if not (tokens := tokenizer.encode(text).tolist()):
            raise InputError("The prompt has no tokens. Give a character or word to start from.")
        shown = tokens
        if chat and tokenizer.chat:
            tokens, shown = tokenizer.chat.prompt(tokens), []
        segment = min(len(tokens), PROMPT_SEGMENT)
        lengths = Lengths(batch_size=1, segment=segment, memory=span.memory)
        what = f"Generating behind {span.memory:,} tokens with"
        require_inference_memory(self.architecture, config, lengths, what)
        warnings = []
        if unknown := tokens.count(tokenizer.unknown):
            warnings.append(f"The model does not know {unknown} of the prompt's tokens.")
        return Prompt(
            Inference.of(config.eval).stream(self.load(config), span).next_token,
            tokens,
            end_tokens=tokenizer.end_tokens,
            positions=None,
            decode=lambda new: tokenizer.decode(shown + new),
            warnings=warnings,
        )


def save_model(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    tokenizer.save(folder)
    with atomic(folder / "model.safetensors") as temporary:
        write_network(model, temporary, architecture=str(model.architecture))


def text_task(config: Config, tokenizer: Tokenizer) -> PretrainingTask:
    task = pretraining(config.task, tokenizer, config.model.vocabulary or tokenizer.size)
    return task.with_settings(config.eval)


def score_tokens(
    task: PretrainingTask,
    model: Model,
    tokens: np.ndarray,
    config: Config,
    world: World = SINGLE_PROCESS,
    common: np.ndarray | None = None,
) -> Result:
    """`common` has the training text's common trigrams, with which recall is measured too."""
    inference, first = Inference.of(config.eval), int(not model.config.encoder)
    # A decoder does not predict the first token.
    with scored_text(tokens, config) as text, Bar("score", len(text) - first) as bar:
        scores = task.score(model, text, config.eval_lengths, inference, world, bar, common)
    return scores | {"task": config.task, "precision": inference.precision}


def require_inference_memory(
    architecture: Architecture, config: Config, lengths: Lengths, doing: str
) -> None:
    network = outline(architecture, config.model, config.model.vocabulary or 1)
    footprint = inference_footprint([network], lengths)
    footprint.require(pick_device(config.device), f"{doing} {architecture}")


def _tokens(corpus: Corpus, split: str) -> np.ndarray:
    return corpus.whole() if split == "all" else corpus.tokens(split)
