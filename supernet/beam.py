"""Beam search with a KV cache, for a translator.

Shapes: S sentences that are still open, K beams, t tokens so far, V vocabulary.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..search_spaces import Span
from .network import Network
from .route import Memory, Route


class Hypothesis(NamedTuple):
    score: float  # the log-probability, with the end token's, over its length ** `length_penalty`
    tokens: list[int]  # without the start and the end


class BeamSearch(NamedTuple):
    start: int  # the token that the decoder begins with, and never writes
    end: int
    beams: int = 4
    length_penalty: float = 1.0
    stops: bool = True  # false, for timing: every translation runs to its limit

    @torch.inference_mode()
    def translate(
        self,
        network: Network,
        tokens: Tensor,
        real: Tensor | None,
        limits: Sequence[int],
        route: Route | None = None,
    ) -> list[Hypothesis]:
        """Each row's best translation, of at most its limit of tokens.

        A sentence is closed once `beams` hypotheses have ended among the best of their step. The
        other rows of the batch play no part in that.
        """
        route = network.default_route() if route is None else route
        source = network.encode(tokens, real, route)
        memory = Memory(Span(max(limits) + 1), cached=True, source=source)
        ended: list[list[Hypothesis]] = [[] for _ in limits]
        sentences = list(range(len(limits)))
        written = torch.full((len(limits), 1, 1), self.start)  # (S, K, t), at first with one beam
        scores = torch.zeros(len(limits), 1)
        while sentences:
            length = written.shape[2]
            at_limit = [length > limits[k] for k in sentences]
            following = network(written[..., -1:].flatten(0, 1), memory, route)[:, 0]
            scores, parents, chosen = self._best(scores, following, at_limit)
            ends = chosen == self.end
            for row, rank in (ends & scores.isfinite())[:, : self.beams].nonzero().tolist():
                score = float(scores[row, rank]) / length**self.length_penalty
                text = written[row, parents[row, rank], 1:].tolist()
                ended[sentences[row]].append(Hypothesis(score, text))

            still_open = [
                row
                for row, sentence in enumerate(sentences)
                if len(ended[sentence]) < self.beams and not at_limit[row]
            ]
            rows = torch.tensor(still_open, dtype=torch.long)[:, None]
            going = scores.masked_fill(ends, -math.inf)[rows[:, 0]]
            scores, ranks = going.topk(min(self.beams, going.shape[1]))
            parents, chosen = parents[rows, ranks], chosen[rows, ranks]
            if still_open and (self.beams > 1 or len(still_open) < len(sentences)):
                memory.select((rows * written.shape[1] + parents).flatten().to(network.device))
            if still_open and len(still_open) < len(sentences):
                memory.source = source = source.select(rows[:, 0].to(network.device))
            written = torch.cat([written[rows, parents], chosen[..., None]], 2)
            sentences = [sentences[row] for row in still_open]
        return [max(hypotheses, default=Hypothesis(-math.inf, [])) for hypotheses in ended]

    def _best(
        self, scores: Tensor, following: Tensor, at_limit: list[bool]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, beams and tokens (S, 2K) of the best next steps, of which K at most end.

        `scores` is (S, K), and `following` has the log-probabilities (S · K, V).
        """
        totals = following.unflatten(0, scores.shape) + scores.to(following.device)[..., None]
        ending = totals[..., self.end].clone()
        totals[..., [self.start] if self.stops else [self.start, self.end]] = -math.inf
        if any(at_limit):
            totals[at_limit] = -math.inf
            totals[at_limit, :, self.end] = ending[at_limit]
        best, index = totals.flatten(1).topk(min(2 * self.beams, totals[0].numel()))
        index = index.cpu()
        return best.cpu(), index // totals.shape[2], index % totals.shape[2]
