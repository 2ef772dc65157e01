"""A transformers model's sublayers as blocks. They run the model's own modules, and change none.

Shapes: B rows, n tokens, d model width.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...search_spaces import Block, Context
from ...search_spaces.config import Shape
from . import modeling_pruned
from .modeling_pruned import Sublayer, matrix_of
from .sliding import sliding_kernel

FIRST_TOKENS = 4  # on which a pretrained head may park its attention

# What the model passes to a mixer beside the hidden states, by position and by name.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class PretrainedBlock(Block):
    """One sublayer, with its norms and its residual connection.

    `arguments(n)` gives a mixer its mask and positions for rows of n tokens. They come from the
    model itself, so a block needs no context.
    """

    sparse = True  # The network need not build a mask for it.

    def __init__(
        self, sublayer: Sublayer, shape: Shape, arguments: Callable[[int], Arguments]
    ) -> None:
        super().__init__(shape, self.Options())
        self.sublayer = sublayer
        self.parts = nn.ModuleList(sublayer.parts)
        self.arguments = arguments

    def flops(self, keys: int) -> int:
        return sum(2 * matrix_of(layer).numel() for layer in self.sublayer.matrices)


class PretrainedFeedForward(PretrainedBlock):
    letter = "f"
    name = "feed-forward"

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        parts = self.sublayer.parts
        return modeling_pruned.FeedForward(parts)(x) if len(parts) > 1 else parts[0](x, None)


class PretrainedConvolution(PretrainedBlock):
    letter = "c"
    name = "gated short convolution"
    attends = recurrent = True

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        args, kwargs = self.arguments(x.shape[1])
        norm, convolution = self.sublayer.parts
        return x + convolution(norm(x), *args, **kwargs)


class PretrainedAttention(PretrainedBlock):
    letter = "s"
    name = "self-attention"
    attends = True

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        args, kwargs = self.arguments(x.shape[1])
        parts = self.sublayer.parts
        if len(parts) == 1:  # As in BERT, the module has its norm and residual connection inside.
            output = parts[0](x, *args, **kwargs)
            return output[0] if isinstance(output, tuple) else output
        if isinstance(parts[1], nn.LayerNorm):  # Post-norm.
            return parts[1](x + parts[0](x, *args, **kwargs)[0])
        norm, attention, *output_norms = parts
        return x + nn.Sequential(*output_norms)(attention(norm(x), *args, **kwargs)[0])

    def flops(self, keys: int) -> int:
        return super().flops(keys) + 4 * self.sublayer.width * keys

    def cache_size(self, keys: int) -> int:
        heads, kv_heads = self.sublayer.heads
        return 2 * keys * self.sublayer.width * kv_heads // heads


class WindowedAttention(PretrainedAttention):
    """Attention over the last `window` tokens and the `first_tokens`. With no window, over all."""

    window: int | None = None
    first_tokens = 0

    @classmethod
    def like(
        cls, block: Any, window: int | None = None, first_tokens: int = 0
    ) -> "WindowedAttention":
        """On the weights of the attention `block`."""
        windowed = cls(block.sublayer, block.shape, block.arguments)
        windowed.window, windowed.first_tokens = window, first_tokens
        return windowed

    def at(self, positions: Tensor | None, widest: int | None = None) -> "WindowedAttention":
        """For tokens at these rising `positions` (n,), and with a window of `widest` at most."""
        if positions is None:
            return self
        args, kwargs = self.arguments(int(positions[-1]) + 1)
        turns = tuple(part[:, positions] for part in kwargs["position_embeddings"])
        window = self.window and min(self.window, widest or self.window)
        moved = self.like(self, window, self.first_tokens)
        moved.arguments = lambda _: (args, kwargs | {"position_embeddings": turns})
        return moved

    def forward(self, x: Tensor, context: Context | None = None, observe: Any = None) -> Tensor:
        args, kwargs = self.arguments(x.shape[1])
        reach = {"window": self.window, "first_tokens": self.first_tokens}
        norm, attention, *output_norms = self.sublayer.parts
        with sliding_kernel(attention.config):
            output, _ = attention(norm(x), *args, **kwargs, **reach, observe=observe)
        return x + nn.Sequential(*output_norms)(output)

    def flops(self, keys: int) -> int:
        return super().flops(min(keys, self.window or keys))

    def cache_size(self, keys: int) -> int:
        return super().cache_size(min(keys, self.window or keys))


BLOCKS: dict[str, type[PretrainedBlock]] = {
    block.letter: block
    for block in (PretrainedAttention, PretrainedConvolution, PretrainedFeedForward)
}
