"""The processes that share one run: this one alone, or all that torchrun has started."""

import atexit
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from ...search_spaces import InputError

T = TypeVar("T")

# A rank may wait for hours while another trains. One that dies closes its sockets at once.
_TIMEOUT = timedelta(days=14)  # of collectives on the CPU
_TIMEOUT_AT_EXIT = timedelta(seconds=20)


@dataclass(frozen=True)
class World:
    """This process's rank, and the collectives. Every rank must call each collective."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this node
    # A gloo group for CPU tensors, so that control messages never wait for a GPU.
    hosts: Any = None

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def sharing_memory(self, device: torch.device) -> int:
        """How many ranks share the device's memory: all of a node on the CPU, and one on a GPU."""
        return self.local_size if device.type == "cpu" else 1

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.clone()
        dist.all_reduce(total, group=self.hosts if tensor.is_cpu else None)
        return total

    def max(self, number: int) -> int:
        if self.size == 1:
            return number
        largest = torch.tensor(number)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.hosts)
        return int(largest)

    def concatenate(self, rows: Tensor) -> Tensor:
        """The rows of all ranks, in the order of the ranks."""
        if self.size == 1:
            return rows
        counts = [torch.tensor(0) for _ in range(self.size)]
        dist.all_gather(counts, torch.tensor(len(rows)), self.hosts)
        parts = [torch.empty(int(count), *rows.shape[1:], dtype=rows.dtype) for count in counts]
        parts[self.rank].copy_(rows)
        for rank, part in enumerate(parts):
            dist.broadcast(part, rank, self.hosts)
        return torch.cat(parts)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be JSON-serialisable."""
        if self.size == 1:
            return [value]
        line = torch.frombuffer(bytearray(json.dumps(value) + "\n", "ascii"), dtype=torch.uint8)
        return [json.loads(text) for text in self.concatenate(line).numpy().tobytes().splitlines()]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If one fails, all do."""
        try:
            result = work()
        except (InputError, OSError) as error:
            self.gather({"error": str(error)})
            raise
        outcomes = self.gather({"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise InputError(f"Rank {rank} stopped: {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Only rank 0 does `work`. All ranks get its result, or its failure."""
        return self.on_each(work if self.is_rank0 else lambda: None)[0]  # type: ignore[return-value]


SINGLE_PROCESS = World()


@cache
def connect() -> World:
    """Join the process group that torchrun has started."""
    if not dist.is_initialized():
        on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
        store, rank, size = next(dist.rendezvous("env://"))
        store = _attempt_store(store, rank, size)
        backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        atexit.register(_disconnect, store, rank, size)
    hosts = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    local_size = int(os.getenv("LOCAL_WORLD_SIZE", 1))
    return World(dist.get_rank(), dist.get_world_size(), local_size, hosts)


def _disconnect(store: dist.Store, rank: int, size: int) -> None:
    """Gloo's threads must end while Python still runs, or they may abort a finished process.

    Under NCCL, destroying the process group is a collective. A rank that fails alone would hang in
    it, and torchrun would never restart the job. So that rank destroys only its gloo group.
    """
    if dist.is_initialized():
        if "nccl" not in dist.get_backend() or _all_leave(store, rank, size):
            dist.destroy_process_group()
        elif connect.cache_info().currsize:
            dist.destroy_process_group(connect().hosts)
    connect.cache_clear()
    gc.collect()


def _all_leave(store: dist.Store, rank: int, size: int) -> bool:
    if hasattr(sys, "last_value"):  # An uncaught exception ends this process.
        return False
    try:
        store.set(f"leaving/{rank}", "")
        store.wait([f"leaving/{other}" for other in range(size)], _TIMEOUT_AT_EXIT)
    except RuntimeError:  # The others are still at work, or the store has gone with its host.
        return False
    return True


def _attempt_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A store with a key prefix that is new for this start of the job.

    torchrun's store outlives a restart, and with it the addresses of the ranks that died. Nodes
    count their restarts differently, so the ranks agree on a random prefix instead: each but rank 0
    posts a nonce, and waits for rank 0 to post the prefix under that nonce.
    """
    if rank:
        nonce = os.urandom(8).hex()
        store.set(f"parsearch/waiting/{rank}", nonce)
        name = store.get(f"parsearch/answer/{nonce}").decode()
        store.add(f"parsearch/joined/{name}", 1)
    else:
        name = os.urandom(8).hex()
        deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
        while store.add(f"parsearch/joined/{name}", 0) < size - 1:
            for other in range(1, size):
                nonce = store.get(f"parsearch/waiting/{other}").decode()
                store.set(f"parsearch/answer/{nonce}", name)
            if time.monotonic() > deadline:
                raise InputError(f"Not all {size} ranks have started.")
            time.sleep(0.02)
    return dist.PrefixStore(name, store)
