"""The pictures of a search."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from ...search_spaces import Architecture
from ..config.search import ARCHITECTURE
from ..runs.results import ChoiceResult, SearchResult
from .drawing import BLUE, ORANGE, SHADES, as_text, blank, blank_plot, open_frame, shorten
from .tables import Record

_DEPTHS = 240


def search_figures(result: SearchResult, metrics: Sequence[Record]) -> dict[str, Figure]:
    drawn = {"heatmap": heatmap(result)}
    if (result.agreement or result.widths) and not result.encoder_slots:
        drawn["attention"] = attention_by_depth(result)
    return drawn | {"evolution": evolution(result, metrics), "curves": curves(metrics)}


def heatmap(result: SearchResult) -> Figure:
    """The supernet's probabilities and, if there was a race, the same after its evidence."""
    if bar := result.encoder_slots:
        result = _stacks_in_one(result)
    tables = {"The supernet": np.array(result.probabilities).T}
    if result.race_probabilities:
        tables["After the race"] = np.array(result.race_probabilities).T
    kinds, slots = tables["The supernet"].shape
    if len(tables) > 1:
        slots = _slots_in_use(result)
    cell = 0.55 if slots * len(tables) <= 16 else 0.36
    side_by_side = slots <= 16
    columns, rows = (len(tables), 1) if side_by_side else (1, len(tables))
    margin = max(2.6, 1 + 0.075 * max(map(len, _labels(result))))
    strip = 0.9 if result.widths else 0
    figure = blank(
        min(24, margin + columns * max(3.9, cell * slots)), rows * (1.5 + 0.48 * kinds) + strip
    )
    heights = [0.48 * kinds] * rows + ([0.4] if strip else [])
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    panels = [figure.add_subplot(grid[k]) for k in range(len(tables))]
    for axes, (title, probabilities) in zip(panels, tables.items(), strict=True):
        image = shade(axes, probabilities[:, :slots], result.path[:slots])
        named = axes is panels[0] or not side_by_side
        axes.set_yticks(range(kinds), _labels(result) if named else [""] * kinds)
        axes.set_xlabel("slot, from input to output (framed: the result)")
        if bar:
            axes.axvline(bar + 0.5, color=ORANGE, lw=3)
            axes.set_xlabel(
                f"slot: 1 to {bar} are the encoder, and the others the decoder (framed: the result)"
            )
        if len(tables) > 1:
            at = f" of width {result.d_model}" if strip and axes is panels[0] else ""
            axes.set_title(title + at, loc="left", size="medium")
    if result.widths:
        widths = [row["d_model"] for row in result.widths]
        axes = figure.add_subplot(grid[-1, -1])
        shade(axes, np.array([[row["probability"] for row in result.widths]]), [])
        _frame(axes, widths.index(result.d_model), 0)
        axes.set_xticks(range(1, len(widths) + 1), list(map(str, widths)))
        axes.set(yticks=[], xlabel="model width")
    figure.suptitle(shorten(result.headline, 60), x=0.01, ha="left", family="monospace")
    scale = figure.colorbar(
        image, ax=panels, label="probability, %", pad=0.015, aspect=(3 * kinds + 2) * rows
    )
    scale.set_ticks([0, 0.5, 1], labels=["0", "50", "100"])
    return figure


def _stacks_in_one(result: SearchResult) -> SearchResult:
    """A translator's result, with one row for a block that both of its stacks may hold."""
    names = [candidate["block"].rstrip("|") for candidate in result.candidates]
    rows = {name: row | {"block": name} for name, row in zip(names, result.candidates, strict=True)}
    places = [list(rows).index(name) for name in names]
    merge, raced = np.eye(len(rows))[places], result.race_probabilities
    changes = {
        "probabilities": (result.probabilities @ merge).tolist(),
        "race_probabilities": raced and (raced @ merge).tolist(),
        "candidates": list(rows.values()),
        "path": [places[choice] for choice in result.path],
    }
    return result.model_copy(update=changes)


def _slots_in_use(result: SearchResult) -> int:
    """How many slots to draw: up to the last that may well hold a block, and one more."""
    blocks = [candidate["block"] != "i" for candidate in result.candidates]
    tables = np.array([result.probabilities, result.race_probabilities])
    filled = (tables @ blocks).max(0) >= 0.005
    return min(len(filled), int(np.flatnonzero(filled).max(initial=0)) + 2)


