"""Gumbel noise, and the samples drawn with it. One draw serves a whole batch."""

import torch
from torch import Tensor

from ..search_spaces.transfer import beside


def gumbel_like(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Finite float32 noise. Drawn on the CPU, so that a seed means the same on every device."""
    uniform = torch.rand(logits.shape, generator=generator, dtype=torch.float32)
    return beside(-(-uniform.clamp(1e-20, 1 - 1e-7).log()).log(), logits)


def gumbel_softmax(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Soft one-hot rows (slots, candidates), in float32 even under autocast."""
    return ((logits.float() + gumbel_like(logits, generator)) / temperature).softmax(-1)
