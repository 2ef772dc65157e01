"""The model of a run of `prune`, or the original that it was cut from."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import pruning  # noqa: F401 (It says how to install transformers, if that is missing.)

# isort: split
from ...evaluate.measure.memory import Footprint
from ...evaluate.runtime import rehearsal
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.private import is_concealed
from ...evaluate.tasks.embed import Embeddings
from ...evaluate.tasks.examples import Dataset, ExampleReader
from ...evaluate.tasks.text_windows import ChatWindows, Windows, require_rows
from ...evaluate.tasks.writing import encode_prompt, end_tokens
from ...search_spaces import InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import longest_input
from ...supernet.pretrained.hub import find_model
from ...supernet.pretrained.network import PretrainedNetwork, PretrainedStream
from ...supernet.pretrained.onednn import fast_products
from ...supernet.pretrained.placement import place
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..pruning.scoring import window_losses
from ..pruning.task_metrics import Scorer, open_task, reader_for, scoring_runtime
from ..pruning.texts import open_corpus, windows_of
from ..runs.results import PruneResult
from ..runs.run import Result, Run
from . import is_pruned_run
from .base import Prompt, SavedModel, truncation_warnings

FULL = "full"  # stands for the original among a command's arguments

_TASK_ROWS = 8  # in a batch of the harness, which holds all their logits
# The settings that each command takes for a language model, and for a model with a task.
_ALWAYS = "device eval.precision prune.original"
_TIMING = "runtime prune.window prune.repeats profile.repeats"
_EXAMPLES = "data prune.window prune.query_prefix prune.passage_prefix finetune runtime"
_BATCHES = "profile.batch_size prune.lengths"
_SETTINGS = {
    "eval": ("data prune.window prune.scored_windows", _EXAMPLES),
    "generate": ("seed", "seed"),
    "predict": (_EXAMPLES, _EXAMPLES),
    "profile": (_TIMING, f"{_TIMING} {_BATCHES}"),
    "compare": (
        f"data prune.scored_windows search.cost {_TIMING}",
        f"{_EXAMPLES} {_BATCHES} {_TIMING}",
    ),
}


@dataclass(frozen=True)
class PrunedModel(SavedModel):
    run: Run[PruneResult]
    is_original: bool = False

    @property
    def name(self) -> str:
        """Its folder, or the original's name on the hub."""
        name = self.run.result.model if self.is_original else str(self.run.folder)
        if is_concealed(name) or (Path(name).is_absolute() and not Path(name).exists()):
            where = "on another machine" if is_concealed(name) else f"in {name}, which is gone"
            raise InputError(
                f"The original of {self.run.folder} was {where}. If you have it, name its folder "
                "with --set prune.original=FOLDER."
            )
        return name

    @property
    def row(self) -> Result:
        """What names it in a result."""
        result = self.run.result
        architecture = result.baseline if self.is_original else result.architecture
        return {"architecture": architecture, "name": self.name}

    def original(self, moved_to: str | None = None) -> "PrunedModel":
        """`moved_to` is the setting `prune.original`."""
        changes = {"model": find_model(moved_to)} if moved_to else {}
        return PrunedModel(
            replace(self.run, result=self.run.result.model_copy(update=changes)), True
        )

    def require_weights(self, name: str, weights: str) -> None:
        """Refuse an original with another `fingerprint` than it had."""
        if self.run.result.original_weights not in (None, weights):
            raise InputError(
                f"{name} is no longer the model that {self.run.folder} was cut from. If you still "
                "have that, name its folder with --set prune.original=FOLDER."
            )

    def settings(self, command: str, overrides: Overrides, source: ConfigSource = None) -> Config:
        has_task, changes = bool(self.run.result.task), flatten(overrides or {})
        keys = dict.fromkeys(f"{_ALWAYS} {_SETTINGS[command][has_task]}".split())
        for key in changes:
            if key not in keys and key.partition(".")[0] not in keys:
                raise InputError(
                    f"{key} does not apply to a pruned model. These do: {', '.join(keys)}."
                )
        if "profile.repeats" in changes:
            changes["prune.repeats"] = changes["profile.repeats"]
        if "data.source" in changes:
            changes.setdefault("finetune.valid", None)  # That file belongs to the run's own data.
        config = load_config(source or self.run.config(), changes)
        precisions = ["float32", "bfloat16", "int8"] if has_task else ["float32", "bfloat16"]
        in_torch = config.runtime == "torch" or "runtime" not in keys
        if in_torch and config.eval.precision not in precisions:
            if "eval.precision" in changes:
                raise InputError("In PyTorch, a pruned model computes in float32 or bfloat16.")
            return load_config(config, {"eval.precision": "float32"})  # It was another runtime's.
        return config

    def load(self, config: Config, longest: int = 1) -> tuple[PretrainedNetwork, Any]:
        """With its tokenizer. Refuses one too large for the memory or for rows of `longest`."""
        dtype, result = compute_dtype(config), self.run.result
        count = result.parameters_before if self.is_original else result.parameters_after
        halving = ", or add --precision bfloat16" if dtype.itemsize > 2 else ""
        advice = f"Give fewer models at once{halving}."
        footprint = Footprint(count * dtype.itemsize, 0, advice, advice)
        rooms = footprint.rooms(pick_device(config.device), self.name)
        if self.is_original:
            model = loading.load_original(self.name, mapped=False)
            self.require_weights(self.name, fingerprint(model))
        else:
            model = loading.load_pruned(self.run.folder, mapped=False)
        require_positions(model.config, longest, self.name)
        tokenizer = loading.load_tokenizer(self.name, model.config)
        model = place(loading.cast(model, dtype), rooms)
        return PretrainedNetwork(model, slides=bool(result.context)), tokenizer

    def reader(self, config: Config) -> type[ExampleReader] | None:
        has_task = self.run.result.task
        return reader_for(loading.config_before_pruning(self.run.folder)) if has_task else None

    def scored_windows(
        self, network: PretrainedNetwork, tokenizer: Any, config: Config, split: str | None
    ) -> tuple[Windows, Result]:
        """By default those on which the run was scored. Also what a result says of them."""
        corpus = open_corpus(config, tokenizer)
        split, warnings = self.split_to_score(corpus, config, split, corpus.splits[:2][-1])
        windows = windows_of(corpus, split, tokenizer, config.prune.window, network.family)
        require_rows(windows.text, tokenizer, network.vocabulary)
        data = corpus.describe([] if split == "all" else [split])
        return windows, {"split": split, "data": data, "warnings": warnings}

    def score_text(self, config: Config, split: str | None) -> Result:
        network, tokenizer = self.load(config, config.prune.window)
        windows, described = self.scored_windows(network, tokenizer, config, split)
        with fast_products(network.device):
            losses = window_losses(network, windows, config.prune.scored_windows)
        return described | {
            **losses.summary(),
            "bits_per_token": losses.mean / math.log(2),
            "settings": {"windows": len(losses.targets), "window": windows.length},
            "chat": isinstance(windows, ChatWindows),
            "precision": config.eval.precision,
        }

    def open_scorer(self, dataset: Dataset, config: Config) -> tuple[Scorer, PretrainedNetwork]:
        """A scorer that has the answers of the original, and the original."""
        original = self.original(config.prune.original)
        network, tokenizer = original.load(config, config.prune.window)
        task = open_task(original.name, network.model.config, tokenizer, config)
        [(split, examples)] = dataset.splits.items()
        scorer = Scorer(task, examples, dataset.passages.get(split, ()), config)
        digest = dataset.fingerprint(split)
        scorer = scorer.rehearsed(config) if (is_dry := bool(rehearsal.current())) else scorer
        # The labels that the run was scored on have been checked then.
        scorer.score_original(
            network, not (is_dry or digest in self._data["fingerprints"].values())
        )
        return scorer, network

    def score_examples(self, dataset: Dataset, config: Config) -> Result:
        scorer, original = self.open_scorer(dataset, config)
        scores = scorer.compare(original, self.load(config, config.prune.window)[0])
        return scores | {
            "task": self.run.result.task,
            "metrics": scores["metrics_after"],
            "baseline": {"name": "the original", "metrics": scores["metrics_before"]},
            "examples": scores["scored"]["examples"],
            "precision": config.eval.precision,
            "warnings": [],
        }

    def predict(
        self, examples: Sequence[Any], config: Config, as_queries: bool = False
    ) -> tuple[list[Result], list[str]]:
        network, tokenizer = self.load(config, config.prune.window)
        task = open_task(self.name, network.model.config, tokenizer, config)
        if isinstance(task, Embeddings):
            task.as_queries = as_queries
        rows = task.encode(examples)
        outputs = task.run(scoring_runtime(config).forward(network), rows)
        pairs = zip(examples, task.predictions(examples, rows, outputs), strict=True)
        answers = [{"id": example.id} | answer for example, answer in pairs]
        return answers, truncation_warnings(rows, "given", "prune.window")

    def continues_text(self, config: Config) -> bool:
        return not self.run.result.masked

    def score_tasks(self, harness: Any, config: Config) -> Result:
        """Beside the original, if that can still be had."""
        from ...evaluate.tasks.harness import pretrained_lm

        def score(model: PrunedModel) -> Result:
            network, tokenizer = model.load(config)
            return harness.score(pretrained_lm(network.model, tokenizer, _TASK_ROWS))

        scores = {"tasks": score(self)}
        try:
            return scores | {"tasks_before": score(self.original(config.prune.original))}
        except InputError as error:
            return scores | {"warnings": [f"The original is not scored. {error}"]}

    def prompt(self, text: str, config: Config, chat: bool) -> Prompt:
        if self.run.result.masked:
            raise InputError(f"{self.name} is an encoder, which cannot continue a text.")
        network, tokenizer = self.load(config)
        if chat and not tokenizer.chat_template:
            raise InputError(f"{self.name} has no chat template. Leave --chat out.")
        tokens, most = encode_prompt(text, tokenizer, chat), longest_input(network.model.config)
        if not 0 < len(tokens) < most:
            raise InputError(f"The prompt has {len(tokens):,} tokens. It needs 1 to {most - 1:,}.")
        require_rows(np.array(tokens), tokenizer, network.vocabulary)
        shown = [] if chat else tokens
        return Prompt(
            PretrainedStream(network).next_token,
            tokens,
            end_tokens(network.model),
            positions=most,
            decode=lambda new: tokenizer.decode(shown + new, skip_special_tokens=True),
        )


