"""The eval command."""

import time
from pathlib import Path

from ..config.loading import Overrides
from ..models import model_of
from ..runs.run import TRAINED, Result, Run


def evaluate(run: str | Path, overrides: Overrides = None, *, split: str | None = None) -> Result:
    """Score a trained or pruned model on "train", "valid", "test" or "all" of some data.

    The default is "valid", but "all" for other data that does not come in splits. With another
    `eval.precision` than float32, `loss_change` is what that costs on this text.
    """
    started = time.perf_counter()
    model = model_of(Run.open(run, *TRAINED, "prune"))
    config = model.settings("eval", overrides)
    if model.reader(config):
        dataset = model.examples(config, split)
        scores = model.score_examples(dataset, config)
        scores |= {"split": next(iter(dataset.splits)), "data": dataset.describe()}
    else:
        scores = model.score_text(config, split)
    seconds = time.perf_counter() - started
    return {"architecture": model.run.result.architecture, "seconds": seconds} | scores
