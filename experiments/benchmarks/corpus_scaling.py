"""Time and memory of preparing a corpus, from 100 MB to 1 GB of text.

    python -m parsearch.experiments.benchmarks.corpus_scaling

Each figure comes from a fresh process with an empty cache, on Linux or macOS.
"""

import argparse
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...evaluate.data import DataConfig, load_corpus
from ...evaluate.runtime.files import write_json

RESULTS = Path(__file__).parent / "results" / "corpus_scaling.json"
WORDS = 200_000
LINE = 20
BLOCK_MB = 20


def write_corpus(path: Path, megabytes: int) -> None:
    """Lines of random words with Zipf's frequencies, some not ASCII; one block, repeated."""
    random = np.random.default_rng(0)
    letters = random.choice(list("abcdefghijklmnopqrstuvwxyzé"), (WORDS, 8)).tolist()
    words = ["".join(row[: random.integers(2, 9)]) for row in letters]
    weights = 1 / np.arange(1, WORDS + 1)
    lines = random.choice(WORDS, (BLOCK_MB * 10**6 // (5 * LINE), LINE), p=weights / weights.sum())
    block = "".join(" ".join(words[at] for at in line) + "\n" for line in lines).encode()
    with path.open("wb") as file:
        while (missing := megabytes * 10**6 - file.tell()) > len(block):
            file.write(block)
        file.write(block[: block.rfind(b"\n", 0, missing) + 1])


def peak_megabytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def prepare(path: Path, tokenizer: str, cache: str) -> dict[str, Any]:
    """Hash the file, learn the vocabulary and write all three splits; then load them again."""
    os.environ["PARSEARCH_CACHE"] = cache
    config = DataConfig(source=str(path), tokenizer=tokenizer)
    idle = peak_megabytes()
    wall, cpu = time.perf_counter(), time.process_time()
    description = load_corpus(config).describe()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = peak_megabytes()
    again = time.process_time()
    load_corpus(config).describe()
    return {
        "tokens": sum(description["tokens"].values()),
        "vocabulary": description["vocabulary"],
        "cpu_seconds": round(cpu, 2),
        "wall_seconds": round(wall, 2),
        "peak_mb": peak,
        "imports_mb": idle,
        "cached_cpu_seconds": round(time.process_time() - again, 3),
    }


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Peak memory never falls, so nothing that needs memory may run in this process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizers", nargs="+", default=["byte", "char", "word"])
    parser.add_argument("--threads", nargs="+", default=["1"])
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()

    rows = []
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "corpus.txt")
            in_new_process(write_corpus, path, megabytes)
            time.sleep(3)  # The hash of a file that has only just changed is not kept.
            for tokenizer, threads in product(options.tokenizers, options.threads):
                os.environ["OMP_NUM_THREADS"] = threads
                with tempfile.TemporaryDirectory() as cache:
                    figures = in_new_process(prepare, path, tokenizer, cache)
                rows.append(
                    {"tokenizer": tokenizer, "megabytes": megabytes, "threads": int(threads)}
                    | figures
                )
                print(rows[-1], flush=True)
    machine = {
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
    write_json(options.out, {"machine": machine, "results": rows}, version=1)


if __name__ == "__main__":
    main()
