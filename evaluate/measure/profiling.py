"""Where a step's time and memory go."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...search_spaces import Context
from ...supernet.inference import weight_bytes
from ...supernet.network import Network, Slot, run_route, run_slot
from .latency import Segments, synchronize

ENDS = "embedding and head"


def time_shares(call: Segments, repeats: int) -> dict[str, float]:
    """Each letter's share of the time of `call`. The rest is that of the two ends."""
    network, spent = call.stream.network, defaultdict[str, float](float)

    def timed(work: Callable[[], Any], name: str) -> Any:
        synchronize(network.device)
        start = time.perf_counter()
        result = work()
        synchronize(network.device)
        spent[name] += time.perf_counter() - start
        return result

    def run(slot: Slot, x: Tensor, context: Context) -> Any:
        return timed(lambda: run_slot(slot, x, context), slot.blocks[0].letter)

    # A recorded graph cannot be timed in parts.
    call.stream.replays, call.stream.replay = False, None
    rounds = []
    with network.routed_by(partial(run_route, run=run)):
        for _ in range(repeats):
            spent.clear()
            timed(call, "all")
            rounds.append({name: seconds / spent["all"] for name, seconds in spent.items()})
    shares = {name: float(np.median([r[name] for r in rounds])) for name in spent if name != "all"}
    return shares | {ENDS: max(0.0, 1 - sum(shares.values()))}


def peak_bytes(network: Network, prepare: Callable[[], Segments]) -> int:
    """The weights, and the most that other tensors hold while a memory fills and a step runs."""
    with TensorBytes() as tensors:
        prepare()()
    return weight_bytes(network) + tensors.peak


class TensorBytes(TorchDispatchMode):
    """Counts the tensors that are made inside it, on any device; not a kernel's own scratch."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
