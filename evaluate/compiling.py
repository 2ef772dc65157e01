"""When and how a training's blocks are compiled, or computed again for their gradient."""

import os
import shutil
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..search_spaces import Context, InputError
from ..supernet.network import Network, Passed, RouteRunner, Slot, SlotRunner, run_route, run_slot
from .config import TrainConfig

# From the speed benchmark: on a CPU, only narrow models gain, and only after thousands of steps.
_PAYS_UP_TO_WIDTH = 64
_PAYS_FROM_STEPS = 20_000
_MOST_VARIANTS = 64  # of a compiled function: each kind of slot is one


def compiles(network: Network, recipe: TrainConfig) -> bool:
    on_cpu = network.device.type == "cpu"
    has_compiler = any(map(shutil.which, [os.getenv("CXX", "g++"), "clang++", "cl"]))
    if recipe.compile is True and on_cpu and not has_compiler:
        raise InputError("train.compile needs a C++ compiler. Install g++, or set it to false.")
    if recipe.compile != "auto":
        return recipe.compile
    as_measured = not (network.routes_vary or recipe.memory or recipe.activation_checkpointing)
    as_measured &= not network.config.encoder and all(b.static for b in network.each_block())
    pays = network.config.d_model <= _PAYS_UP_TO_WIDTH and recipe.steps >= _PAYS_FROM_STEPS
    return on_cpu and has_compiler and as_measured and pays


def route_runner(network: Network, recipe: TrainConfig) -> RouteRunner:
    slot: Any = run_slot
    if compiles(network, recipe):
        traceable = all(block.traceable for block in network.each_block())
        if traceable and not (network.routes_vary or recipe.activation_checkpointing):
            return _compiled(run_route)
        slot = partial(_where_traceable, _compiled(run_slot))
    if recipe.activation_checkpointing:
        slot = partial(checkpoint, slot, use_reentrant=False)
    return partial(run_route, run=slot)


def _where_traceable(compiled: SlotRunner, slot: Slot, x: torch.Tensor, context: Context) -> Passed:
    traceable = all(block.traceable for block in slot.blocks)
    return (compiled if traceable else run_slot)(slot, x, context)


def _compiled(function: Any) -> Any:
    torch.compiler.reset()  # Earlier networks' variants would count against the limit.
    settings = torch._dynamo.config
    settings.cache_size_limit = max(settings.cache_size_limit, _MOST_VARIANTS)
    # Fixed shapes, so that a resumed run gets the kernels that the first sitting had.
    return torch.compile(function, dynamic=False)
