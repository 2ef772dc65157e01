"""`train --from` a pruned run: a healing of all its weights, on the text's own targets alone."""

import math
from typing import Any

from ...search_spaces import InputError
from ..config.loading import Overrides, flatten
from ..runs.run import Result, Run
from .prune import prune

_AS_HEALING = {
    "train.steps": "prune.heal.steps",
    "train.batch_size": "prune.heal.batch_size",
    "train.lr": "prune.heal.lr",
    "train.segment": "prune.window",
}
_DEFAULTS = {
    "steps": 200,
    "batch_size": 4,
    "lr": 1e-4,
    "rank": None,
    "cross_entropy": 1,
    "hidden": 0,
}
_TRAINING_ONLY = "train.", "model.", "search.", "eval.every", "eval.max_tokens", "eval.segment"


def train_pruned(start: Any, overrides: Overrides, **folder: Any) -> Result:
    """The pruning's result, with the scores under the names that `train` gives them."""
    earlier = Run.open(start, "prune").result
    if earlier.task:
        raise InputError(
            f"{start} is no language model. Train it with 'parsearch prune {start} --heal STEPS'."
        )
    changes = {_AS_HEALING.get(key, key): value for key, value in flatten(overrides or {}).items()}
    for key in changes:
        if key.startswith(_TRAINING_ONLY) and key != "train.shard":
            raise InputError(
                f"{key} does not apply to a pruned model. These do: {', '.join(_AS_HEALING)}."
            )
    if earlier.context and "prune.window" in changes:
        raise InputError(
            f"{start} has its windows for {earlier.context:,} tokens: leave train.segment out."
        )
    result = prune(start, None, flatten({"prune": {"heal": _DEFAULTS}}) | changes, **folder)
    if result.get("dry_run"):
        return result
    loss, scored = math.log(result["perplexity_after"]), result["scored"]
    return result | {
        "loss": loss,
        "perplexity": result["perplexity_after"],
        "bits_per_token": loss / math.log(2),
        "tokens": scored["tokens"],
        "split": result["data"]["scored_on"],
        "settings": {"windows": scored["windows"], "window": scored["window"]},
        "started_from": {"run": str(start), "loss": math.log(result["perplexity_at_start"])},
    }
