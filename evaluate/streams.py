"""The one inference path, which scoring, timing and sampling all take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..search_spaces import Span
from ..search_spaces.positions import PLAIN
from ..supernet import Memory, for_inference
from ..supernet.config import Precision
from ..supernet.inference import Replay
from ..supernet.network import N, Network, Route
from .config import EvalConfig

PROMPT_SEGMENT = 256  # tokens of a prompt in one forward pass


class Stream:
    """Runs consecutive segments through a network whose weights stay fixed.

    With `cached`, the memory is a KV cache. With `replay`, a CUDA graph is captured for the first
    input shape that comes twice in a row once the memory is full.
    """

    def __init__(
        self,
        network: Network,
        span: Span,
        cached: bool = True,
        route: Route | None = None,
        replay: bool = False,
    ) -> None:
        self.network = network.eval() if network.training else network
        self.route = network.default_route() if route is None else route
        self.memory = Memory(span, cached)
        replayable = all(block.replayable for slot in self.route for block in slot.blocks)
        # Sinusoidal positions come from the host at every step.
        self.replays = replay and cached and replayable and network.config.positions != "sinusoidal"
        self.replay: Replay | None = None
        self.last_shape: torch.Size | None = None

    @torch.inference_mode()
    def hidden(self, tokens: Tensor) -> Tensor:
        """Tokens (B, n) to hidden states (B, n, d). The next call may overwrite the result."""
        network = self.network
        memory = self.memory
        x = network.embedding(tokens, PLAIN)
        if self.replays and not self.replay and memory.seen >= memory.span.memory:
            if x.shape == self.last_shape:
                self.replay = Replay(network, memory, self.route, x)
            self.last_shape = x.shape
        if self.replay and x.shape == self.last_shape:
            return self.replay(x)
        return network.transform(x, memory, self.route)

    @torch.inference_mode()
    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The loss (B, n) of each target, in nats."""
        return self.network.token_loss(self.hidden(tokens), targets)

    @torch.inference_mode()
    def next_token(self, tokens: Tensor) -> Tensor:
        """The log-probabilities (B, vocabulary) of what follows `tokens` (B, n)."""
        for segment in tokens.split(PROMPT_SEGMENT, 1) if tokens.shape[1] > 1 else [tokens]:
            hidden = self.hidden(segment)
        return self.network.head(hidden[:, -1], self.network.embedding)


@dataclass(frozen=True)
class Inference:
    """The settings of inference. Without `cached`, it projects the memory again each segment."""

    precision: Precision = "float32"
    cached: bool = True
    cuda_graphs: bool = True

    @classmethod
    def of(cls, config: EvalConfig, cached: bool = True) -> "Inference":
        return cls(config.precision, cached, config.cuda_graphs)

    def prepare(self, network: N) -> N:
        return for_inference(network, self.precision)

    def stream(self, prepared: Network, span: Span, route: Route | None = None) -> Stream:
        graphs = self.cuda_graphs and prepared.device.type == "cuda"
        return Stream(prepared, span, self.cached, route, graphs)


DEFAULT = Inference()


def next_token_probabilities(
    log_probabilities: Tensor, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    """The probabilities (vocabulary,) after the temperature, top-k and then top-p (nucleus)."""
    scores = log_probabilities.double()
    scores = (scores - scores.max()) / temperature
    if top_k is None and top_p == 1:  # Sorting a large vocabulary takes longer than the model.
        return scores.softmax(0)
    ranked, order = scores.topk(min(top_k or len(scores), len(scores)))
    kept = ranked.softmax(0)
    kept = kept[kept.cumsum(0) - kept < top_p]
    return torch.zeros_like(scores).index_copy(0, order[: len(kept)], kept / kept.sum())


def continue_tokens(
    next_token: Callable[[Tensor], Tensor],
    prompt: Tensor,
    seed: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Iterator[int]:
    """The tokens that follow `prompt` (n,), without end. `next_token` is as in `Stream`."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        scores = next_token(prompt[None])[0].cpu()
        prompt = draw_token(scores, generator, temperature, top_k, top_p)
        yield int(prompt)


def draw_token(
    scores: Tensor, generator: torch.Generator, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    if temperature == 0:
        return scores.argmax()[None]
    probabilities = next_token_probabilities(scores, temperature, top_k, top_p)
    return torch.multinomial(probabilities, 1, generator=generator)
