"""Processes that perform assignments. They talk in lines of JSON, and run `worker.py`.

Unlike those of `multiprocessing`, they unpickle nothing and do not run the user's script again.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from ...evaluate.runtime import interrupts
from ...evaluate.runtime.progress import Bar
from ...search_spaces import InputError
from ..runs.run import Result
from .trial import Assignment, Shop

Message = dict[str, Any]

# Not `python -m`, which would import from the working directory: that may be a stranger's run.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import main; main()"


class _Process:
    def __init__(self, inbox: "SimpleQueue[tuple[_Process, Message]]", threads: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
            start_new_session=True,  # Ctrl-C reaches it through `Workers` alone.
        )
        self.assignment: Assignment | None = None
        threading.Thread(target=self._listen, args=[inbox], daemon=True).start()

    def send(self, message: Message) -> None:
        assert self.process.stdin
        with suppress(OSError):  # Its death is reported by `_listen`.
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def close(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()

    def _listen(self, inbox: "SimpleQueue[tuple[_Process, Message]]") -> None:
        assert self.process.stdout
        with self.process.stdout as lines, suppress(ValueError):  # A line may be cut short.
            for line in lines:
                inbox.put((self, json.loads(line)))
        inbox.put((self, {"exit": self.process.wait()}))


class Workers:
    def __init__(self, shop: Shop, devices: Sequence[str]) -> None:
        self.workspace = shop.workspace
        self.inbox: SimpleQueue[tuple[_Process, Message]] = SimpleQueue()
        threads = max(1, torch.get_num_threads() // len(devices))
        self.processes = [_Process(self.inbox, threads) for _ in devices]
        texts: dict[str, Any] = shop.texts
        imported = [name for name in shop.config.plugins if name in sys.modules]
        for process, device in zip(self.processes, devices, strict=True):
            process.send(
                {
                    "config": shop.config.model_dump(mode="json") | {"plugins": imported},
                    "texts": {k: [str(text.filename), text.dtype.str] for k, text in texts.items()},
                    "task": shop.task.model_dump(mode="json"),
                    "device": device,
                    "folder": str(shop.workspace.folder),
                    "subfolder": shop.workspace.subfolder,
                }
            )

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.close()

    def run(
        self,
        assignments: Sequence[Assignment],
        bar: Bar,
        prepare: Callable[[Assignment], None],
        keep: Callable[[Assignment, Result], None],
    ) -> None:
        """After a signal or a failure, every worker saves its training before this raises."""
        waiting = list(assignments)
        failure: BaseException | None = None
        with interrupts.deferred():
            while (waiting and not failure) or any(each.assignment for each in self.processes):
                for process in self.processes:
                    if waiting and not failure and not process.assignment:
                        process.assignment = assignment = waiting.pop(0)
                        prepare(assignment)
                        kind = type(assignment).__name__
                        process.send({"kind": kind, "assignment": assignment.model_dump()})
                found = self._receive(bar, keep)
                if signal := interrupts.requested():
                    found = interrupts.Interrupted(signal)
                if found and not failure:
                    failure = found
                    for process in self.processes:
                        process.send({"stop": True})
        if failure:
            raise failure

    def _receive(
        self, bar: Bar, keep: Callable[[Assignment, Result], None]
    ) -> BaseException | None:
        try:
            process, message = self.inbox.get(timeout=0.1)
        except Empty:
            return None
        if "advance" in message:
            bar.status = message["status"]
            bar.skip(message["skip"])
            bar.advance(message["advance"])
            return None
        assignment, process.assignment = process.assignment, None
        for warning in message.get("warnings", []):
            self.workspace.warn(warning)
        if "result" in message and assignment:
            keep(assignment, message["result"])
            return None
        return _failure(message)


def _failure(message: Message) -> BaseException:
    if "signal" in message:
        return interrupts.Interrupted(message["signal"])
    if message.get("errno"):
        return OSError(message["errno"], os.strerror(message["errno"]))
    return InputError(
        message.get("error")
        or f"A training process ended with status {message['exit']}. If memory ran out, add "
        "--set workers=1. Go on with --resume."
    )
