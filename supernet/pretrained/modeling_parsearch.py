"""A Transformer whose blocks differ from layer to layer. It needs transformers alone.

`config.blocks` lists them, each with its sizes: `s` is attention, `r` attention that adds the
scores of the one before, `w` attention in a window, `c` a gated short convolution, `d` Gated
DeltaNet and `f` a feed-forward.

Shapes: B batch, n tokens in this call, k tokens with those in the cache, H heads, w head width.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import modeling_outputs as outputs

FORMAT_VERSION = 1


class ParsearchConfig(PreTrainedConfig):
    model_type = "parsearch"


@dataclass
class Context:
    """What the blocks of one call share."""

    real: Tensor  # (B, n): False for padding
    positions: Tensor  # (B, n)
    distances: Tensor  # (B, 1, n, k): from each query back to each key
    visible: Tensor  # (B, 1, n, k)
    cache: Any
    scores: Tensor | None = None  # (B, H, n, k): summed over `depth` attention blocks, for an `r`
    depth: int = 0


def build_norm(config: Any) -> nn.Module:
    if config.norm_type == "rms":
        return nn.RMSNorm(config.hidden_size, config.norm_eps)
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.bias)


def expansion(config: Any, inner: int) -> nn.Linear:
    return nn.Linear(config.hidden_size, inner * (1 + (config.activation == "swiglu")), config.bias)


class Activation(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.name = config.activation

    def forward(self, x: Tensor) -> Tensor:
        if self.name == "swiglu":
            gate, value = x.chunk(2, -1)
            return functional.silu(gate) * value
        return functional.gelu(x) if self.name == "gelu" else x.relu()


def angles(positions: Tensor, width: int, base: float) -> Tensor:
    planes = torch.arange(0, width, 2, device=positions.device)
    return positions[..., None].float() * base ** (-planes / width)


class Block(nn.Module):
    """The norm and the residual connection. `layer` is its place in the cache."""

    def __init__(self, config: Any, sizes: dict[str, Any], layer: int) -> None:
        super().__init__()
        self.config, self.sizes, self.layer = config, sizes, layer
        self.norm = build_norm(config)
        self.shortcut = nn.Parameter(torch.ones(config.hidden_size)) if config.admin else None
        self.build(config, config.hidden_size, config.head_dim)

    def build(self, config: Any, d: int, w: int) -> None:
        raise NotImplementedError

    def transform(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.config.norm == "pre":
            return x + self.transform(self.norm(x), context)
        residual = x if self.shortcut is None else x * self.shortcut
        return self.norm(residual + self.transform(x, context))


class FeedForward(Block):
    def build(self, config: Any, d: int, w: int) -> None:
        self.expand = expansion(config, self.sizes["inner"])
        self.activation = Activation(config)
        self.contract = nn.Linear(self.sizes["inner"], d, config.bias)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        return self.contract(self.activation(self.expand(x)))


class Attention(Block):
    def build(self, config: Any, d: int, w: int) -> None:
        self.head_dim = w
        self.counts = [self.sizes[name] for name in ("heads", "kv_heads", "kv_heads")]
        self.qkv = nn.Linear(d, sum(self.counts) * w, config.encoder and config.bias)
        self.out = nn.Linear(self.counts[0] * w, d, config.encoder and config.bias)
        self.query_norm, self.key_norm = (
            nn.RMSNorm(w, config.norm_eps) if config.qk_norm else nn.Identity() for _ in "qk"
        )
        if config.positions == "relative":
            self.distance = nn.Linear(d, self.counts[0] * w, bias=False)
            self.content_bias = nn.Parameter(torch.zeros(self.counts[0], 1, w))
            self.position_bias = nn.Parameter(torch.zeros(self.counts[0], 1, w))

    def transform(self, x: Tensor, context: Context) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        query, key, value = heads.split(self.counts, 1)
        query = self.rotate(self.query_norm(query), context)
        key = self.rotate(self.key_norm(key), context)
        if context.cache is not None:
            key, value = context.cache.update(key, value, self.layer)
        repeats = self.counts[0] // self.counts[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        scores, visible = self.scores(query, key, context), context.visible
        if self.sizes["letter"] == "w":
            gaps, step = context.distances.abs(), self.sizes["dilation"]
            visible = visible & (gaps <= self.sizes["size"] * step) & (gaps % step == 0)
        else:
            scores = self.carry(scores, context)
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor, context: Context) -> Tensor:
        """RoPE, on neighbouring channels."""
        if self.config.positions != "rotary":
            return x
        theta = angles(context.positions[:, None], x.shape[-1], self.config.rope_base)
        (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), theta.cos(), theta.sin()
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(x.dtype)

    def scores(self, query: Tensor, key: Tensor, context: Context) -> Tensor:
        config = self.config
        if config.positions != "relative":
            return query @ key.mT * config.head_dim**-0.5
        # Transformer-XL's: a term for the content, and one for the distance.
        theta = angles(torch.arange(key.shape[2], device=key.device), config.hidden_size, 10000)
        table = self.distance(torch.cat([theta.sin(), theta.cos()], -1).to(key.dtype))
        each = (query + self.position_bias) @ table.T.unflatten(0, (-1, config.head_dim))
        distances = context.distances.clamp(0, config.clamp_len or None).expand_as(each)
        content = (query + self.content_bias) @ key.mT
        return (content + each.gather(-1, distances)) * config.head_dim**-0.5

    def carry(self, scores: Tensor, context: Context) -> Tensor:
        """RealFormer. The scores are handed on with as many heads as the model has."""

        def with_heads(given: Tensor, heads: int) -> Tensor:
            return functional.pad(given, (0, 0, 0, 0, 0, heads - given.shape[1]))

        if self.sizes["letter"] == "r" and context.scores is not None:
            scores = scores + with_heads(context.scores, scores.shape[1])
            context.depth += 1
        else:
            context.depth = 1
        context.scores = with_heads(scores, self.config.num_attention_heads)
        return scores / context.depth if self.sizes.get("mean") else scores


class Convolution(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.zeros(kernel, channels))

    def forward(self, x: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """The outputs for `x` (B, n, channels), and the `earlier` inputs of the next call."""
        kept = len(self.taps) - 1
        joined = (
            functional.pad(x, (0, 0, kept, 0)) if earlier is None else torch.cat([earlier, x], 1)
        )
        return (joined.unfold(1, kept + 1, 1) * self.taps.T).sum(-1), joined[:, -kept:]


class Recurrent(Block):
    """Its state is two tensors, which the cache holds in place of keys and values."""

    out: nn.Linear

    def scan(self, x: Tensor, inputs: Any, state: Any) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError

    def transform(self, x: Tensor, context: Context) -> Tensor:
        x = x * context.real[..., None]
        if self.config.encoder:
            forward, backward = (self.scan(own, None, None)[0] for own in (x, x.flip(1)))
            return self.out(torch.cat([forward, backward.flip(1)], -1))
        if (cache := context.cache) is None:
            return self.out(self.scan(x, None, None)[0])
        if cache.get_seq_length(self.layer):
            kept = cache.layers[self.layer]
            y, kept.keys, kept.values = self.scan(x, kept.keys, kept.values)
        else:
            y, inputs, state = self.scan(x, None, None)
            cache.update(inputs, state, self.layer)
        return self.out(y)


class ShortConvolution(Recurrent):
    def build(self, config: Any, d: int, w: int) -> None:
        self.expand = nn.Linear(d, 3 * d, bias=False)
        self.convolution = Convolution(d, self.sizes["kernel"])
        self.out = nn.Linear((1 + config.encoder) * d, d, bias=False)

    def scan(self, x: Tensor, inputs: Any, state: Any) -> tuple[Tensor, Tensor, Tensor]:
        input_gate, output_gate, value = self.expand(x).chunk(3, -1)
        mixed, inputs = self.convolution(input_gate * value, inputs)
        return output_gate * mixed, inputs, inputs


class DeltaNet(Recurrent):
    def build(self, config: Any, d: int, w: int) -> None:
        heads = self.sizes["heads"]
        self.counts = [self.sizes["kv_heads"], self.sizes["kv_heads"], heads]
        self.qkv = nn.Linear(d, sum(self.counts) * w, bias=False)
        self.convolution = Convolution(sum(self.counts) * w, self.sizes["kernel"])
        self.gate = nn.Linear(d, heads * w, bias=False)
        self.rates = nn.Linear(d, 2 * heads, bias=False)
        self.step_bias = nn.Parameter(torch.zeros(heads))
        self.log_rate = nn.Parameter(torch.zeros(heads))
        self.head_norm = nn.RMSNorm(w, config.norm_eps)
        self.out = nn.Linear((1 + config.encoder) * heads * w, d, bias=False)

    def scan(self, x: Tensor, inputs: Any, state: Any) -> tuple[Tensor, Tensor, Tensor]:
        def unit(heads: Tensor) -> Tensor:
            heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            return heads.repeat_interleave(self.counts[2] // self.counts[0], 2)

        w = self.config.head_dim
        mixed, inputs = self.convolution(self.qkv(x), inputs)
        parts = functional.silu(mixed).float().unflatten(-1, (-1, 1, w)).split(self.counts, 2)
        query, key, value = unit(parts[0]) * w**-0.5, unit(parts[1]), parts[2]  # (B, n, H, 1, w)
        writing, step = self.rates(x).float().chunk(2, -1)
        decay = (-self.log_rate.exp() * functional.softplus(step + self.step_bias)).exp()
        state = value.new_zeros(len(x), self.counts[2], w, w) if state is None else state
        read = []
        for t in range(x.shape[1]):
            state = state * decay[:, t, :, None, None]
            error = value[:, t] - key[:, t] @ state
            state = state + key[:, t].mT * writing[:, t, :, None, None].sigmoid() * error
            read.append(query[:, t] @ state)
        heads = self.head_norm(torch.stack(read, 1).to(x.dtype))
        return heads.flatten(2) * functional.silu(self.gate(x)), inputs, state


BLOCKS: dict[str, type[Block]] = {"f": FeedForward, "c": ShortConvolution, "d": DeltaNet}


class ParsearchModel(PreTrainedModel):
    config_class = ParsearchConfig
    _is_stateful = True  # A recurrent block's state cannot be rolled back.
    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = [r"^(output|transform|pooler)\."]

    def __init__(self, config: Any) -> None:
        if config.format_version > FORMAT_VERSION:
            raise ValueError("This model has a newer format than its code.")
        super().__init__(config)
        d = config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, d)
        if config.encoder:
            self.segments = nn.Embedding(config.type_vocab_size, d)
            self.embedding_norm = build_norm(config)
        if config.positions == "learned":
            self.places = nn.Embedding(config.max_position_embeddings, d)
        self.blocks = nn.ModuleList(
            BLOCKS.get(sizes["letter"], Attention)(config, sizes, layer)
            for layer, sizes in enumerate(config.blocks, 1)
        )
        self.final_norm = build_norm(config) if config.final_norm else nn.Identity()
        self.build_head(config, d)
        self.post_init()

    def build_head(self, config: Any, d: int) -> None:
        """The plain model has none."""

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def hidden(self, tokens: Tensor, mask: Tensor | None, types: Any, cache: Any = None) -> Tensor:
        batch, length = tokens.shape
        keys = length
        if cache is not None:  # Its first layer only counts the tokens, as transformers expects.
            counter = self.embedding.weight.new_zeros(batch, 1, length, 1)
            keys = cache.update(counter, counter, 0)[0].shape[2]
        real = (tokens.new_ones(batch, keys) if mask is None else mask).bool()
        order = torch.arange(keys, device=tokens.device)
        positions = (real.cumsum(1) - 1).clamp(min=0)
        distances = positions[:, None, -length:, None] - positions[:, None, None]
        visible = real[:, None, None] & (self.config.encoder | (order <= order[-length:, None]))
        context = Context(real[:, -length:], positions[:, -length:], distances, visible, cache)
        x = self.embedding(tokens) * self.config.embedding_scale
        if self.config.positions == "learned":
            x = x + self.places(context.positions)
        if self.config.encoder:
            types = torch.zeros_like(tokens) if types is None else types
            x = self.embedding_norm(
                x + self.segments(types.clamp(max=self.config.type_vocab_size - 1))
            )
        for block in self.blocks:
            x = block(x, context)
        return self.final_norm(x)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        **given: Any,
    ) -> Any:
        return self.head(self.hidden(input_ids, attention_mask, token_type_ids), given)

    def head(self, x: Tensor, given: dict[str, Any]) -> Any:
        return outputs.BaseModelOutput(x)


class Softmax(nn.Module):
    """The output layer. With `cutoffs` it is adaptive: each tail of rare tokens has a gate."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        tokens, d = config.vocab_size, config.hidden_size
        self.sizes = [end - start for start, end in pairwise([0, *config.cutoffs, tokens])]
        self.weight = None if config.tied else nn.Parameter(torch.zeros(tokens, d))
        self.bias = nn.Parameter(torch.zeros(tokens)) if config.bias else None
        self.gates = nn.Linear(d, len(config.cutoffs), config.bias) if config.cutoffs else None

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        logits = functional.linear(x, embedding if self.weight is None else self.weight, self.bias)
        if self.gates is None:
            return logits
        frequent, *tails = logits.split(self.sizes, -1)
        rare = [self.gates(x)[..., k, None] + tail.log_softmax(-1) for k, tail in enumerate(tails)]
        return torch.cat([frequent, *rare], -1)


