"""Times networks on whole segments, side by side."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...search_spaces import Architecture, Span
from ...supernet import Model, ModelConfig
from ...supernet.network import Network, Route
from ..config import MASKED_SHARE, Lengths
from ..runtime.progress import Bar
from ..streams import Inference
from .speed import NOISY_SPREAD, describe_noise, describe_spread

_WARM_UP = 4  # rounds; a CUDA graph is recorded in the last


@dataclass(frozen=True)
class Timing:
    samples_ms: np.ndarray  # one for each round

    @property
    def median_ms(self) -> float:
        return float(np.median(self.samples_ms))

    @property
    def p90_ms(self) -> float:
        return float(np.percentile(self.samples_ms, 90))

    @property
    def fastest_ms(self) -> float:
        return float(self.samples_ms.min())

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.samples_ms, [25, 75])
        return float(high - low) / self.median_ms

    def summary(self, reference: "Timing") -> dict[str, float]:
        return {
            "median_ms": self.median_ms,
            "p90_ms": self.p90_ms,
            "fastest_ms": self.fastest_ms,
            "spread": self.spread,
            "relative": self.relative_to(reference),
        }

    def beside(self, baseline: "Timing") -> dict[str, float]:
        """Both in one record, which `speed.timed_pair` takes apart."""
        return self.summary(baseline) | {
            "baseline_ms": baseline.median_ms,
            "baseline_fastest_ms": baseline.fastest_ms,
            "baseline_spread": baseline.spread,
        }

    def relative_to(self, other: "Timing") -> float:
        """The median of the ratios round by round, in which a drift of the machine cancels."""
        return float(np.median(self.samples_ms / other.samples_ms))


class Segments:
    """A call scores one more segment behind a full memory: embedding, blocks, head and loss.

    An encoder predicts as many tokens as are masked, or its labels or spans.
    """

    def __init__(
        self, prepared: Network, lengths: Lengths, inference: Inference, route: Route | None = None
    ) -> None:
        self.stream = inference.stream(prepared, self.span(lengths), route)
        # Zipf's law, so that an adaptive softmax meets its clusters as often as in real text.
        ranks = np.random.default_rng(0).random((lengths.batch_size, lengths.segment + 1))
        rows = torch.from_numpy((prepared.vocabulary + 1) ** ranks - 1).long()
        self.tokens, self.targets = rows[:, :-1], rows[:, 1:]
        while self.stream.memory.seen < self.stream.memory.span.memory:
            self.stream.hidden(self.tokens)

    def span(self, lengths: Lengths) -> Span:
        return lengths.span

    def __call__(self) -> None:
        network, tokens = self.stream.network, self.tokens
        with torch.inference_mode():
            hidden = self.stream.hidden(tokens)
            if network.config.head != "tokens":
                network.head(hidden, network.embedding)
            elif network.config.encoder:
                masked = max(1, round(MASKED_SHARE * tokens.shape[1]))
                network.token_loss(hidden[:, :masked], self.targets[:, :masked])
            else:
                network.token_loss(hidden, self.targets)


class Decoding(Segments):
    """A call takes one token for each row, and gives the next one's whole distribution."""

    def span(self, lengths: Lengths) -> Span:
        return lengths.window

    def __call__(self) -> None:
        self.stream.next_token(self.tokens[:, :1])


def time_in_turn(
    calls: Sequence[Callable[[], object]],
    repeats: int,
    device: torch.device,
    advance: Callable[[int], None] = lambda rounds: None,
) -> list[Timing]:
    """Run all calls once a round, in a new order each time, so that noise hits them alike."""
    samples = np.empty((_WARM_UP + repeats, len(calls)))
    random = np.random.default_rng(0)
    for turn, row in enumerate(samples):
        for index in random.permutation(len(calls)):
            synchronize(device)
            start = time.perf_counter()
            calls[index]()
            synchronize(device)
            row[index] = (time.perf_counter() - start) * 1000
        advance(turn >= _WARM_UP)
    return [Timing(column) for column in samples[_WARM_UP:].T]


def random_models(
    architectures: Sequence[Architecture],
    config: ModelConfig,
    vocabulary: int,
    device: torch.device,
    inference: Inference,
) -> list[Model]:
    """Ready for timing. Random weights take as long as trained ones."""
    models = (Model(each, config, vocabulary).at_dearest() for each in architectures)
    return [inference.prepare(model.to(device)) for model in models]


def time_models(
    prepared: Sequence[Model], lengths: Lengths, repeats: int, inference: Inference
) -> list[Timing]:
    with Bar("timing", repeats) as bar:
        calls = [Segments(model, lengths, inference) for model in prepared]
        return time_in_turn(calls, repeats, prepared[0].device, bar.advance)


def noise_warnings(spread: float, setting: str = "profile.repeats") -> list[str]:
    return [describe_noise(describe_spread(spread), setting)] if spread > NOISY_SPREAD else []


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
