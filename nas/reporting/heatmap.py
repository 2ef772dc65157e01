"""The picture of a search's answer: for each slot, the probability of each block."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from ..runs.results import ChoiceResult, SearchResult
from .drawing import GREY, ORANGE, SHADES, as_text, blank, shorten
from .evidence import heatmap_probabilities

_EMPTY = "empty: the budget is spent"
_SURELY = 0.95  # that a slot is empty, from which it is drawn without figures
_MOST_LABELLED = 60  # slots


def heatmap(result: SearchResult) -> Figure:
    table, path, blocks, labels = _rows(result)
    kinds, slots = table.shape
    margin = max(2.6, 1 + 0.075 * max(map(len, labels)))
    width = max(4.6, (0.55 if slots <= 16 else 0.36) * slots)
    figure = blank(min(24, margin + width), 1.6 + 0.44 * kinds)
    axes = figure.subplots()
    if _is_packed(result) and "i" in blocks:
        image = _shade_within_budget(axes, table, path, blocks.index("i"))
        labels[blocks.index("i")] = _EMPTY
    else:
        image = shade(axes, table, path)
    axes.set_yticks(range(kinds), labels)
    axes.set_xlabel("slot, from input to output (framed: the result)")
    if bar := result.encoder_slots:
        axes.axvline(bar + 0.5, color=ORANGE, lw=3)
        axes.set_xlabel(
            f"slot: 1 to {bar} are the encoder, and the others the decoder (framed: the result)"
        )
    axes.set_title("How likely another search is to choose each block", loc="left", size="medium")
    figure.suptitle(shorten(result.headline, 60), x=0.01, ha="left", family="monospace")
    scale = figure.colorbar(image, label="probability, %", pad=0.015, aspect=3 * kinds + 2)
    scale.set_ticks([0, 0.5, 1], labels=["0", "50", "100"])
    return figure


def shade(axes: Axes, probabilities: np.ndarray, path: Sequence[int]) -> AxesImage:
    """`probabilities` is (candidates, slots), and NaN where a cell stays blank.

    `path` has the cells to frame.
    """
    kinds, slots = probabilities.shape
    extent = (0.5, slots + 0.5, kinds - 0.5, -0.5)
    image = axes.imshow(probabilities, SHADES, vmin=0, vmax=1, aspect="auto", extent=extent)
    if slots <= _MOST_LABELLED:
        axes.set_xticks(range(1, slots + 1))
        for kind, slot in np.argwhere(np.isfinite(probabilities)):
            value = probabilities[kind, slot]
            colour = "white" if value > 0.6 else "black"
            axes.text(slot + 1, kind, f"{100 * value:.0f}", color=colour, ha="center", va="center")
    for slot, kind in enumerate(path):
        if np.isfinite(probabilities[kind, slot]):
            for colour, width in ("white", 4.0), ("black", 2.0):
                corner = (slot + 0.57, kind - 0.43)
                axes.add_patch(Rectangle(corner, 0.86, 0.86, fill=False, ec=colour, lw=width))
    return image


def block_labels(result: ChoiceResult) -> list[str]:
    return [as_text(f"{block['name']} ({block['block']})") for block in result.candidates]


def _rows(result: SearchResult) -> tuple[np.ndarray, list[int], list[str], list[str]]:
    """The table (rows, slots), the result's row in each slot, and each row's block and label.

    A block that both stacks of a translator may hold has one row. The empty slot's comes last.
    """
    if result.heatmap:
        table = np.array(result.heatmap)
    else:  # A run from before the heatmap had probabilities of its own.
        supernet, by_role = np.array(result.probabilities), result.method == "race"
        table = heatmap_probabilities(supernet, result.path, result.path, by_role=by_role)
    names = [candidate["block"].rstrip("|") for candidate in result.candidates]
    titles = {name: row["name"] for name, row in zip(names, result.candidates, strict=True)}
    blocks = sorted(titles, key=lambda name: name == "i")
    places = [blocks.index(name) for name in names]
    labels = [as_text(f"{titles[name]} ({name})") for name in blocks]
    merged = table @ np.eye(len(blocks))[places]
    return merged.T, [places[choice] for choice in result.path], blocks, labels


def _is_packed(result: SearchResult) -> bool:
    return result.method == "race" and not result.kept if result.packed is None else result.packed


def _shade_within_budget(
    axes: Axes, table: np.ndarray, path: Sequence[int], empty: int
) -> AxesImage:
    """Nothing has learned to leave a slot empty, so that is drawn apart from the blocks."""
    unused = np.flatnonzero(table[empty] >= _SURELY)
    shown = table.copy()
    shown[:, unused] = np.nan
    image = shade(axes, shown, path)
    only_empty = np.where(np.arange(len(table))[:, None] == empty, shown, np.nan)
    axes.imshow(only_empty, "Greys", vmin=0, vmax=1.4, aspect="auto", extent=image.get_extent())
    axes.axhline(empty - 0.5, color=GREY, lw=1)
    for run in np.split(unused, np.flatnonzero(np.diff(unused) > 1) + 1) if len(unused) else ():
        axes.axvspan(run[0] + 0.5, run[-1] + 1.5, fc="#f2f2f2", ec="#cccccc", hatch="//", lw=0)
        middle = run.mean() + 1, (len(table) - 1) / 2
        axes.text(*middle, _EMPTY, color="#333333", ha="center", va="center", rotation=90)
    return image
