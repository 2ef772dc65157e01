"""Fast inference: copies with 16-bit or 8-bit weights, and CUDA graphs."""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..search_spaces.errors import InputError, suggest
from ..search_spaces.windows import ShiftingWindow, Window
from .config import PRECISIONS, Precision
from .network import N, Network
from .route import Memory, Route

_WARM_UP = 2  # steps before a CUDA graph is captured, in which libraries set themselves up


def for_inference(network: N, precision: Precision = "float32") -> N:
    """A frozen copy in evaluation mode, at this precision. It shares the unchanged weights.

    "int8" applies to the blocks' linear layers. Such a copy cannot be moved or saved.
    """
    require_precision(precision, network.device)
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision)
    # deepcopy takes what it finds in its memo, by the original's id, in place of a copy.
    memo: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        for weight in network.parameters()
    }
    memo |= {id(b): b.to(dtype) for b in network.buffers() if b.is_floating_point()}
    if precision == "int8":
        layers = [layer for layer in network.blocks.modules() if type(layer) is nn.Linear]
        memo |= {id(layer): Int8Linear(layer) for layer in layers}
    return copy.deepcopy(network, memo).eval()


def require_precision(precision: str, device: torch.device) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"There is no precision '{precision}'. {suggest(precision, PRECISIONS)}")
    if precision == "int8" and not (device.type == "cpu" and _has_int8()):
        raise InputError(
            "int8 needs an x86 CPU, and a PyTorch with FBGEMM's kernels. Use bfloat16 or float32."
        )


class Int8Linear(nn.Module):
    """Dynamic quantization, with per-channel scales for weights and per-token ones for inputs.

    One scale for a whole segment would let later tokens change earlier outputs.
    It uses FBGEMM through PyTorch's deprecated quantized tensors. Their successor, torchao, takes
    over twenty times as long on a CPU with AVX2.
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
    """The size of all weights, the quantized ones included."""
    quantized = [layer for layer in network.modules() if isinstance(layer, Int8Linear)]
    biases = [layer.bias for layer in quantized if layer.bias is not None]
    plain = sum(tensor.nbytes for tensor in (*network.parameters(), *biases))
    return plain + sum(layer.weight_bytes for layer in quantized)


@cache
def _has_int8() -> bool:
    """The kernels differ between builds of PyTorch, so they are tried before they are used."""
    with torch.random.fork_rng([]), torch.no_grad():
        layer, x = nn.Linear(32, 32), torch.randn(1, 2, 32)
        try:
            return torch.allclose(Int8Linear(layer)(x), layer(x), atol=0.05)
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
        self.offset = torch.zeros((), dtype=torch.long, device=x.device)
        self.step: Callable[[], Tensor] = self._compute
        self.calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        """As `network.transform`. The next call overwrites the result."""
        self.input.copy_(x)
        self.offset.fill_(self.memory.seen - self.memory.span.memory)
        if self.calls == _WARM_UP and x.is_cuda:
            self.step = self._capture()
        self.calls += 1
        self.memory.advance(x.shape[1])
        return self.step()

    def _compute(self) -> Tensor:
        span = self.memory.span
        fixed = Memory(span, True, span.memory, caches=self.caches, forgotten=self.offset)
        return self.network.transform(self.input, fixed, self.route)

    def _capture(self) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.input.device), torch.cuda.graph(graph):
            output = self._compute()  # Nothing runs during the capture.

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
