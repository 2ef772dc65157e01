"""A step of the blocks with all its state at fixed addresses, as a CUDA graph needs it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..search_spaces.windows import ShiftingWindow, Window
from .memory import Memory
from .network import Network, Route

_WARM_UP = 2  # steps before the recording, in which libraries set themselves up


class Replay:
    """Takes over a full, cached memory, for inputs of the shape of `x`.

    Steps of other shapes may still go through the network itself, with the same memory.
    """

    def __init__(self, network: Network, memory: Memory, route: Route, x: Tensor) -> None:
        self.network, self.memory, self.route = network, memory, route
        for cache in memory.caches.values():
            for name, kept in cache.items():
                if type(kept) is Window:
                    cache[name] = ShiftingWindow(kept.keep, kept.rows.clone())
        # Dicts of its own keep alive what the graph reads, even if a block replaces it later.
        self.caches = {slot: dict(cache) for slot, cache in memory.caches.items()}
        self.input = torch.empty_like(x)
        self.forgotten = torch.zeros((), dtype=torch.long, device=x.device)
        self.step: Callable[[], Tensor] = self._compute
        self.calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        """As `network.transform`. The next call overwrites the result."""
        self.input.copy_(x)
        self.forgotten.fill_(self.memory.seen - self.memory.span.memory)
        if self.calls == _WARM_UP and x.is_cuda:
            self.step = self._record()
        self.calls += 1
        self.memory.advance(x.shape[1])
        return self.step()

    def _compute(self) -> Tensor:
        span = self.memory.span
        fixed = Memory(span, True, span.memory, caches=self.caches, forgotten=self.forgotten)
        return self.network.transform(self.input, fixed, self.route)

    def _record(self) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.input.device), torch.cuda.graph(graph):
            output = self._compute()  # Nothing runs while it is recorded.

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
