"""A worker process that runs trials: `Worker` is the parent's end, and `main` the child's.

The two exchange lines of JSON over the child's standard input and output. It is a plain
subprocess because the process pools do not fit: `multiprocessing` runs the user's script again, and
loky imports from the working directory, which may be a stranger's run.
"""

import _thread
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

import numpy as np

from ...evaluate.data.token_files import Part, TokenFiles
from ...evaluate.runtime import interrupts, rehearsal
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ..config.schema import Config
from ..runs.run import Result
from .trial import FullTraining, Rung, Trial, TrialContext, perform

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
_TRIALS = {trial.__name__: trial for trial in (FullTraining, Rung)}


class Progress(NamedTuple):
    """The steps since a worker's last report."""

    trained: int
    skipped: int
    status: str


class Reply(NamedTuple):
    results: list[Result]
    warnings: list[str]
    rehearsed: Result | None  # of a dry run: its `Rehearsal`


class Worker:
    def __init__(self, threads: int) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
            start_new_session=True,  # Ctrl-C reaches it through `stop` alone.
        )

    def send_context(self, context: TrialContext, device: str) -> None:
        config, checkpointer = context.config, context.checkpointer
        plugins = [name for name in config.plugins if name in sys.modules]
        texts = {split: _place_of(tokens) for split, tokens in context.texts.items()}
        _send(
            self.process.stdin,
            config=config.model_dump(mode="json") | {"plugins": plugins},
            texts=texts,
            task=context.task.model_dump(mode="json"),
            device=device,
            folder=str(checkpointer.folder),
            subfolder=checkpointer.subfolder,
        )

    def start(self, group: list[Trial]) -> None:
        trials = [(type(trial).__name__, trial.model_dump()) for trial in group]
        _send(self.process.stdin, trials=trials, is_dry=bool(rehearsal.current()))

    def stop(self) -> None:
        """Ask it to save a checkpoint and end. On Windows, a real signal would kill it."""
        _send(self.process.stdin, stop=True)

    def wait(self, on_progress: Callable[[Progress], None]) -> Reply:
        """For the trials that were started. Raises a trial's error."""
        for message in _receive(self.process.stdout):
            if "progress" in message:
                on_progress(Progress(*message["progress"]))
            elif "signal" in message:
                raise interrupts.Interrupted(message["signal"])
            elif "errno" in message:
                raise OSError(message["errno"], message["error"])
            elif "error" in message:
                raise InputError(message["error"])
            else:
                return Reply(**message)
        raise InputError(
            f"A training process ended with status {self.process.wait()}. If memory ran out, "
            "add --set workers=1. Go on with --resume."
        )

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # Closes the pipes, and waits for the process.
            pass


def main() -> None:
    keep_freed_memory()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get into the replies.
    inbox: SimpleQueue[Result] = SimpleQueue()
    bar = _RemoteBar(replies)
    try:
        with interrupts.caught():
            threading.Thread(target=_listen, args=[requests, inbox], daemon=True).start()
            context = _open_context(**inbox.get())
            while "trials" in (message := inbox.get()):
                group = [_TRIALS[kind](**fields) for kind, fields in message["trials"]]
                with rehearsal.rehearsing() if message["is_dry"] else nullcontext() as dry:
                    results = list(perform(group, context, bar))
                bar.flush()
                reply = Reply(results, context.checkpointer.warnings, asdict(dry) if dry else None)
                _send(replies, **reply._asdict())
    except interrupts.Interrupted as stop:
        _send(replies, signal=stop.number)
    except OSError as error:
        _send(replies, errno=error.errno, error=error.strerror)
    except InputError as error:
        _send(replies, error=str(error))


def _open_context(
    config: Result, texts: Result, task: Result, device: str, folder: str, subfolder: str
) -> TrialContext:
    settings = Config.model_validate(config)  # This imports the plug-ins.
    return TrialContext(
        settings,
        {split: _tokens_at(**place) for split, place in texts.items()},
        settings.task_kind.task_class.model_validate(task),
        pick_device(device),
        Checkpointer(
            Path(folder), settings.checkpoint.every, loggers=settings.loggers, subfolder=subfolder
        ),
    )


def _place_of(tokens: Any) -> Result:
    if isinstance(tokens, TokenFiles):
        return {"parts": tokens.parts}
    return {"path": str(tokens.filename), "dtype": tokens.dtype.str}


def _tokens_at(path: str = "", dtype: str = "", parts: Iterable[list[Any]] = ()) -> Any:
    return np.memmap(path, dtype, "r") if path else TokenFiles([Part(*part) for part in parts])


def _listen(requests: IO[bytes], inbox: SimpleQueue[Result]) -> None:
    """Runs in a thread, so that a stop or the parent's death is noticed during a trial."""
    for message in _receive(requests):
        if "stop" in message:
            _thread.interrupt_main(signal.SIGTERM)
        inbox.put(message)
    os._exit(1)  # The parent is dead, and another process may already have resumed its run.


class _RemoteBar(Bar):
    """Reports progress to the parent, five times a second at most."""

    def __init__(self, replies: IO[bytes]) -> None:
        super().__init__("", None)
        self.replies, self.printed = replies, time.monotonic()

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        if time.monotonic() - self.printed > 0.2:
            self.flush()

    def flush(self) -> None:
        _send(self.replies, progress=[self.done - self.skipped, self.skipped, self.status])
        self.done, self.skipped, self.printed = 0, 0, time.monotonic()


def _send(pipe: IO[bytes], **message: object) -> None:
    with suppress(OSError):  # If the other process is dead, the next read from it says so.
        pipe.write(json.dumps(message).encode() + b"\n")
        pipe.flush()


def _receive(pipe: IO[bytes]) -> Iterator[Result]:
    """Until the other process ends. Its last line may then be cut short."""
    return (json.loads(line) for line in pipe if line.endswith(b"\n"))
