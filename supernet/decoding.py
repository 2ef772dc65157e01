"""Decodes one token on a CPU, where an operation takes longer to start than to run.

So the small vectors are NumPy's, whose operations start several times as fast. Large matrix
products and attention stay with PyTorch and its threads, on the same memory. The caches are those
of `Network.transform`, so single tokens and segments may follow each other.

Shapes: d model width, H heads, G key-value heads, w head width, k keys.
"""

from typing import Any

import numpy as np
import torch
from scipy.special import erf, expit
from torch import Tensor, nn

from ..search_spaces import Block, rope
from ..search_spaces.blocks.attention.dense import Attention, ResidualAttention
from ..search_spaces.blocks.feed_forward import FeedForward
from ..search_spaces.blocks.recurrent.convolution import ShortConvolution
from ..search_spaces.windows import Window
from .inference import Int8Linear
from .network import Memory, Network, Route

_MOST_FOR_ONE_THREAD = 450_000  # weights: above about this many, OpenBLAS starts its threads


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


class _Linear:
    """Its output is overwritten by the next call.

    NumPy's product starts sooner, and on AMD's processors it runs up to three times as fast as
    MKL's. But it has threads of its own, so what is worth several threads stays with PyTorch.
    """

    def __init__(self, layer: Any) -> None:
        self.weight = layer.weight.detach()
        self.output, self.input = map(self.weight.new_empty, self.weight.shape)
        self.y, self.x, self.matrix = map(_array, (self.output, self.input, self.weight))
        self.bias = None if layer.bias is None else _array(layer.bias)
        self.is_large = self.weight.numel() > _MOST_FOR_ONE_THREAD

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self.x[:] = x
        if self.is_large:
            torch.mv(self.weight, self.input, out=self.output)
        else:
            np.dot(self.matrix, self.x, out=self.y)
        if self.bias is not None:
            self.y += self.bias
        return self.y


class _Norm:
    def __init__(self, norm: Any) -> None:
        self.centres, self.eps, self.gain = (
            isinstance(norm, nn.LayerNorm),
            norm.eps,
            _array(norm.weight),
        )
        self.bias = None if getattr(norm, "bias", None) is None else _array(norm.bias)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.centres:
            x = x - float(x.sum()) / len(x)
        y = x * self.gain
        y *= (float(x.dot(x)) / len(x) + self.eps) ** -0.5
        return y if self.bias is None else y + self.bias


