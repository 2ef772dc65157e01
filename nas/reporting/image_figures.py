"""The pictures of an image model: its probes, and a sheet of samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image, PngImagePlugin

from ...evaluate.runtime.files import atomic
from ..runs.outputs import PICTURE_MARK
from .drawing import BLUE, GREY, ORANGE, blank_plot
from .tables import Record

_SHOWN_SIDE = 64  # pixels: smaller images are enlarged by a whole factor
_GAP, _PAPER = 3, 224


def probe_by_depth(probe: Record) -> Figure:
    figure, axes = blank_plot(6.4, 3.6)
    ours = 100 * np.array(probe["by_layer"])
    axes.plot(ours, "o-", color=BLUE, label="trained")
    axes.plot(100 * np.array(probe["untrained_by_layer"]), "s:", color=GREY, label="untrained")
    axes.axhline(100 * probe["pixel_accuracy"], color=ORANGE, ls="--", label="raw pixels")
    axes.plot(probe["layer"], ours[probe["layer"]], "o", ms=13, mfc="none", color="black")
    axes.set(xlabel="blocks before the probe (circled: the chosen one)", ylabel="accuracy, %")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    return figure


def write_sheet(rows: Sequence[np.ndarray], path: Path) -> None:
    """Each of `rows` is (images, side, side, 3), in bytes."""
    zoom = max(1, _SHOWN_SIDE // rows[0].shape[1])
    step = zoom * rows[0].shape[1] + _GAP
    size = max(map(len, rows)) * step + _GAP, len(rows) * step + _GAP
    sheet = Image.new("RGB", size, (_PAPER,) * 3)
    for down, row in enumerate(rows):
        for across, pixels in enumerate(row):
            enlarged = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
            sheet.paste(enlarged, (_GAP + across * step, _GAP + down * step))
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Creator", PICTURE_MARK)
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG", pnginfo=mark)
