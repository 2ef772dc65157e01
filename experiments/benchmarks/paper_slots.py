"""The search of the PAR paper, 32 slots of `s`, `f` and `i`, at the width and recipe of `modern`.

    python -m parsearch.experiments.benchmarks.paper_slots CORPUS [STAGE...] --work DIR --out FILE

The budget is the latency of the paper's own string. `costs` and `report` need a quiet machine.
"""

from typing import ClassVar

from ... import nas
from ...nas.costs.table import CostTable
from ...search_spaces import Architecture, interleaved, sandwich
from .harness import Record
from .stages import Experiment, Rivals, run_stages, speed

_RIVALS = {
    "interleaved": interleaved(16),
    "sandwich": sandwich(16, 6),
    "PAR": Architecture("(sfff)x6(f)x8"),
}


class PaperSlots(Experiment):
    preset = "modern"
    settings: ClassVar[Record] = {
        "search": {"slots": 32, "blocks": "sfi", "widths": [], "steps_budget": 1}
    }
    seeds = 0, 1
    stages = "costs", "search", "report"

    def search(self) -> Record:
        found = self._search()
        self.retrain(_models(found))
        return {key: found[key] for key in ("architecture", "budget", "cost", "race", "seconds")}

    def report(self) -> Record:
        runs = self.retrain(_models(self._search()))
        timed = nas.profile([own[0] for own in runs.values()], self.config)
        rows = zip(runs.items(), timed["results"], strict=True)
        return {
            "rows": {name: speed(timing) | self.losses(own) for (name, own), timing in rows},
            "hardware": timed["hardware"],
        }

    def _search(self) -> Record:
        prices = CostTable.load(self.table)
        # Half a tick more, so that rounding cannot shut out the paper's string.
        budget = (prices.ticks(_RIVALS["PAR"]) + 0.5) / prices.ticks(_RIVALS["interleaved"])
        given, out = {"search.budget": budget}, self.work / "search"
        return nas.search(self.config, given, costs=self.table, out=out, resume=True)


def _models(search: Record) -> Rivals:
    models = _RIVALS | {"searched": search["architecture"]}
    return {name: (str(architecture), {}) for name, architecture in models.items()}


if __name__ == "__main__":
    run_stages(PaperSlots, __doc__)
