"""The interface of a runtime: what it can load, and how long that takes there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ....search_spaces import Architecture
from ....search_spaces.architecture import BlockSpec
from ....supernet.config import ModelConfig
from ....supernet.convert.layers import Fillers
from ...config import EvalConfig, Lengths
from ...data import Tokenizer

if TYPE_CHECKING:
    import torch

    from ..latency import Timing

DECODED = 8  # tokens in a row for one timing


class Workload(NamedTuple):
    """One segment behind the memory, or one generated token behind memory and segment."""

    lengths: Lengths
    decoding: bool = False
    segments: tuple[int, ...] = ()  # for an encoder of transformers: lengths that take turns

    @property
    def each(self) -> list[Lengths]:
        own = [self.lengths.model_copy(update={"segment": n}) for n in self.segments]
        return own or [self.lengths]

    @property
    def in_a_row(self) -> int:
        """The calls whose mean is one timing."""
        return DECODED if self.decoding else len(self.each)


def in_rotation(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    turns = cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


@dataclass(frozen=True)
class Runtime:
    """A network here is what `build` returns, or a transformers model."""

    settings: EvalConfig
    asked_device: str
    cached: bool = True

    name: ClassVar[str]
    holds_all: ClassVar[bool] = False  # it has no `objection` to any model
    batches: ClassVar[bool] = True  # it can time several sequences at once

    @property
    def device(self) -> "torch.device":
        """Where it times."""
        import torch

        return torch.device("cpu")

    def require(self) -> None:
        """Refuse, with the remedy, if it is not installed or lacks the precision."""

    def require_for_tasks(self) -> None:
        """The same, for a classifier or the like of transformers, which `forward` runs."""
        self.require()

    def forward(self, model: Any) -> Callable[["torch.Tensor"], "torch.Tensor"]:
        """Such a model's raw output for tokens (B, n, 2), as it is timed here."""
        raise NotImplementedError

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse one with which a model could not be used there."""

    def objection(self, architecture: Architecture, model: ModelConfig) -> str | None:
        """Why it cannot load this model, if it cannot."""
        return None

    def narrow(
        self, candidates: Sequence[BlockSpec], model: ModelConfig
    ) -> tuple[list[BlockSpec], Fillers | None]:
        """The candidates for a search, and the zero sublayers that it adds to a string."""
        return [s for s in candidates if not self.objection(Architecture([s]), model)], None

    def pretrained_fillers(self, config: Any) -> Fillers | None:
        """The same for a transformers model with this config. Refuses one that it cannot load."""
        return None

    def build(self, architecture: Architecture, model: ModelConfig, vocabulary: int) -> Any:
        """A network with random weights."""
        from ....supernet import Model

        return Model(architecture, model, vocabulary).at_dearest().eval()

    def build_many(
        self, architectures: Sequence[Architecture], model: ModelConfig, vocabulary: int
    ) -> Iterator[Any]:
        """As `build`, for the dozens of a cost table, which may share their work."""
        return (self.build(each, model, vocabulary) for each in architectures)

    def time(
        self,
        networks: Sequence[Any],
        workload: Workload,
        repeats: int,
        advance: Callable[[int], None],
    ) -> list["Timing"]:
        """Time them in turn, so that noise hits them alike. `advance` gets the finished rounds."""
        raise NotImplementedError

    def details(self, network: Any, workload: Workload, repeats: int) -> dict[str, Any]:
        """Where its time and memory go, if the runtime tells."""
        return {"shares": {}, "peak_bytes": None}

    def hardware(self) -> dict[str, Any]:
        """What a timing depends on, besides the shapes."""
        from ...runtime.device import hardware

        return hardware(self.device, self.settings.precision)
