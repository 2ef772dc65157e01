"""Each kind of block alone, in the interleaved pattern.

    python -m parsearch.experiments.benchmarks.blocks_alone CORPUS [STAGE...] --work DIR --out FILE

The stages are the tasks, `lm` and `mlm`. Finished runs are kept in the work folder. Each stage
ends by taking times, and so needs a quiet machine then.
"""

from typing import ClassVar

from ... import nas
from .harness import Record
from .stages import Experiment, run_stages, speed

_ATTENTIONS = (
    *("s", "r", "w", "t", "t[pattern=fixed]", "a", "p", "h", "b"),
    *("y", "y[factorized]", "y[form=random]", "y[form=fixed]", "y[mixed]"),
    *("k[form=shaped]", "k[form=skipinit]"),
)
_ENCODERS = (
    *("s", "e", "e[residual]"),
    *("l", "l[rank=16]", "l[sharing=keyvalue]", "l[sharing=layerwise]"),
)
_WHOLE_LAYERS = "(sm)x4", "k[values]kkk", "k[form=sasp,values](k[form=sasp])x3"
_BLIND = "(f)x4"  # A block that does no better has learnt nothing of the context.


class BlocksAlone(Experiment):
    preset = "tiny"
    settings: ClassVar[Record] = {
        "data.tokenizer": "byte",
        "model": {"max_length": 128, "positions": "rotary"},
        "train": {"batch_size": 8, "segment": 128},
    }
    stages = "lm", "mlm"

    def lm(self) -> Record:
        return self._table("lm", [*(f"({block}f)x4" for block in _ATTENTIONS), *_WHOLE_LAYERS])

    def mlm(self) -> Record:
        return self._table("mlm", [*(f"({block}f)x4" for block in _ENCODERS), _BLIND])

    def _table(self, task: str, strings: list[str]) -> Record:
        rivals = {f"{task}-{k}": (string, {"task": task}) for k, string in enumerate(strings)}
        runs = self.retrain(rivals).values()
        timed = nas.profile([own[0] for own in runs], None, {"device": self.config.device})
        pairs = zip(runs, timed["results"], strict=True)
        rows = [speed(row) | self.losses(own) for own, row in pairs]
        return {"rows": rows, "hardware": timed["hardware"]}


if __name__ == "__main__":
    run_stages(BlocksAlone, __doc__)
