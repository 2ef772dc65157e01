"""The generate command."""

import math
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import torch

from ...evaluate.streams import continue_tokens
from ...search_spaces import InputError
from ..config.loading import Overrides
from ..config.schema import Config
from ..models import TrainedModel, model_of
from ..reporting.image_figures import write_sheet
from ..runs.derived import note_derived
from ..runs.outputs import input_files, require_output
from ..runs.run import TRAINED, Result, Run

_MOST_TOKENS = 1_000_000
_COLUMNS, _SAMPLE_ROWS, _COMPLETION_ROWS = 8, 2, 2  # of a sheet of images
_HIDDEN = 128  # the grey of the half of an image that is not given


def generate(
    run: str | Path,
    prompt: str = "",
    overrides: Overrides = None,
    *,
    tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: bool = True,
    chat: bool = False,
    out: str | Path | None = None,
) -> Result:
    """Continue `prompt`. A temperature of 0 always takes the likeliest token.

    With `stop`, a model that has a token for the end of a text ends there. With `chat`, the
    model answers the prompt through its chat template.

    An image model takes no prompt. It draws a sheet into `out`, by default `samples.png` in its
    folder: samples, and completions of the images of `data.source`.
    """
    if not 1 <= tokens <= _MOST_TOKENS or (top_k is not None and top_k < 1):
        raise InputError(f"Ask for 1 to {_MOST_TOKENS:,} tokens, and a top-k of 1 or more.")
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise InputError("The temperature must be 0 or more, and top-p above 0 and at most 1.")
    model = model_of(Run.open(run, *TRAINED, "prune"))
    config, sampling = model.settings("generate", overrides), (temperature, top_k, top_p)
    if isinstance(model, TrainedModel) and config.task_kind.tuned_as:
        if prompt or chat:
            raise InputError("An image model takes no prompt. Name images to complete with --data.")
        return _draw_images(model, config, sampling, out)
    if out is not None:
        raise InputError("Only an image model writes a file: leave --out out.")
    if not prompt:
        raise InputError("The prompt has no tokens. Give a character or word with --prompt.")

    start = model.prompt(prompt, config, chat)
    count = min(tokens, start.positions - len(start.tokens)) if start.positions else tokens
    endless = continue_tokens(start.next_token, torch.tensor(start.tokens), config.seed, *sampling)
    ends = start.end_tokens if stop else []
    sampled = list(takewhile(lambda token: token not in ends, islice(endless, count)))
    warnings = list(start.warnings)
    if len(sampled) == count < tokens:
        warnings.append(f"The text ends at the model's limit of {start.positions:,} tokens.")
    return {"text": start.decode(sampled), "stopped": len(sampled) < count, "warnings": warnings}


def _draw_images(
    model: TrainedModel,
    config: Config,
    sampling: tuple[float, int | None, float],
    out: str | Path | None,
) -> Result:
    """Rows of samples. Below them are given images: their top halves, completions, and whole."""
    if config.task_kind.finetunes:
        raise InputError(f"{model.name} classifies images. Draw with the run that it came from.")
    path = Path(out or model.run.folder / "samples.png")
    if path.suffix.lower() != ".png":
        raise InputError(f"Cannot draw into {path}: its name must end in .png.")
    require_output(path, input_files(config), named=out is not None)
    source, images, warnings = config.data.source, None, []
    if source != model.run.config().data.source or Path(str(source)).exists():
        images = model.scored_tokens(config)
    else:
        warnings.append(f"{source} is gone, so there are no images to complete.")

    task, network = model.task(config), model.load(config)
    pixels, side = task.palette.pixels, task.palette.side
    nothing = torch.zeros(_SAMPLE_ROWS * _COLUMNS, 0, dtype=torch.long)
    rows = np.split(pixels(task.complete(network, nothing, config.seed, sampling)), _SAMPLE_ROWS)
    if images is not None:
        whole = task.images(images)[:_COLUMNS, 1:].astype(np.int64)
        tops = torch.from_numpy(whole[:, : side // 2 * side]).repeat(_COMPLETION_ROWS, 1)
        completed = pixels(task.complete(network, tops, config.seed, sampling))
        halves = pixels(whole)
        halves[:, side // 2 :] = _HIDDEN
        rows += [halves, *np.split(completed, _COMPLETION_ROWS), pixels(whole)]
    write_sheet(rows, path)
    note_derived(model.run.folder, [path])
    return {"text": str(path), "files": [str(path)], "warnings": warnings}
