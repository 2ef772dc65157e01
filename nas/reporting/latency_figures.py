"""The pictures of `compare` and `profile`."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .drawing import BLUE, GREY, MARKERS, ORANGE, as_text, blank, blank_plot, open_frame, shorten
from .tables import Record, describe_hardware, label


def tradeoff(
    rows: Sequence[Record], split: str = "validation", marked: str = "given", timed: str = "latency"
) -> Figure:
    """Loss against latency. Random strings are small and unnamed, so that the rest stand out.

    Roles that begin with `marked` have a colour of their own.
    """
    figure, axes = blank_plot(9, 4.8)
    front = sorted((row["median_ms"], row["loss"]) for row in rows if row["pareto"])
    front.append((max(row["median_ms"] for row in rows), front[-1][1]))
    axes.step(*zip(*front, strict=True), "--", where="post", color=GREY, label="Pareto front")
    markers = cycle(MARKERS)
    named_random = False
    for row in rows:
        style: dict[str, Any] = {"marker": "x", "color": GREY, "markersize": 5}
        if row["role"] != "random":
            colour = ORANGE if row["role"].startswith(marked) else BLUE
            name = f"{shorten(label(row), 48)} ({row['role']})"
            style = {"marker": next(markers), "color": colour, "markersize": 8, "label": name}
        elif not named_random:
            style["label"] = "random strings"
            named_random = True
        axes.errorbar(
            row["median_ms"], row["loss"], row["loss_sd"], ls="", elinewidth=1, capsize=2, **style
        )
    spread = "" if rows[0]["loss_sd"] is None else " (± sd over seeds)"
    unit = "" if "kept" in rows[0] else ", nats a token"
    axes.set(xlabel=f"median {timed}, ms", ylabel=f"{split} loss{unit}{spread}")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def sweep(result: Record) -> Figure:
    """Latency against context: a row for segments and one for decoding, a column for each batch."""
    rows = result["sweep"]
    sizes, contexts = (sorted({row[key] for row in rows}) for key in ("batch_size", "context"))
    names = list(dict.fromkeys(map(label, rows)))
    decodes = bool(rows[0]["decoding"])
    figure = blank(max(7, 1 + 3 * len(sizes)), 3.6 + 2.4 * decodes + 0.25 * len(names))
    panels = figure.subplots(1 + decodes, len(sizes), sharex=True, squeeze=False)
    for (decoding, column), axes in np.ndenumerate(panels):
        styles = zip(names, cycle(MARKERS), cycle([BLUE, ORANGE, GREY]), strict=False)
        for name, marker, colour in styles:
            points = [r for r in rows if (label(r), r["batch_size"]) == (name, sizes[column])]
            points.sort(key=lambda row: row["context"])
            times = [row["decoding"] if decoding else row for row in points]
            medians, tops = np.array([(time["median_ms"], time["p90_ms"]) for time in times]).T
            axes.errorbar(
                [row["context"] for row in points],
                medians,
                [0 * medians, tops - medians],
                marker=marker,
                color=colour,
                elinewidth=1,
                label=shorten(name, 60),
            )
        axes.set(xscale="log", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
        axes.set_xticks([], minor=True)
        axes.grid(axis="y", color="#e8e8e8")
        panels[0, column].set_title(f"batch {sizes[column]}", loc="left", size="medium")
        open_frame(axes)
    length = f" of {rows[0]['segment']}" if decodes else ""
    panels[0, 0].set_ylabel(f"ms for a segment{length}")
    if decodes:
        panels[1, 0].set_ylabel("ms for one decoded token")
    machine = as_text(describe_hardware(result["hardware"]))
    unit = "remembered tokens" if decodes else "tokens"
    figure.supxlabel(f"context, in {unit}\nMedians, with bars up to p90. {machine}", size="medium")
    lines, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside upper left", frameon=False)
    return figure
