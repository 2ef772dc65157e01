"""Sends a loop's log to TensorBoard, Weights & Biases or MLflow.

A logger is a context manager that yields a function of a step and its numbers. Its key in `LOGGERS`
is also its setting, its module and its extra.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

Entry = dict[str, Any]  # one line of metrics.jsonl
Write = Callable[[int, dict[str, float]], None]


class Logged(NamedTuple):
    """A loop that is about to run."""

    folder: Path  # of its run
    name: str
    steps_done: int


@contextmanager
def _tensorboard(loop: Logged) -> Iterator[Write]:
    board = import_module("torch.utils.tensorboard")
    # `purge_step` hides what an interrupted run logged after its last checkpoint.
    folder, first = loop.folder / "tensorboard" / loop.name, loop.steps_done + 1
    with board.SummaryWriter(folder, purge_step=first) as writer:

        def write(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield write


@contextmanager
def _wandb(loop: Logged) -> Iterator[Write]:
    """The project and the mode come from the library's own environment variables."""
    names = {"group": loop.folder.name, "name": f"{loop.folder.name}/{loop.name}"}
    run = import_module("wandb").init(dir=loop.folder, reinit="create_new", **names)
    with run:
        yield lambda step, numbers: run.log(numbers, step=step)


@contextmanager
def _mlflow(loop: Logged) -> Iterator[Write]:
    """By a client, since the library's global run could hold only one of a race's loops."""
    mlflow = import_module("mlflow")
    client = mlflow.MlflowClient()
    experiment = mlflow.set_experiment(
        mlflow.environment_variables.MLFLOW_EXPERIMENT_NAME.get() or "parsearch"
    )
    run = client.create_run(experiment.experiment_id, run_name=f"{loop.folder.name}/{loop.name}")

    def write(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            client.log_metric(run.info.run_id, name, value, step=step)

    status = "KILLED"
    try:
        yield write
        status = "FINISHED"
    finally:
        client.set_terminated(run.info.run_id, status)


LOGGERS: dict[str, Callable[[Logged], AbstractContextManager[Write]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
}


@contextmanager
def logging_to(names: Sequence[str], loop: Logged) -> Iterator[Callable[[Entry], None]]:
    """Yields a function that gives an entry's numbers to each of these loggers."""
    with ExitStack() as stack:
        writers = [stack.enter_context(LOGGERS[name](loop)) for name in names]

        def record(entry: Entry) -> None:
            numbers = {key: value for key, value in entry.items() if isinstance(value, float)}
            if entry.get("phase") == "architecture" and "loss" in numbers:
                numbers["held-out loss"] = numbers.pop("loss")
            for write in writers:
                write(entry["step"], numbers)

        yield record
