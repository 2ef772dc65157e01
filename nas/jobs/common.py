"""What the jobs that write a run folder share."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...evaluate.data import Tokenizer
from ...evaluate.measure.memory import Footprint
from ...evaluate.measure.runtimes import Runtime
from ...evaluate.runtime.device import hardware, versions
from ...evaluate.runtime.extras import require
from ...evaluate.runtime.files import atomic, write_text
from ...evaluate.runtime.world import World
from ...evaluate.tasks.base import PretrainingTask
from ...evaluate.tasks.registry import pretraining
from ...evaluate.training.checkpointer import Checkpointer
from ...supernet import Model
from ...supernet.inference import require_precision
from ...supernet.weights import write_network
from ..config.schema import Config
from ..costs.table import CostTable
from ..reporting.tables import headline
from ..runs.new_run import NewRun
from ..runs.run import Result


def open_checkpointer(
    run: NewRun, config: Config, device: torch.device, only_times: bool = False
) -> Checkpointer:
    """Begin the run. Call it after the last check, since it changes the folder.

    With `only_times`, nothing is computed in `eval.precision` unless the runtime is PyTorch.
    """
    if config.runtime == "torch" or not only_times:
        require_precision(config.eval.precision, device)
    if config.tensorboard:
        require("tensorboard", "tensorboard", "The setting tensorboard")
    run.begin(config)
    live = run.kind != "compare" and not run.replaces
    checkpointer = Checkpointer(
        run.folder, config.checkpoint.every, run.world, config.tensorboard, live, run.subfolder
    )
    recipe = config.train.model_dump(include={"accumulation", "compile"})
    now = hardware(device) | {"ranks": run.world.size, "workers": config.workers} | recipe
    first = checkpointer.once("setup-machine", lambda: now)
    if changed := [f"{key} was {first.get(key)}" for key in now if first.get(key) != now[key]]:
        checkpointer.warn(
            f"The run began differently ({', '.join(changed)}), so its result may differ in "
            "rounding from one that was never stopped."
        )
    if _asks_for_tf32(run, config) and not _has_tf32(device):
        checkpointer.warn(
            "train.tf32 has no effect here: it needs an NVIDIA GPU of Ampere or later."
        )
    return checkpointer


def text_task(config: Config, tokenizer: Tokenizer) -> PretrainingTask:
    task = pretraining(config.task, tokenizer, config.model.vocabulary or tokenizer.size)
    return task.with_settings(config.eval)


def sharing_memory(device: torch.device, world: World) -> int:
    """How many processes do. A node's ranks share its main memory, but each has a GPU."""
    return world.local_size if device.type == "cpu" else 1


def require_memory(footprint: Footprint, what: str, device: torch.device, world: World) -> None:
    footprint.require(device, what, sharing_memory(device, world))


def save_model(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    tokenizer.save(folder)
    with atomic(folder / "model.safetensors") as temporary:
        write_network(model, temporary, architecture=str(model.architecture))


def save_choice(folder: Path, result: Result, table: CostTable) -> None:
    """What every search leaves: its string, its probabilities and its prices."""
    write_text(folder / "architecture.txt", headline(result) + "\n")
    rows = [["slot", *(candidate["block"] for candidate in result["candidates"])]]
    rows += [[slot, *row] for slot, row in enumerate(result["probabilities"], 1)]
    with (
        atomic(folder / "probabilities.csv") as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(rows)
    table.save(folder / "costs.json")


def provenance(run: NewRun, config: Config, device: torch.device) -> Result:
    return {
        "resumed": run.resumes,
        "ranks": run.world.size,
        "hardware": hardware(device, config.eval.precision),
        "tf32": _asks_for_tf32(run, config) and _has_tf32(device),
        "versions": versions(),
    }


def timed_in(runtime: Runtime) -> Result:
    """What a result with timings adds to its `provenance`."""
    return {"runtime": runtime.name, "hardware": runtime.hardware()}


def _asks_for_tf32(run: NewRun, config: Config) -> bool:
    if run.kind == "search":
        return config.train.tf32 or config.supernet_recipe.tf32
    return config.train.tf32 and run.kind != "prune"


def _has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def cut_warnings(rows: Sequence[Any], which: str, setting: str) -> list[str]:
    count = len({row.example for row in rows if row.cut})
    text = f"{count:,} {which} examples are too long for {setting}, and lose their ends."
    return [text] if count else []
