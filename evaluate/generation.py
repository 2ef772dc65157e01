"""Samples text from a model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .streams import Stream

PROMPT_SEGMENT = 256


def next_token_probabilities(
    log_probabilities: Tensor, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    """(vocabulary,): sharpened, cut to the `top_k` likeliest, then to the fewest worth `top_p`."""
    scores = log_probabilities.double()
    scores = (scores - scores.max()) / temperature
    if top_k is None and top_p == 1:  # Sorting a large vocabulary takes longer than the model.
        return scores.softmax(0)
    ranked, order = scores.topk(min(top_k or len(scores), len(scores)))
    kept = ranked.softmax(0)
    kept = kept[kept.cumsum(0) - kept < top_p]
    return torch.zeros_like(scores).index_copy(0, order[: len(kept)], kept / kept.sum())


def continue_tokens(
    stream: Stream,
    prompt: Tensor,
    seed: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Iterator[int]:
    """The tokens that follow `prompt` (n,), without end."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        *earlier, last = prompt[None].split(PROMPT_SEGMENT, 1)
        for segment in earlier:
            stream.hidden(segment)
        scores = stream.next_token(last)[0].cpu()
        prompt = draw_token(scores, generator, temperature, top_k, top_p)
        yield int(prompt)


def draw_token(
    scores: Tensor, generator: torch.Generator, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    if temperature == 0:
        return scores.argmax()[None]
    probabilities = next_token_probabilities(scores, temperature, top_k, top_p)
    return torch.multinomial(probabilities, 1, generator=generator)
