"""torch.compile in training: one graph for each kind and size of block, and one for the loss.

The weights are inputs of a graph, and not a part of it. So every slot, path, entrant and rung that
a process trains shares the same few graphs, however many networks come and go.
"""

import os
import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ...search_spaces import Block, Context, InputError
from ...search_spaces.kernels import compiler_settings, first_error, has_triton
from ...search_spaces.positions import Placement
from ...search_spaces.transfer import to_device
from ...supernet import Supernet
from ...supernet.embedding import Embedding
from ...supernet.heads import Head
from ...supernet.nesting import with_plain_layers
from ...supernet.network import Network
from ...supernet.route import Passed, run_block
from ..config import TrainConfig
from ..runtime.progress import warn
from .dataloader import Batches

T = TypeVar("T")

MOST_COMPILED_LOGITS = 2**29  # that the loss holds at once: 2.1 GB in bfloat16 with their gradient
# On a CPU, compiling takes about 30 s for a model and minutes for a search, and saves a tenth to a
# quarter of each step. These FLOPs take ten minutes or more of two cores.
_PAYS_FROM_FLOPS = 4e13

_failures: dict[str, str] = {}  # by kind of block: why it could not be compiled in this process


def compiles(network: Network, batches: Batches) -> bool:
    recipe, device = batches.recipe, network.device
    if recipe.compile is True and device.type == "cpu" and not _has_compiler():
        raise InputError("train.compile needs a C++ compiler. Install g++, or set it to false.")
    return would_compile(network, recipe, device) and (
        batches.same_shapes or recipe.compile is True
    )


def would_compile(network: Network, recipe: TrainConfig, device: torch.device) -> bool:
    """The setting "auto" compiles on a GPU, and on a CPU for a training that is long enough."""
    if recipe.compile != "auto":
        return recipe.compile
    if device.type != "cpu":
        return has_triton(device)
    # Eager PyTorch fuses LayerNorm on a CPU, but not RMSNorm. Only there is anything gained.
    is_long = step_flops(network, recipe) * recipe.steps >= _PAYS_FROM_FLOPS
    return network.config.norm_type == "rms" and is_long and _has_compiler()


def _has_compiler() -> bool:
    return any(map(shutil.which, [os.getenv("CXX", "g++"), "clang++", "cl"]))


def step_flops(network: Network, recipe: TrainConfig) -> int:
    """Those of a training step, whose backward pass costs two forward ones."""
    blocks = sum(block.flops(recipe.segment) for block in network.each_block())
    if isinstance(network, Supernet):  # an average path
        blocks //= len(network.candidates)
    each = network.head.flops(network.embedding) + blocks
    return 3 * each * recipe.batch_size * recipe.segment


@contextmanager
def compiling() -> Iterator[None]:
    """For a forward pass that `Compiled` has a part in."""
    # Activation checkpointing would stop a block by an exception, which looks like a failed graph.
    with compiler_settings(), set_checkpoint_early_stop(False):
        yield


class Compiled:
    """Runs blocks and the loss by their graphs. What cannot be compiled runs eagerly.

    If the graphs are `required`, that is an error instead.
    """

    def __init__(self, required: bool) -> None:
        self.required = required
        self.whole = True  # whether everything so far has run by a graph
        # These keep their graph when another of their kind fails: activation checkpointing must
        # run a block the same way twice.
        self.succeeded: set[nn.Module] = set()
        # Those of the latest pass. A CUDA graph reads their tensors again on every replay.
        self.placement: Placement | None = None
        self.constants: dict[Hashable, Any] = {}

    def block(self, block: Block, x: Tensor, context: Context) -> Passed:
        if block.skips or not block.traceable:
            self.whole &= block.skips
            return run_block(block, x, context)
        self.placement = context.placement
        # What a block only passes on stays outside its graph, or each value would need another.
        scores = block.reads_scores or block.writes_scores

        def by_graph() -> Passed:
            own = replace(context, shared=None, constants=self._constants(block, context.placement))
            if not block.reads_scores:
                own.carried = None
            own.scores_wanted &= scores
            passed = _compiled(run_block)(with_plain_layers(block), x, own)
            if scores or not context.scores_wanted:
                return passed
            return passed._replace(carried=context.carried)

        return self._run(block, block.name, by_graph, partial(run_block, block, x, context))

    def loss(self, network: Network, x: Tensor, targets: Tensor) -> Tensor:
        """As `Network.final_loss`. An adaptive softmax stays eager, because its shapes vary."""
        eager = partial(network.final_loss, x, targets)
        if network.config.cutoffs:
            self.whole = False
            return eager()

        def by_graph() -> Tensor:
            ends = network.final_norm, network.final_dropout, network.head, network.embedding
            loss = partial(_compiled(_plain_loss), *ends)
            rows, wanted = x.flatten(0, -2), to_device(targets, x).flatten()
            parts = 1 << ((len(rows) * network.vocabulary - 1) // MOST_COMPILED_LOGITS).bit_length()
            if parts == 1:
                return loss(rows, wanted).view(targets.shape)
            # The backward pass makes each part's logits again, so only one part's are ever held.
            pairs = zip(rows.chunk(parts), wanted.chunk(parts), strict=True)
            random = bool(network.final_dropout)
            again = partial(checkpoint, loss, use_reentrant=False, preserve_rng_state=random)
            return torch.cat([again(*pair) for pair in pairs]).view(targets.shape)

        return self._run(network.head, "the loss", by_graph, eager)

    def _constants(self, block: Block, placement: Placement) -> Any:
        key = id(block), placement.queries, placement.keys
        if key not in self.constants:
            self.constants[key] = block.constants(placement)
        return self.constants[key]

    def _run(
        self, module: nn.Module, name: str, by_graph: Callable[[], T], eager: Callable[[], T]
    ) -> T:
        tries = self.required or module in self.succeeded
        if (cause := None if tries else _failures.get(name)) is None:
            try:
                result = by_graph()
                self.succeeded.add(module)
                return result
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                cause = first_error(error)
        self.succeeded.discard(module)
        result = eager()  # If this fails too, the fault is not the compiler's.
        if self.required:
            raise InputError(f"train.compile failed: {cause}. Fix that, or set it to false.")
        if name not in _failures:
            warn(f"Compiling failed, so the training goes on without it: {cause}.")
        _failures[name], self.whole = cause, False
        return result


def _plain_loss(
    norm: nn.Module, drop: float, head: Head, embedding: Embedding, x: Tensor, targets: Tensor
) -> Tensor:
    """It takes a network's parts, so that supernets and models share its graph."""
    return head.plain_loss(dropout(norm(x), drop), targets, embedding)


@cache
def _compiled(function: Callable[..., T]) -> Callable[..., T]:
    # Static shapes, so that a resumed run gets the same kernels as before.
    return torch.compile(function, dynamic=False)
