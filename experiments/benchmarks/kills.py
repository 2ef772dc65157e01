"""Kills a run again and again, and checks what it loses and how it ends. For POSIX systems.

python -m parsearch.experiments.benchmarks.kills --out FILE
"""

import json
import os
import time
from argparse import Namespace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from ... import nas
from ...evaluate.training.checkpointer import Checkpointer, Loop
from ...supernet.weights import read_tensors
from .harness import Record, main

# Dropout and memory, so that there is more state to lose. Costs are counted, so that runs agree.
SETTINGS = {
    "model": {"d_model": 32, "dropout": 0.1},
    "train": {"steps": 400, "memory": 16},
    "search": {"cost": "flops", "budget": 0.8},
    "checkpoint.every": 10,
    "workers": 1,
    "device": "cpu",
}
_KEYS = "architecture", "logits", "race", "supernet_loss", "probabilities"


def _search(settings: Record, folder: Path, trace: Path) -> None:
    """Goes on with the search, and writes a line for every step that it completes."""
    torch.set_num_threads(1)
    run_loop, lines = Checkpointer.run_loop, os.open(trace, os.O_WRONLY | os.O_APPEND)

    def traced(checkpointer: Checkpointer, name: str, loop: Loop, *rest: Any) -> None:
        step = loop.step

        def step_and_tell() -> None:
            step()
            os.write(lines, f"{name} {loop.steps_done}\n".encode())

        loop.step = step_and_tell  # type: ignore[method-assign]
        run_loop(checkpointer, name, loop, *rest)

    Checkpointer.run_loop = traced  # type: ignore[method-assign, assignment]
    nas.search("smoke", settings, out=folder, resume=True)


def _outcome(folder: Path) -> tuple[Any, ...]:
    result = json.loads((folder / "result.json").read_text())
    weights, _ = read_tensors(folder / "checkpoint" / "supernet.safetensors")
    bits = {name: tensor.numpy().tobytes() for name, tensor in weights.items()}
    return [result[key] for key in _KEYS], bits, (folder / "metrics.jsonl").read_text()


def kill_repeatedly(settings: Record, kills: int, seed: int, work: Path) -> Record:
    """Every third kill waits for a file that is being written; the others fall anywhere."""
    context, random = get_context("forkserver"), np.random.default_rng(seed)
    context.set_forkserver_preload([__name__, "parsearch.nas.commands.search", "torch._dynamo"])
    trace, folder = work / "trace", work / "killed"

    def start(out: Path) -> Any:
        trace.write_text("")
        process = context.Process(target=_search, args=(settings, out, trace))
        process.start()
        return process

    def half_written() -> bool:
        return any(folder.glob("checkpoint/.*"))

    start(work / "whole").join()
    total = len(trace.read_text().splitlines())
    moments = np.sort(random.choice(np.arange(1, total - 2 * settings["checkpoint.every"]), kills))
    done, repeated, killed, in_writes = set[str](), [], 0, 0
    for number, moment in enumerate([*moments, None]):
        process = start(folder)
        while process.is_alive():
            steps = set(trace.read_text().split("\n")[:-1])
            if moment is not None and steps and len(done | steps) >= moment:
                time.sleep(random.uniform(0, 0.02))
                while number % 3 == 0 and process.is_alive() and not half_written():
                    pass
                process.kill()
                process.join()
                killed += process.exitcode == -9
                in_writes += half_written()
            time.sleep(0.002)
        steps = set(trace.read_text().splitlines())
        repeated.append(len(done & steps))
        done |= steps
    return {
        "steps": total,
        "interval": settings["checkpoint.every"],
        "kills": killed,
        "kills_in_a_write": in_writes,
        "most_steps_repeated": max(repeated),
        "mean_steps_repeated": float(np.mean(repeated[1:])),
        "same_result": _outcome(folder) == _outcome(work / "whole"),
        "leftovers": [path.name for path in folder.rglob(".*")],
    }


def _part(method: str, steps: int) -> Record:
    with TemporaryDirectory() as work:
        given = {"search.method": method, "search.steps": steps, "search.par.stable": None}
        return kill_repeatedly(SETTINGS | given, 50, 0, Path(work))


def race(_: Namespace) -> Record:
    return _part("race", 400)


def par(_: Namespace) -> Record:
    return _part("par", 1000)


if __name__ == "__main__":
    main({"race": race, "par": par}, __doc__)
