"""Sets each command's `--dry-run` beside the real run, and finds the real run's longest silence.

    python -m parsearch.experiments.benchmarks.dry_runs [PART...] --data DIR --out FILE

DIR holds the folders tinyshakespeare and wikitext-2-raw. All parts take times.
"""

import json
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Thread

import numpy as np
import psutil

from .harness import Record, main

_GPT2 = "prune distilbert/distilgpt2 --data wikitext-2-raw"
_COMMANDS = {
    "train": "train (sf)x6 --data tinyshakespeare",
    "compare": "compare (sf)x3 sfff --seeds 2 --data tinyshakespeare",
    "search": "search --data tinyshakespeare",
    "narrow": f"{_GPT2} --budget 0.8",
    "gates": f"{_GPT2} --drop-attention 2 --heal 60",
    "windows": "prune HuggingFaceTB/SmolLM2-135M-Instruct --data wikitext-2-raw --context 512 "
    "--cache-budget 0.5 --heal 24",
}


def _run(words: list[str], folder: str) -> tuple[Record, Record]:
    """The result, and the whole process's seconds, longest silence and peak memory."""
    moments, peak = [time.monotonic()], 0
    with TemporaryFile() as result:
        command = [sys.executable, "-m", "parsearch.nas", *words, "--json"]
        process = psutil.Popen(command, stdout=result, stderr=subprocess.PIPE, cwd=folder)

        def listen() -> None:
            for line in process.stderr:
                moments.append(time.monotonic())
                print(f"{moments[-1] - moments[0]:.0f}", line.decode(), end="", file=sys.stderr)

        (listener := Thread(target=listen)).start()
        while listener.is_alive():
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children()]))
            listener.join(0.2)
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, command)
        moments.append(time.monotonic())
        result.seek(0)
        silence = float(np.diff(moments).max())
        return json.load(result), {
            "seconds": moments[-1] - moments[0],
            "silence": silence,
            "bytes": peak,
        }


def compare_with_plan(line: str, arguments: Namespace) -> Record:
    with TemporaryDirectory() as work:
        words = [*line.split(), "--out", str(Path(work, "run")), "--device", str(arguments.device)]
        plan, planning = _run([*words, "--dry-run"], arguments.data)
        _, real = _run(words, arguments.data)
    planned = {key: plan[key] for key in ("seconds", "bytes", "stages") if key in plan}
    return {"command": line, "planned": planned, "real": real, "dry_run": planning}


if __name__ == "__main__":
    main({name: partial(compare_with_plan, line) for name, line in _COMMANDS.items()}, __doc__)
