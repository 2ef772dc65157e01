"""Runs trainings side by side: on torchrun's ranks, or in processes on the cores or GPUs."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from ...evaluate.measure.memory import available_bytes, model_footprint
from ...evaluate.measure.sizes import measure_size
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.world import ALONE
from ...search_spaces import Architecture
from ...search_spaces.plugins import found_anywhere
from ..runs.run import Result
from .pool import Workers
from .trial import Assignment, Shop

# Starting processes takes seconds, so small jobs stay in this one. The work is guessed, not timed,
# because the choice sets the threads, and so the last bits of every result.
_WORTH_SECONDS = 30
_SECONDS_A_BLOCK, _FLOPS_A_SECOND = 1e-3, 5e10
_PROCESS_BYTES = 500_000_000


class Crew(ExitStack):
    """`first` are the work of the first call of `run`. Later calls may not have more."""

    def __init__(self, shop: Shop, first: Sequence[Assignment]) -> None:
        super().__init__()
        self.workspace, self.team = shop.workspace, shop.workspace.team
        self.shop = replace(shop, workspace=replace(shop.workspace, team=ALONE, live_metrics=False))
        self.devices = _worker_devices(shop, first) if self.team.size == 1 else []
        self.workers: Workers | None = None

    def run(
        self,
        work: Sequence[Assignment],
        bar: Bar,
        prepare: Callable[[Assignment], None] = lambda item: None,
    ) -> list[Result]:
        """Each item's result. `prepare` is called just before one starts, unless it is done."""
        workspace, team = self.workspace, self.team
        results = team.lead(lambda: {item.name: workspace.recall(item.name) for item in work})
        # The deepest first, so that no long one is left to run alone at the end.
        pending = [item for item in work if results[item.name] is None]
        pending.sort(key=lambda item: -len(Architecture(item.architecture)))
        own, done = pending[team.rank :: team.size], {}
        bar.skip(sum(item.steps for item in work if item not in own))

        def keep(item: Assignment, result: Result) -> None:
            workspace.remember(item.name, result)
            workspace.discard(item.name)
            done[item.name] = result

        if len(self.devices) > 1 and own:
            self.workers = self.workers or self._start_workers()
            self.workers.run(own, bar, prepare, keep)
        else:
            for item in own:
                prepare(item)
                keep(item, item.perform(self.shop, bar))
        for part in team.gather(done):
            results |= part
        return [results[item.name] for item in work]

    def _start_workers(self) -> Workers:
        if self.shop.device.type == "cuda":
            # A worker shares this process's GPU, where the allocator holds the supernet's peak.
            gc.collect()
            torch.cuda.empty_cache()
        return self.enter_context(Workers(self.shop, self.devices))


def _worker_devices(shop: Shop, work: Sequence[Assignment]) -> list[str]:
    """One for each process to start."""
    config, device = shop.config, shop.device
    architectures = [Architecture(item.architecture) for item in work]
    # Another process knows neither a block that was registered here, nor a text that is no file.
    portable = all(found_anywhere(spec.letter) for each in architectures for spec in each) and all(
        isinstance(text, np.memmap) for text in shop.texts.values()
    )
    if not portable or len(work) < 2 or config.workers == 1:
        return []
    names = [str(device)]
    if names == ["cuda"]:
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = config.workers
    if count is None:
        deepest = max(architectures, key=len)
        if _guess_seconds(shop, deepest) * sum(item.steps for item in work) < _WORTH_SECONDS:
            return []
        count = len(names)
        if device.type == "cpu":
            needed = model_footprint(deepest, config.model, shop.vocabulary, config.train, 1).total
            count = min(
                torch.get_num_threads(), available_bytes(device) // (needed + _PROCESS_BYTES)
            )
    return [names[k % len(names)] for k in range(min(count, len(work)))]


def _guess_seconds(shop: Shop, architecture: Architecture) -> float:
    """Of one step on one core."""
    config = shop.config
    flops = measure_size(architecture, config.model, shop.vocabulary, config.eval_lengths).flops
    tokens = config.train.batch_size * config.train.segment
    return len(architecture) * _SECONDS_A_BLOCK + 3 * flops * tokens / _FLOPS_A_SECOND
