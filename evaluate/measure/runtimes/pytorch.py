"""Eager PyTorch: the path that `eval` and `generate` take, or transformers' for its models."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....search_spaces import Architecture
from ....supernet import Supernet
from ....supernet.config import ModelConfig
from ....supernet.inference import weight_bytes
from ....supernet.network import Network, Route
from ...runtime.device import pick_device
from ...streams import Inference
from ..latency import (
    LinkedRows,
    Segments,
    TensorBytes,
    Translating,
    pretrained_call,
    time_shares,
)
from .base import Runtime, Workload, in_rotation

_SHARE_ROUNDS = 5


class Routed(NamedTuple):
    network: Network  # prepared for inference
    route: Route | None = None


class PyTorch(Runtime):
    name = "torch"
    holds_all = True

    @property
    def device(self) -> torch.device:
        return pick_device(self.asked_device)

    @property
    def inference(self) -> Inference:
        return Inference.of(self.settings, self.cached)

    def build(self, architecture: Architecture, model: ModelConfig, vocabulary: int) -> Routed:
        return Routed(self._prepare(super().build(architecture, model, vocabulary)))

    def build_many(
        self, architectures: Sequence[Architecture], model: ModelConfig, vocabulary: int
    ) -> Iterator[Routed]:
        """As the paths of one supernet, which is built only once."""
        specs = list(dict.fromkeys(spec for each in architectures for spec in each))
        slots = max(map(len, architectures))
        supernet = self._prepare(Supernet(specs, slots, model, vocabulary).worst_case())
        for each in architectures:
            yield Routed(supernet, supernet.single([specs.index(spec) for spec in each]))

    def forward(self, network: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        return self._quantized(network).library_output

    def details(self, network: Any, workload: Workload, repeats: int) -> dict[str, Any]:
        if not isinstance(network, Routed):
            return super().details(network, workload, repeats)
        shares = time_shares(self.call(network, workload), min(repeats, _SHARE_ROUNDS))
        with TensorBytes() as tensors:  # while the memory fills and one step runs
            self.call(network, workload)()
        return {"shares": shares, "peak_bytes": weight_bytes(network.network) + tensors.peak}

    def _prepare(self, network: Any) -> Any:
        return self.inference.prepare(network.to(self.device))

    def _quantized(self, pretrained: Any) -> Any:
        return pretrained.in_int8() if self.settings.precision == "int8" else pretrained

    def call(self, network: Any, workload: Workload) -> Any:
        if not isinstance(network, Routed):
            model, decoding = self._quantized(network).model, workload.decoding
            return in_rotation([pretrained_call(model, each, decoding) for each in workload.each])
        arguments = network.network, workload.lengths, self.inference, network.route
        if network.network.config.encoder_decoder:
            return Translating(*arguments, beams=self.settings.beams)
        if network.network.config.head == "linked":
            return LinkedRows(*arguments)
        return Segments(*arguments, workload.decoding)
