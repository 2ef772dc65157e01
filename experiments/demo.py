"""`make demo`: search, export, draw, then retrain and time the result beside its rivals."""

import shlex
from itertools import count
from pathlib import Path

from ..nas.cli import app


def main() -> None:
    folder = next(path for n in count(1) if not (path := Path("runs", f"demo-{n}")).exists())
    search, comparison = str(folder / "search"), str(folder / "compare")
    commands = [
        ["search", "--config", "modern", "--budget", "0.5", "--out", search],
        ["export", search],
        ["plot", search],
        ["compare", search, "--add", "full,plain", "--seeds", "2", "--out", comparison],
    ]
    print(f"Everything goes into {folder}. The heatmap will be {search}/heatmap.png.")
    for words in commands:
        print(f"\n$ parsearch {shlex.join(words)}", flush=True)
        if status := app(words, standalone_mode=False):
            raise SystemExit(status)


if __name__ == "__main__":
    main()
