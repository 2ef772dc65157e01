"""Draws a sheet of an image model's samples, and of its completions of half-given images."""

from pathlib import Path

import numpy as np
import torch

from ...evaluate.data import load_tokenizer
from ...evaluate.runtime.device import pick_device
from ...evaluate.streams import Inference
from ...evaluate.tasks.image.task import PixelModelling
from ..config.schema import Config
from ..reporting.image_figures import write_sheet
from ..runs.run import Run
from .common import text_task

COLUMNS = 8
_SAMPLE_ROWS = _COMPLETION_ROWS = 2
_HIDDEN = 128  # the grey of the half that is not given


def draw(
    run: Run,
    config: Config,
    given: np.ndarray | None,
    sampling: tuple[float, int | None, float],
    path: Path,
) -> None:
    """`given` has the ids of the images to complete. Their rows: half, completions, whole."""
    task = text_task(config, load_tokenizer(run.folder))
    assert isinstance(task, PixelModelling)
    model = Inference.of(config.eval).prepare(run.model().to(pick_device(config.device)))
    pixels, side = task.palette.pixels, task.palette.side
    nothing = torch.zeros(_SAMPLE_ROWS * COLUMNS, 0, dtype=torch.long)
    rows = np.split(pixels(task.complete(model, nothing, config.seed, sampling)), _SAMPLE_ROWS)
    if given is not None:
        whole = task.images(given)[:COLUMNS, 1:].astype(np.int64)
        tops = torch.from_numpy(whole[:, : side // 2 * side]).repeat(_COMPLETION_ROWS, 1)
        completed = pixels(task.complete(model, tops, config.seed, sampling))
        halves = pixels(whole)
        halves[:, side // 2 :] = _HIDDEN
        rows += [halves, *np.split(completed, _COMPLETION_ROWS), pixels(whole)]
    write_sheet(rows, path)
