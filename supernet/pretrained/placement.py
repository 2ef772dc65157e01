"""Puts a model's sublayers on several devices, in order.

The first device has all else: embedding, head, the residual stream and whatever is measured of it.
accelerate's hooks take a sublayer's inputs to its device and bring the outputs back, so other code
sees a model on the first device alone.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from .modeling_pruned import Sublayer, sublayers

Rooms = Mapping[torch.device, int]  # the bytes that each device has for weights


def place(model: Any, rooms: Rooms) -> Any:
    """Each device is filled to about the same share of its room."""
    devices = list(rooms)
    sizes = np.array([sum(w.numel() for w in _tensors(sublayer)) for sublayer in sublayers(model)])
    middles = 1 - (sizes.sum() - sizes.cumsum() + sizes / 2) / model.num_parameters()
    ends = np.cumsum(list(rooms.values())) / sum(rooms.values())
    return place_each(model, devices[0], [devices[k] for k in ends[:-1].searchsorted(middles)])


def place_each(model: Any, first: torch.device, devices: Sequence[torch.device]) -> Any:
    """`devices` has one for each sublayer."""
    elsewhere = [pair for pair in zip(sublayers(model), devices, strict=True) if pair[1] != first]
    where = {tensor: device for sublayer, device in elsewhere for tensor in _tensors(sublayer)}
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(where.get(tensor, first))
    for sublayer, device in elsewhere:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        for part in sublayer.parts:
            hook = AlignDevicesHook(
                device, io_same_device=True, skip_keys=["past_key_values", "cache"]
            )
            add_hook_to_module(part, hook)
    return model


def _tensors(sublayer: Sublayer) -> list[torch.Tensor]:
    return [
        tensor for part in sublayer.parts for tensor in chain(part.parameters(), part.buffers())
    ]
