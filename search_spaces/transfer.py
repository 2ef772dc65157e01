"""Small tensors on their way from the host to a network's device."""

import torch
from torch import Tensor


def beside(tensor: Tensor, other: Tensor | torch.device) -> Tensor:
    """On the device of `other`. The host does not wait for a copy to a CUDA device."""
    device = other.device if isinstance(other, Tensor) else other
    return tensor.to(device, non_blocking=device.type == "cuda")
