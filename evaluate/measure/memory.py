"""Parameters, FLOPs and memory, counted or estimated before anything is allocated."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import torch

from ...search_spaces import Architecture, Block, InputError
from ...supernet import Model, ModelConfig, Supernet
from ...supernet.config import Precision
from ...supernet.heads import MOST_LOGITS, MOST_LOGITS_ON_CUDA, Head
from ...supernet.network import Network
from ...supernet.route import Route, scores_wanted
from ..config import Lengths, TrainConfig
from ..runtime.cgroups import cgroup_headroom
from ..training.compile import MOST_COMPILED_LOGITS, would_compile
from ..training.sharding import is_sharded_in

_FLOAT = 4  # bytes
_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")


class Size(NamedTuple):
    parameters: int
    flops: int  # for one token in a forward pass, with a KV cache
    cache_bytes: int  # the KV cache and other block state, for a batch, over memory and segment
    input_bytes: int  # what is kept instead without a cache: the attention blocks' inputs


def outline(architecture: Architecture, config: ModelConfig, vocabulary: int) -> Model:
    """The model on the meta device, where its weights take no memory."""
    with torch.device("meta"):
        return Model(architecture, config, vocabulary)


def block_size(block: Block, lengths: Lengths, precision: Precision = "float32") -> Size:
    element = 2 if precision.endswith("float16") else 4  # bytes
    rows = 0 if block.shape.encoder else lengths.batch_size
    inputs = lengths.keys * block.shape.d_model if block.attends and not block.recurrent else 0
    return Size(
        parameters=sum(weight.numel() for weight in block.parameters()),
        flops=block.flops(lengths.keys),
        cache_bytes=rows * block.cache_bytes(lengths.keys, element),
        input_bytes=rows * inputs * element,
    )


def size_of(network: Network, lengths: Lengths, precision: Precision = "float32") -> Size:
    """The size of the network's default route. Weights that are tied count once."""
    sizes = [block_size(slot.blocks[0], lengths, precision) for slot in network.default_route()]
    weights = network.weights() if isinstance(network, Supernet) else network.parameters()
    return Size(
        parameters=sum(weight.numel() for weight in weights),
        flops=network.head.flops(network.embedding) + sum(size.flops for size in sizes),
        cache_bytes=sum(size.cache_bytes for size in sizes),
        input_bytes=sum(size.input_bytes for size in sizes),
    )


def measure_size(
    architecture: Architecture,
    config: ModelConfig,
    vocabulary: int,
    lengths: Lengths,
    precision: Precision = "float32",
) -> Size:
    return size_of(outline(architecture, config, vocabulary), lengths, precision)


