"""A Transformer whose sublayers were removed or narrowed one by one. It needs transformers alone.

`config.sublayers` lists what is left: the mixers `s` (attention) and `c` (convolution), and `f`
(feed-forward). There is one stock layer for each mixer, so the cache has no gaps. That layer also
holds the first `f` behind it, if there is one; any others hang on it as `after`, and those before
all mixers as `before`. `config.sublayer_widths`, if it is there, has the inputs of each one's last
matrix.
"""

import copy
import re
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

FORMAT_VERSION = 2  # Version 1 has no widths.
PREFIX = "Pruned"

# The modules of a layer's mixer and of its feed-forward. The first entry that a layer has counts.
_LAYERS = (
    (("ln_1", "attn"), ("ln_2", "mlp")),
    (("operator_norm", "conv"), ("ffn_norm", "feed_forward")),
    (("operator_norm", "self_attn"), ("ffn_norm", "feed_forward")),
    (
        ("input_layernorm", "self_attn", "post_attention_layernorm"),
        ("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
    ),
    (("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp")),
    (("attn_norm", "attn"), ("mlp_norm", "mlp")),
    (("attention", "sa_layer_norm"), ("ffn", "output_layer_norm")),  # Post-norm.
    (("attention",), ("intermediate", "output")),  # Post-norm: these add the residual themselves.
)
_HEADS = (
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
)
FEED_FORWARD_PARTS = "first", "second", "third"


def part_names(layer: nn.Module) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return next((m, f) for m, f in _LAYERS if all(hasattr(layer, name) for name in m + f))


class FeedForward(nn.ModuleDict):
    """A feed-forward sublayer, with its norms and residual connection."""

    def __init__(self, parts: list[nn.Module]) -> None:
        super().__init__(dict(zip(FEED_FORWARD_PARTS, parts, strict=False)))
        self.post_norm = hasattr(parts[1], "LayerNorm")

    def forward(self, x: Tensor) -> Tensor:
        if self.post_norm:
            return self["second"](self["first"](x), x)
        if isinstance(self["second"], nn.LayerNorm):
            return self["second"](x + self["first"](x))
        y = x
        for part in self.values():
            y = part(y)
        return x + y


class Removed(nn.Module):
    """In place of a feed-forward's body, it leaves the residual as it is."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return x.new_zeros(()) if residual is None else residual


class _OwnHeads:
    """The model's config, as an attention with fewer heads must see it."""

    def __init__(self, shared: Any, heads: int) -> None:
        self.shared, self.num_attention_heads = shared, heads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` asks for these before there is a `shared`.
            raise AttributeError(name)
        return getattr(self.shared, name)


def matrix_of(layer: Any) -> Tensor:
    """(outputs, inputs). GPT-2 stores the transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def set_matrix(layer: Any, matrix: Tensor, bias: Tensor | None) -> None:
    """Give `layer` new parameters, of any size. The old ones stay as they are."""
    stored = matrix.T if isinstance(layer, Conv1D) else matrix
    layer.weight = nn.Parameter(stored.contiguous(), layer.weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias, layer.bias.requires_grad)
    outputs, inputs = ("nf", "nx") if isinstance(layer, Conv1D) else ("out_features", "in_features")
    vars(layer).update({outputs: matrix.shape[0], inputs: matrix.shape[1]})


class Sublayer(NamedTuple):
    """It narrows by units: channels, key-value groups, or heads where all share one group."""

    letter: str
    parts: list[Any]  # its norms and its body, in the order in which they run

    @property
    def matrices(self) -> list[Any]:
        """The linear layers. The last one writes to the residual stream."""
        named = [pair for part in self.parts for pair in part.named_modules()]
        named.sort(key=lambda pair: pair[0] == "o_proj")
        return [module for _, module in named if isinstance(module, nn.Linear | Conv1D)]

    @property
    def body(self) -> Any:
        """The part that has the last matrix."""
        last = self.matrices[-1]
        return next(part for part in self.parts if last in part.modules())

    @property
    def width(self) -> int:
        return matrix_of(self.matrices[-1]).shape[1]

    @property
    def heads(self) -> tuple[int, int]:
        """An attention's query heads and key-value heads."""
        module = self._attention
        each = getattr(module, "head_dim", None) or module.attention_head_size
        rows = sum(len(matrix_of(layer)) for layer in self.matrices[:-1])
        return self.width // each, (rows - self.width) // (2 * each)

    @property
    def units(self) -> int:
        if self.letter != "s":
            return self.width if self.letter == "f" else 1
        heads, groups = self.heads
        return groups if groups > 1 else heads

    def channels(self, units: Tensor) -> Tensor:
        """The inputs of the last matrix that belong to `units`."""
        return torch.arange(self.width, device=units.device).view(self.units, -1)[units].flatten()

    def narrow(self, units: Tensor) -> None:
        """Keep only `units`, in place."""
        *first, last = self.matrices
        channels = self.channels(units)
        spans = [(self.width, channels)] * 2  # of the first matrices' rows: how many, which stay
        if self.letter == "s":
            heads, groups = self.heads
            keys = torch.arange(self.width // heads * groups, device=units.device).view(groups, -1)
            spans[1:] = [(keys.numel(), (keys[units] if groups > 1 else keys).flatten())] * 2
        for layer in first:
            rows, start = [], 0
            while start < len(matrix_of(layer)):  # A fused matrix has several spans.
                size, kept = spans.pop(0)
                rows.append(start + kept)
                start += size
            index = torch.cat(rows)
            bias = None if layer.bias is None else layer.bias[index]
            set_matrix(layer, matrix_of(layer)[index], bias)
        set_matrix(last, matrix_of(last)[:, channels], None)
        if self.letter == "s":
            self._count_heads()
        if self.has_head_biases:
            _keep_head_biases(self._attention, units)

    @property
    def has_head_biases(self) -> bool:
        """MPNet's layers share one position bias for each head, so a head's number matters."""
        return hasattr(self.body, "attn")

    @property
    def _attention(self) -> Any:
        body = self.body
        return getattr(body, "self", getattr(body, "attn", body))

    def _count_heads(self) -> None:
        module, (heads, groups) = self._attention, self.heads
        counts = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": groups}
        counts |= {"num_key_value_groups": heads // groups}
        counts |= {"split_size": self.width, "all_head_size": self.width}
        sizes: dict[str, Any] = counts | {"counts": [heads, groups, groups]}
        vars(module).update({name: n for name, n in sizes.items() if hasattr(module, name)})
        if hasattr(module, "qkv_proj"):  # Phi-3 splits its fused matrix by the config.
            module.config = _OwnHeads(module.config, heads)


def _keep_head_biases(attention: Any, heads: Tensor) -> None:
    if hasattr(attention, "kept_heads"):
        attention.kept_heads = attention.kept_heads[heads]
    else:
        attention.register_buffer("kept_heads", heads.clone())
        attention.register_forward_pre_hook(_select_head_biases)


def _select_head_biases(attention: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    x, mask, biases = given
    return x, mask, biases[:, attention.kept_heads]


def layers_of(model: Any) -> nn.ModuleList:
    return next(part for part in model.modules() if isinstance(part, nn.ModuleList))


def sublayers(model: Any) -> Iterator[Sublayer]:
    """Those of a stock or a pruned model, in the order in which they run."""
    for layer in layers_of(model):
        if sizes := getattr(layer, "sizes", None):  # parsearch's own layers are sublayers.
            yield Sublayer(sizes["letter"], [layer])
            continue
        mixer, own = ([getattr(layer, name) for name in names] for names in part_names(layer))
        yield from (Sublayer("f", list(each.values())) for each in getattr(layer, "before", ()))
        yield Sublayer("c" if hasattr(layer, "conv") else "s", mixer)
        if not any(isinstance(part, Removed) for part in own):
            yield Sublayer("f", own)
        yield from (Sublayer("f", list(each.values())) for each in getattr(layer, "after", ()))


def _run_before(layer: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer.before(given[0]), *given[1:]


def _run_after(layer: Any, given: tuple[Any, ...], output: Any) -> Any:
    if isinstance(output, tuple):
        return layer.after(output[0]), *output[1:]
    return layer.after(output)


def _rearrange(model: Any) -> None:
    if model.config.sublayers_version > FORMAT_VERSION:
        raise ValueError("This model has a newer format than its code. Upgrade parsearch.")
    layers = layers_of(model)
    leading, *counts = map(len, re.split("[sc]", model.config.sublayers))

    def copies(count: int) -> nn.Sequential:
        # The config stays shared, or later changes to it would not reach the copies.
        shared = {id(model.config): model.config}
        return nn.Sequential(*(copy.deepcopy(pattern, dict(shared)) for _ in range(count)))

    names = part_names(layers[0])[1]
    pattern = FeedForward([getattr(layers[0], name) for name in names])
    if leading:
        layers[0].before = copies(leading)
        layers[0].register_forward_pre_hook(_run_before)
    for layer, count in zip(layers, counts, strict=True):
        if count > 1:
            layer.after = copies(count - 1)
            layer.register_forward_hook(_run_after)
        elif count == 0:
            body = Sublayer("f", [getattr(layer, name) for name in names]).body
            for name in names:
                setattr(layer, name, Removed() if getattr(layer, name) is body else nn.Identity())
    widths = getattr(model.config, "sublayer_widths", ())
    for sublayer, width in zip(sublayers(model), widths, strict=False):
        if width < sublayer.width:
            sublayer.narrow(torch.arange(sublayer.units * width // sublayer.width))


@cache
def pruned_class(name: str) -> Any:
    """The pruned twin of the model or config class `name` in transformers."""
    stock = getattr(transformers, name)

    def build(self: Any, config: Any, **named: Any) -> None:
        stock.__init__(self, config, **named)
        _rearrange(self)

    def save(self: Any, save_directory: str | Path, *given: Any, **named: Any) -> None:
        """With this file, without which nothing could open the copy."""
        head = "ForCausalLM" if self.can_generate() else next(filter(name.endswith, _HEADS), "")
        classes = {"AutoConfig": self.config_class.__name__, "AutoModel" + head: PREFIX + name}
        self.config.auto_map = {key: f"modeling_pruned.{own}" for key, own in classes.items()}
        stock.save_pretrained(self, save_directory, *given, **named)
        shutil.copyfile(__file__, Path(save_directory, "modeling_pruned.py"))

    if name.endswith("Config"):
        # A type of its own, so that no loader takes it for the stock model and fills the gaps.
        members: dict[str, Any] = {"model_type": f"pruned_{stock.model_type}"}
    else:
        config_class = pruned_class(stock.config_class.__name__)
        members = {"__init__": build, "save_pretrained": save, "config_class": config_class}
    return type(PREFIX + name, (stock,), {"__module__": __name__, **members})


def __getattr__(name: str) -> Any:
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    return pruned_class(name.removeprefix(PREFIX))
