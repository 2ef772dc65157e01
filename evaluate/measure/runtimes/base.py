"""The interface of a runtime: what it can load, and how long that takes there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, ClassVar, NamedTuple

import torch

from ....search_spaces import Architecture
from ....search_spaces.architecture import BlockSpec
from ....supernet import Model
from ....supernet.config import ModelConfig
from ....supernet.convert.layers import Fillers
from ...config import EvalConfig, Lengths
from ...data import Tokenizer
from ...runtime.device import hardware
from ...runtime.progress import Bar
from ..latency import PROMPT_AT_ONCE, Timing, time_in_turn

DECODED = 8  # tokens in a row for one timing


class Workload(NamedTuple):
    """One segment behind the memory, or one generated token behind memory and segment."""

    lengths: Lengths
    decoding: bool = False
    segments: tuple[int, ...] = ()  # for an encoder of transformers: lengths that take turns

    @property
    def each(self) -> list[Lengths]:
        turns = [self.lengths.model_copy(update={"segment": n}) for n in self.segments]
        return turns or [self.lengths]

    @property
    def each_call(self) -> list[Lengths]:
        """The largest calls of a transformers model, which reads a prompt in parts."""
        if not self.decoding or self.lengths.segment <= PROMPT_AT_ONCE:
            return self.each
        parts = {"segment": PROMPT_AT_ONCE, "memory": self.lengths.keys - PROMPT_AT_ONCE}
        return [self.lengths.model_copy(update=parts)]

    @property
    def in_a_row(self) -> int:
        """The number of consecutive calls whose mean is one timing."""
        return DECODED if self.decoding else len(self.each)


def in_rotation(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    """A function that makes the next of `calls` each time."""
    turns = cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


@dataclass(frozen=True)
class Runtime:
    """Loads and times networks. A network is what `build` returns, or a `PretrainedNetwork`."""

    settings: EvalConfig
    asked_device: str
    cached: bool = True

    name: ClassVar[str]
    holds_all: ClassVar[bool] = False  # it has no `objection` to any model
    batches: ClassVar[bool] = True  # it can time several sequences at once

    @property
    def device(self) -> torch.device:
        """The device on which networks are timed."""
        return torch.device("cpu")

    def require(self) -> None:
        """Raise an `InputError` if the runtime is not installed or lacks the precision."""

    def require_for_tasks(self) -> None:
        """As `require`, for a pretrained model with a task head, which `forward` runs."""
        self.require()

    def forward(self, network: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function from tokens (B, n, 2) to the task head's raw output in this runtime."""
        raise NotImplementedError

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that the runtime cannot use."""

    def objection(self, architecture: Architecture, model: ModelConfig) -> str | None:
        """Why the runtime cannot load this model, or None if it can."""
        return None

    def narrow(
        self, candidates: Sequence[BlockSpec], model: ModelConfig
    ) -> tuple[list[BlockSpec], Fillers | None]:
        """The candidates that the runtime can load, and the zero sublayers that it inserts."""
        return [s for s in candidates if not self.objection(Architecture([s]), model)], None

    def pretrained_fillers(self, config: Any) -> Fillers | None:
        """The zero sublayers for a transformers model. Refuses one that cannot be loaded."""
        return None

    def build(self, architecture: Architecture, model: ModelConfig, vocabulary: int) -> Any:
        """A network with random weights."""
        return Model(architecture, model, vocabulary).worst_case().eval()

    def build_many(
        self, architectures: Sequence[Architecture], model: ModelConfig, vocabulary: int
    ) -> Iterator[Any]:
        """As `build`, for the many networks of a cost table, which may share their parts."""
        return (self.build(each, model, vocabulary) for each in architectures)

    def call(self, network: Any, workload: Workload) -> Callable[[], object]:
        """A function that runs the workload once. An external program overrides `time` instead."""
        raise NotImplementedError

    def time(
        self,
        networks: Sequence[Any],
        workload: Workload,
        repeats: int,
        advance: Callable[[int], None],
    ) -> list[Timing]:
        """Time them in turn, so that noise hits them alike. `advance` gets the finished rounds."""
        calls = [self.call(network, workload) for network in networks]
        return time_in_turn(calls, repeats, self.device, advance, workload.in_a_row)

    def time_with_bar(self, networks: Sequence[Any], work: Workload, repeats: int) -> list[Timing]:
        with Bar("timing", repeats) as bar:
            return self.time(networks, work, repeats, bar.advance)

    def details(self, network: Any, workload: Workload, repeats: int) -> dict[str, Any]:
        """Each block's share of the time, and the peak memory, if the runtime can measure them."""
        return {"shares": {}, "peak_bytes": None}

    def hardware(self) -> dict[str, Any]:
        """The hardware and library settings that a timing depends on."""
        return hardware(self.device, self.settings.precision)