class ParsearchForCausalLM(ParsearchModel, GenerationMixin):
    def build_head(self, config: Any, d: int) -> None:
        self.output = Softmax(config)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,  # the later name of the same
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **given: Any,
    ) -> Any:
        cache = past_key_values if cache is None else cache
        if cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        x = self.hidden(input_ids, attention_mask, None, cache)
        logits, loss = self.output(x, self.embedding.weight), None
        if labels is not None:
            loss = functional.cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:])
        return outputs.CausalLMOutputWithPast(loss, logits, cache)


class ParsearchForMaskedLM(ParsearchModel):
    def build_head(self, config: Any, d: int) -> None:
        self.transform = nn.Sequential(expansion(config, d), Activation(config), build_norm(config))
        self.output = Softmax(config)

    def head(self, x: Tensor, given: dict[str, Any]) -> Any:
        logits, labels = self.output(self.transform(x), self.embedding.weight), given.get("labels")
        loss = None if labels is None else functional.cross_entropy(logits.mT.float(), labels)
        return outputs.MaskedLMOutput(loss, logits)


class ParsearchForSequenceClassification(ParsearchModel):
    def build_head(self, config: Any, d: int) -> None:
        self.pooler = nn.Linear(d, d)
        self.output = nn.Linear(d, config.num_labels)

    def head(self, x: Tensor, given: dict[str, Any]) -> Any:
        logits, loss = self.output(self.pooler(x[:, 0]).tanh()), None
        if (labels := given.get("labels")) is not None:
            regresses = logits.shape[1] == 1
            measure = functional.mse_loss if regresses else functional.cross_entropy
            loss = measure(logits.squeeze(1), labels)
        return outputs.SequenceClassifierOutput(loss, logits)


class ParsearchForQuestionAnswering(ParsearchModel):
    def build_head(self, config: Any, d: int) -> None:
        self.output = nn.Linear(d, 2)

    def head(self, x: Tensor, given: dict[str, Any]) -> Any:
        logits, loss = self.output(x), None
        if given.get("start_positions") is not None:
            ends = torch.stack([given["start_positions"], given["end_positions"]], 1)
            loss = functional.cross_entropy(logits, ends)
        return outputs.QuestionAnsweringModelOutput(loss, *logits.unbind(-1))