class _Step:
    """A `Sublayer` on a vector (d,)."""

    def __init__(self, block: Any, slot: int, shared: "_Shared") -> None:
        self.block, self.slot, self.shared = block, slot, shared
        self.norm, self.pre = _Norm(block.norm), block.shape.norm == "pre"

    def transform(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x + self.transform(self.norm(x)) if self.pre else self.norm(x + self.transform(x))


class _FeedForward(_Step):
    def __init__(self, block: Any, slot: int, shared: "_Shared") -> None:
        super().__init__(block, slot, shared)
        self.expand, self.contract = _Linear(block.expand), _Linear(block.contract)
        self.activation, self.inner = block.shape.activation, len(self.contract.x)

    def transform(self, x: np.ndarray) -> np.ndarray:
        y = self.expand(x)
        if self.activation == "swiglu":
            gate = y[: self.inner]
            return self.contract(expit(gate) * gate * y[self.inner :])
        if self.activation == "gelu":
            return self.contract(0.5 * y * (1 + erf(y * 0.5**0.5)))
        return self.contract(np.maximum(y, 0))


class _Convolution(_Step):
    def __init__(self, block: Any, slot: int, shared: "_Shared") -> None:
        super().__init__(block, slot, shared)
        self.expand, self.out = _Linear(block.expand), _Linear(block.out)
        self.taps = _array(block.convolution.taps)

    def transform(self, x: np.ndarray) -> np.ndarray:
        input_gate, output_gate, value = self.expand(x).reshape(3, -1)
        earlier = self.shared.memory.caches[self.slot]["inputs"].buffer.numpy().reshape(-1, len(x))
        joined = np.concatenate([earlier, (input_gate * value)[None]])
        earlier[:] = joined[1:]
        return self.out(output_gate * (joined * self.taps).sum(0))


class _Attention(_Step):
    def __init__(self, block: Any, slot: int, shared: "_Shared") -> None:
        super().__init__(block, slot, shared)
        self.qkv, self.out = _Linear(block.qkv), _Linear(block.out)
        heads, groups, width = block.shape.n_heads, block.kv_heads, block.shape.head_width
        rows = self.qkv.y.reshape(-1, width)
        self.rotated = rows[: heads + groups]  # Q and K
        self.pairs = self.rotated.view(np.complex64)
        self.query, self.key, self.value = np.split(rows, [heads, heads + groups])
        self.grouped = torch.from_numpy(self.query).view(groups, -1, width)
        self.gains = None
        if block.shape.qk_norm:
            gains = [block.query_norm.weight] * heads + [block.key_norm.weight] * groups
            self.gains = _array(torch.stack(gains))

    def transform(self, x: np.ndarray) -> np.ndarray:
        block, shared = self.block, self.shared
        self.qkv(x)
        if self.gains is not None:
            squares = np.einsum("hw,hw->h", self.rotated, self.rotated)
            self.rotated *= (
                self.gains / np.sqrt(squares / block.shape.head_width + self.norm.eps)[:, None]
            )
        self.pairs *= shared.rotation
        self.query *= block.scale
        cache = shared.memory.caches[self.slot]
        keys, values = (
            self._extend(cache["keys"], self.key),
            self._extend(cache["values"], self.value),
        )
        scores = torch.bmm(self.grouped, torch.from_numpy(keys.transpose(0, 2, 1)))
        self._exchange(scores)
        heads = torch.bmm(scores.softmax(-1), torch.from_numpy(values))
        return self.out(heads.numpy().reshape(-1))

    def _extend(self, window: Window, row: np.ndarray) -> np.ndarray:
        """Append `row` (G, w), and return the rows (G, k, w) that this token sees."""
        assert window.buffer is not None
        if window.end < window.buffer.shape[-2]:
            rows = window.buffer.numpy()[0]
            rows[:, window.end] = row
            window.end += 1
        else:  # The buffer is full, so the window must move its rows.
            window.extend(torch.from_numpy(row[None, :, None]))
            rows = window.buffer.numpy()[0]
        return rows[:, window.end - self.shared.keys : window.end]

    def _exchange(self, scores: Tensor) -> None:
        """As `ResidualAttention.exchange`, in place, on scores (G, H / G, k)."""
        shared = self.shared
        if not shared.carries:
            return
        own = scores.numpy().reshape(-1, shared.keys)
        if self.block.reads_scores and shared.depth:
            own[: len(shared.scores)] += shared.scores[: len(own)]
            shared.depth += 1
        else:
            shared.depth = 1
        shared.scores = own[: self.block.model_heads].copy()
        if getattr(self.block.options, "mean", False):
            own /= shared.depth


class _Shared:
    """What the blocks of one token have in common."""

    rotation: np.ndarray  # (w / 2,): RoPE at this position, as complex numbers
    keys: int  # k
    scores: np.ndarray  # (H, k): carried to an `r`, and summed over `depth` blocks
    depth: int

    def __init__(self, memory: Memory, carries: bool) -> None:
        self.memory, self.carries = memory, carries


_STEPS: dict[type[Block], type[_Step]] = {
    Attention: _Attention,
    ResidualAttention: _Attention,
    FeedForward: _FeedForward,
    ShortConvolution: _Convolution,
}


class TokenDecoder:
    """As `network.transform` for an input (1, 1, d), behind a cache that is not empty."""

    def __init__(self, network: Network, memory: Memory, route: Route) -> None:
        blocks = [
            (slot, own.blocks[0]) for slot, own in enumerate(route) if not own.blocks[0].skips
        ]
        self.shared = _Shared(memory, any(block.reads_scores for _, block in blocks))
        self.steps: list[Any] = [
            _STEPS[type(block)](block, slot, self.shared) for slot, block in blocks
        ]
        if not isinstance(network.final_norm, nn.Identity):
            self.steps.append(_Norm(network.final_norm))
        config = network.config
        self.frequencies = _array(rope.angles(torch.ones(1), config.head_width, config.rope_base))[
            0
        ]

    @staticmethod
    def suits(network: Network, memory: Memory, route: Route) -> bool:
        config, table = network.config, network.embedding.tables[0]
        return (
            table.is_cpu
            and table.dtype == torch.float32
            and memory.cached
            and config.positions == "rotary"
            and not (config.encoder or config.admin)
            and all(own.weights is None for own in route)
            and all(own.blocks[0].skips or type(own.blocks[0]) in _STEPS for own in route)
            and not any(isinstance(layer, Int8Linear) for layer in network.modules())
        )

    def __call__(self, embedded: Tensor) -> Tensor:
        shared, memory = self.shared, self.shared.memory
        most = memory.span.memory + (not memory.span.same_length)
        shared.keys, shared.depth = min(memory.seen + 1, most), 0
        shared.rotation = np.exp(1j * memory.seen * self.frequencies).astype(np.complex64)
        x = _array(embedded)[0, 0]
        for step in self.steps:
            x = step(x)
        memory.advance(1)
        return torch.from_numpy(x[None, None])