def open_pruned(
    names: Sequence[object], command: str, source: ConfigSource, overrides: Overrides
) -> tuple[list[PrunedModel], Config]:
    """For timing them side by side. Among pruned runs may be an original, by name or as `full`."""
    runs = {str(k): PrunedModel(Run.open(str(k), "prune")) for k in names if is_pruned_run(k)}
    if len({model.run.result.masked for model in runs.values()}) > 1:
        raise InputError("Give either encoders or decoders, not both.")
    if len({model.run.result.task for model in runs.values()}) > 1:
        raise InputError("Give models of one task.")
    moved_to = flatten(overrides or {}).get("prune.original")
    originals = [model.original(moved_to) for model in runs.values()]
    by_name = {original.run.result.model: original for original in originals}

    def original(name: str) -> PrunedModel:
        with suppress(InputError, KeyError):
            return originals[0] if name == FULL else by_name[find_model(name)]
        raise InputError(
            f"{name} is no pruned run. Beside those, give only their original, or '{FULL}' for it."
        )

    models = [runs.get(name) or original(name) for name in map(str, names)]
    config = models[0].settings(command, overrides, source)
    runtime = config.timer()
    (runtime.require_for_tasks if models[0].run.result.task else runtime.require)()
    return models, config


def compute_dtype(config: Config) -> torch.dtype:
    """Other precisions are those of a runtime, in which the model is only timed."""
    return torch.bfloat16 if config.eval.precision == "bfloat16" else torch.float32


def require_positions(model_config: Any, window: int, name: str) -> None:
    if window > (most := longest_input(model_config)):
        raise InputError(f"{name} takes {most} tokens at most. Lower prune.window from {window}.")


def fingerprint(model: Any) -> str:
    """A hash of the start of every weight, which tells models apart without reading gigabytes."""
    content = hashlib.sha256()
    for weight in model.parameters():
        content.update(weight.flatten()[:64].float().numpy().tobytes())
    return content.hexdigest()[:16]
