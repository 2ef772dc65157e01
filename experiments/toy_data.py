"""A few made-up examples for each task that does not read plain text, to check that it runs."""

import json
import struct
from pathlib import Path

import numpy as np

_NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five"}
_SIDE = 4


def write_toy_data(folder: Path, count: int = 60) -> dict[str, Path]:
    """Each task's `data.source`. The images have the size 4."""
    random = np.random.default_rng(0)
    rows = [random.choice(list(_NUMBERS), random.integers(2, 6)).tolist() for _ in range(count)]
    pairs = [(" ".join(row), " ".join(map(_NUMBERS.__getitem__, row))) for row in rows]
    names = "pairs.tsv", "toy-images-idx3-ubyte", "hops.json", "hops.json"
    tasks = "translate", "image", "wikihop", "hotpotqa"
    paths = {task: folder / name for task, name in zip(tasks, names, strict=True)}
    paths["translate"].write_text(
        "".join(f"{a}\t{b}\n" for a, b in [("de", "en"), *pairs]), "utf-8"
    )

    labels = random.integers(2, size=count, dtype=np.uint8)
    pixels = 80 * (random.integers(3, size=(count, _SIDE**2), dtype=np.uint8) + labels[:, None])
    paths["image"].write_bytes(struct.pack(">4I", 0x803, count, _SIDE, _SIDE) + pixels.tobytes())
    header = struct.pack(">2I", 0x801, count)
    (folder / "toy-labels-idx1-ubyte").write_bytes(header + labels.tobytes())

    records = [
        {"id": str(k), "question": f"{k} {german}", "answer": english.split()[0]}
        | {"candidates": list(_NUMBERS.values()), "supports": [german, english]}
        | {"context": [["de", [german]], ["en", [english]]], "supporting_facts": [["en", 0]]}
        for k, (german, english) in enumerate(pairs)
    ]
    paths["wikihop"].write_text(json.dumps(records))  # A record has the keys of both tasks.
    return paths
