"""Runs trials in parallel: on torchrun's ranks, or in worker processes on the cores or GPUs.

Workers run `worker.py` and talk in lines of JSON. Unlike those of `multiprocessing`, they unpickle
nothing and do not run the user's script again.
"""

import gc
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from ...evaluate.measure.memory import available_bytes, measure_size, model_footprint
from ...evaluate.runtime import interrupts
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.world import SINGLE_PROCESS
from ...search_spaces import Architecture, InputError
from ...search_spaces.plugins import found_anywhere
from ..runs.run import Result
from .trial import Trial, TrialContext

Message = dict[str, Any]

# Not `python -m`, which would import from the working directory: that may be a stranger's run.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import main; main()"
# Starting processes takes seconds, so small jobs stay in this one. The work is guessed, not timed,
# because the choice sets the threads, and so the last bits of every result.
_WORTH_SECONDS = 30
_SECONDS_A_BLOCK, _FLOPS_A_SECOND = 1e-3, 5e10
_PROCESS_BYTES = 500_000_000


class TrialRunner(ExitStack):
    """Runs lists of trials, and stores each result so that a resumed run does not repeat it.

    `first` are the trials of the first call of `run`. They set the number of workers, so later
    calls may not have more.
    """

    def __init__(self, context: TrialContext, first: Sequence[Trial]) -> None:
        super().__init__()
        self.checkpointer, self.world = context.checkpointer, context.checkpointer.world
        self.context = replace(
            context,
            checkpointer=replace(context.checkpointer, world=SINGLE_PROCESS, live_metrics=False),
        )
        self.devices = _worker_devices(context, first) if self.world.size == 1 else []
        self.workers: WorkerPool | None = None

    def run(
        self,
        trials: Sequence[Trial],
        bar: Bar,
        prepare: Callable[[Trial], None] = lambda trial: None,
    ) -> list[Result]:
        """Each trial's result. `prepare` is called just before one starts, unless it is done."""
        checkpointer, world = self.checkpointer, self.world
        results = world.on_rank0(
            lambda: {trial.name: checkpointer.recall(trial.name) for trial in trials}
        )
        # The deepest first, so that no long one is left to run alone at the end.
        pending = [trial for trial in trials if results[trial.name] is None]
        pending.sort(key=lambda trial: -len(Architecture(trial.architecture)))
        own = pending[world.rank :: world.size]
        done = {}
        bar.skip(sum(trial.steps for trial in trials if trial not in own))

        def keep(trial: Trial, result: Result) -> None:
            checkpointer.remember(trial.name, result)
            checkpointer.discard(trial.name)
            done[trial.name] = result

        if len(self.devices) > 1 and own:
            self.workers = self.workers or self._start_workers()
            self.workers.run(own, bar, prepare, keep)
        else:
            for trial in own:
                prepare(trial)
                keep(trial, trial.perform(self.context, bar))
        for part in world.gather(done):
            results |= part
        return [results[trial.name] for trial in trials]

    def _start_workers(self) -> "WorkerPool":
        if self.context.device.type == "cuda":
            # A worker shares this process's GPU, where the allocator holds the supernet's peak.
            gc.collect()
            torch.cuda.empty_cache()
        return self.enter_context(WorkerPool(self.context, self.devices))


def _worker_devices(context: TrialContext, trials: Sequence[Trial]) -> list[str]:
    """A device for each worker process to start. Empty if the trials stay in this process."""
    config, device = context.config, context.device
    architectures = [Architecture(trial.architecture) for trial in trials]
    # Another process knows neither a block that was registered here, nor a text that is no file.
    known_blocks = all(found_anywhere(spec.letter) for each in architectures for spec in each)
    texts_on_disk = all(isinstance(text, np.memmap) for text in context.texts.values())
    if not (known_blocks and texts_on_disk) or len(trials) < 2 or config.workers == 1:
        return []
    names = [str(device)]
    if names == ["cuda"]:
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = config.workers
    if count is None:
        deepest = max(architectures, key=len)
        if _guess_seconds(context, deepest) * sum(trial.steps for trial in trials) < _WORTH_SECONDS:
            return []
        count = len(names)
        if device.type == "cpu":
            footprint = model_footprint(deepest, config.model, context.vocabulary, config.train, 1)
            fitting = available_bytes(device) // (footprint.on(device).total + _PROCESS_BYTES)
            count = min(torch.get_num_threads(), fitting)
    return [names[k % len(names)] for k in range(min(count, len(trials)))]


def _guess_seconds(context: TrialContext, architecture: Architecture) -> float:
    """The rough time of one training step on one core."""
    config = context.config
    flops = measure_size(architecture, config.model, context.vocabulary, config.eval_lengths).flops
    tokens = config.train.batch_size * config.train.segment
    return len(architecture) * _SECONDS_A_BLOCK + 3 * flops * tokens / _FLOPS_A_SECOND


class WorkerPool:
    """A worker process for each of `devices`. Each takes the next trial when it is free."""

    def __init__(self, context: TrialContext, devices: Sequence[str]) -> None:
        self.checkpointer = context.checkpointer
        self.inbox: SimpleQueue[tuple[_Process, Message]] = SimpleQueue()
        threads = max(1, torch.get_num_threads() // len(devices))
        self.processes = [_Process(self.inbox, threads) for _ in devices]
        texts: dict[str, Any] = context.texts
        imported = [name for name in context.config.plugins if name in sys.modules]
        for process, device in zip(self.processes, devices, strict=True):
            process.send(
                {
                    "config": context.config.model_dump(mode="json") | {"plugins": imported},
                    "texts": {k: [str(text.filename), text.dtype.str] for k, text in texts.items()},
                    "task": context.task.model_dump(mode="json"),
                    "device": device,
                    "folder": str(context.checkpointer.folder),
                    "subfolder": context.checkpointer.subfolder,
                }
            )

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.close()

    def run(
        self,
        trials: Sequence[Trial],
        bar: Bar,
        prepare: Callable[[Trial], None],
        keep: Callable[[Trial, Result], None],
    ) -> None:
        """After a signal or a failure, every worker saves its training before this raises."""
        waiting = list(trials)
        failure: BaseException | None = None
        with interrupts.deferred():
            while (waiting and not failure) or any(each.trial for each in self.processes):
                for process in self.processes:
                    if waiting and not failure and not process.trial:
                        process.trial = trial = waiting.pop(0)
                        prepare(trial)
                        kind = type(trial).__name__
                        process.send({"kind": kind, "trial": trial.model_dump()})
                found = self._receive(bar, keep)
                if signal := interrupts.requested():
                    found = interrupts.Interrupted(signal)
                if found and not failure:
                    failure = found
                    for process in self.processes:
                        process.send({"stop": True})
        if failure:
            raise failure

    def _receive(self, bar: Bar, keep: Callable[[Trial, Result], None]) -> BaseException | None:
        try:
            process, message = self.inbox.get(timeout=0.1)
        except Empty:
            return None
        if "advance" in message:
            bar.status = message["status"]
            bar.skip(message["skip"])
            bar.advance(message["advance"])
            return None
        trial, process.trial = process.trial, None
        for warning in message.get("warnings", []):
            self.checkpointer.warn(warning)
        if "result" in message and trial:
            keep(trial, message["result"])
            return None
        return _failure(message)


class _Process:
    """One worker. A thread puts its messages into `inbox`."""

    def __init__(self, inbox: "SimpleQueue[tuple[_Process, Message]]", threads: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
            start_new_session=True,  # Ctrl-C reaches it through `WorkerPool` alone.
        )
        self.trial: Trial | None = None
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
