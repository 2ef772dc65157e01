"""Eager PyTorch: the path that `eval` and `generate` take, or transformers' for its models."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ....search_spaces import Architecture
from ....supernet.config import ModelConfig
from .base import Runtime, Workload, in_rotation

if TYPE_CHECKING:
    import torch

    from ....supernet.network import Network, Route
    from ...streams import Inference
    from ..latency import Timing

_SHARE_ROUNDS = 5


class Routed(NamedTuple):
    network: "Network"  # prepared for inference
    route: "Route | None" = None


class PyTorch(Runtime):
    name = "torch"
    holds_all = True

    @property
    def device(self) -> "torch.device":
        from ...runtime.device import pick_device

        return pick_device(self.asked_device)

    @property
    def inference(self) -> "Inference":
        from ...streams import Inference

        return Inference.of(self.settings, self.cached)

    def build(self, architecture: Architecture, model: ModelConfig, vocabulary: int) -> Routed:
        return Routed(self._prepare(super().build(architecture, model, vocabulary)))

    def build_many(
        self, architectures: Sequence[Architecture], model: ModelConfig, vocabulary: int
    ) -> Iterator[Routed]:
        """As the paths of one supernet, which is built only once."""
        from ....supernet import Supernet

        specs = list(dict.fromkeys(spec for each in architectures for spec in each))
        slots = max(map(len, architectures))
        supernet = self._prepare(Supernet(specs, slots, model, vocabulary).at_dearest())
        for each in architectures:
            yield Routed(supernet, supernet.single([specs.index(spec) for spec in each]))

    def time(
        self,
        networks: Sequence[Any],
        workload: Workload,
        repeats: int,
        advance: Callable[[int], None],
    ) -> list["Timing"]:
        from ..latency import time_in_turn

        calls = [self.call(network, workload) for network in networks]
        return time_in_turn(calls, repeats, self.device, advance, workload.in_a_row)

    def forward(self, model: Any) -> Callable[["torch.Tensor"], "torch.Tensor"]:
        from ....supernet.pretrained.encoders import model_inputs, raw_output

        model = self._rounded(model)
        return lambda tokens: raw_output(model(**model_inputs(model, tokens)))

    def details(self, network: Any, workload: Workload, repeats: int) -> dict[str, Any]:
        from ..latency import peak_bytes, time_shares

        if not isinstance(network, Routed):
            return super().details(network, workload, repeats)
        call = partial(self.call, network, workload)
        shares = time_shares(call(), min(repeats, _SHARE_ROUNDS))
        return {"shares": shares, "peak_bytes": peak_bytes(network.network, call)}

    def _prepare(self, network: Any) -> Any:
        return self.inference.prepare(network.to(self.device))

    def _rounded(self, model: Any) -> Any:
        from ....supernet.pretrained.encoders import in_int8

        return in_int8(model) if self.settings.precision == "int8" else model

    def call(self, network: Any, workload: Workload) -> Any:
        from ..latency import Decoding, LinkedRows, Segments, Translating, pretrained_call

        if not isinstance(network, Routed):
            model = self._rounded(network)
            return in_rotation(
                [pretrained_call(model, own, workload.decoding) for own in workload.each]
            )
        given = network.network, workload.lengths, self.inference, network.route
        if network.network.config.encoder_decoder:
            return Translating(*given, beams=self.settings.beams)
        if network.network.config.head == "linked":
            return LinkedRows(*given)
        return (Decoding if workload.decoding else Segments)(*given)
