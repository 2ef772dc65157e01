"""FSDP2: each rank holds some rows of every weight, of its gradient and of its optimizer state.

A block's matrices are gathered while the block runs. All else, which is the embedding, the head and
the small weights, is gathered for a whole micro-batch. FSDP2 wraps modules that only point at the
network's layers, so `Shards.gather` leaves a plain network behind.

Zhao et al., "PyTorch FSDP: Experiences on Scaling Fully Sharded Data Parallel", 2023,
arXiv:2304.11277.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ...search_spaces import Block, Context
from ...supernet.network import Network
from ...supernet.route import BlockRunner, Passed
from ..config import TrainConfig
from ..runtime.allocator import return_freed_memory

M = TypeVar("M", bound=nn.Module)


def is_sharded_in(network: Network, recipe: TrainConfig, ranks: int) -> bool:
    """Whether a training shards it. A supernet never is: most of its weights rest in each step."""
    return recipe.shard and ranks > 1 and not network.routes_vary


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without the second that it takes to import that class."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharded or not."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole_norms(tensors: list[Tensor]) -> Tensor:
    """Each tensor's norm, over all its shards."""
    norms: Any = torch.stack(torch._foreach_norm(tensors))
    return norms.full_tensor() if is_sharded(norms) else norms


def sharded_like(weight: Any, parts: Sequence[Tensor]) -> Tensor:
    """The concatenation of `parts`, sharded as `weight` is. Only this rank's rows are read."""
    if not is_sharded(weight):
        return torch.cat(list(parts)) if len(parts) > 1 else parts[0]
    mesh = weight.device_mesh
    each = -(-len(weight) // mesh.size())  # as `torch.chunk` cuts, which leaves the last ones short
    start, rows = each * mesh.get_local_rank(), []
    for part in parts:
        rows.append(part[max(0, start) : max(0, start + each)])
        start -= len(part)
    own = torch.cat(rows).to(weight.device)
    layout = {"shape": weight.shape, "stride": weight.stride()}
    return type(weight).from_local(own, mesh, weight.placements, **layout)


def on_whole_matrices(function: Callable[[Tensor], Tensor], matrices: Sequence[Any]) -> Tensor:
    """This rank's rows of `function` (count, r, c) to (count, r, c), on the stacked `matrices`.

    If they are sharded, each rank computes it for some of them.
    """
    stacked: Any = torch.stack(list(matrices))
    if not is_sharded(stacked):
        return function(stacked)
    from torch.distributed.tensor import Replicate, Shard

    whole = [Replicate()]
    by_matrix = stacked.redistribute(placements=whole).redistribute(placements=[Shard(0)])
    if len(own := by_matrix.to_local()):
        own.copy_(function(own))
    by_row = by_matrix.redistribute(placements=whole).redistribute(placements=stacked.placements)
    return by_row.to_local()


class _Unit(nn.Module):
    """The layers whose weights FSDP2 gathers at once, for as long as `work` runs."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return work(*inputs)


class Shards:
    """Shards all weights of `modules` in place, and moves the shards to `device`.

    The matrices of `blocks` are gathered as `dtype`, if it is given. Autocast would make whole
    copies of them, and keep those until the backward pass.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        blocks: Sequence[Block],
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # It takes a second.

        if device.type == "cpu":
            return_freed_memory()
        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        self.root = _Unit(modules)
        self.places = [
            (module, name, weight)
            for module in self.root.modules()
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.units: dict[nn.Module, _Unit] = {}  # by layer
        reduced = torch.float32 if dtype else None
        policy = MixedPrecisionPolicy(dtype, reduced, cast_forward_inputs=False)

        def shard(unit: _Unit, weights: set[Any], **options: Any) -> None:
            for weight in weights:
                weight.data = weight.data.contiguous()
            fully_shard(unit, mesh=mesh, ignored_params=set(unit.parameters()) - weights, **options)
            for weight in weights:  # Others may still refer to it.
                weight.data = weight.new_empty(0)

        for layers in _layers_by_block(blocks):
            self.root.layers.append(unit := _Unit(layers))
            self.units |= dict.fromkeys(layers, unit)
            shard(unit, {layer.weight for layer in layers}, mp_policy=policy)
        shard(self.root, {weight for weight in self.root.parameters() if not is_sharded(weight)})
        for module in self.root.modules():  # Dynamo would not guard on the sizes of marked ones.
            vars(module).pop("_is_fsdp_managed_module", None)
        self.shards = {whole: getattr(module, name) for module, name, whole in self.places}

    def __call__(self, loss: Callable[[], Tensor]) -> Tensor:
        """`loss()`, whose blocks must be run by `gathering`. All ranks must make the same calls."""
        return self.root(loss)

    def gathering(self, run: BlockRunner) -> BlockRunner:
        """`run`, with the block's matrices gathered."""

        def gathered(block: Block, x: Tensor, context: Context) -> Passed:
            passed = []

            def work(x: Tensor) -> Tensor:
                passed.append(run(block, x, context))
                return passed[0].x if block.replayable else _using_all(block, passed[0].x)

            unit = next((self.units[m] for m in block.modules() if m in self.units), None)
            y = work(x) if unit is None else unit(work, x)
            return passed[0]._replace(x=y)

        return gathered

    @torch.no_grad()
    def whole_copy(self, module: M) -> M:
        # deepcopy takes what it finds in its memo, by the original's id, in place of a copy.
        memo = {id(shard): nn.Parameter(shard.full_tensor()) for shard in self.shards.values()}
        return copy.deepcopy(module, memo)

    @torch.no_grad()
    def gather(self) -> None:
        """Give every rank the whole weights again. No more steps can follow."""
        for whole, shard in self.shards.items():
            whole.data = shard.full_tensor()
        for module, name, whole in self.places:
            setattr(module, name, whole)


def _layers_by_block(blocks: Sequence[Block]) -> list[list[Any]]:
    """The layers with a matrix. Blocks that share one are joined, since it has only one shard."""
    groups: list[dict[nn.Module, nn.Parameter]] = []
    for block in blocks:
        weights = ((layer, getattr(layer, "weight", None)) for layer in block.modules())
        own = {m: w for m, w in weights if isinstance(w, nn.Parameter) and w.ndim == 2}
        matrices = set(own.values())
        for group in [group for group in groups if not matrices.isdisjoint(group.values())]:
            groups = [other for other in groups if other is not group]
            own |= group
        groups.append(own)
    return [list(group) for group in groups if group]


def _using_all(block: Block, y: Tensor) -> Tensor:
    """`y`, with a gradient for each weight. Ranks that chose other experts would reduce others."""
    for weight in block.parameters():
        if weight.requires_grad and torch.is_grad_enabled():
            y = y + 0 * weight.flatten()[0]
    return y
