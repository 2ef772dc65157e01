"""Measures a trained model's attention, and writes the tables and pictures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...evaluate.data import load_tokenizer
from ...evaluate.measure.attention_maps import Samples, observe
from ...evaluate.measure.memory import Footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import write_text
from ...evaluate.tasks.base import Task
from ...evaluate.tasks.registry import load_task, pretraining
from ...search_spaces import InputError
from ..config.schema import Config
from ..reporting.attention_figures import by_layer_and_head
from ..reporting.drawing import save
from ..runs.run import Result, Run

_SCORES_AT_ONCE = 2**24


def analyze(
    run: Run, items: Any, config: Config, tokens: int, destination: Callable[[str], Path]
) -> Result:
    """`items` are the tokens of a text, or a fine-tuned model's examples."""
    device = pick_device(config.device)
    lengths = config.eval_lengths
    row = config.model.n_heads * lengths.segment * lengths.keys
    rows = max(1, min(lengths.batch_size, _SCORES_AT_ONCE // row))
    advice = "Lower eval.segment or eval.memory."
    Footprint(0, 32 * rows * row, advice).require(device, "Holding the attention of two layers")
    model = run.model().to(device)
    tokenizer = load_tokenizer(run.folder)
    task: Task
    if config.task_kind.finetunes:
        task = load_task(config.task, run.folder)
        items = task.encode(items[:tokens], tokenizer, lengths.segment)
    else:
        task = pretraining(config.task, tokenizer, model.vocabulary).in_use()
    batches = task.in_order(items, lengths.model_copy(update={"batch_size": rows}))
    found = observe(model, batches, lengths.span, tokens)
    if not found[0]:
        raise InputError(f"{model.architecture} has no attention to analyze.")
    result: Result = {"architecture": str(model.architecture), "files": []}
    for name, samples in zip(("entropy", "divergence"), found, strict=True):
        table = _summary(samples, [str(spec) for spec in model.architecture])
        result[name] = table.to_dict("records")
        if samples:
            result["tokens"] = len(next(iter(samples.values())))
            files = destination(f"{name}.png"), destination(f"{name}.csv")
            save(by_layer_and_head(table, name, result["architecture"]), files[0])
            write_text(files[1], table.to_csv(index=False, lineterminator="\n"))
            result["files"] += map(str, files)
    single = "No two attention blocks in a row have the same keys, so there is no divergence."
    return result | {"warnings": [] if result["divergence"] else [single]}


def _summary(samples: Samples, blocks: list[str]) -> pd.DataFrame:
    """A row for each head. `block` counts all blocks from 1."""
    return pd.DataFrame(
        {"block": number, "kind": blocks[number - 1], "head": head, "mean": float(values.mean())}
        | dict(
            zip(("q1", "median", "q3"), np.percentile(values, [25, 50, 75]).tolist(), strict=True)
        )
        for number, heads in samples.items()
        for head, values in enumerate(heads.T, 1)
    ).round(5)
