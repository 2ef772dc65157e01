"""Runs trials in parallel: on torchrun's ranks, or in worker processes on the cores or GPUs.

On a GPU, each of those trains a group of trials side by side. With `train.shard`, all ranks share
one whole training at a time instead.
"""

import gc
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import torch

from ...evaluate.data.token_files import TokenFiles
from ...evaluate.measure.memory import available_bytes, measure_size, model_footprint
from ...evaluate.runtime import interrupts, rehearsal
from ...evaluate.runtime.progress import Bar
from ...search_spaces import Architecture
from ...search_spaces.plugins import found_anywhere
from ..runs.run import Result
from .trial import Rung, Trial, TrialContext, perform
from .worker import Progress, Worker

# Starting processes takes seconds, so small jobs stay in this one. The work is guessed, not timed,
# because the choice sets the threads, and so the last bits of every result.
_MIN_PARALLEL_SECONDS = 30
_SECONDS_PER_BLOCK, _FLOPS_PER_SECOND = 1e-3, 5e10
_PROCESS_BYTES = 500_000_000
_LARGEST_GROUP = 16
_POLL_SECONDS = 0.1  # between checks for a signal


class TrialRunner(ExitStack):
    """Runs lists of trials, and stores each result so that a resumed run does not repeat it.

    The number of workers is chosen once, for the `trials` of the first and largest call of `run`.
    """

    def __init__(self, context: TrialContext, trials: Sequence[Trial]) -> None:
        super().__init__()
        self.checkpointer, self.world = context.checkpointer, context.checkpointer.world
        self.sharded = context.config.train.shard and self.world.size > 1
        self.sharded &= not any(isinstance(trial, Rung) for trial in trials)
        self.context = context if self.sharded else context.on_one_rank()
        self.devices = _worker_devices(context, trials) if self.world.size == 1 else []
        self.group_size = 1 if self.sharded else _group_size(context, trials, self.devices)
        self.workers: list[Worker] = []
        # A thread waits for each busy worker. On exit the workers are killed first, which frees it.
        self.executor = self.enter_context(ThreadPoolExecutor(max(1, len(self.devices))))

    def run(
        self,
        trials: Sequence[Trial],
        bar: Bar,
        prepare: Callable[[Trial], None] = lambda trial: None,
    ) -> list[Result]:
        """Each trial's result. `prepare` is called just before one starts from the disk."""
        checkpointer, world = self.checkpointer, self.world
        results = world.on_rank0(
            lambda: {trial.name: checkpointer.recall(trial.name) for trial in trials}
        )
        # The deepest first, so that no long one is left to run alone at the end.
        pending = [trial for trial in trials if results[trial.name] is None]
        pending.sort(key=lambda trial: -len(Architecture(trial.architecture)))
        rank_trials = pending if self.sharded else pending[world.rank :: world.size]
        done = {}
        bar.skip(sum(trial.steps for trial in trials if trial not in rank_trials))

        def store(trial: Trial, result: Result) -> None:
            def write() -> None:
                checkpointer.remember(trial.name, result)
                checkpointer.discard(trial.name)

            self.context.checkpointer.world.on_rank0(write)
            done[trial.name] = result

        count = max(math.ceil(len(rank_trials) / self.group_size), len(self.devices))
        groups = [rank_trials[k::count] for k in range(min(count, len(rank_trials)))]
        if len(self.devices) > 1 and groups:
            self._run_on_workers(groups, bar, prepare, store)
        else:
            for group in groups:
                for trial in group:
                    if trial.loop_name not in self.context.in_memory:
                        prepare(trial)
                for trial, result in zip(group, perform(group, self.context, bar), strict=True):
                    store(trial, result)
        for part in reversed(world.gather(done)):  # If all ranks have a result, rank 0's holds.
            results |= part
        return [results[trial.name] for trial in trials]

    def _start_workers(self) -> None:
        if self.context.device.type == "cuda":
            # A worker shares this process's GPU, where the allocator holds the supernet's peak.
            gc.collect()
            torch.cuda.empty_cache()
        threads = max(1, torch.get_num_threads() // len(self.devices))
        for _ in self.devices:
            self.workers.append(worker := Worker(threads))
            self.callback(worker.close)
        # Only now, because sending may block until a worker has loaded PyTorch.
        for worker, device in zip(self.workers, self.devices, strict=True):
            worker.send_context(self.context, device)

    def _run_on_workers(
        self,
        groups: Sequence[list[Trial]],
        bar: Bar,
        prepare: Callable[[Trial], None],
        store: Callable[[Trial, Result], None],
    ) -> None:
        """After a signal or a failure, every worker saves a checkpoint before this raises."""
        if not self.workers:
            self._start_workers()
        waiting, idle = list(groups), list(self.workers)
        running: dict[Future, tuple[Worker, list[Trial]]] = {}
        failure: BaseException | None = None
        bar_lock = threading.Lock()
        skipped, tokens = np.zeros(len(idle)), 0

        def show(progress: Progress) -> None:
            with bar_lock:
                bar.status = progress.status
                bar.skip(progress.skipped)
                bar.advance(progress.trained)

        with interrupts.deferred():
            while running or (waiting and not failure):
                while waiting and idle and not failure:
                    worker, group = idle.pop(0), waiting.pop(0)
                    for trial in group:
                        prepare(trial)
                    worker.start(group)
                    running[self.executor.submit(worker.wait, show)] = worker, group
                errors: list[BaseException] = []
                finished, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
                if signal := interrupts.requested():
                    errors.append(interrupts.Interrupted(signal))
                for future in finished:
                    worker, group = running.pop(future)
                    if error := future.exception():
                        errors.append(error)
                        continue
                    results, warnings, rehearsed = future.result()
                    if rehearsed:  # It would have gone to the worker that is free first.
                        skipped[skipped.argmin()] += rehearsed["skipped_seconds"]
                        tokens += rehearsed["tokens"]
                    for warning in warnings:
                        self.checkpointer.warn(warning)
                    for trial, result in zip(group, results, strict=True):
                        store(trial, result)
                    idle.append(worker)
                if errors and not failure:
                    failure = errors[0]
                    for worker, _group in running.values():
                        worker.stop()
        if failure:
            raise failure
        if dry := rehearsal.current():
            dry.skipped_seconds += float(skipped.max())
            dry.tokens += tokens


def _group_size(context: TrialContext, trials: Sequence[Trial], workers: list[str]) -> int:
    """How many trials a process trains at once. On a CPU, they would only share its cache."""
    config, device = context.config, context.device
    if device.type != "cuda" or not config.task_kind.streams or not trials:
        return 1
    models = {(trial.architecture, trial.shape(config)) for trial in trials}
    largest = max(
        model_footprint(Architecture(string), shape, context.vocabulary, config.train, 1)
        .on(device)
        .total
        for string, shape in models
    )
    sharing = max(map(workers.count, workers), default=1)
    # Half of the memory, since a CUDA graph cannot use what its first, ordinary steps have freed.
    return min(_LARGEST_GROUP, max(1, available_bytes(device) // (2 * largest * sharing)))


def _worker_devices(context: TrialContext, trials: Sequence[Trial]) -> list[str]:
    """A device for each worker process to start. Empty if the trials stay in this process."""
    config, device = context.config, context.device
    architectures = [Architecture(trial.architecture) for trial in trials]
    # A worker cannot load a block that the user's script registered, or tokens held in memory.
    known_blocks = all(found_anywhere(spec.letter) for each in architectures for spec in each)
    texts_on_disk = all(isinstance(text, np.memmap | TokenFiles) for text in context.texts.values())
    if not (known_blocks and texts_on_disk) or len(trials) < 2 or config.workers == 1:
        return []
    names = [str(device)]
    if names == ["cuda"]:
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = config.workers
    if count is None:
        deepest = max(architectures, key=len)
        steps = sum(trial.steps for trial in trials)
        if steps * _estimate_step_seconds(context, deepest) < _MIN_PARALLEL_SECONDS:
            return []
        count = len(names)
        if device.type == "cpu":
            footprint = model_footprint(deepest, config.model, context.vocabulary, config.train, 1)
            fitting = available_bytes(device) // (footprint.on(device).total + _PROCESS_BYTES)
            count = min(torch.get_num_threads(), fitting)
    return [names[k % len(names)] for k in range(min(count, len(trials)))]


def _estimate_step_seconds(context: TrialContext, architecture: Architecture) -> float:
    """The rough time of one training step on one core."""
    config = context.config
    flops = measure_size(architecture, config.model, context.vocabulary, config.eval_lengths).flops
    tokens = config.train.batch_size * config.train.segment
    return len(architecture) * _SECONDS_PER_BLOCK + 3 * flops * tokens / _FLOPS_PER_SECOND
