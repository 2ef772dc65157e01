"""The analyze command: how a trained model's attention is spread."""

from pathlib import Path

import numpy as np
import pandas as pd

from ...evaluate.measure.attention_maps import Samples, observe
from ...evaluate.measure.memory import Footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import write_text
from ...evaluate.runtime.ownership import RECORD, claim, owned_files, require_free
from ...search_spaces import Architecture, InputError
from ..config.loading import Overrides
from ..models import TrainedModel
from ..reporting.attention_figures import by_layer_and_head
from ..reporting.drawing import save
from ..runs.outputs import input_files, require_output
from ..runs.run import TRAINED, Result, Run

_MOST_TOKENS = 2**20
_SCORES_AT_ONCE = 2**24
_FILES = "entropy.png", "entropy.csv", "divergence.png", "divergence.csv"


def analyze(
    run: str | Path,
    overrides: Overrides = None,
    *,
    tokens: int = 4096,
    out: str | Path | None = None,
) -> Result:
    """Each head's entropy, and its divergence from the same head of the attention before it.

    They are taken on the first `tokens` of what `evaluate` would score, and written to the folder
    `out`, by default `analysis` in the run's.
    """
    if not 1 <= tokens <= _MOST_TOKENS:
        raise InputError(f"Ask for 1 to {_MOST_TOKENS:,} tokens.")
    model = TrainedModel(Run.open(run, *TRAINED))
    config = model.settings("analyze", overrides)
    if config.model.encoder_decoder:
        raise InputError(f"{run} is a translator, and 'analyze' looks into one stack only.")
    if config.task_kind.links:
        raise InputError(f"{run} has global tokens, whose attention 'analyze' cannot draw.")
    folder, inputs = Path(out or Path(run, "analysis")), input_files(config)
    for name in _FILES:
        require_output(folder / name, inputs, named=False, renews=[Path(run, "analysis", name)])
    device, lengths, task = pick_device(config.device), config.eval_lengths, model.task(config)
    scores_in_a_row = config.model.n_heads * lengths.segment * lengths.keys
    rows = max(1, min(lengths.batch_size, _SCORES_AT_ONCE // scores_in_a_row))
    footprint = Footprint(0, 32 * rows * scores_in_a_row, "Lower eval.segment or eval.memory.")
    footprint.require(device, "Holding the attention of two layers")

    if model.reader(config):
        [examples] = model.examples(config, None).splits.values()
        items = task.encode(examples[:tokens], model.tokenizer, lengths.segment)
    else:
        task, items = task.in_use(), model.scored_tokens(config)
    batches = task.in_order(items, lengths.model_copy(update={"batch_size": rows}))
    entropy, divergence = observe(model.read().to(device), batches, lengths.span, tokens)
    if not entropy:
        raise InputError(f"{model.architecture} has no attention to analyze.")
    result: Result = {"architecture": str(model.architecture), "files": [], "warnings": []}
    for name, samples in ("entropy", entropy), ("divergence", divergence):
        table = _by_head(samples, model.architecture)
        result[name] = table.to_dict("records")
        if samples:
            result["tokens"] = len(next(iter(samples.values())))
            picture, text = (_claim(Path(run), folder / f"{name}.{end}") for end in ("png", "csv"))
            save(by_layer_and_head(table, name, result["architecture"]), picture)
            write_text(text, table.to_csv(index=False, lineterminator="\n"))
            result["files"] += [str(picture), str(text)]
    if not divergence:
        warning = "No two attention blocks in a row have the same keys, so there is no divergence."
        result["warnings"].append(warning)
    return result


def _claim(run: Path, path: Path) -> Path:
    """In the run's own `analysis` folder, a new file becomes the run's, and goes when it does."""
    if path.parent.resolve() != run.resolve() / "analysis" or path.exists():
        return path
    require_free(run, [RECORD], owned_files(run))
    return claim(run, f"analysis/{path.name}")


def _by_head(samples: Samples, architecture: Architecture) -> pd.DataFrame:
    """`block` counts all blocks from 1."""
    rows = []
    for number, heads in samples.items():
        for head, values in enumerate(heads.T, 1):
            q1, median, q3 = np.percentile(values, [25, 50, 75]).tolist()
            row = {"block": number, "kind": str(architecture.blocks[number - 1]), "head": head}
            rows.append(row | {"mean": float(values.mean()), "q1": q1, "median": median, "q3": q3})
    return pd.DataFrame(rows).round(5)
