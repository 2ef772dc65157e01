"""The paper's sizes on one GPU: its search step, its latency table, and the cheaper blocks.

python -m parsearch.experiments.benchmarks.gpu --device cuda --out FILE
"""

import gc
from argparse import Namespace
from functools import partial

import numpy as np
import torch

from ... import nas
from ...evaluate.latency import Segments, random_models, time_in_turn
from ...evaluate.streams import Inference
from ...nas.methods.searcher import search_footprint
from ...nas.search_config import ARCHITECTURE, WEIGHTS
from ...search_spaces import Architecture
from ...supernet.config import Precision
from .block_scaling import DECODER_BLOCKS, ENCODER_BLOCKS, Load, scaling
from .harness import Calls, Record, main, side_by_side
from .inference_speed import PAPER
from .ledger import language_searcher, scratch_workspace

_BFLOAT = {"train.precision": "bfloat16"}
_RECIPES: dict[str, Record] = {
    "float32": {},
    "bfloat16": _BFLOAT,
    "bfloat16, accumulation of 4": _BFLOAT | {"train.accumulation": 4},
    "bfloat16, activation checkpointing": _BFLOAT | {"train.activation_checkpointing": True},
}


def _search_steps(settings: Record, device: torch.device) -> Record:
    """Both kinds of step, on random words that follow Zipf's law."""
    config = nas.load_config("wt103-base", settings | {"search.cost": "flops"})
    vocabulary = config.model.vocabulary or 0
    text = ((vocabulary + 1) ** np.random.default_rng(0).random(4_000_000) - 1).astype(np.int64)
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    with scratch_workspace() as workspace:
        update = language_searcher(config, text, vocabulary, device, workspace).alternation.update
        phases = WEIGHTS, ARCHITECTURE
        timings = time_in_turn([partial(update, phase) for phase in phases], 3, device)
    return {
        "step_ms": {p: t.samples_ms.tolist() for p, t in zip(phases, timings, strict=True)},
        "peak_bytes": torch.cuda.max_memory_allocated(device),
        "estimate_bytes": search_footprint(config, vocabulary, 1).total,
    }


def search(arguments: Namespace) -> Record:
    return {name: _search_steps(recipe, arguments.device) for name, recipe in _RECIPES.items()}


def latency(arguments: Namespace) -> Record:
    """The whole Base model with its loss, on each path of inference."""
    config, device = nas.load_config("wt103-base"), arguments.device
    architectures, vocabulary = [Architecture(a) for a in PAPER.values()], config.model.vocabulary
    with device:
        models = random_models(architectures, config.model, vocabulary or 0, device, Inference())

    def build(precision: Precision, batch_size: int, seed: int) -> Calls:
        lengths = config.profile_lengths.model_copy(update={"batch_size": batch_size})
        paths = {
            "no cache": Inference(precision, cached=False),
            "cache": Inference(precision, cuda_graphs=False),
            "graph": Inference(precision),
        }
        prepared = dict(zip(PAPER, map(paths["graph"].prepare, models), strict=True))
        return {
            f"{name}, {path}": Segments(model, lengths, inference)
            for path, inference in paths.items()
            for name, model in prepared.items()
        }

    precisions: list[Precision] = ["float32", "bfloat16"]
    return {
        f"{precision}, batch {size}": side_by_side(
            partial(build, precision, size), 15, device, seeds=(0,)
        )
        for precision in precisions
        for size in (1, 32)
    }


if __name__ == "__main__":
    parts = {"search": search, "latency": latency}
    for precision in "float32", "bfloat16":
        load = Load(d_model=512, n_heads=8, rows=8, precision=precision)
        parts[f"decoder-{precision}"] = partial(scaling, DECODER_BLOCKS, False, load)
        parts[f"encoder-{precision}"] = partial(scaling, ENCODER_BLOCKS, True, load)
    main(parts, __doc__)
