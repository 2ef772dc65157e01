"""A transformers model as a `Network`, for batches without padding.

A slot is one sublayer, so each layer of an unpruned model has two: its mixer and its feed-forward.

Shapes: B rows, n tokens, d model width.
"""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import nll_loss

from ...search_spaces import Architecture, Arrangement
from ...search_spaces.kernels import has_bfloat16
from ...search_spaces.positions import Positions
from ..config import ModelConfig
from ..inference import Int8Linear
from ..network import Network, Slot
from .blocks import BLOCKS, Arguments, WindowedAttention
from .families import cache_argument, family_of, has_windows, layer_windows
from .heads import LanguageHead, TaskHead, model_inputs, raw_output
from .modeling_pruned import layers_of, sublayers
from .sizes import architecture_of
from .sliding import sliding_kernel

LOGITS_AT_ONCE = 1024  # tokens whose logits a loss holds
_MOST_LENGTHS = 64  # whose masks and positions are cached
_LEAST_AUTOCAST_WIDTH = 256  # Below it, casts take longer than they save.


class PretrainedNetwork(Network):
    """It shares the modules of `model`. Tokens are (B, n), or (B, n, 2) with their token types.

    With `slides`, a decoder's attention takes linear memory, and its windows count as `w`. That
    always holds for a model that has got its windows here.
    """

    embedding: Any
    head: Any

    def __init__(self, model: Any, slides: bool = False) -> None:
        self.family, self.slides = family_of(model.config), slides or has_windows(model.config)
        self.sublayers = list(sublayers(model))
        # The model has checked its own sizes. To this network its positions are in the embedding.
        config = ModelConfig.model_construct(
            d_model=model.config.hidden_size,
            n_heads=model.config.num_attention_heads,
            d_inner=max(sublayer.width for sublayer in self.sublayers),
            encoder=self.family.masked,
            positions="learned",
            head="label" if self.family.task else "tokens",
        )
        inputs = LayerInputs(model, self.slides)
        blocks = [
            BLOCKS[sublayer.letter](sublayer, config, partial(inputs.mixer_arguments, slot))
            for slot, sublayer in enumerate(self.sublayers)
        ]
        if self.slides:
            blocks[::2] = map(WindowedAttention.like, blocks[::2], layer_windows(model.config))
        # Not `super()`, which in a `PretrainedSupernet` would build new candidates.
        Network.__init__(self, blocks, config, model.config.vocab_size)
        self.model, self.embedding = model, inputs
        self.head = TaskHead(model) if self.family.task else LanguageHead(model)
        self.eval()

    def _build_embedding_and_head(self) -> None:
        self.positions = Positions(self.config)
        self.final_norm = nn.Identity()  # The head has it.

    def _initialise(self) -> None:
        """The weights are trained already."""

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.model, self.slides)

    def route_at(self, positions: Tensor | None, widest: int | None = None) -> list[Slot]:
        """Its own blocks, as `WindowedAttention.at` gives them. Positions need `slides`."""
        blocks = self.each_block()
        return [
            Slot([block.at(positions, widest) if isinstance(block, WindowedAttention) else block])
            for block in blocks
        ]

    def token_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        rows, wanted = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
        parts = zip(rows.split(LOGITS_AT_ONCE), wanted.split(LOGITS_AT_ONCE), strict=True)
        losses = [nll_loss(self.head(part), tokens, reduction="none") for part, tokens in parts]
        return torch.cat(losses).view_as(targets)

    def library_output(self, tokens: Tensor) -> Tensor:
        """What `head.logits(hidden(tokens))` must equal, by the model's own forward pass."""
        return raw_output(self.model(**model_inputs(self.model, tokens)))

    def copy(self) -> "PretrainedNetwork":
        """A network with modules, norms and biases of its own. It shares the matrices."""
        matrices = {id(weight): weight for weight in self.model.parameters() if weight.ndim > 1}
        copied = PretrainedNetwork(copy.deepcopy(self.model, matrices), self.slides)
        copied.embedding.cached = self.embedding.cached
        return copied

    def in_int8(self) -> "PretrainedNetwork":
        """A copy whose blocks' matrices are quantized, for `library_output` and timing alone."""
        memo: dict[int, Any] = {id(weight): weight for weight in self.model.parameters()}
        layers = (layer for layer in self.blocks.modules() if type(layer) is nn.Linear)
        memo |= {id(layer): Int8Linear(layer) for layer in layers}
        rounded = copy.copy(self)
        rounded._modules = self._modules | {"model": copy.deepcopy(self.model, memo)}
        return rounded

    @property
    def autocasts(self) -> bool:
        pays = self.config.d_model >= _LEAST_AUTOCAST_WIDTH and _is_bfloat16_fast(self.device)
        return pays or self.dtype == torch.bfloat16

    def autocast(self) -> AbstractContextManager:
        """To bfloat16, where that is faster. For work whose noise averages out, not for scores."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.autocasts else nullcontext()


class _StopError(Exception):
    """Ends a forward pass early, from a hook."""


class LayerInputs(nn.Module):
    """What a model gives its layers, recorded from its own forward pass by hooks.

    That is the embeddings, and each mixer's mask and positions, which differ between families.
    """

    def __init__(self, model: Any, slides: bool) -> None:
        super().__init__()
        self.model, self.slides = model, slides
        self.is_encoder = family_of(model.config).masked
        self.cached: dict[int, dict[int, Arguments]] = {}  # by the rows' length, then by slot

    def forward(self, tokens: Tensor, arrangement: Arrangement | None = None) -> Tensor:
        """Tokens to the input (B, n, d) of the first slot."""
        self.record(tokens.shape[1])  # Now, because the caller's hooks must not see that pass.
        inputs = []

        def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            inputs.append(args[0])
            raise _StopError

        first_layer = layers_of(self.model)[0]
        with first_layer.register_forward_pre_hook(stop, prepend=True), suppress(_StopError):
            self._run_without_head(tokens)
        return inputs[0]

    def mixer_arguments(self, slot: int, length: int) -> Arguments:
        self.record(length)
        return self.cached[length][slot]

    def record(self, length: int) -> None:
        """Cache the mixers' arguments. If all get the same, the pass ends at the first."""
        if length in self.cached:
            return
        slots = enumerate(sublayers(self.model))
        mixers = {slot: sublayer.body for slot, sublayer in slots if sublayer.letter != "f"}
        all_alike = self.is_encoder and not hasattr(self.model.config, "layer_types")
        recorded = []

        def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            recorded.append((args[1:], {k: v for k, v in kwargs.items() if k != "hidden_states"}))
            if all_alike:
                raise _StopError

        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            stack.enter_context(suppress(_StopError))
            for mixer in mixers.values():
                stack.enter_context(mixer.register_forward_pre_hook(record, with_kwargs=True))
            self._run_without_head(torch.full((1, length), self.model.config.vocab_size - 1))
        if all_alike and len(self.cached) >= _MOST_LENGTHS:  # They are large, and quickly made.
            self.cached.clear()
        self.cached[length] = dict(zip(mixers, cycle(recorded)))

    def _run_without_head(self, tokens: Tensor) -> None:
        caching = {} if self.is_encoder else {"use_cache": False}
        with sliding_kernel(self.model.config) if self.slides else nullcontext():
            self.model.base_model(**model_inputs(self.model, tokens), **caching)


class PretrainedStream:
    """Decodes a token at a time with transformers' KV cache, as `Stream` does with ours."""

    def __init__(self, network: PretrainedNetwork) -> None:
        self.model = network.model
        self.cache: dict[str, Any] = {}

    @torch.inference_mode()
    def next_token(self, tokens: Tensor) -> Tensor:
        """The log-probabilities (B, vocabulary) of what follows `tokens` (B, n)."""
        tokens = tokens.to(self.model.device)
        output = self.model(input_ids=tokens, use_cache=True, logits_to_keep=1, **self.cache)
        name = cache_argument(self.model)
        self.cache = {name: getattr(output, name)}
        return output.logits[:, -1].float().log_softmax(-1)


def _is_bfloat16_fast(device: torch.device) -> bool:
    return torch.cpu._is_avx512_bf16_supported() if device.type == "cpu" else has_bfloat16(device)
