"""The pictures of a search, from scratch or in a pretrained model."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from ..config.search import ARCHITECTURE
from .drawing import BLUE, ORANGE, SHADES, as_text, blank, open_frame, shorten
from .tables import Record


def search_figures(result: Record, metrics: Sequence[Record]) -> dict[str, Figure]:
    return {
        "heatmap": heatmap(result),
        "evolution": evolution(result, metrics),
        "curves": curves(metrics),
    }


def pruning_figures(result: Record, metrics: Sequence[Record]) -> dict[str, Figure]:
    drawn = {"heatmap": heatmap(result)}
    if len(gating := [entry for entry in metrics if "probabilities" in entry]) > 1:
        drawn["evolution"] = evolution(result, gating)
    if healing := [entry for entry in metrics if entry["phase"] == "healing"]:
        drawn["healing"] = blank(8, 3.4)
        axes = drawn["healing"].subplots()
        axes.plot(*zip(*((e["step"], e["loss"]) for e in healing), strict=True), color=BLUE)
        axes.set(xlabel="step", ylabel="divergence from the original, nats", ylim=(0, None))
        open_frame(axes)
    return drawn


def heatmap(result: Record) -> Figure:
    probabilities = np.array(result["probabilities"]).T
    kinds, slots = probabilities.shape
    cell = 0.55 if slots <= 16 else 0.36
    margin = max(2.6, 1 + 0.075 * max(map(len, _labels(result))))
    figure = blank(min(24, margin + max(3.9, cell * slots)), 1.5 + 0.48 * kinds)
    axes = figure.subplots()
    extent = (0.5, slots + 0.5, kinds - 0.5, -0.5)
    image = axes.imshow(probabilities, SHADES, vmin=0, vmax=1, aspect="auto", extent=extent)
    if slots <= 60:
        axes.set_xticks(range(1, slots + 1))
        for (kind, slot), value in np.ndenumerate(probabilities):
            colour = "white" if value > 0.6 else "black"
            axes.text(slot + 1, kind, f"{100 * value:.0f}", color=colour, ha="center", va="center")
    for slot, kind in enumerate(result["path"]):
        for colour, width in ("white", 4.0), ("black", 2.0):
            corner = (slot + 0.57, kind - 0.43)
            axes.add_patch(Rectangle(corner, 0.86, 0.86, fill=False, ec=colour, lw=width))
    axes.set_yticks(range(kinds), _labels(result))
    axes.set_xlabel("slot, from input to output (framed: the recommended block)")
    axes.set_title(shorten(result["architecture"], 60), loc="left", family="monospace")
    scale = figure.colorbar(image, label="probability, %", pad=0.015, aspect=3 * kinds + 2)
    scale.set_ticks([0, 0.5, 1], labels=["0", "50", "100"])
    return figure


def evolution(result: Record, metrics: Sequence[Record]) -> Figure:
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
    loss.plot(
        *series("loss", held_out),
        "o",
        color=ORANGE,
        markersize=4,
        label="architecture phases (shaded), on held-out text",
    )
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


def _labels(result: Record) -> list[str]:
    return [as_text(f"{block['name']} ({block['block']})") for block in result["candidates"]]
