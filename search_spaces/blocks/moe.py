"""A mixture of experts with top-2 routing: each token goes through two of the feed-forwards.

An expert has no capacity limit: with one, a token's output would depend on later tokens.

Lepikhin et al., "GShard: Scaling Giant Models with Conditional Computation and Automatic Sharding",
2020, arXiv:2006.16668.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from ..config import Shape
from ..layers import activation, expansion
from .base import Block, Context, Sublayer, register


@register
class Experts(Sublayer):
    letter = "m"
    name = "mixture of experts"
    traceable = False

    class Options(Block.Options):
        experts: int = Field(default=4, ge=2, le=1024)
        inner: int | None = Field(default=None, ge=1, le=2**20)  # default: half the model's d_inner
        balance: float = Field(default=0.01, ge=0)  # the weight of the load-balancing loss

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        width = shape.d_model
        self.inner = options.inner or max(1, shape.inner_width // 2)
        self.router = nn.Linear(width, options.experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(
                expansion(shape, self.inner),
                activation(shape),
                nn.Dropout(shape.dropout),
                nn.Linear(self.inner, width, shape.bias),
            )
            for _ in range(options.experts)
        )

    def transform(self, x: Tensor, context: Context) -> Tensor:
        rows = x.flatten(0, 1)
        gates = self.router(rows).softmax(-1)
        best, chosen = gates.topk(2)
        if self.training:
            context.penalise(self._balancing_loss(gates, chosen[:, 0], context))
        # Sort the (token, expert) pairs by expert, run each expert once, and undo the sort.
        order = chosen.flatten().argsort(stable=True)
        sizes = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        groups = zip(self.experts, rows.index_select(0, order // 2).split(sizes), strict=True)
        outputs = torch.cat([expert(group) for expert, group in groups if len(group)])
        pairs = outputs.index_select(0, order.argsort()).unflatten(0, (-1, 2))
        return (pairs * (best / best.sum(1, keepdim=True))[..., None]).sum(1).view_as(x)

    def _balancing_loss(self, gates: Tensor, first: Tensor, context: Context) -> Tensor:
        """The auxiliary loss. It equals `balance` if all experts are chosen first equally often."""
        if (real := context.placement.arrangement.real) is not None:
            gates, first = gates[real.flatten()], first[real.flatten()]
        shares = first.bincount(minlength=len(self.experts)) / len(first)
        return self.options.balance * len(self.experts) * (shares * gates.mean(0)).sum()

    def flops(self, keys: int) -> int:
        matrices = 3 if self.shape.activation == "swiglu" else 2  # in each of the two experts
        return 2 * self.shape.d_model * (len(self.experts) + 2 * matrices * self.inner)

    def activations(self, queries: int, keys: int) -> int:
        saved = 4 if self.shape.activation == "swiglu" else 1
        return queries * (6 * self.shape.d_model + 2 * saved * self.inner)
