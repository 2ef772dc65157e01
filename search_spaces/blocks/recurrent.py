"""nBRC, the neuromodulated bistable recurrent cell. In inference, its state is its cache.

Vecoven et al., "A bio-inspired bistable recurrent cell allows for long-lasting memory", 2020,
arXiv:2006.05252.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..config import Shape
from ..windows import Window
from .base import Context, Sublayer, register


@register
class Bistable(Sublayer):
    """In an encoder, the one cell runs in both directions."""

    letter = "b"
    name = "bistable recurrent cell"
    attends = True
    traceable = False
    replayable = True

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__(shape, options)
        width = shape.d_model
        self.gates = nn.Linear(width, 2 * width)
        self.drive = nn.Linear(width, width, bias=False)
        self.feedback = nn.Parameter(torch.empty(width, 2 * width))
        self.directions = 2 if shape.encoder else 1
        self.out = nn.Linear(self.directions * width, width)

    def initialise(self, shared: dict[Any, Any]) -> None:
        for matrix in *self.gates.weight.chunk(2), self.drive.weight, *self.feedback.chunk(2, 1):
            nn.init.xavier_uniform_(matrix.detach())

    def transform(self, x: Tensor, context: Context) -> Tensor:
        if self.shape.encoder:
            real = context.placement.arrangement.real
            # Backwards, the padding comes first, and must leave the state at 0.
            live = None if real is None else torch.cat([real, real.flip(1)])
            forward, backward = self._run(torch.cat([x, x.flip(1)]), None, live).chunk(2)
            return self.out(torch.cat([forward, backward.flip(1)], -1))
        cache = {} if context.cache is None else context.cache
        length = x.shape[1]
        if context.past is not None:  # Without a cache, the state starts where the memory does.
            x = torch.cat([self.prepare(context.past), x], 1)
        states = self._run(x, cache["state"].rows[:, 0] if cache else None, None)
        cache.setdefault("state", Window(1)).extend(states[:, -1:].detach())
        return self.out(states[:, -length:])

    def _run(self, x: Tensor, state: Tensor | None, live: Tensor | None) -> Tensor:
        """(B, t, d) to the state after each token. `live` (B, t) is False for padding."""
        gates, drives = self.gates(x).unbind(1), self.drive(x).unbind(1)
        if state is None:
            state = torch.zeros_like(drives[0])
        states = []
        for step, (gate, drive) in enumerate(zip(gates, drives, strict=True)):
            gain, keep = torch.addmm(gate, state, self.feedback).chunk(2, 1)
            new = torch.addcmul(drive + state, gain.tanh(), state).tanh()
            state = new.lerp(state.to(new.dtype), keep.sigmoid().to(new.dtype))
            if live is not None:
                # A state of 0 may be unstable, so no gradient must run back through the padding.
                state = state * live[:, step, None]
            states.append(state)
        return torch.stack(states, 1)

    def flops(self, keys: int) -> int:
        return self.directions * 12 * self.shape.d_model**2

    def cache_size(self, keys: int) -> int:
        return self.shape.d_model

    def activations(self, queries: int, keys: int) -> int:
        return self.directions * 10 * self.shape.d_model * keys
