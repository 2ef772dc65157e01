"""The pictures of a search and of a comparison. Nothing in them is told by colour alone."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from ...evaluate.files import atomic
from ..config import ARCHITECTURE
from .tables import describe_hardware

SHADES = "Blues"  # its lightness falls steadily, so it reads the same in grey
BLUE, ORANGE, GREY = "#0b4f8a", "#c25400", "#666666"

Record = Mapping[str, Any]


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
    figure = blank(min(24, max(6.5, 2.6 + cell * slots)), 1.5 + 0.48 * kinds)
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
    judging = [entry for entry in metrics if entry["phase"] == ARCHITECTURE]
    loss.plot(*series("loss", fitting), color=BLUE, label="weight phases")
    loss.plot(
        *series("loss", judging),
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


def tradeoff(rows: Sequence[Record], split: str = "validation") -> Figure:
    """Loss against latency. Random strings are small and unnamed, so that the rest stand out."""
    figure = blank(9, 4.8)
    axes = figure.subplots()
    front = sorted((row["median_ms"], row["loss"]) for row in rows if row["pareto"])
    axes.step(*zip(*front, strict=True), "--", where="post", color=GREY, label="Pareto front")
    markers, named_random = cycle("osD^vP<>hX"), False
    for row in rows:
        style: dict[str, Any] = {"marker": "x", "color": GREY, "markersize": 5}
        if row["role"] != "random":
            colour = ORANGE if row["role"] == "given" else BLUE
            label = f"{shorten(row['architecture'], 32)} ({row['role']})"
            style = {"marker": next(markers), "color": colour, "markersize": 8, "label": label}
        elif not named_random:
            style["label"], named_random = "random strings", True
        axes.errorbar(
            row["median_ms"], row["loss"], row["loss_sd"], ls="", elinewidth=1, capsize=2, **style
        )
    axes.set(xlabel="median latency, ms", ylabel=f"{split} loss, nats a token (± sd over seeds)")
    figure.legend(loc="outside right upper", frameon=False)
    open_frame(axes)
    return figure


def sweep(result: Record) -> Figure:
    """Latency against context: a row for segments and one for decoding, a column for each batch."""
    rows = result["sweep"]
    sizes, contexts = (sorted({row[key] for row in rows}) for key in ("batch_size", "context"))
    names = list(dict.fromkeys(row["architecture"] for row in rows))
    decodes = bool(rows[0]["decoding"])
    figure = blank(max(7, 1 + 3 * len(sizes)), 3.6 + 2.4 * decodes + 0.25 * len(names))
    panels = figure.subplots(1 + decodes, len(sizes), sharex=True, squeeze=False)
    for (decoding, column), axes in np.ndenumerate(panels):
        styles = zip(names, cycle("osD^vP<>hX"), cycle([BLUE, ORANGE, GREY]), strict=False)
        for name, marker, colour in styles:
            own = [r for r in rows if (r["architecture"], r["batch_size"]) == (name, sizes[column])]
            own.sort(key=lambda row: row["context"])
            times = [row["decoding"] if decoding else row for row in own]
            medians, tops = np.array([(time["median_ms"], time["p90_ms"]) for time in times]).T
            axes.errorbar(
                [row["context"] for row in own],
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
    panels[0, 0].set_ylabel("ms for a segment" + f" of {rows[0]['segment']}" * decodes)
    if decodes:
        panels[1, 0].set_ylabel("ms for one decoded token")
    machine = describe_hardware(result["hardware"]).replace("$", r"\$")
    figure.supxlabel(
        f"context, in {'remembered ' * decodes}tokens\nMedians, with bars up to p90. {machine}",
        size="medium",
    )
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper left", frameon=False
    )
    return figure


def render(figure: Figure, kind: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()


def save(picture: bytes, path: Path) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(picture)


def blank(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def open_frame(*panels: Axes) -> None:
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)


def _labels(result: Record) -> list[str]:
    # A block's name comes from outside, and dollar signs would start a formula.
    blocks = result["candidates"]
    return [f"{block['name']} ({block['block']})".replace("$", r"\$") for block in blocks]


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
