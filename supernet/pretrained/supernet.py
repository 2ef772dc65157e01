"""A pretrained model, run a sublayer at a time.

Slot 2k is the attention of layer k, and slot 2k + 1 its feed-forward.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .families import FAMILIES
from .modeling_pruned import FeedForward

Kept = tuple[bool, ...]  # for each slot, whether its sublayer stays


class _StopError(Exception):
    """Ends a forward pass early, from a hook."""


class PretrainedSupernet:
    """For texts of one length, without padding. It uses the model's modules, and changes none."""

    def __init__(self, model: Any, length: int) -> None:
        self.model = model
        self.family = FAMILIES[model.config.model_type]
        self.layers = model.get_submodule(self.family.layers)
        self.feed_forwards = [FeedForward(layer) for layer in self.layers]
        self.head = nn.Sequential(*map(model.get_submodule, self.family.head))
        self.length = length
        self.arguments = self._attention_arguments()

    def __len__(self) -> int:
        return 2 * len(self.layers)

    @property
    def whole(self) -> Kept:
        return (True,) * len(self)

    def modules(self, slot: int) -> list[nn.Module]:
        if slot % 2:
            return list(self.feed_forwards[slot // 2].children())
        names = self.family.attention_norm, self.family.attention
        return [self.layers[slot // 2].get_submodule(name) for name in names if name]

    def embed(self, tokens: Tensor) -> Tensor:
        """Tokens (B, n) to what enters the first slot, (B, n, d)."""
        found = []

        def take(_: nn.Module, given: tuple[Tensor, ...]) -> None:
            found.append(given[0])
            raise _StopError

        with self.layers[0].register_forward_pre_hook(take), suppress(_StopError):
            self._run_base(tokens)
        return found[0]

    def step(self, slot: int, x: Tensor) -> Tensor:
        """Run one sublayer on `x` (B, n, d), with its norm and residual connection."""
        if slot % 2:
            return self.feed_forwards[slot // 2](x)
        *norm, attention = self.modules(slot)
        given, named = self.arguments[slot // 2]
        y = attention(norm[0](x) if norm else x, *given, **named)[0]
        return x + y if norm else y

    def hidden(self, tokens: Tensor, kept: Kept) -> Tensor:
        x = self.embed(tokens)
        for slot in range(len(self)):
            if kept[slot]:
                x = self.step(slot, x)
        return x

    def each_hidden(self, tokens: Tensor, paths: Sequence[Kept]) -> Iterator[tuple[int, Tensor]]:
        """Each path's index and output, in descending order. A shared prefix is computed once."""
        states = [self.embed(tokens)]
        last: Kept = ()
        for index in sorted(range(len(paths)), key=paths.__getitem__, reverse=True):
            kept = paths[index]
            common = 0
            while common < len(last) and kept[common] == last[common]:
                common += 1
            del states[common + 1 :]
            for slot in range(common, len(self)):
                states.append(self.step(slot, states[-1]) if kept[slot] else states[-1])
            last = kept
            yield index, states[-1]

    def _run_base(self, tokens: Tensor) -> None:
        self.model.base_model(input_ids=tokens.to(self.model.device), use_cache=False)

    def _attention_arguments(self) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The masks and positions that the model itself gives each attention, whatever they are."""
        found = []

        def note(_: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            found.append((given[1:], {k: v for k, v in named.items() if k != "hidden_states"}))

        with ExitStack() as hooks, torch.no_grad():
            for slot in range(0, len(self), 2):
                attention = self.modules(slot)[-1]
                hooks.enter_context(attention.register_forward_pre_hook(note, with_kwargs=True))
            self._run_base(torch.full((1, self.length), self.model.config.vocab_size - 1))
        return found
