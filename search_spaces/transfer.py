"""Host-to-device copies of small tensors."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, other: Tensor | torch.device) -> Tensor:
    """`tensor` on the device of `other`. A copy to a CUDA device does not block the host."""
    device = other.device if isinstance(other, Tensor) else other
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # From pageable memory, the driver may wait for the device's queue even if asked not to.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
