"""What the commands that write a run folder share."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ...evaluate.measure.runtimes import Runtime
from ...evaluate.runtime.device import hardware, versions
from ...evaluate.runtime.extras import require
from ...evaluate.runtime.files import write_text
from ...evaluate.runtime.launch import launched_rank
from ...evaluate.runtime.progress import show_note
from ...evaluate.runtime.world import SINGLE_PROCESS, World, connect
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces.errors import InputError
from ...supernet.inference import require_precision
from ..config.loading import load_config
from ..config.schema import Config
from ..costs.table import CostTable
from ..reporting.drawing import save
from ..reporting.training_figures import learning_curves
from ..runs.designs import Design
from ..runs.new_run import NewRun
from ..runs.results import ChoiceResult
from ..runs.run import Result

_MOST_SEEDS = 1000


def require_seeds(seeds: int) -> None:
    if not 1 <= seeds <= _MOST_SEEDS:
        raise InputError(f"Give at least one seed, and {_MOST_SEEDS:,} at most.")


def require_loadable(designs: Iterable[Design], config: Config) -> None:
    runtime = config.timer()
    for design in designs:
        if reason := runtime.objection(design.architecture, design.model):
            raise InputError(f"{runtime.name} cannot hold {design.architecture}: {reason}.")


def for_runtime(config: Config) -> tuple[Config, list[str]]:
    """With only the candidates that the runtime can load at every width, and a note."""
    settings, runtime = config.search, config.timer()
    if runtime.holds_all:
        return config, []
    if not runtime.batches and config.profile.rows(decoding=True) > 1:
        show_note(f"{runtime.name} is timed on one sequence, whatever profile.batch_size says.")
    require_loadable([Design(settings.baseline, config.model)], config)
    kept: Sequence = settings.candidates
    for width in config.model.d_model, *config.widths:
        kept = runtime.narrow(kept, config.model.at_width(width))[0]
    if not (left_out := [str(spec) for spec in settings.candidates if spec not in kept]):
        return config, []
    note = (
        f"Left out of search.blocks: {', '.join(left_out)}. Beside the others, {runtime.name} "
        "cannot hold them, or only at a larger block's cost."
    )
    if len(kept) < 2:
        raise InputError(f"{note} That leaves nothing to choose from.")
    show_note(note)
    return load_config(config, {"search.blocks": kept}), [note]


def join_world() -> World:
    """The process group under torchrun, and otherwise this process alone."""
    return SINGLE_PROCESS if launched_rank() is None else connect()


def begin(
    run: NewRun, config: Config, device: torch.device, only_times: bool = False
) -> Checkpointer:
    """Call it after the last check, since it changes the folder.

    With `only_times`, nothing is computed in `eval.precision` unless the runtime is PyTorch.
    """
    if config.runtime == "torch" or not only_times:
        require_precision(config.eval.precision, device)
    for name in config.loggers:
        require(name, name, f"The setting {name}")
    if config.eval.every and run.kind in ("search", "prune"):
        show_note("eval.every is for train, compare and finetune. This run leaves it to them.")
    run.begin(config)
    live = run.kind != "compare" and not run.replaces
    checkpointer = Checkpointer(
        run.folder, config.checkpoint.every, run.world, config.loggers, live, run.subfolder
    )
    recipe = config.train.model_dump(include={"accumulation", "compile"})
    if config.train.precision == "auto" and config.train.precision_on(device) != "float32":
        recipe["precision"] = config.train.precision_on(device)
    now = hardware(device) | {"ranks": run.world.size, "workers": config.workers} | recipe
    first = checkpointer.once("setup-machine", lambda: now)
    first = {"precision": "float32"} | first
    if changed := [f"{key} was {first.get(key)}" for key in now if first.get(key) != now[key]]:
        checkpointer.warn(
            f"The run began differently ({', '.join(changed)}), so its result may differ in "
            "rounding from one that was never stopped."
        )
    if config.train.shard and run.world.size == 1 and run.kind != "search":
        checkpointer.warn("train.shard has no effect here: it needs several ranks, from torchrun.")
    if _asks_for_tf32(run, config) and not _has_tf32(device):
        checkpointer.warn(
            "train.tf32 has no effect here: it needs an NVIDIA GPU of Ampere or later."
        )
    return checkpointer


def save_choice(folder: Path, result: ChoiceResult, table: CostTable) -> None:
    """What every search leaves: its string, its probabilities and its prices."""
    write_text(folder / "architecture.txt", result.headline + "\n")
    rows = [["slot", *(candidate["block"] for candidate in result.candidates)]]
    rows += [[slot, *row] for slot, row in enumerate(result.probabilities, 1)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    write_text(folder / "probabilities.csv", text.getvalue())
    table.save(folder / "costs.json")


def save_curves(folder: Path, log: Sequence[Result]) -> None:
    if any("valid_loss" in entry for entry in log):
        save(learning_curves(log), folder / "curves.png")


def provenance(
    run: NewRun, config: Config, device: torch.device, timed_in: Runtime | None = None
) -> Result:
    """Where and with what the run was made. For a run with timings, that is their runtime."""
    trained = (
        {} if run.kind == "prune" else {"training_precision": config.train.precision_on(device)}
    )
    return trained | {
        "resumed": run.resumes,
        "ranks": run.world.size,
        "hardware": timed_in.hardware() if timed_in else hardware(device, config.eval.precision),
        "tf32": _asks_for_tf32(run, config) and _has_tf32(device),
        "versions": versions(),
    }


def _asks_for_tf32(run: NewRun, config: Config) -> bool:
    if run.kind == "search":
        return config.train.tf32 or config.supernet_recipe.tf32
    return config.train.tf32 and run.kind != "prune"


def _has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
