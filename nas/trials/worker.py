"""A process of `WorkerPool`: reads the trial context, then trials, and reports their results."""

import _thread
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import TextIO

import numpy as np

from ...evaluate.runtime import interrupts
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ..config.schema import Config
from .pool import Message
from .trial import TRIALS, TrialContext


class _Relay(Bar):
    """Passes progress on to the parent's bar."""

    def __init__(self, channel: TextIO) -> None:
        super().__init__("", None)
        self.channel = channel

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        if time.monotonic() - self.printed > 0.2:
            self.flush()

    def flush(self) -> None:
        self.send(
            {"advance": self.done - self.skipped, "skip": self.skipped, "status": self.status}
        )
        self.done, self.skipped, self.printed = 0, 0, time.monotonic()

    def send(self, message: Message) -> None:
        print(json.dumps(message), file=self.channel, flush=True)


def _listen(inbox: "SimpleQueue[Message]") -> None:
    for line in sys.stdin:
        message = json.loads(line)
        if "stop" in message:
            _thread.interrupt_main(signal.SIGTERM)
        inbox.put(message)
    os._exit(1)  # The parent is dead, and its folder may already have a new owner.


def _open_context(setup: Message) -> TrialContext:
    config = Config.model_validate(setup["config"])
    texts: dict[str, np.ndarray] = {
        split: np.memmap(path, dtype, "r") for split, (path, dtype) in setup["texts"].items()
    }
    checkpointer = Checkpointer(
        Path(setup["folder"]),
        config.checkpoint.every,
        tensorboard=config.tensorboard,
        subfolder=setup["subfolder"],
    )
    task = config.task_kind.load().model_validate(setup["task"])
    return TrialContext(config, texts, task, pick_device(setup["device"]), checkpointer)


def main() -> None:
    keep_freed_memory()
    # What libraries print must not get into the messages to the parent.
    relay = _Relay(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    inbox: SimpleQueue[Message] = SimpleQueue()
    try:
        with interrupts.caught():
            threading.Thread(target=_listen, args=[inbox], daemon=True).start()
            context = _open_context(inbox.get())
            while "trial" in (message := inbox.get()):
                result = TRIALS[message["kind"]](**message["trial"]).perform(context, relay)
                relay.flush()
                relay.send({"result": result, "warnings": context.checkpointer.warnings})
    except interrupts.Interrupted as stop:
        relay.send({"signal": stop.number})
    except (InputError, OSError) as error:
        relay.send({"error": str(error), "errno": getattr(error, "errno", None)})
    os._exit(0)  # The listener holds standard input, on which a normal exit would abort.