@dataclass(frozen=True)
class Footprint:
    """Bytes in one process, without those of Python and PyTorch themselves."""

    weights: int  # in training, with their gradients and the optimizer's state
    working: int  # activations, memory and caches
    advice: str  # how to lower `working`
    smaller: str = (  # how to lower `weights`
        "Lower model.d_model, model.d_inner, the number of blocks (search.slots) or "
        "data.max_vocabulary, or narrow rare words with model.cutoffs and model.div_val."
    )
    working_on_cuda: int | None = None  # Its fused kernels keep less, and its loss holds more.

    @property
    def total(self) -> int:
        return self.weights + self.working

    def on(self, device: torch.device) -> "Footprint":
        if device.type == "cuda" and self.working_on_cuda is not None:
            return replace(self, working=self.working_on_cuda, working_on_cuda=None)
        return self

    def require(self, device: torch.device, what: str, processes: int = 1) -> None:
        """Refuse work that would not fit. `processes` is how many share the device's memory."""
        needed = self.on(device)
        if needed.total <= (free := available_bytes(device) // processes):
            return
        advice = self.smaller if self.weights > free else self.advice
        raise InputError(
            f"{what} needs about {describe_bytes(needed.total)}, and {describe_bytes(free)} are "
            f"free on {device}: {describe_bytes(self.weights)} for the weights and what goes with "
            f"them, and {describe_bytes(needed.working)} to work in. {advice} To try anyway, set "
            "PARSEARCH_FREE_GB to a larger figure."
        )

    def rooms(self, device: torch.device, what: str, processes: int = 1) -> dict[torch.device, int]:
        """As `require`, for work that may spread over all GPUs: each one's bytes for weights."""
        count = torch.cuda.device_count() if device == torch.device("cuda") else 1
        if count < 2 or self.total <= available_bytes(device):
            self.require(device, what, processes)
            return {device: self.weights}
        gpus = (torch.device("cuda", index) for index in range(count))
        rooms = {gpu: room for gpu in gpus if (room := available_bytes(gpu) - self.working) > 0}
        if (room := sum(rooms.values())) < self.weights:
            raise InputError(
                f"{what} needs about {describe_bytes(self.weights)} for the weights and what goes "
                f"with them, and the {count} GPUs have {describe_bytes(room)} for that, beside "
                f"{describe_bytes(self.working)} each to work in. {self.smaller}"
            )
        return rooms


def training_footprint(
    network: Network, route: Route, recipe: TrainConfig, ranks: int
) -> Footprint:
    """`network` may be on the meta device. `route` is the most expensive that it will run."""
    copies = 3 if recipe.optimizer == "sgd" else 4  # weights, gradients, and one or two moments
    sharded = is_sharded_in(network, recipe, ranks)
    if ranks > 1 and not sharded:
        copies += 1  # DDP's gradient buckets
    weights = _FLOAT * copies * sum(weight.numel() for weight in network.parameters())
    if recipe.optimizer == "muon":  # It keeps one moment, where AdamW keeps two.
        matrices = {matrix for block in network.each_block() for matrix in block.matrices()}
        weights -= _FLOAT * sum(matrix.numel() for matrix in matrices)
    smaller = Footprint.smaller
    if sharded:
        weights = _sharded_bytes(network, weights, ranks)
        smaller = f"Start more ranks. Or: {smaller[0].lower()}{smaller[1:]}"
    elif network.routes_vary:
        smaller = f"Every rank holds a whole supernet, also with train.shard. {smaller}"
    else:
        smaller += " Or share the weights out among GPUs, by torchrun with train.shard=true."
    working, on_cuda = (
        max(_working_bytes(network, route, phase, ranks, cuda) for phase in recipe.phases)
        for cuda in (False, True)
    )
    return Footprint(weights, working, _training_advice(recipe, ranks), smaller, on_cuda)


def _sharded_bytes(network: Network, unsharded: int, ranks: int) -> int:
    """A rank's share, and what it gathers: all but the blocks, and the running and next block."""
    blocks = [sum(w.numel() for w in block.parameters()) for block in network.each_block()]
    whole = sum(weight.numel() for weight in network.parameters())
    # Each with its gradient, and with a buffer of the collectives for both.
    gathered = 3 * _FLOAT * (max(0, whole - sum(blocks)) + 2 * max(blocks, default=0))
    return max(unsharded // ranks + gathered, _FLOAT * whole * (ranks + 1) // ranks)  # at its end


def _training_advice(recipe: TrainConfig, ranks: int) -> str:
    """The ways to save memory that this recipe has not used up."""
    ways = {
        "raise train.accumulation": recipe.batch_size > ranks * recipe.accumulation,
        "set train.activation_checkpointing=true": not recipe.activation_checkpointing,
        "set train.precision=bfloat16": recipe.precision_on(_CUDA) == "float32",
        "lower train.memory": recipe.memory > 0,
        "lower train.segment": True,
    }
    return advise(ways)


def advise(ways: dict[str, bool]) -> str:
    """A sentence that lists the ways to save memory whose value is true."""
    return f"To need less, {', or '.join(way for way, helps in ways.items() if helps)}."


def _working_bytes(
    network: Network, route: Route, recipe: TrainConfig, ranks: int, cuda: bool
) -> int:
    rows = math.ceil(recipe.batch_size / ranks)
    micro_batch_rows = math.ceil(rows / recipe.accumulation)
    queries = recipe.segment
    keys = recipe.segment + recipe.memory
    width = network.config.d_model
    slots = []
    for slot, explicit in zip(route, scores_wanted(route), strict=True):
        kept = sum(block.activations(queries, keys) for block in slot.blocks)
        if cuda and not explicit:  # A fused kernel cannot hand its scores to a later block.
            kept -= sum(block.spared_on_cuda(queries, keys) for block in slot.blocks)
        slots.append(kept)
    held = len(slots) * queries * width if recipe.activation_checkpointing else sum(slots)
    # The backward pass holds about two slots' worth of gradients.
    activations = micro_batch_rows * (held + 2 * max(slots, default=0) + 4 * queries * width)
    is_16_bit = recipe.precision_on(_CUDA if cuda else _CPU) != "float32"
    if is_16_bit:
        activations = activations * 2 // 3  # The residual stream and the norms stay in float32.
    most = MOST_LOGITS_ON_CUDA if cuda else MOST_LOGITS
    all_logits = micro_batch_rows * queries * network.vocabulary
    logits = 3 * min(most, all_logits)
    if not network.config.cutoffs and would_compile(network, recipe, _CUDA if cuda else _CPU):
        logits = (1 if is_16_bit else 2) * min(MOST_COMPILED_LOGITS, all_logits)
    slots_with_memory = sum(network.routes_vary or slot.blocks[0].attends for slot in route)
    memory = rows * slots_with_memory * keys * width if recipe.memory else 0
    return _FLOAT * (activations + logits + memory)


def model_footprint(
    architecture: Architecture,
    config: ModelConfig,
    vocabulary: int,
    recipe: TrainConfig,
    ranks: int,
) -> Footprint:
    model = outline(architecture, config, vocabulary)
    return training_footprint(model, model.default_route(), recipe, ranks)


def inference_footprint(networks: Sequence[Network], lengths: Lengths) -> Footprint:
    """The memory to hold all `networks` at once and run them in turn, as they are timed.

    Only the weights of those on the meta device count, since the others' are allocated already.
    """
    weights = caches = working = working_on_cuda = 0
    tokens = lengths.batch_size * lengths.segment
    for network in networks:
        config, size = network.config, size_of(network, lengths)
        weights += _FLOAT * size.parameters if network.device.type == "meta" else 0
        caches += 2 * size.cache_bytes if lengths.memory else 0  # Its buffer has twice the length.
        row = 4 * config.d_model + config.inner_width * (4 if config.activation == "swiglu" else 1)
        if config.positions == "relative" or any(b.explicit for b in network.each_block()):
            row += 3 * config.n_heads * lengths.keys  # The attention scores are materialised.
        if config.head == "tokens" and not isinstance(network.head, Head):
            row += network.vocabulary  # transformers holds all the logits.
        activations = _FLOAT * (tokens * row + lengths.segment * lengths.keys)
        logits = 2 * _FLOAT * min(MOST_LOGITS_ON_CUDA, tokens * network.vocabulary)
        working = max(working, activations)
        working_on_cuda = max(working_on_cuda, activations + logits)
    advice = "Lower eval.batch_size, profile.batch_size, eval.segment or eval.memory."
    return Footprint(weights, caches + working, advice, working_on_cuda=caches + working_on_cuda)


def available_bytes(device: torch.device) -> int:
    if stated := os.getenv("PARSEARCH_FREE_GB"):
        try:
            return int(float(stated) * 1e9)
        except (ValueError, OverflowError):
            raise InputError(f"PARSEARCH_FREE_GB must be a number, not '{stated}'.") from None
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def describe_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e6:,.1f} MB"
