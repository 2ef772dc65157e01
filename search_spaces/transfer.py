"""Host-to-device copies of small tensors."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, other: Tensor | torch.device) -> Tensor:
    """`tensor` on the device of `other`. A copy to a CUDA device does not block the host."""
    device = other.device if isinstance(other, Tensor) else other
    return tensor.to(device, non_blocking=device.type == "cuda")
