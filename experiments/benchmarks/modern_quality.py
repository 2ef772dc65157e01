"""What the current decoder and its recipe gain, and what each mixer is good for.

    python -m parsearch.experiments.benchmarks.modern_quality CORPUS STAGE... --work DIR --out FILE

`rates` scores on the validation text, and the other stages on the test text. `recipe` and `mixers`
take times, and so need a quiet machine; `train_recipe` and `train_mixers` do their trainings ahead.
The corpus `stdlib` is read in BPE tokens, with a model that is large enough to learn to copy.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np

from ... import nas
from ...evaluate.data import load_corpus
from ...evaluate.runtime.device import hardware, pick_device
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.trainer import Trainer
from ...supernet import Model
from .harness import Calls, Record, side_by_side
from .stages import Experiment, run_stages, speed

CODE: Record = {
    "data": {"tokenizer": "bpe", "max_vocabulary": 1024},
    "train": {"steps": 1200, "batch_size": 12, "segment": 128},
}
_FULL = "(sf)x6"
_STEPS = 300, 400, 500  # each with a whole schedule of its own
_MIXERS = "s", "s[kv_heads=1]", "w", "c", "d"
_RATES = {"lr": (0.007, 0.05), "muon_lr": (0.007, 0.03), "weight_decay": (0.0, 0.1)}


class ModernQuality(Experiment):
    preset = "modern"
    stages = "rates", "train_recipe", "recipe", "train_mixers", "mixers"

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        given = {"data.source": arguments.corpus, "device": arguments.device}
        self.tiny = nas.load_config("tiny", given)
        self.wider: Record = {}
        if arguments.corpus == "stdlib":
            self.config = nas.load_config(self.config, CODE)
            self.wider = {"model": {"d_model": 96, "n_heads": 3}}

    def rates(self) -> Record:
        """One change at a time to the preset, with one seed."""
        changes: dict[str, Record] = {"preset": {}}
        for key, values in _RATES.items():
            changes |= {f"{key}={value}": {f"train.{key}": value} for value in values}
        train = partial(nas.train, _FULL, self.config, resume=True)
        runs = [partial(train, change, out=self.work / name) for name, change in changes.items()]
        return {name: run["loss"] for name, run in zip(changes, self.each(runs), strict=True)}

    def train_recipe(self) -> None:
        self._recipe_runs()

    def recipe(self) -> Record:
        """The steps that reach tiny's loss with the same seed, times the ratio of step times."""
        losses = {name: self.losses(runs) for name, runs in self._recipe_runs().items()}
        by_seed = np.array([losses[f"modern-{steps}"]["losses"] for steps in _STEPS]).T
        needed = [
            float(np.exp(np.polyval(np.polyfit(own, np.log(_STEPS), 1), goal)))
            for own, goal in zip(by_seed, losses["tiny"]["losses"], strict=True)
        ]
        device = pick_device(self.config.device)
        steps = side_by_side(self._steps, 30, device)["rows"]
        ratios = np.array(needed) / self.tiny.train.steps / steps["modern"]["speed_up_by_seed"]
        found = {"losses": losses, "steps_needed": needed, "step": steps}
        return found | {"time_ratios": ratios.tolist(), "hardware": hardware(device)}

    def train_mixers(self) -> None:
        self._mixer_runs()

    def mixers(self) -> Record:
        models = self._mixer_runs()
        timed = nas.profile([runs[0] for runs in models.values()], self.config, self.wider)
        rows = []
        for runs, row in zip(models.values(), timed["results"], strict=True):
            recalls = [self.tested(run)["recall"] for run in runs]
            recall = {"recall": [r["loss"] for r in recalls], "share": recalls[0]["share"]}
            size = {"parameters": nas.show(runs[0])["parameters"]}
            rows.append(speed(row) | size | self.losses(runs) | recall)
        return {"rows": rows, "hardware": timed["hardware"]}

    def _recipe_runs(self) -> dict[str, list[Path]]:
        tiny = self.tiny.model_dump(include={"model", "train"})
        modern = {f"modern-{steps}": (_FULL, {"train.steps": steps}) for steps in _STEPS}
        return self.retrain({"tiny": (_FULL, tiny)} | modern)

    def _mixer_runs(self) -> dict[str, list[Path]]:
        return self.retrain({mixer: (f"({mixer}f)x3", self.wider) for mixer in _MIXERS})

    def _steps(self, seed: int) -> Calls:
        corpus, device = load_corpus(self.config.data), pick_device(self.config.device)
        return {
            name: Trainer(
                Model(_FULL, config.model, corpus.tokenizer.size).to(device),
                TextBatches(corpus.tokens("train"), config.train, seed),
            ).step
            for name, config in (("tiny", self.tiny), ("modern", self.config))
        }


if __name__ == "__main__":
    run_stages(ModernQuality, __doc__)