def shade(axes: Axes, probabilities: np.ndarray, path: Sequence[int]) -> AxesImage:
    """`probabilities` is (candidates, slots), and `path` has the cells to frame."""
    kinds, slots = probabilities.shape
    extent = (0.5, slots + 0.5, kinds - 0.5, -0.5)
    image = axes.imshow(probabilities, SHADES, vmin=0, vmax=1, aspect="auto", extent=extent)
    if slots <= 60:
        axes.set_xticks(range(1, slots + 1))
        for (kind, slot), value in np.ndenumerate(probabilities):
            colour = "white" if value > 0.6 else "black"
            axes.text(slot + 1, kind, f"{100 * value:.0f}", color=colour, ha="center", va="center")
    for slot, kind in enumerate(path):
        _frame(axes, slot, kind)
    return image


def _frame(axes: Axes, column: int, row: int) -> None:
    for colour, width in ("white", 4.0), ("black", 2.0):
        corner = (column + 0.57, row - 0.43)
        axes.add_patch(Rectangle(corner, 0.86, 0.86, fill=False, ec=colour, lw=width))


def attention_by_depth(result: SearchResult) -> Figure:
    """The PAR paper's view: at each relative depth, the share of the seeds whose result attends."""
    runs = result.agreement["runs"] if result.agreement else [result.as_dict()]
    strings = [Architecture(run["architecture"]).blocks for run in runs]
    edges = np.linspace(0, 1, _DEPTHS + 1)
    depths = (edges[:-1] + edges[1:]) / 2
    kinds = [[s[int(depth * len(s))].kind for depth in depths] for s in strings if s]
    attention, mixers = np.reshape(
        [[(k.attends and not k.recurrent, k.attends) for k in row] for row in kinds],
        (-1, _DEPTHS, 2),
    ).sum(0).T / len(runs)
    figure, axes = blank_plot(8, 2.8)
    axes.stairs(100 * attention, edges, fill=True, color=BLUE, label="attention")
    if (mixers > attention).any():
        label = "mixers without attention"
        axes.stairs(
            100 * mixers, edges, baseline=100 * attention, color=ORANGE, hatch="//", label=label
        )
    axes.set(xlim=(0, 1), ylim=(0, 102), xlabel="depth, from input to output")
    axes.set_ylabel(f"% of {len(runs)} seeds" if len(runs) > 1 else "%, with one seed")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return figure


def evolution(result: ChoiceResult, metrics: Sequence[Record]) -> Figure:
    """One panel for each block: its probability in every slot, from when the logits move."""
    first = next(k for k, entry in enumerate(metrics) if entry["phase"] == ARCHITECTURE)
    metrics = metrics[max(0, first - 2) :]
    history = np.array([entry["probabilities"] for entry in metrics])
    _, slots, kinds = history.shape
    steps = [entry["step"] for entry in metrics]
    edges = [2 * steps[0] - steps[1], *steps]
    columns = min(kinds, 4)
    rows = -(-kinds // columns)
    figure = blank(1.4 + 2.4 * columns, 0.6 + rows * min(5, 1.6 + 0.09 * slots))
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for kind, (axes, label) in enumerate(zip(panels, _labels(result), strict=False)):
        values = history[:, :, kind].T
        mesh = axes.pcolormesh(
            edges, np.arange(slots + 1) + 0.5, values, cmap=SHADES, vmin=0, vmax=1, rasterized=True
        )
        axes.set_title(label, loc="left", size="medium")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axes in panels[kinds:]:
        axes.set_visible(False)
    panels[0].set_ylim(slots + 0.5, 0.5)
    panels[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.supxlabel("step", size="medium")
    figure.supylabel("slot", size="medium")
    figure.colorbar(mesh, ax=panels, label="probability", pad=0.015)
    return figure


def curves(metrics: Sequence[Record]) -> Figure:
    figure = blank(8, 4.8)
    loss, temperature = figure.subplots(2, sharex=True, height_ratios=[3, 1])

    def series(key: str, entries: Sequence[Record]) -> tuple[list[float], list[float]]:
        return [entry["step"] for entry in entries], [entry[key] for entry in entries]

    fitting = [entry for entry in metrics if entry["phase"] != ARCHITECTURE]
    held_out = [entry for entry in metrics if entry["phase"] == ARCHITECTURE]
    loss.plot(*series("loss", fitting), color=BLUE, label="weight phases")
    label = "architecture phases (shaded), on held-out text"
    loss.plot(*series("loss", held_out), "o", color=ORANGE, markersize=4, label=label)
    temperature.plot(*series("temperature", metrics), color=BLUE)
    for before, entry in pairwise(metrics):
        if entry["phase"] == ARCHITECTURE:
            for axes in loss, temperature:
                axes.axvspan(before["step"], entry["step"], color="#e8e8e8", lw=0, zorder=0)
    loss.set_ylabel("loss, nats")
    loss.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    temperature.set(xlabel="step", ylabel="temperature", ylim=(0, None))
    open_frame(loss, temperature)
    return figure


def _labels(result: ChoiceResult) -> list[str]:
    return [as_text(f"{block['name']} ({block['block']})") for block in result.candidates]
