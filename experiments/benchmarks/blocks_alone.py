"""Each kind of block alone, in the interleaved pattern.

    python -m parsearch.experiments.benchmarks.blocks_alone CORPUS [STAGE...] --work DIR --out FILE

Finished runs are kept in the work folder. The stage `report` takes times, and so needs a quiet
machine.
"""

from pathlib import Path
from typing import ClassVar

from ... import nas
from .harness import Record
from .stages import Experiment, run_stages, speed

_ATTENTIONS = (
    *("s", "r", "w", "t", "t[pattern=fixed]", "a", "p", "h", "b"),
    *("y", "y[factorized]", "y[form=random]", "y[form=random,factorized]", "y[form=fixed]"),
    *("y[mixed]", "k[form=shaped]", "k[form=skipinit]"),
)
_ENCODERS = (
    "s",
    "e",
    "e[residual]",
    "l",
    "l[rank=64]",
    "l[sharing=keyvalue]",
    "l[sharing=layerwise]",
)
_WHOLE_LAYERS = "(sm)x4", "k[values]kkk", "k[form=sasp,values](k[form=sasp])x3"
_BLIND = "(f)x4"  # A block that does no better has learnt nothing of the context.
_STRINGS = {
    "lm": [*(f"({block}f)x4" for block in _ATTENTIONS), *_WHOLE_LAYERS, _BLIND],
    "mlm": [*(f"({block}f)x4" for block in _ENCODERS), _BLIND],
}


class BlocksAlone(Experiment):
    preset = "tiny"
    settings: ClassVar[Record] = {
        "data.tokenizer": "byte",
        "model": {"max_length": 128, "positions": "rotary"},
        "train": {"batch_size": 8, "segment": 128},
    }
    stages = "train", "report"

    def train(self) -> None:
        for task in _STRINGS:
            self._runs(task)

    def report(self) -> Record:
        found: Record = {}
        for task in _STRINGS:
            runs = self._runs(task)
            timed = nas.profile([own[0] for own in runs], None, {"device": self.config.device})
            pairs = zip(runs, timed["results"], strict=True)
            found[task] = [speed(row) | self.losses(own) for own, row in pairs]
        return found | {"hardware": timed["hardware"]}

    def _runs(self, task: str) -> list[list[Path]]:
        rivals = {f"{task}-{k}": (each, {"task": task}) for k, each in enumerate(_STRINGS[task])}
        return list(self.retrain(rivals).values())


if __name__ == "__main__":
    run_stages(BlocksAlone, __doc__)
