"""A pretrained model, run a sublayer at a time.

A slot is one sublayer. In a model that has not been pruned, slot 2k is the mixer of layer k, and
slot 2k + 1 its feed-forward.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .families import family_of
from .modeling_pruned import FeedForward, sublayers

# For each slot, whether its sublayer stays. Where sublayers can narrow: how many of its units do.
Kept = tuple[int, ...]

_LEAST_WIDTH = 256  # Below it, casts take longer than they save.


def _is_bfloat16_fast(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _StopError(Exception):
    """Ends a forward pass early, from a hook."""


class PretrainedSupernet:
    """For texts of one length, without padding. It uses the model's modules, and changes none."""

    def __init__(self, model: Any, length: int) -> None:
        self.model = model
        self.family = family_of(model.config)
        self.layers = model.get_submodule(self.family.layers)
        self.sublayers = list(sublayers(model))
        self.head = nn.Sequential(*map(model.get_submodule, self.family.head))
        self.length = length
        self.arguments = self._mixer_arguments()

    def __len__(self) -> int:
        return len(self.sublayers)

    @property
    def whole(self) -> Kept:
        return (True,) * len(self)

    def modules(self, slot: int) -> list[nn.Module]:
        return self.sublayers[slot].parts

    def copy(self) -> "PretrainedSupernet":
        """One with modules and vectors of its own. It shares the matrices."""
        matrices = {id(weight): weight for weight in self.model.parameters() if weight.ndim > 1}
        return PretrainedSupernet(copy.deepcopy(self.model, matrices), self.length)

    def autocast(self) -> AbstractContextManager:
        """To bfloat16, where that is faster. For work whose noise averages out, not for scores."""
        model = self.model
        pays = model.config.hidden_size >= _LEAST_WIDTH and _is_bfloat16_fast(model.device)
        is_on = pays or model.dtype == torch.bfloat16
        return torch.autocast(model.device.type, torch.bfloat16) if is_on else nullcontext()

    def embed(self, tokens: Tensor) -> Tensor:
        """Tokens (B, n) to what enters the first slot, (B, n, d)."""
        found = []

        def take(_: nn.Module, given: tuple[Tensor, ...]) -> None:
            found.append(given[0])
            raise _StopError

        with self.layers[0].register_forward_pre_hook(take, prepend=True), suppress(_StopError):
            self._run_base(tokens)
        return found[0]

    def step(self, slot: int, x: Tensor) -> Tensor:
        """Run one sublayer on `x` (B, n, d), with its norm and residual connection."""
        letter, parts = self.sublayers[slot]
        if letter == "f":
            return FeedForward(parts)(x)
        given, named = self.arguments[slot]
        if len(parts) == 1:
            return parts[0](x, *given, **named)[0]
        norm, mixer, *behind = parts
        y = mixer(norm(x), *given, **named)
        return x + nn.Sequential(*behind)(y if letter == "c" else y[0])

    def apply(self, slot: int, x: Tensor, kept: int) -> Tensor:
        return self.step(slot, x) if kept else x

    def hidden(self, tokens: Tensor, kept: Kept) -> Tensor:
        x = self.embed(tokens)
        for slot in range(len(self)):
            x = self.apply(slot, x, kept[slot])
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
                states.append(self.apply(slot, states[-1], kept[slot]))
            last = kept
            yield index, states[-1]

    def _run_base(self, tokens: Tensor) -> None:
        self.model.base_model(input_ids=tokens.to(self.model.device), use_cache=False)

    def _mixer_arguments(self) -> dict[int, tuple[tuple[Any, ...], dict[str, Any]]]:
        """The masks and positions that the model itself gives each mixer, whatever they are."""
        mixers = {k: own.parts[:2][-1] for k, own in enumerate(self.sublayers) if own.letter != "f"}
        found = []

        def note(_: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            found.append((given[1:], {k: v for k, v in named.items() if k != "hidden_states"}))

        with ExitStack() as hooks, torch.no_grad():
            for mixer in mixers.values():
                hooks.enter_context(mixer.register_forward_pre_hook(note, with_kwargs=True))
            self._run_base(torch.full((1, self.length), self.model.config.vocab_size - 1))
        return dict(zip(mixers, found, strict=True))
