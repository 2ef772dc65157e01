"""Fast inference: copies with packed, 16-bit or 8-bit weights, and CUDA graphs."""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..search_spaces.errors import InputError, suggest
from ..search_spaces.windows import ShiftingWindow, Window
from .config import PRECISIONS, Precision
from .heads import Head
from .network import Memory, N, Network, Route

# Below this many weights, a call of oneDNN costs more than its product saves.
_LEAST_PACKED = 2**16
_WARM_UP = 2  # steps before a CUDA graph is captured, in which libraries set themselves up


def for_inference(network: N, precision: Precision = "float32", *, pack: bool = True) -> N:
    """A faster copy that cannot be trained, moved or saved. It shares the unchanged weights.

    In float32 the outputs are the same up to rounding. "int8" applies to the blocks' matrices.
    Packed weights suit a KV cache. A memory that is not `cached` has to unpack them.
    """
    require_precision(precision, network.device)
    on_cpu = network.device.type == "cpu"
    halves = {"bfloat16": torch.bfloat16, "float16": torch.float16}
    dtype = halves.get(precision, network.embedding.tables[0].dtype)
    packs = pack and on_cpu and dtype == torch.float32 and _has_packing()
    # The memo for deepcopy, which takes what it finds here in place of a copy.
    stand_ins: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        for weight in network.parameters()
    }
    stand_ins |= {id(b): b.to(dtype) for b in network.buffers() if b.is_floating_point()}
    for layer in network.blocks.modules():
        if type(layer) is nn.Linear and precision == "int8":
            stand_ins[id(layer)] = Int8Linear(layer)
        elif type(layer) is nn.Linear and packs and layer.weight.numel() >= _LEAST_PACKED:
            stand_ins[id(layer)] = PackedLinear(layer)
    fast = copy.deepcopy(network, stand_ins).eval()
    # The head's tables stay unpacked: the embedding reads them too.
    if packs and isinstance(fast.head, Head):
        fast.head.product = _few_rows_product
    return fast


def require_precision(precision: str, device: torch.device) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"There is no precision '{precision}'. {suggest(precision, PRECISIONS)}")
    if precision == "int8" and not (device.type == "cpu" and _has_int8()):
        raise InputError(
            "int8 needs an x86 CPU, and a PyTorch with FBGEMM's kernels. Use bfloat16 or float32."
        )


class PackedLinear(nn.Module):
    """Keeps its weights in oneDNN's layout, which a plain product builds again on every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64)
        self.bias = None if layer.bias is None else layer.bias.detach()
        self.weight_bytes = layer.weight.nbytes

    @property
    def weight(self) -> Tensor:
        return self.packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return onednn_product(x, self.packed, self.bias)


class Int8Linear(nn.Module):
    """Dynamic quantization, with per-channel scales for weights and per-token ones for inputs.

    One scale for a whole segment would let later tokens change earlier outputs.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach().float()
        # Seven bits, because without VNNI the kernel adds pairs of products in 16 bits.
        scales = weight.abs().amax(1).double().clamp(min=1e-12) / 63
        zeros = torch.zeros(len(weight), dtype=torch.long)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deprecated")
            rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(rounded, None)
        self.product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        self.bias = None if layer.bias is None else layer.bias.detach()
        self.weight_bytes = weight.numel() + 4 * len(weight)

    @property
    def weight(self) -> Tensor:
        return torch.ops.quantized.linear_unpack(self.packed)[0].dequantize()

    def forward(self, x: Tensor) -> Tensor:
        scale = x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)
        y = self.product(x / scale, 1 / 127, 128, self.packed)
        return y.mul_(scale) if self.bias is None else torch.addcmul(self.bias, y, scale)


def weight_bytes(network: Network) -> int:
    packed = [m for m in network.modules() if isinstance(m, PackedLinear | Int8Linear)]
    biases = [layer.bias for layer in packed if layer.bias is not None]
    return sum(m.weight_bytes for m in packed) + sum(
        tensor.nbytes for tensor in (*network.parameters(), *biases)
    )


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _few_rows_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With few rows and a large table, oneDNN is about twice as fast as the default library."""
    few = 0 < x.numel() <= 128 * x.shape[-1] and weight.numel() >= 16 * _LEAST_PACKED
    return onednn_product(x, weight, bias) if few else linear(x, weight, bias)


@cache
def _has_packing() -> bool:
    return _works(PackedLinear, 1e-5)


@cache
def _has_int8() -> bool:
    return _works(Int8Linear, 0.05)


def _works(replacement: type[nn.Module], tolerance: float) -> bool:
    """These kernels differ between builds of PyTorch, so they are tried before they are used."""
    with torch.random.fork_rng([]), torch.no_grad():
        layer, x = nn.Linear(32, 32), torch.randn(1, 2, 32)
        try:
            return torch.allclose(replacement(layer)(x), layer(x), atol=tolerance)
        except (AttributeError, RuntimeError):
            return False


class Replay:
    """Runs steps of the shape of `x` as a CUDA graph. It takes over a full KV cache, `memory`.

    On other devices it runs the same step without capturing it.
    Steps of other shapes may still go through the network itself, with the same memory.
    """

    def __init__(self, network: Network, memory: Memory, route: Route, x: Tensor) -> None:
        self.network = network
        self.memory = memory
        self.route = route
        for slot_cache in memory.caches.values():
            for name, kept in slot_cache.items():
                if type(kept) is Window:
                    slot_cache[name] = ShiftingWindow(kept.keep, kept.rows.clone())
        # Dicts of its own keep alive what the graph reads, even if a block replaces it later.
        self.caches = {slot: dict(slot_cache) for slot, slot_cache in memory.caches.items()}
        self.input = torch.empty_like(x)
        self.forgotten = torch.zeros((), dtype=torch.long, device=x.device)
        self.step: Callable[[], Tensor] = self._compute
        self.calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        """As `network.transform`. The next call overwrites the result."""
        self.input.copy_(x)
        self.forgotten.fill_(self.memory.seen - self.memory.span.memory)
        if self.calls == _WARM_UP and x.is_cuda:
            self.step = self._capture()
        self.calls += 1
        self.memory.advance(x.shape[1])
        return self.step()

    def _compute(self) -> Tensor:
        span = self.memory.span
        fixed = Memory(span, True, span.memory, caches=self.caches, forgotten=self.forgotten)
        return self.network.transform(self.input, fixed, self.route)

    def _capture(self) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.input.device), torch.cuda.graph(graph):
            output = self._compute()  # Nothing runs during the capture.

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
