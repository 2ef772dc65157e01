"""`make demo`: the default search, and its result retrained and timed beside the full model."""

import shlex
from itertools import count
from pathlib import Path

from ..nas.cli import app
from ..nas.reporting.verdict import blocks_in_words
from ..nas.runs.results import ComparisonResult, SearchResult
from ..nas.runs.run import WINNER, Run
from ..search_spaces import Architecture


def main() -> None:
    folder = next(path for n in count(1) if not (path := Path("runs", f"demo-{n}")).exists())
    search, comparison = folder / "search", folder / "compare"
    commands = [
        ["search", "--out", str(search)],
        ["compare", str(search), "--add", "full", "--seeds", "1", "--out", str(comparison)],
    ]
    print(f"Everything goes into {folder}. The heatmap will be {search}/heatmap.png.")
    for words in commands:
        print(f"\n$ parsearch {shlex.join(words)}", flush=True)
        if status := app(words, standalone_mode=False):
            raise SystemExit(status)
    found, compared = Run.open(search, "search").result, Run.open(comparison, "compare").result
    print(f"\n{summary(found, compared, search)}")


def summary(found: SearchResult, compared: ComparisonResult, folder: Path) -> str:
    """For someone who has not read the docs."""
    ours, full = compared.results
    layers = len(Architecture(full["architecture"])) // 2
    time, weights = (1 - ours[key] / full[key] for key in ("median_ms", "parameters"))
    loss = ours["loss"] / full["loss"] - 1
    cost = f"a {loss:.1%} higher loss" if loss > 0 else f"nothing: its loss is {-loss:.1%} lower"
    lines = {
        "Use": f"{found.headline}, a model of {blocks_in_words(Architecture(found.architecture))}.",
        "It saves": f"{time:.0%} of the time and {weights:.0%} of the weights of an ordinary "
        f"Transformer with {layers} layers.",
        "It costs": f"{cost} on unseen text. One training of each leaves about 1.5% to chance.",
        "Try it": f"parsearch generate {folder / WINNER} --prompt 'The '",
        "Next": "parsearch search --data YOUR_TEXT.txt",
    }
    text = "\n".join(f"{name + ':':10}{line}" for name, line in lines.items())
    return f"{text}\n\nThe command parsearch is there after: source .venv/bin/activate"


if __name__ == "__main__":
    main()
