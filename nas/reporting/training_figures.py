"""The picture of a training's progress."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from .drawing import BLUE, GREY, ORANGE, blank_plot
from .tables import Record


def learning_curves(metrics: Sequence[Record]) -> Figure:
    figure, axes = blank_plot(8, 4.2)
    for key, label, style, colour in (
        ("loss", "training", "-", GREY),
        ("valid_loss", "validation", "o-", BLUE),
        ("valid_recall", "validation, on tokens that must be copied", "s--", ORANGE),
    ):
        if points := [(entry["step"], entry[key]) for entry in metrics if key in entry]:
            axes.plot(*zip(*points, strict=True), style, color=colour, markersize=4, label=label)
    axes.set(xlabel="step", ylabel="loss, nats")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    return figure
