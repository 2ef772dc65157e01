"""A Transformer from which single sublayers have been removed. It needs transformers alone.

`config.sublayers` lists what is left: `s` for attention, `f` for feed-forward. There is one stock
layer for each `s`, so the key-value cache has no gaps. That layer also holds the first `f` behind
it, if there is one; any others hang on it as `after`, and those before all attention as `before`.
"""

import copy
from functools import cache
from typing import Any

import transformers
from torch import Tensor, nn

FORMAT_VERSION = 1
PREFIX = "Pruned"

# A layer's feed-forward is two modules. With the last pair, the second adds the residual itself.
_PARTS = ("ln_2", "mlp"), ("post_attention_layernorm", "mlp"), ("intermediate", "output")


def feed_forward_parts(layer: nn.Module) -> tuple[str, str]:
    return next(parts for parts in _PARTS if hasattr(layer, parts[0]))


class FeedForward(nn.Module):
    """A layer's feed-forward sublayer, with its norm and residual."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        parts = feed_forward_parts(layer)
        self.first, self.second = (getattr(layer, name) for name in parts)
        self.post_norm = parts == _PARTS[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x) if self.post_norm else x + self.second(self.first(x))


class Removed(nn.Module):
    """In place of a feed-forward's second module, it leaves the residual as it is."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return x.new_zeros(()) if residual is None else residual


def _run_before(layer: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer.before(given[0]), *given[1:]


def _run_after(layer: Any, given: tuple[Any, ...], output: Tensor) -> Tensor:
    return layer.after(output)


def _rearrange(model: Any) -> None:
    if model.config.sublayers_version > FORMAT_VERSION:
        raise ValueError("This model has a newer format than its code. Upgrade parsearch.")
    layers = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    leading, *counts = map(len, model.config.sublayers.split("s"))

    def copies(count: int) -> nn.Sequential:
        # The config stays shared, or later changes to it would not reach the copies.
        shared = {id(model.config): model.config}
        return nn.Sequential(*(copy.deepcopy(pattern, dict(shared)) for _ in range(count)))

    pattern = FeedForward(layers[0])
    if leading:
        layers[0].before = copies(leading)
        layers[0].register_forward_pre_hook(_run_before)
    for layer, count in zip(layers, counts, strict=True):
        if count > 1:
            layer.after = copies(count - 1)
            layer.register_forward_hook(_run_after)
        elif count == 0:
            first, second = feed_forward_parts(layer)
            setattr(layer, first, nn.Identity())
            setattr(layer, second, Removed())


@cache
def pruned_class(name: str) -> Any:
    """The pruned twin of the model or config class `name` in transformers."""
    stock = getattr(transformers, name)
    if name.endswith("Config"):
        # A type of its own, so that no loader takes it for the stock model and fills the gaps.
        members: dict[str, Any] = {"model_type": f"pruned_{stock.model_type}"}
    else:

        def build(self: Any, config: Any) -> None:
            stock.__init__(self, config)
            _rearrange(self)

        members = {"__init__": build, "config_class": pruned_class(stock.config_class.__name__)}
    return type(PREFIX + name, (stock,), {"__module__": __name__, **members})


def __getattr__(name: str) -> Any:
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    return pruned_class(name.removeprefix(PREFIX))
