"""When and how torch.compile and activation checkpointing are applied to the blocks in training."""

import os
import shutil
import warnings
from functools import partial
from typing import Any

import torch
from torch._functorch import config as aot_settings
from torch.utils.checkpoint import checkpoint

from ...search_spaces import Context, InputError
from ...search_spaces.positions import Placement
from ...supernet.network import Network
from ...supernet.route import (
    Memory,
    Passed,
    Route,
    RouteRunner,
    Slot,
    SlotRunner,
    run_route,
    run_slot,
)
from ..config import TrainConfig
from ..runtime.progress import is_showing, show_warning

# From the speed benchmark: on a CPU, only narrow models gain, and only after thousands of steps.
_PAYS_UP_TO_WIDTH = 64
_PAYS_FROM_STEPS = 20_000
_RECOMPILE_LIMIT = 64  # Dynamo compiles a function once for each kind of slot.


def compiles(network: Network, recipe: TrainConfig) -> bool:
    """Whether to compile. "auto" does so only in the kind of case where a gain was measured."""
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
    if not compiles(network, recipe):
        return _by_slot(run_slot, recipe)
    traceable = all(block.traceable for block in network.each_block())
    whole = traceable and not (network.routes_vary or recipe.activation_checkpointing)
    return _CompiledRoute(recipe, whole)


class _CompiledRoute:
    """Compiles the `whole` route or each slot. If that fails, `compile="auto"` runs eagerly."""

    def __init__(self, recipe: TrainConfig, whole: bool) -> None:
        self.recipe = recipe
        self.whole = whole
        self.eager = _by_slot(run_slot, recipe)
        self.runner: RouteRunner | None = None

    def __call__(
        self, route: Route, x: torch.Tensor, placement: Placement, memory: Memory, remember: bool
    ) -> torch.Tensor:
        if self.runner is self.eager:
            return self.eager(route, x, placement, memory, remember)
        try:
            self.runner = self.runner or self._compile()
            # Compile the backward pass now too, while the step can still fall back to eager mode.
            with aot_settings.patch(force_non_lazy_backward_lowering=True):
                return self.runner(route, x, placement, memory, remember)
        except Exception as error:
            cause = _first_error(error)
        # If this fails too, the fault is not the compiler's.
        x = self.eager(route, x, placement, memory, remember)
        if self.recipe.compile is True:
            raise InputError(f"train.compile failed: {cause}. Fix that, or set it to false.")
        text = f"Compiling failed, so the training goes on without it: {cause}."
        if is_showing():
            show_warning(text)
        else:  # in a worker, or in a user's script
            warnings.warn(text, stacklevel=1)
        self.runner = self.eager
        return x

    def _compile(self) -> RouteRunner:
        if self.whole:
            return _compiled(run_route)
        return _by_slot(partial(_where_traceable, _compiled(run_slot)), self.recipe)


def _first_error(error: Exception) -> str:
    """The C++ compiler's own line, such as that Python.h is missing, or else the first line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    from_compiler = [line.partition(" error: ")[2] for line in lines if " error: " in line]
    return [*from_compiler, *lines, type(error).__name__][0].rstrip(".")


def _by_slot(slot: Any, recipe: TrainConfig) -> RouteRunner:
    return checkpointed(slot) if recipe.activation_checkpointing else partial(run_route, run=slot)


def checkpointed(slot: SlotRunner) -> RouteRunner:
    """Keeps only each slot's input, and runs the slot again in the backward pass."""
    return partial(run_route, run=partial(checkpoint, slot, use_reentrant=False))


def _where_traceable(compiled: SlotRunner, slot: Slot, x: torch.Tensor, context: Context) -> Passed:
    traceable = all(block.traceable for block in slot.blocks)
    return (compiled if traceable else run_slot)(slot, x, context)


def _compiled(function: Any) -> Any:
    torch.compiler.reset()  # Earlier networks' graphs would count against the recompile limit.
    settings = torch._dynamo.config
    settings.cache_size_limit = max(settings.cache_size_limit, _RECOMPILE_LIMIT)
    # Static shapes, so that a resumed run gets the same kernels as before.
    return torch.compile(function, dynamic=False)
