"""Lets a supernet's narrower blocks use, and so train, a part of a wider one's matrices.

Chen et al. call this weight entanglement: "AutoFormer: Searching Transformers for Visual
Recognition", 2021, arXiv:2107.00651.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..search_spaces import Block

M = TypeVar("M", bound=nn.Module)


class PartOfLinear(nn.Module):
    """The first `in_features` inputs of `whole`, and the first `kept` outputs of each section."""

    def __init__(
        self, whole: nn.Linear, sections: Sequence[int], kept: Sequence[int], in_features: int
    ) -> None:
        super().__init__()
        self.whole, self.sections, self.kept = whole, list(sections), list(kept)
        self.in_features, self.out_features = in_features, sum(kept)

    @property
    def weight(self) -> Tensor:
        return self._rows(self.whole.weight[:, : self.in_features])

    @property
    def bias(self) -> Tensor | None:
        return None if self.whole.bias is None else self._rows(self.whole.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def as_linear(self) -> nn.Linear:
        layer = _shallow_copy(self.whole)
        layer.in_features, layer.out_features = self.in_features, self.out_features
        layer._parameters = {
            name: None if tensor is None else tensor.as_subclass(nn.Parameter)
            for name, tensor in {"weight": self.weight, "bias": self.bias}.items()
        }
        return layer

    def _rows(self, tensor: Tensor) -> Tensor:
        parts = zip(tensor.split(self.sections), self.kept, strict=True)
        return torch.cat([part[:count] for part, count in parts])


def host_of(block: Block, blocks: Sequence[Block]) -> int:
    """The index of the largest of `blocks` that contains `block`, which is among them."""
    hosts = [k for k, other in enumerate(blocks) if other is block or _contains(other, block)]
    return max(hosts, key=lambda k: sum(weight.numel() for weight in blocks[k].parameters()))


def nest(block: Block, host: Block) -> None:
    """Replace the weights of `block` by those of `host`, or by parts of them."""
    sections = block.sections()
    for name, part in *host.named_children(), *host.named_parameters(recurse=False):
        if name in sections:
            assert isinstance(part, nn.Linear)
            inputs = getattr(block, name).in_features
            part = PartOfLinear(part, host.sections()[name], sections[name], inputs)
        setattr(block, name, part)


def with_plain_layers(block: Block) -> Block:
    """A stand-in for one pass of `block`, which to the compiler is not nested.

    Its matrices are copies of the parts, and pass their gradients on to the whole.
    """
    parts = {name: m for name, m in block._modules.items() if isinstance(m, PartOfLinear)}
    if not parts:
        return block
    plain = _shallow_copy(block)
    plain._modules = block._modules | {name: part.as_linear() for name, part in parts.items()}
    return plain


def _shallow_copy(module: M) -> M:
    copied = object.__new__(type(module))
    copied.__dict__.update(module.__dict__)
    return copied


def unnested_state(blocks: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The state dict that `blocks` would have if none were nested."""
    state = blocks.state_dict(prefix=f"{prefix}.")
    for path, part in blocks.named_modules(prefix=prefix, remove_duplicate=False):
        if isinstance(part, PartOfLinear):
            for name, _ in part.whole.named_parameters():
                del state[f"{path}.whole.{name}"]
                state[f"{path}.{name}"] = getattr(part, name).detach()
    return state


def _contains(wide: Block, narrow: Block) -> bool:
    ours, theirs = narrow.sections(), wide.sections()
    if not ours or (wide.family or wide.letter) != (narrow.family or narrow.letter):
        return False
    if _fixed_shapes(wide) != _fixed_shapes(narrow):
        return False
    return all(
        getattr(narrow, name).in_features <= getattr(wide, name).in_features
        and len(parts) == len(theirs[name])
        and all(map(int.__le__, parts, theirs[name]))
        for name, parts in ours.items()
    )


def _fixed_shapes(block: Block) -> dict[str, torch.Size | None]:
    """Each weight's shape, or None if it is in one of the block's `sections`."""
    return {
        name: None if name.partition(".")[0] in block.sections() else weight.shape
        for name, weight in block.named_parameters()
    }
