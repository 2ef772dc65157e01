"""Scores and samples a trained model."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...evaluate.config import Lengths
from ...evaluate.data import load_tokenizer
from ...evaluate.measure import recall
from ...evaluate.measure.memory import inference_footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.world import SINGLE_PROCESS, World
from ...evaluate.streams import PROMPT_SEGMENT, Inference, continue_tokens
from ...evaluate.tasks.base import PretrainingTask
from ...evaluate.tasks.translate.task import Translation
from ...search_spaces import Architecture
from ...supernet import Model, for_inference
from ..config.schema import Config
from ..runs.run import Result, Run
from .common import text_task


def evaluate(
    run: Run,
    tokens: np.ndarray,
    config: Config,
    training_text: Callable[[], np.ndarray] | None,
    fitted: np.ndarray | None = None,
) -> Result:
    """`training_text` reads the text that the model was trained on, if that is at hand.

    `fitted` is what a probe may be fitted to.
    """
    started = time.perf_counter()
    device = pick_device(config.device)
    architecture = Architecture(run.result["architecture"])
    require_scoring_memory(architecture, config, config.model.vocabulary or 1, device)
    model = run.model().to(device)
    task = text_task(config, load_tokenizer(run.folder))
    common = None
    if (run.folder / recall.FILE).is_file():
        common = recall.read_trigrams(run.folder)
    elif training_text and config.task_kind.streams:  # An imported run, or one of version 0.1.0.
        common = task.common_trigrams(training_text())
    result = score_text(task, model, tokens, config, Inference.of(config.eval), common=common)
    if config.task_kind.streams:
        result.setdefault("recall", None)
    if fitted is not None:
        result |= task.probe(model, fitted, config.eval.scored_part(tokens), config.eval_lengths)
    result["seconds"] = time.perf_counter() - started
    if config.eval.precision != "float32":
        exact = Inference(cuda_graphs=config.eval.cuda_graphs)
        exact_loss = score_text(task, model, tokens, config, exact)["loss"]
        result["loss_change"] = result["loss"] - exact_loss
    width = {"d_model": run.result["d_model"]} if "d_model" in run.result else {}
    return {"architecture": str(architecture)} | width | result


def translate(run: Run, sentences: list[str], config: Config) -> list[str]:
    task = text_task(config, load_tokenizer(run.folder))
    assert isinstance(task, Translation)
    prepared = Inference.of(config.eval).prepare(run.model().to(pick_device(config.device)))
    with Bar("translate", sum(map(bool, sentences))) as bar:
        return task.predict(prepared, sentences, config.eval.batch_size, bar.advance)


def generate(
    run: Run,
    prompt: np.ndarray,
    config: Config,
    temperature: float,
    top_k: int | None,
    top_p: float,
) -> Iterator[int]:
    inference = Inference.of(config.eval)
    device = pick_device(config.device)
    architecture = Architecture(run.result["architecture"])
    lengths = config.eval_lengths
    segment = min(len(prompt), PROMPT_SEGMENT)
    shape = Lengths(batch_size=1, segment=segment, memory=lengths.window.memory)
    footprint = inference_footprint(
        [architecture], config.model, config.model.vocabulary or 1, shape
    )
    footprint.require(device, f"Generating behind {shape.memory:,} tokens")
    # Packed weights pay only for many rows.
    model = for_inference(run.model().to(device), inference.precision, pack=False)
    stream = inference.stream(model, lengths.window)
    return continue_tokens(stream, torch.tensor(prompt), config.seed, temperature, top_k, top_p)


def score_text(
    task: PretrainingTask,
    model: Model,
    tokens: np.ndarray,
    config: Config,
    inference: Inference,
    world: World = SINGLE_PROCESS,
    common: np.ndarray | None = None,
) -> Result:
    tokens = config.eval.scored_part(tokens)
    # A decoder does not predict the first token.
    total = len(tokens) if model.config.encoder else len(tokens) - 1
    with Bar("score", total) as bar:
        found = task.score(model, tokens, config.eval_lengths, inference, world, bar, common)
    return found | {"task": config.task, "precision": inference.precision}


def require_scoring_memory(
    architecture: Architecture, config: Config, vocabulary: int, device: torch.device
) -> None:
    footprint = inference_footprint([architecture], config.model, vocabulary, config.eval_lengths)
    footprint.require(device, f"Scoring {architecture}")
