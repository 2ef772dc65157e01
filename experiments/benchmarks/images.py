"""Image GPT: the preset's loss and probes, beside those of the search at half its time.

    python -m parsearch.experiments.benchmarks.images IMAGES [STAGE...] --seeds 3 \\
        --work DIR --out FILE

All are scored on the test split. `costs` and `search` need a quiet machine.
"""

from argparse import Namespace
from typing import ClassVar

from ... import nas
from .harness import Record
from .stages import Experiment, run_stages


class Images(Experiment):
    preset = "tiny-image"
    settings: ClassVar[Record] = {"search.budget": 0.5, "eval.probe_images": 0}
    testing: ClassVar[Record] = {"eval.probe_images": 4000}
    stages = "full", "costs", "search"
    options: ClassVar[dict[str, str]] = {"--seeds": "how many trainings of each model"}

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.trainings = range(int(arguments.seeds))

    def full(self) -> Record:
        return self._row("full", str(self.config.search.baseline))

    def search(self) -> Record:
        found = nas.search(self.config, costs=self.table, out=self.work / "search", resume=True)
        kept = {key: found[key] for key in ("cost", "timing", "race", "times", "hardware")}
        return kept | self._row("searched", found["architecture"])

    def _row(self, name: str, architecture: str) -> Record:
        [runs] = self.retrain({name: (architecture, {})}, self.trainings).values()
        tested = list(map(self.tested, runs))
        return (
            {"architecture": architecture, "images": tested[0]["images"]}
            | {key: [each[key] for each in tested] for key in ("loss", "probe_accuracy", "probe")}
            | {"seconds": [self.result(run)["seconds"] for run in runs]}
        )


if __name__ == "__main__":
    run_stages(Images, __doc__)
