"""A benchmark's work folder: every finished result is kept, so an interrupted run goes on."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from ...evaluate.data import load_corpus
from ...evaluate.measure.perplexity import score
from ...evaluate.runtime.files import write_text
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.causal import CausalLM
from ...evaluate.training.checkpointer import Checkpointer
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.loop import new_training
from ...nas.config.schema import Config
from ...nas.costs.budgets import search_space
from ...nas.costs.pricing import make_table
from ...nas.methods.searcher import Searcher
from ...nas.trials.trial import TrialContext
from ...search_spaces import Architecture

CPU = torch.device("cpu")


@contextmanager
def scratch_workspace() -> Iterator[Checkpointer]:
    """A checkpointer in a temporary folder."""
    with TemporaryDirectory() as folder:
        yield Checkpointer(Path(folder))


def language_searcher(
    config: Config,
    text: np.ndarray,
    vocabulary: int,
    device: torch.device,
    checkpointer: Checkpointer,
) -> Searcher:
    """For benchmarks that take a search's steps themselves."""
    space = search_space(make_table(config, vocabulary, device), config.search)
    context = TrialContext(
        config, {"train": text}, CausalLM(vocabulary=vocabulary), device, checkpointer
    )
    return Searcher(context, {config.search.budget: space}, config.seed)


@dataclass(frozen=True)
class Ledger:
    folder: Path
    config: Config

    def once(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.folder / f"{name}.json"
        if not path.exists():
            write_text(path, json.dumps(compute()))
        return json.loads(path.read_text())

    def retrain(self, architecture: str, seed: int) -> dict[str, Any]:
        """Bits a token on the validation and test text after a whole training, on one thread."""

        def compute() -> dict[str, Any]:
            torch.set_num_threads(1)
            config, corpus = self.config, load_corpus(self.config.data)
            started = time.process_time()
            batches = TextBatches(corpus.tokens("train"), config.train, seed)
            trained = new_training(
                Architecture(architecture), config.model, corpus.tokenizer.size, batches, CPU
            )
            with scratch_workspace() as checkpointer:
                checkpointer.run_loop("train", trained, Bar("train", config.train.steps))
            seconds = time.process_time() - started
            scores = {
                split: score(trained.model, corpus.tokens(split), config.eval_lengths).as_dict()
                for split in ("valid", "test")
            }
            bits = {split: result["bits_per_token"] for split, result in scores.items()}
            return bits | {"cpu_seconds": seconds, "metrics": trained.metrics}

        return self.once(f"trainings/{architecture}-{seed}", compute)
