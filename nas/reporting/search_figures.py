"""The pictures of a search."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...search_spaces import Architecture
from ..config.search import ARCHITECTURE
from ..runs.results import ChoiceResult, SearchResult
from .drawing import BLUE, ORANGE, SHADES, blank, blank_plot, open_frame
from .heatmap import block_labels, heatmap
from .tables import Record

_DEPTHS = 240


def search_figures(result: SearchResult, metrics: Sequence[Record]) -> dict[str, Figure]:
    drawn = {"heatmap": heatmap(result)}
    if (result.agreement or result.widths) and not result.encoder_slots:
        drawn["attention"] = attention_by_depth(result)
    return drawn | {"evolution": evolution(result, metrics), "curves": curves(metrics)}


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
    for kind, (axes, label) in enumerate(zip(panels, block_labels(result), strict=False)):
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
