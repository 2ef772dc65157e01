"""The base of recurrent blocks, which carries their state from one segment to the next.

Shapes: B batch, n tokens in this segment, d model width.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...windows import Window
from ..base import Context, State, Sublayer


class Recurrent(Sublayer):
    """A subclass writes `state_shapes` and `scan`, and builds the output projection `out`.

    In training the state is detached between segments: truncated backpropagation through time.
    In an encoder the one block runs in both directions, and `out` gets both results side by side.
    """

    attends = recurrent = True

    out: torch.nn.Linear  # from `directions` times the width of `scan`'s output

    @property
    def directions(self) -> int:
        return 2 if self.shape.encoder else 1

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor of the state, without the axis B."""
        raise NotImplementedError

    def scan(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """(B, n, d) to (B, n, ·), and the state after it. An empty `state` stands for zeros."""
        raise NotImplementedError

    def scan_padded(self, x: Tensor, real: Tensor) -> Tensor:
        """`scan` from zeros, where the tokens that `real` (B, n) leaves out may come first."""
        return self.scan(x * real[..., None], {})[0]

    def transform(self, x: Tensor, context: Context) -> Tensor:
        if self.shape.encoder:
            return self.out(self._both_ways(x, context.placement.arrangement.real))
        y, state = self.scan(x, self._state_before(context))
        if context.cache is not None:
            for name, part in state.items():
                # One row of a KV cache with one head, which ONNX and CUDA graphs then carry too.
                row = part.detach().flatten(1)[:, None, None].clone()
                context.cache.setdefault(name, Window(1)).hold(row)
        elif context.state is not None:
            # Copied, since a view would keep the whole segment alive.
            context.state = {name: part.detach().clone() for name, part in state.items()}
        return self.out(y)

    def _state_before(self, context: Context) -> State:
        if cache := context.cache:
            shapes = self.state_shapes().items()
            return {name: _last_row(cache[name]).unflatten(1, shape) for name, shape in shapes}
        if context.state:
            return context.state
        if context.past is None:
            return {}
        # In a supernet another block had this slot, so the state starts where the memory does.
        # That is not under no_grad, in which autocast would cache weights without a gradient.
        return {k: v.detach() for k, v in self.scan(self.prepare(context.past), {})[1].items()}

    def _both_ways(self, x: Tensor, real: Tensor | None) -> Tensor:
        x = torch.cat([x, x.flip(1)])
        if real is None:
            y = self.scan(x, {})[0]
        else:
            y = self.scan_padded(x, torch.cat([real, real.flip(1)]))
        forward, backward = y.unflatten(0, (2, -1)).unbind(0)
        return torch.cat([forward, backward.flip(1)], -1)

    def cache_size(self, keys: int) -> int:
        return sum(map(math.prod, self.state_shapes().values()))


def _last_row(window: Window) -> Tensor:
    """(B, size). An ONNX graph's first call gets a cache without rows, which stands for zeros."""
    rows = window.rows
    return (pad(rows, (0, 0, 1, 0)) if torch.compiler.is_compiling() else rows)[:, 0, -1]
