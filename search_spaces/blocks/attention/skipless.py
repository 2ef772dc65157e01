"""Simplified blocks: attention that starts as the identity needs no residual connection.

Shaped attention weighs the values with a·I + b·A - c·C, where A is the softmax and C is uniform
over the visible keys. The gains a, b and c are the parameters `own`, `attended` and `centred`.

He and Hofmann, "Simplifying Transformer Blocks", 2023, arXiv:2311.01906.
"""

from typing import Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import linear

from ...config import Shape
from ...layers import activation, build_norm, expansion
from ..base import Block, Context, register
from .dense import AttentionVariant


@register
class Skipless(AttentionVariant):
    letter = "k"
    name = "skipless attention"
    any_mask = True
    family = None
    standard_qkv = False

    class Options(Block.Options):
        # sas and sasp (its parallel form) include a feed-forward, and have no value or output
        # matrix. shaped and skipinit (without C) replace an `s`, and start those two orthogonal.
        form: Literal["sas", "sasp", "shaped", "skipinit"] = "sas"
        values: bool = False  # for the first block: values through a·I + b·W
        gain: float = Field(default=0.1, gt=0)  # the feed-forward's initial gain

        @model_validator(mode="after")
        def _check_form(self) -> "Skipless.Options":
            if not self.form.startswith("sas") and (self.values or self.gain != 0.1):
                raise ValueError("values and gain are for the forms sas and sasp")
            return self

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        width = shape.d_model
        skipinit = options.form == "skipinit"
        self.norm = build_norm(shape, "rms")
        self.shortcut = None
        # Each kind of gain is a 1-D tensor of its own, so that it gets no weight decay.
        self.own = nn.Parameter(torch.ones(shape.n_heads))
        self.attended = nn.Parameter(torch.full([shape.n_heads], 0.0 if skipinit else 1.0))
        self.centred = None if skipinit else nn.Parameter(torch.ones(shape.n_heads))
        self.gain = nn.Parameter(torch.ones(1))
        if self.whole:
            self.out = nn.Identity()  # type: ignore[assignment]
            self.expand = expansion(shape, shape.inner_width)
            self.activation = activation(shape)
            self.contract = nn.Linear(shape.inner_width, width, shape.bias)
            self.forward_gain = nn.Parameter(torch.full([1], options.gain))
        if options.form == "sas":
            self.second_norm = build_norm(shape, "rms")
            self.skip_gain = nn.Parameter(torch.ones(1))
        if options.values:
            self.value_change = nn.Parameter(torch.zeros(width, width))
            self.value_gains = nn.Parameter(torch.ones(2))

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if shape.n_heads * shape.head_width != shape.d_model:
            return "its heads must pass the input on, so together they must be as wide as d_model"
        return super().objection(options, shape)

    @property
    def whole(self) -> bool:
        """Whether it is a whole layer, with its own feed-forward."""
        return self.options.form.startswith("sas")

    def projections(self) -> str:
        return "qk" if self.whole else "qkv"

    def initialise(self, shared: dict[Any, Any]) -> None:
        weight = self.qkv.weight.detach()
        if self.centred is not None:  # With zero queries A equals C, and the two cancel.
            weight[: self.width].zero_()
        if not self.whole:
            nn.init.orthogonal_(weight[-self.width :])
            nn.init.orthogonal_(self.out.weight)

    def prepare(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        prepared = self.prepare(x)
        y = self.gain * self.transform(prepared, context)
        if self.options.form == "sas":
            return self.skip_gain * y + self._feed_forward(self.second_norm(y))
        return y + self._feed_forward(prepared) if self.whole else y

    def transform(self, x: Tensor, context: Context) -> Tensor:
        query, key, *projected = self._project(x, context)
        placement = context.placement
        if projected:
            [value] = projected
        else:
            past = None if context.past is None else self._values(self.prepare(context.past))
            value = self._with_memory("values", self._values(x), past, context)
        attended = self.attend(query, key, value.to(key.dtype), context)
        heads = self.own[:, None, None] * value[:, :, -placement.queries :]
        heads = heads + self.attended[:, None, None] * attended
        if self.centred is not None:
            heads = heads - self.centred[:, None, None] * _visible_mean(value, context)
        return self._merge(heads)

    def _values(self, x: Tensor) -> Tensor:
        if self.options.values:
            x = self.value_gains[0] * x + self.value_gains[1] * linear(x, self.value_change)
        return x.unflatten(-1, (self.shape.n_heads, -1)).transpose(1, 2)

    def _feed_forward(self, x: Tensor) -> Tensor:
        inner = self.activation(self.expand(x))
        return self.forward_gain * self.drop(self.contract(self.drop(inner)))

    def flops(self, keys: int) -> int:
        values = 2 * self.width**2 if self.options.values else 0
        products = 3 if self.relative else 2
        return Block.flops(self, keys) + values + 2 * self.width * keys * products

    def activations(self, queries: int, keys: int) -> int:
        inner = self.shape.inner_width if self.whole else 0
        return super().activations(queries, keys) + queries * (inner + 4 * self.width)


def _visible_mean(value: Tensor, context: Context) -> Tensor:
    """C·V, for values (B, H, k, w)."""
    placement = context.placement
    if not placement.plainly_causal:
        return placement.mask.softmax(-1).to(value.dtype) @ value
    counts = torch.arange(1, placement.keys + 1, device=value.device)
    return value.cumsum(2) / counts[:, None]
