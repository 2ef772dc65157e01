"""The two pictures of `analyze`."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .drawing import BLUE, SHADES, blank, open_frame, shorten

_QUANTITIES = {
    "entropy": "entropy, bits",
    "divergence": "Jensen–Shannon divergence from\nthe attention before, bits",
}
_MOST_NUMBERS = 400


def by_layer_and_head(table: pd.DataFrame, name: str, architecture: str) -> Figure:
    """Above, each head's quartiles over the tokens; below, its median as a shade."""
    medians = table.pivot(index="head", columns="block", values="median").to_numpy()
    heads, layers = medians.shape
    lower = min(5, 0.5 + 0.24 * heads)
    figure = blank(min(24, max(6.5, 2 + layers * max(0.55, 0.07 * heads))), 3.6 + lower)
    spread, shades = figure.subplots(2, sharex=True, height_ratios=[2.8, lower])
    layer = table["block"].factorize()[0]
    places = layer + 0.7 * ((table["head"] - 0.5) / heads - 0.5)
    spread.vlines(places, table["q1"], table["q3"], color="#9ecae1", lw=min(8, 30 / heads))
    spread.plot(places, table["median"], "o", color=BLUE, markersize=3)
    top = 1 if name == "divergence" else max(1.0, 1.05 * table["q3"].max())
    spread.set(ylim=(0, top), ylabel=_QUANTITIES[name])
    spread.set_title(shorten(architecture, 40), loc="left", family="monospace")
    spread.set_title("each head's median and quartiles", loc="right", size="small")
    open_frame(spread)
    extent = (-0.5, layers - 0.5, heads + 0.5, 0.5)
    image = shades.imshow(medians, SHADES, vmin=0, vmax=top, aspect="auto", extent=extent)
    if medians.size <= _MOST_NUMBERS:
        for (head, column), value in np.ndenumerate(medians):
            colour = "white" if value > 0.6 * top else "black"
            text = "" if np.isnan(value) else f"{value:.2f}"  # A block may have fewer heads.
            shades.text(column, head + 1, text, color=colour, ha="center", va="center", size=8)
    firsts = table.drop_duplicates("block")
    names = [f"{k} {kind[0]}" for k, kind in zip(firsts["block"], firsts["kind"], strict=True)]
    shades.set_xticks(range(layers), names)
    shades.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    shades.set(xlabel="attention block, by its number and letter in the string", ylabel="head")
    figure.colorbar(image, ax=shades, label="median", pad=0.015, aspect=5 * lower)
    return figure
