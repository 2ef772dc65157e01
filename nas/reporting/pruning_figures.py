"""The pictures of a pruning."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ...search_spaces import Architecture
from ..runs.results import ComparisonResult, PruneResult
from .drawing import BLUE, GREY, ORANGE, as_text, blank, blank_plot, shorten
from .heatmap import shade
from .search_figures import evolution
from .tables import Record, in_runtime

_SEARCHES = "narrow", "gates"  # The other methods have no probabilities.


def pruning_figures(result: PruneResult, metrics: Sequence[Record]) -> dict[str, Figure]:
    drawn = {"heatmap": (windows_by_layer if result.context else sizes_by_layer)(result)}
    if result.retrieval:
        drawn["retrieval"] = retrieval_by_depth(result.retrieval)
    if front := result.front:
        names = ["chosen" if point["budget"] == result.budget else "" for point in front]
        drawn = {"front": metric_front(result, front, names)} | drawn
    gating = [entry for entry in metrics if "probabilities" in entry]
    if len(gating) > 1 and not result.context:
        drawn["evolution"] = evolution(result, gating)
    if healing := [entry for entry in metrics if entry["phase"] == "healing"]:
        drawn["healing"], axes = blank_plot(8, 3.4)
        axes.plot(*zip(*((e["step"], e["loss"]) for e in healing), strict=True), color=BLUE)
        axes.set(xlabel="step", ylabel="healing's loss", ylim=(0, None))
    return drawn


def metric_front(
    result: PruneResult | ComparisonResult, points: Sequence[Record], names: Sequence[str]
) -> Figure:
    """The share of the metric that each model keeps, against its share of the original's time."""
    figure, axes = blank_plot(8, 4.2)
    for point, name in zip(points, names, strict=True):
        x, y, colour = point["relative"], 100 * point["kept"], ORANGE if name else BLUE
        low, high = 100 * np.array(point["interval"])
        axes.vlines(x, low, high, color=colour, linewidth=1)
        axes.plot(x, y, "o", color=colour)
        # A front rises to the right, so there is room below it.
        axes.annotate(as_text(shorten(name, 40)), (x, low), (3, -9), textcoords="offset points")
    axes.plot(1, 100, "s", color=GREY)
    axes.annotate("original", (1, 100), (0, 8), textcoords="offset points", ha="center")
    if isinstance(result, PruneResult) and result.keep:
        axes.axhline(100 * result.keep, color=GREY, linestyle="--", linewidth=1)
    axes.set_xlabel(f"measured time{in_runtime(result.runtime)}, as a share of the original's")
    axes.set_ylabel(f"{result.task_metric} kept, % (with 95% intervals)")
    axes.set_xlim(0)
    axes.margins(y=0.1)
    return figure


def retrieval_by_depth(retrieval: Record) -> Figure:
    """The planted facts that each model finds, by their depth and their text's length."""
    table = pd.DataFrame(retrieval["cells"]).pivot_table(["before", "after"], "length", "depth")
    figure = blank(8, 1.5 + 0.45 * len(table))
    both = figure.subplots(1, 2, sharey=True)
    for axes, when, title in zip(both, ("before", "after"), ("Original", "Pruned"), strict=True):
        shares = pd.DataFrame(table[when])
        shade(axes, shares.to_numpy(), [])
        for number in [text for text in axes.texts if text.get_text() == "nan"]:
            number.remove()
        axes.set_xticks(range(1, shares.shape[1] + 1), [f"{depth:.0%}" for depth in shares.columns])
        axes.set_yticks(range(len(shares)), [f"{length:,}" for length in shares.index])
        axes.set_title(f"{title}: % found", loc="left", size="medium")
        axes.set_xlabel("depth at which that part of the text begins")
    both[0].set_ylabel("tokens")
    return figure


def windows_by_layer(result: PruneResult) -> Figure:
    """The heatmap of a search for the layers that keep full attention."""
    layers = len(result.path) // 2
    figure = blank(min(24, 3.4 + max(3.9, 0.36 * layers)), 1.9)
    axes = figure.subplots()
    image = shade(axes, np.array(result.probabilities)[::2, :2].T, result.path[::2])
    ticks = range(0, layers, 1 + layers // 60)
    axes.set_xticks([layer + 1 for layer in ticks], list(map(str, ticks)))
    axes.set_yticks([0, 1], ["full attention", f"window of {result.sliding_window:,}"])
    axes.set_xlabel("layer (framed: the result)")
    scale = figure.colorbar(image, ax=axes, label="probability, %", pad=0.015, aspect=10)
    scale.set_ticks([0, 0.5, 1], labels=["0", "50", "100"])
    return figure


def sizes_by_layer(result: PruneResult) -> Figure:
    """The heatmap, with a panel for the mixers and one for the feed-forwards."""
    blocks = [candidate["block"] for candidate in result.candidates]
    probabilities, path = np.array(result.probabilities), result.path
    searched = result.method in _SEARCHES
    letters = {spec.letter for spec in Architecture(result.baseline)}
    panels = {
        title: [k for k, name in enumerate(blocks) if name[0] in (kinds & letters) | {"i"}]
        for title, kinds in (("Mixers", {"s", "c"}), ("Feed-forwards", {"f"}))
    }
    heights, layers = [len(rows) for rows in panels.values()], len(path) // 2
    figure = blank(min(24, 3.4 + max(3.9, 0.36 * layers)), 1.8 + 0.34 * sum(heights))
    both = figure.subplots(2, height_ratios=heights)
    for first, (axes, (title, rows)) in enumerate(zip(both, panels.items(), strict=True)):
        chosen = [rows.index(choice) for choice in path[first::2]]
        image = shade(axes, probabilities[first::2, rows].T, chosen if searched else [])
        for number in list(axes.texts):
            if not searched or number.get_text() == "0":
                number.remove()
        ticks = range(0, layers, 1 + layers // 60)
        axes.set_xticks([layer + 1 for layer in ticks], list(map(str, ticks)))
        names = ["removed" if blocks[k] == "i" else blocks[k] for k in rows]
        axes.set_yticks(range(len(rows)), names)
        axes.set_title(title, loc="left", size="medium")
    both[-1].set_xlabel(f"layer ({'framed' if searched else 'dark'}: the result)")
    if searched:
        scale = figure.colorbar(image, ax=both, label="probability, %", pad=0.015, aspect=40)
        scale.set_ticks([0, 0.5, 1], labels=["0", "50", "100"])
    return figure
