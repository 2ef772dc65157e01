"""What all pictures share. Nothing in them is told by colour alone."""

import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...evaluate.runtime.files import atomic
from ..runs.outputs import PICTURE_MARK

SHADES = "Blues"  # its lightness falls steadily, so it reads the same in grey
BLUE, ORANGE, GREY = "#0b4f8a", "#c25400", "#666666"
MARKERS = "osD^vP<>hX"


def save(figure: Figure, path: Path) -> bytes:
    """Save in the format of the name's suffix. Returns the file's content."""
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format=path.suffix[1:].lower(), dpi=130, metadata={"Creator": PICTURE_MARK}
    )
    with atomic(path) as temporary:
        temporary.write_bytes(buffer.getvalue())
    return buffer.getvalue()


def blank(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def blank_plot(width: float, height: float) -> tuple[Figure, Axes]:
    figure = blank(width, height)
    open_frame(axes := figure.subplots())
    return figure, axes


def open_frame(*panels: Axes) -> None:
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def as_text(outside: str) -> str:
    """Escape dollar signs, with which matplotlib starts a formula."""
    return outside.replace("$", r"\$")
