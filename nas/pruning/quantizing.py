"""What rounding the original's weights to 8 bits gives, as the yardstick of a narrowing."""

import math

from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ...supernet.pretrained.network import PretrainedNetwork

_BLOCK, _SCALE_BYTES, _LARGEST = 32, 2, 127  # as in llama.cpp's Q8_0


class _Rounded(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        blocks = weight.float().unflatten(-1, (-1, math.gcd(_BLOCK, weight.shape[-1])))
        scales = (blocks.abs().amax(-1, keepdim=True) / _LARGEST).clamp(min=1e-30)
        return ((blocks / scales).round() * scales.half()).flatten(-2).to(weight)


def in_8_bits(network: PretrainedNetwork) -> tuple[PretrainedNetwork, int]:
    """A copy for scoring, which rounds each matrix when it is used. And the bytes it would take."""
    rounded = network.copy()
    layers = [layer for sublayer in rounded.sublayers for layer in sublayer.matrices]
    for layer in [*layers, rounded.model.get_output_embeddings()]:
        register_parametrization(layer, "weight", _Rounded(), unsafe=True)
    return rounded, round(network.model.num_parameters() * (1 + _SCALE_BYTES / _BLOCK))
