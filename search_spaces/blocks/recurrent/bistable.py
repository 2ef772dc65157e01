"""nBRC, the neuromodulated bistable recurrent cell.

Vecoven et al., "A bio-inspired bistable recurrent cell allows for long-lasting memory", 2020,
arXiv:2006.05252.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...config import Shape
from ..base import State, register
from .base import Recurrent


@register
class Bistable(Recurrent):
    letter = "b"
    name = "bistable recurrent cell"
    traceable = False
    replayable = True

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__(shape, options)
        width = shape.d_model
        self.gates = nn.Linear(width, 2 * width, shape.bias)
        self.drive = nn.Linear(width, width, bias=False)
        self.feedback = nn.Parameter(torch.empty(width, 2 * width))
        self.out = nn.Linear(self.directions * width, width, shape.bias)

    def initialise(self, shared: dict[Any, Any]) -> None:
        for matrix in *self.gates.weight.chunk(2), self.drive.weight, *self.feedback.chunk(2, 1):
            nn.init.xavier_uniform_(matrix.detach())

    def matrices(self) -> list[Tensor]:
        return [*super().matrices(), self.feedback]

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"state": (self.shape.d_model,)}

    def scan(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        states = self._run(x, state.get("state"), None)
        return states, {"state": states[:, -1]}

    def scan_padded(self, x: Tensor, real: Tensor) -> Tensor:
        return self._run(x, None, real)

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

    def activations(self, queries: int, keys: int) -> int:
        return self.directions * 10 * self.shape.d_model * queries
