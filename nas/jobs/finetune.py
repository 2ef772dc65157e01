"""Fine-tunes a pretrained encoder, scores it, and predicts with it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...evaluate.data import Tokenizer, load_tokenizer
from ...evaluate.data.tokenization.special import SpecialTokens
from ...evaluate.measure.memory import model_footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar, show_warning
from ...evaluate.streams import Inference
from ...evaluate.tasks.examples import Dataset
from ...evaluate.tasks.finetuning import CarriedHead, FinetuningTask, Row
from ...evaluate.tasks.registry import load_task, save_task
from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec
from ...supernet import Model
from ..config.loading import load_config
from ..config.schema import Config
from ..reporting.predictions import write_predictions
from ..runs.finetune_config import FinetuneSetup
from ..runs.new_run import NewRun
from ..runs.pretrained import PretrainedEncoder
from ..runs.run import Result, Run
from ..trials.finetuning import FinetuningContext
from .common import cut_warnings, open_checkpointer, provenance, require_memory, save_model


class Prepared(NamedTuple):
    config: Config  # as it is saved
    task: FinetuningTask
    rows: list[Row]  # for training
    pretrained: PretrainedEncoder  # with as much of its head as suits the task
    head: CarriedHead


def prepare(setup: FinetuneSetup, dataset: Dataset) -> Prepared:
    """Fit the task to the training examples, encode them, and complete the config."""
    config = setup.config
    tokenizer = setup.pretrained.tokenizer
    examples = dataset.splits["train"]
    task: FinetuningTask = config.task_kind.load().fit(
        examples,
        config.finetune,
        vocabulary=config.model.vocabulary,
        marks=SpecialTokens.of(tokenizer),
        segments=config.model.segments,
    )
    found = dataset.settings | {"data.source": dataset.source, "model": task.model_settings()}
    rows = task.encode(examples, tokenizer, config.train.segment)
    if any(row.cut for row in rows) and setup.longest_row > config.train.segment:
        rows = task.encode(examples, tokenizer, setup.longest_row)
        found |= setup.for_rows_of(max(len(row.tokens) for row in rows))
    head = task.carry_head(setup.pretrained.trained_head(), setup.pretrained.name)
    for text in head.warnings:
        show_warning(text)
    config = setup.scheduled(load_config(config, found), len(rows))
    return Prepared(config, task, rows, replace(setup.pretrained, head=head.weights), head)


def open_context(
    run: NewRun,
    prepared: Prepared,
    dataset: Dataset,
    architectures: Sequence[Architecture],
    ranks: int,
) -> tuple[FinetuningContext, list[str]]:
    """With the warnings about the data. Refuses what would not fit when `ranks` share its batch."""
    config, task, rows, pretrained, head = prepared
    device, world, valid = pick_device(config.device), run.world, dataset.splits["valid"]
    warnings = cut_warnings(rows, "training", "train.segment") + task.doubts(valid)
    scored = task.encode(valid, pretrained.tokenizer, config.eval_lengths.segment)
    longest = config.train.model_copy(update={"segment": max(len(row.tokens) for row in rows)})
    for each in architectures:
        footprint = model_footprint(each, config.model, task.vocabulary, longest, ranks)
        require_memory(footprint, f"Fine-tuning {each}", device, world)
    checkpointer = open_checkpointer(run, config, device)
    texts = {"train": rows, "valid": scored}
    context = FinetuningContext(config, texts, task, device, checkpointer, pretrained, valid)
    return context, warnings + head.warnings


def finetune(
    run: NewRun, setup: FinetuneSetup, dataset: Dataset, kept: dict[int, BlockSpec]
) -> Result:
    config, task, _, pretrained, head = prepared = prepare(setup, dataset)
    data = dataset.describe()
    if finished := run.identify(config, data, weights=pretrained.fingerprint):
        return finished
    context, warnings = open_context(
        run, prepared, dataset, [Architecture(kept.values())], run.world.size
    )
    with Bar("finetune", config.train.steps) as bar:
        training = context.finetune(kept, config.seed, "train", bar)
    model, metrics, seconds = training.model, training.metrics, training.seconds
    del training  # Its optimizer is twice the size of the model.

    def publish() -> Result:
        valid = context.scored
        answers = _answer(model, task, valid, context.texts["valid"], config)
        draft = run.publishing(config, metrics)
        save_model(draft, model, pretrained.tokenizer)
        save_task(task, draft)
        for name in task.prediction_files(valid):
            write_predictions(draft / name, answers)
        result = {
            "architecture": str(model.architecture),
            "task": config.task,
            "pretrained": pretrained.name,
            "head": head.state,
            **task.report(valid, answers),
            "split": "valid",
            "steps": config.train.steps,
            "seconds": seconds,
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "data": data,
            "warnings": warnings + context.checkpointer.warnings,
        }
        return run.finish(result | provenance(run, config, context.device))

    return run.world.on_rank0(publish)


def evaluate(run: Run, dataset: Dataset, config: Config) -> Result:
    started = time.perf_counter()
    task, tokenizer = _open(run, config)
    [(split, examples)] = dataset.splits.items()
    warnings = task.doubts(examples)
    rows = task.encode(examples, tokenizer, config.eval_lengths.segment)
    answers = _answer(run.model(), task, examples, rows, config)
    return {
        "architecture": run.result["architecture"],
        "task": config.task,
        **task.report(examples, answers),
        "split": split,
        "seconds": time.perf_counter() - started,
        "data": dataset.describe(),
        "warnings": warnings + cut_warnings(rows, "scored", "eval.segment"),
    }


def predict(run: Run, examples: Sequence[Any], config: Config) -> Result:
    task, tokenizer = _open(run, config)
    rows = task.encode(examples, tokenizer, config.eval_lengths.segment)
    return {
        "predictions": _answer(run.model(), task, examples, rows, config),
        "warnings": cut_warnings(rows, "given", "eval.segment"),
    }


def _open(run: Run, config: Config) -> tuple[FinetuningTask, Tokenizer]:
    task = load_task(config.task, run.folder).with_settings(config.finetune)
    return task, load_tokenizer(run.folder)


def _answer(
    model: Model, task: FinetuningTask, examples: Sequence[Any], rows: list[Row], config: Config
) -> list[Result]:
    prepared = Inference.of(config.eval).prepare(model.to(pick_device(config.device)))
    return task.predict(prepared, examples, rows, config.eval.batch_size)
