"""The loss of a pretrained language model on windows of text."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.rehearsal import count_tokens, shortened
from ...evaluate.tasks.text_windows import Windows
from ...supernet.pretrained.network import PretrainedNetwork
from ..config.schema import PruneConfig
from .texts import general_windows


class WindowLosses(NamedTuple):
    losses: np.ndarray  # each window's, in nats a token
    targets: np.ndarray  # how many tokens each window scores

    @property
    def mean(self) -> float:
        return float(np.average(self.losses, weights=self.targets))

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.mean, 700))

    def summary(self) -> dict[str, Any]:
        return {"loss": self.mean, "perplexity": self.perplexity, "tokens": int(self.targets.sum())}


@torch.inference_mode()
def window_losses(network: PretrainedNetwork, windows: Windows, count: int) -> WindowLosses:
    """On the first `count` windows, or on all if there are fewer."""
    losses, targets = [], []
    wanted = min(count, windows.count)
    with shortened(wanted, 2 * windows.at_once) as count, Bar("score", count) as bar:
        for batch in windows.batches(range(count)):
            hidden = network.hidden(batch.tokens)[batch.scored.to(network.device)]
            sizes = batch.scored.sum(1).tolist()
            by_window = network.token_loss(hidden, batch.targets).split(sizes)
            losses += [window.mean().item() for window in by_window]
            targets += sizes
            bar.advance(len(sizes))
    count_tokens(wanted * windows.length)
    return WindowLosses(np.array(losses), np.array(targets))


def general_perplexity(network: PretrainedNetwork, tokenizer: Any, settings: PruneConfig) -> float:
    windows = general_windows(tokenizer, settings.window, network.family)
    return window_losses(network, windows, settings.scored_windows).perplexity


@torch.inference_mode()
def held_out_loss(
    original: PretrainedNetwork, student: PretrainedNetwork, windows: Windows
) -> float:
    """The student's loss, or without targets its divergence from the original."""
    objective, total, count = windows.objective, 0.0, 0
    for batch in windows.batches(range(windows.count)):
        hidden = student.hidden(batch.tokens)
        if objective.has_targets:
            loss = student.token_loss(hidden[batch.scored.to(hidden.device)], batch.targets).mean()
        else:
            predicted = objective.predict(student.head, hidden, batch.scored)
            wanted = objective.predict(original.head, original.hidden(batch.tokens), batch.scored)
            loss = objective.divergence(predicted, wanted)
        total, count = total + loss.item() * len(batch.targets), count + len(batch.targets)
    return total / count
