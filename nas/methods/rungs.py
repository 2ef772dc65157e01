"""The short trainings of a race's entrants. Each goes on from where its last rung ended."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ...evaluate.runtime.files import atomic
from ...evaluate.runtime.progress import Bar
from ...supernet.weights import write_network
from ..trials.pool import TrialRunner
from ..trials.trial import Rung
from .halving import Entrant
from .searcher import Searcher


class Rungs(ExitStack):
    """All entrants start from the weights of their width's supernet, and see the same batches.

    `name` names their checkpoints, and `first` is the step at which the first rung ends.
    """

    def __init__(
        self,
        searchers: Mapping[int, Searcher],
        entrants: Sequence[Entrant],
        name: str,
        first: int,
        bar: Bar,
    ) -> None:
        super().__init__()
        self.searchers, self.first = searchers, first
        self.widest = searchers[max(searchers)]  # It sets the memory that each worker is allowed.
        self.names = {entrant: f"{name}-{k}" for k, entrant in enumerate(entrants, 1)}
        trials = [self.trial(entrant, first) for entrant in entrants]
        self.runner = self.enter_context(TrialRunner(self.widest.context, trials))
        self.bar = self.enter_context(bar)

    def trial(self, entrant: Entrant, until: int, final: bool = False) -> Rung:
        return Rung(
            name=f"{self.names[entrant]}-to-{until}",
            entrant=self.names[entrant],
            architecture=str(self.searchers[entrant.width].architecture(entrant.path)),
            seed=self.widest.seed,
            steps=until - entrant.steps,
            first=self.first,
            until=until,
            final=final,
        )

    def run(self, running: list[Entrant], until: int, final: bool = False) -> list[float | None]:
        """Each entrant's held-out loss at the step `until`."""
        by_name = {self.names[entrant]: entrant for entrant in running}

        def write_start_weights(trial: Any) -> None:
            entrant = by_name[trial.entrant]
            model = self.searchers[entrant.width].supernet.extract(entrant.path)
            with atomic(trial.start_file(self.widest.checkpointer)) as temporary:
                write_network(model, temporary, architecture=trial.architecture)

        trials = [self.trial(entrant, until, final) for entrant in running]
        return [result["loss"] for result in self.runner.run(trials, self.bar, write_start_weights)]

    def retire(self, entrant: Entrant) -> None:
        checkpointer = self.widest.checkpointer
        checkpointer.world.on_rank0(lambda: checkpointer.discard(self.names[entrant]))
