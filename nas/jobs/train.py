"""The `train` command: check that the model fits, train it, score it, and write the run."""

import torch

from ...evaluate.data import Corpus
from ...evaluate.measure.memory import model_footprint
from ...evaluate.measure.recall import write_trigrams
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.world import World
from ...evaluate.streams import Inference
from ...evaluate.training.checkpointer import Checkpointer
from ...evaluate.training.dataloader import Batches
from ...evaluate.training.trainer import train_model
from ...search_spaces import Architecture
from ...supernet import Model
from ..config.schema import Config
from ..runs.new_run import NewRun
from ..runs.run import Result
from .common import open_checkpointer, provenance, require_memory, save_model, text_task
from .evaluate import require_scoring_memory, score_text


def train(
    run: NewRun,
    architecture: Architecture,
    config: Config,
    corpus: Corpus,
    data: Result,
    has_width: bool,
) -> Result:
    """With `has_width`, the width was chosen with the blocks, and is part of the string."""
    device = pick_device(config.device)
    world = run.world
    task = text_task(config, corpus.tokenizer)
    batches = task.batches(corpus.tokens("train"), config.train, config.seed)

    _check_fit(architecture, config, task.vocabulary, device, world)
    checkpointer = open_checkpointer(run, config, device)
    model, metrics, seconds = _train_from_scratch(
        architecture, config, task.vocabulary, batches, device, checkpointer
    )
    common = task.common_trigrams(corpus.tokens("train"))
    scores = score_text(
        task, model, corpus.tokens("valid"), config, Inference.of(config.eval), world, common
    )
    scored = config.eval.scored_part(corpus.tokens("valid"))
    scores |= world.on_rank0(
        lambda: task.probe(model, corpus.tokens("train"), scored, config.eval_lengths)
    )
    result = {
        "architecture": str(architecture),
        **({"d_model": config.model.d_model} if has_width else {}),
        **scores,
        "split": "valid",
        "seconds": seconds,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "data": data,
        "warnings": task.doubts(corpus.tokens("train"), config.train) + checkpointer.warnings,
    }

    def publish() -> Result:
        draft = run.publishing(config, metrics)
        save_model(draft, model, corpus.tokenizer)
        if common is not None:
            write_trigrams(draft, common)
        if "probe" in result:
            from ..reporting import drawing, image_figures  # matplotlib takes a second to load.

            drawing.save(image_figures.probe_by_depth(scores["probe"]), draft / "probe.png")
        last = checkpointer.checkpoint("train", config.train.steps)
        return run.finish(result | provenance(run, config, device), keep=[last])

    return world.on_rank0(publish)


def _check_fit(
    architecture: Architecture, config: Config, vocabulary: int, device: torch.device, world: World
) -> None:
    """Refuse a model that would run out of memory, in training or in the scoring after it."""
    footprint = model_footprint(architecture, config.model, vocabulary, config.train, world.size)
    require_memory(footprint, f"Training {architecture}", device, world)
    require_scoring_memory(architecture, config, vocabulary, device)


def _train_from_scratch(
    architecture: Architecture,
    config: Config,
    vocabulary: int,
    batches: Batches,
    device: torch.device,
    checkpointer: Checkpointer,
) -> tuple[Model, list[Result], float]:
    """The model, its log and the seconds. The optimizer, twice the model's size, is let go."""
    with Bar("train", config.train.steps) as bar:
        training = train_model(
            architecture, config.model, vocabulary, batches, device, checkpointer, bar
        )
    return training.model, training.metrics, training.seconds
