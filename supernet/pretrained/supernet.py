"""A pretrained model, run a sublayer at a time.

A slot is one sublayer. In a model that has not been pruned, slot 2k is the mixer of layer k, and
slot 2k + 1 its feed-forward.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from .encoders import TaskHead, model_inputs
from .families import family_of
from .modeling_pruned import FeedForward, sublayers

# For each slot, whether its sublayer stays. Where sublayers can narrow: how many of its units do.
Kept = tuple[int, ...]
_Arguments = dict[int, tuple[tuple[Any, ...], dict[str, Any]]]  # of each slot's mixer

_MOST_LENGTHS = 64
_LEAST_WIDTH = 256  # Below it, casts take longer than they save.


def _is_bfloat16_fast(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _StopError(Exception):
    """Ends a forward pass early, from a hook."""


class PretrainedSupernet:
    """For batches without padding. It uses the model's modules, and changes none.

    `length` is that of the usual text, for which costs are counted.
    """

    def __init__(self, model: Any, length: int) -> None:
        self.model = model
        self.family = family_of(model.config)
        self.layers = model.get_submodule(self.family.layers)
        self.sublayers = list(sublayers(model))
        self.head: nn.Module = (
            TaskHead(model)
            if self.family.task
            else nn.Sequential(*map(model.get_submodule, self.family.head))
        )
        self.length = length
        self._arguments: dict[int, _Arguments] = {}  # by length
        self._mixer_arguments(length)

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
        found = PretrainedSupernet(copy.deepcopy(self.model, matrices), self.length)
        found._arguments = self._arguments
        return found

    def autocast(self) -> AbstractContextManager:
        """To bfloat16, where that is faster. For work whose noise averages out, not for scores."""
        device = self.model.device
        return torch.autocast(device.type, torch.bfloat16) if self.autocasts else nullcontext()

    @property
    def autocasts(self) -> bool:
        model = self.model
        pays = model.config.hidden_size >= _LEAST_WIDTH and _is_bfloat16_fast(model.device)
        return pays or model.dtype == torch.bfloat16

    def embed(self, tokens: Tensor) -> Tensor:
        """Tokens, as `model_inputs` takes them, to what enters the first slot, (B, n, d)."""
        self._mixer_arguments(tokens.shape[1])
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
            return FeedForward(parts)(x) if len(parts) > 1 else parts[0](x, None)
        given, named = self._mixer_arguments(x.shape[1])[slot]
        if len(parts) == 1:
            y = parts[0](x, *given, **named)
            return y[0] if isinstance(y, tuple) else y
        if isinstance(parts[1], nn.LayerNorm):
            return parts[1](x + parts[0](x, *given, **named)[0])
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
        caching = {} if self.family.masked else {"use_cache": False}
        self.model.base_model(**model_inputs(self.model, tokens), **caching)

    def _mixer_arguments(self, length: int) -> _Arguments:
        """The masks and positions that the model itself gives each mixer, whatever they are.

        Where all get the same, they are quickly found again and may be large, so few are kept.
        Otherwise it takes a whole pass, which no hook of the caller's must see: `embed` makes it.
        """
        if length in self._arguments:
            return self._arguments[length]
        mixers = {k: own.body for k, own in enumerate(self.sublayers) if own.letter != "f"}
        alike = self.family.masked and not hasattr(self.model.config, "layer_types")
        found = []

        def note(_: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            found.append((given[1:], {k: v for k, v in named.items() if k != "hidden_states"}))
            if alike:
                raise _StopError

        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            stack.enter_context(suppress(_StopError))
            for mixer in mixers.values():
                stack.enter_context(mixer.register_forward_pre_hook(note, with_kwargs=True))
            self._run_base(torch.full((1, length), self.model.config.vocab_size - 1))
        if alike and len(self._arguments) >= _MOST_LENGTHS:
            self._arguments.clear()
        self._arguments[length] = dict(zip(mixers, cycle(found)))
        return self._arguments[length]
