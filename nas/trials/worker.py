"""A worker process that runs trials: `Worker` is the parent's end, and `main` the child's.

The two exchange pickles over the child's standard input and output, and never read one from a file.
It is a plain subprocess because the process pools do not fit: `multiprocessing` runs the user's
script again, and loky imports from the working directory, which may be a stranger's run.
"""

import _thread
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

import numpy as np

from ...evaluate.runtime import interrupts
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...search_spaces import InputError
from ..config.schema import Config
from ..runs.run import Result
from .trial import Trial, TrialContext

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
_STOP = None  # sent in place of a trial


class Progress(NamedTuple):
    """The steps since a worker's last report."""

    trained: int
    skipped: int
    status: str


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
        # The config goes as plain values, because validating them imports the plug-ins.
        plugins = [name for name in context.config.plugins if name in sys.modules]
        settings = context.config.model_dump(mode="json") | {"plugins": plugins}
        files = {split: (text.filename, text.dtype) for split, text in context.texts.items()}
        _send(self.process.stdin, (settings, files, context.task, device, context.checkpointer))

    def start(self, trial: Trial) -> None:
        _send(self.process.stdin, trial)

    def stop(self) -> None:
        """Ask it to save a checkpoint and end. On Windows, a real signal would kill it."""
        _send(self.process.stdin, _STOP)

    def wait(self, on_progress: Callable[[Progress], None]) -> tuple[Result, list[str]]:
        """The result and the warnings of the trial that was started. Raises the trial's error."""
        try:
            while isinstance(message := pickle.load(self.process.stdout), Progress):
                on_progress(message)
        except (EOFError, pickle.UnpicklingError):
            raise InputError(
                f"A training process ended with status {self.process.wait()}. If memory ran out, "
                "add --set workers=1. Go on with --resume."
            ) from None
        if isinstance(message, BaseException):
            raise message
        return message

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # Closes the pipes, and waits for the process.
            pass


def main() -> None:
    keep_freed_memory()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get into the replies.
    trials: SimpleQueue[Trial | None] = SimpleQueue()
    bar = _RemoteBar(replies)
    try:
        with interrupts.caught():
            settings, files, task, device, checkpointer = pickle.load(requests)
            config = Config.model_validate(settings)
            texts = {split: np.memmap(path, dtype, "r") for split, (path, dtype) in files.items()}
            context = TrialContext(config, texts, task, pick_device(device), checkpointer)
            threading.Thread(target=_listen, args=[requests, trials], daemon=True).start()
            while trial := trials.get():
                result = trial.perform(context, bar)
                bar.flush()
                _send(replies, (result, checkpointer.warnings))
    except (interrupts.Interrupted, InputError, OSError) as error:
        _send(replies, error)


def _listen(requests: IO[bytes], trials: SimpleQueue[Trial | None]) -> None:
    """Runs in a thread, so that a stop or the parent's death is noticed during a trial."""
    try:
        while True:
            trial = pickle.load(requests)
            if trial is _STOP:
                _thread.interrupt_main(signal.SIGTERM)
            trials.put(trial)
    finally:
        os._exit(1)  # The parent is dead, and another process may already have resumed its run.


class _RemoteBar(Bar):
    """Reports progress to the parent, five times a second at most."""

    def __init__(self, replies: IO[bytes]) -> None:
        super().__init__("", None)
        self.replies = replies

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        if time.monotonic() - self.printed > 0.2:
            self.flush()

    def flush(self) -> None:
        _send(self.replies, Progress(self.done - self.skipped, self.skipped, self.status))
        self.done, self.skipped, self.printed = 0, 0, time.monotonic()


def _send(pipe: IO[bytes], message: object) -> None:
    with suppress(OSError):  # If the other process is dead, the next read from it says so.
        pipe.write(pickle.dumps(message))
        pipe.flush()
