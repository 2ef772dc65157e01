"""The eval command."""

import time
from collections.abc import Sequence
from pathlib import Path

from ...evaluate.runtime.extras import require_installed
from ...search_spaces import InputError
from ..config.loading import Overrides, flatten
from ..config.schema import Config
from ..models import model_of
from ..models.base import SavedModel
from ..runs.run import TRAINED, Result, Run


def evaluate(
    run: str | Path,
    overrides: Overrides = None,
    *,
    split: str | None = None,
    tasks: Sequence[str] | str = (),
    limit: int | None = None,
    shots: int | None = None,
) -> Result:
    """Score a trained or pruned model on "train", "valid", "test" or "all" of some data.

    The default is "valid", but "all" for other data that does not come in splits. With another
    `eval.precision` than float32, `loss_change` is what that costs on this text.

    With `tasks`, lm-evaluation-harness scores a language model instead: on `limit` examples of each
    at most, with `shots` solved ones in each prompt. A pruned model's original is scored too.
    """
    started = time.perf_counter()
    model = model_of(Run.open(run, *TRAINED, "prune"))
    config = model.settings("eval", overrides)
    names = [name.strip() for name in tasks.split(",")] if isinstance(tasks, str) else list(tasks)
    if names:
        if split or "data.source" in flatten(overrides or {}):
            raise InputError("The tasks bring their own examples: leave --data and --split out.")
        scores = _on_tasks(model, config, names, limit, shots)
    elif limit is not None or shots is not None:
        raise InputError("--limit and --shots are for --tasks.")
    elif model.reader(config):
        dataset = model.examples(config, split)
        scores = model.score_examples(dataset, config)
        scores |= {"split": next(iter(dataset.splits)), "data": dataset.describe()}
    else:
        scores = model.score_text(config, split)
    seconds = time.perf_counter() - started
    return {"architecture": model.run.result.architecture, "seconds": seconds} | scores


def _on_tasks(
    model: SavedModel, config: Config, names: list[str], limit: int | None, shots: int | None
) -> Result:
    if (limit is not None and limit < 1) or (shots or 0) < 0:
        raise InputError("Give a --limit of 1 or more, and --shots of 0 or more.")
    if not model.continues_text(config):
        raise InputError(
            f"The tasks are for a model that continues a text, and {model.name} is none."
        )
    require_installed("lm_eval", "tasks", "--tasks")
    from ...evaluate.tasks.harness import Harness

    return model.score_tasks(Harness(names, limit, shots), config)
