"""Whether cheap kinds of attention pay: searches in two spaces, at a long context.

    python -m parsearch.experiments.benchmarks.hybrids CORPUS [STAGE...] --work DIR --out FILE

Finished runs are kept in the work folder, so `train` can run on a GPU and the other stages on the
machine that is searched for. Those take times, and so need it quiet. `report` also draws a plot,
named like FILE with the ending .png.
"""

from functools import partial
from itertools import product
from pathlib import Path
from typing import ClassVar

from ... import nas
from ...nas.reporting.drawing import save
from ...nas.reporting.latency_figures import tradeoff
from ...nas.reporting.statistics import pareto_front
from .harness import SEEDS, Record
from .stages import Experiment, run_stages, speed

_WIDE = "sfiw[size=16]w[size=64]t[stride=32]"
_SPACES: dict[str, Record] = {
    "sfi": {"blocks": "sfi", "budget": 0.5},
    "wide": {"blocks": _WIDE, "budget": 0.5, "cache_budget": 0.25},
}
_HAND_MADE = {
    "(sf)x4": "full",
    "(w[size=64]f)x3sf": "three windows to one",
    "(w[size=64]f)x4": "windows alone",
    "(wf)x3": "fewer, smaller windows",
}


class Hybrids(Experiment):
    preset = "tiny-long"
    # Full attention needs long to learn where to look, which a window is told.
    settings: ClassVar[Record] = {"train": {"steps": 2500, "warmup": 100}, "search.steps": 1500}
    stages = "costs", "train", "report"

    def costs(self) -> None:
        if not self.table.exists():
            nas.measure_costs(self.table, self.config, {"search.blocks": _WIDE})

    def train(self) -> Record:
        searches = self._searches()
        self._models(searches)
        kept = "seed", "architecture", "cost", "cache", "origin", "supernet_choice", "race"
        return {
            "searches": [{key: found[key] for key in ("space", *kept)} for found in searches],
            "hardware": searches[0]["hardware"],
        }

    def report(self) -> Record:
        models = self._models(self._searches())
        timed = nas.profile([runs[0] for runs in models.values()], self.config)
        rows: list[Record] = [
            {"role": role} | speed(row) | self.losses(runs)
            for (role, runs), row in zip(models.items(), timed["results"], strict=True)
        ]
        front = pareto_front([(row["median_ms"], row["loss"]) for row in rows])
        rows = [row | {"pareto": best} for row, best in zip(rows, front, strict=True)]
        save(tradeoff(rows, "test", "wide"), self.out.with_suffix(".png"))
        return {"rows": rows, "hardware": timed["hardware"]}

    def _searches(self) -> list[Record]:
        return self.each([partial(self._search, *pair) for pair in product(_SPACES, SEEDS)])

    def _search(self, space: str, seed: int) -> Record:
        given, out = {"search": _SPACES[space], "seed": seed}, self.work / f"search-{space}-{seed}"
        found = nas.search(self.config, given, costs=self.table, out=out, resume=True)
        return found | {"space": space}

    def _models(self, searches: list[Record]) -> dict[str, list[Path]]:
        """A string that several searches found is trained once."""
        roles = dict(_HAND_MADE)
        for found in searches:
            roles.setdefault(found["architecture"], "{space} search {seed}".format(**found))
        return self.retrain({role: (string, {}) for string, role in roles.items()})


if __name__ == "__main__":
    run_stages(Hybrids, __doc__)
