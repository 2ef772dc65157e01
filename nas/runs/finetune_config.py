"""The settings of a fine-tuning, or of a search on a downstream task."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...evaluate.data.files import locate
from ...evaluate.data.tokenization.palette import Palette
from ...evaluate.tasks.registry import TASKS, finetuning_tasks
from ...search_spaces import InputError
from ...supernet.pretrained.hub import find_model
from ..config.loading import ConfigSource, Overrides, flatten, load_config, read_settings
from ..config.schema import Config
from .pretrained import PretrainedEncoder

_FREE = "model.dropout", "model.attention_dropout"  # the others belong to the pretrained weights


@dataclass(frozen=True)
class FinetuneSetup:
    """`stated` are the settings of the preset, file or run, and `given` the overrides."""

    pretrained: PretrainedEncoder
    stated: dict[str, Any]
    given: dict[str, Any]

    @classmethod
    def open(cls, config: ConfigSource, overrides: Overrides) -> "FinetuneSetup":
        stated = read_settings(config)
        given = flatten(overrides or {})
        asked = stated | given
        name = None if asked.get("pretrained") is None else find_model(str(asked["pretrained"]))
        if name and Path(name, "result.json").is_file():
            pretrained = PretrainedEncoder.open(name)
            if only := pretrained.only_task:
                if asked.get("task") not in (None, "classify", pretrained.task, only):
                    raise InputError(f"{name} reads images, so it can only learn to classify them.")
                return cls(pretrained, stated, given | {"task": only})
        if asked.get("task") not in (encoder_tasks := finetuning_tasks(encoder=True)):
            which = "A pretrained model"
            if name and not Path(name).is_absolute():
                which = f"There is no run folder {name}. If it is a model on the hub, it"
            choices = f"{', '.join(encoder_tasks[:-1])} or {encoder_tasks[-1]}"
            raise InputError(f"{which} needs its task: add --task {choices}.")
        if name is None:
            raise InputError(
                f"The task {asked['task']} starts from a pretrained encoder. Name one with --from."
            )
        return cls(PretrainedEncoder.open(name), stated, given)

    @cached_property
    def config(self) -> Config:
        """BERT's recipe, then what the user says. `scheduled` sets the steps later."""
        own = self.pretrained.config
        asked = self.stated | self.given
        reader = TASKS[asked["task"]].reader
        assert reader is not None
        longest = own.max_length if own.positions == "learned" else math.inf
        blocks = "".join(map(str, dict.fromkeys(self.pretrained.architecture)))
        defaults = {
            "train.batch_size": reader.batch_size,
            "train.segment": min(reader.segment, longest),
            # 3e-5 suits BERT Base, and narrower models need far more.
            "train.lr": float(f"{3e-5 * (768 / own.d_model) ** 1.5:.2g}"),
            "train.hold": 0,
            "eval.batch_size": 32,
            "profile.batch_size": 1,
            "plugins": self.pretrained.plugins,
            "search.blocks": f"{blocks}i",
        }
        model = flatten({"model": own.model_dump(exclude={"head", "labels", "pooler"})})
        stated = {k: v for k, v in self.stated.items() if k in _FREE or not k.startswith("model.")}
        found = {
            "pretrained": self.pretrained.name,
            "search.within": str(self.pretrained.architecture),
            "search.slots": max(1, len(self.pretrained.architecture)),
        }
        if isinstance(palette := self.pretrained.tokenizer, Palette):
            found["data.image_size"] = palette.side
        if valid := locate(str(asked.get("finetune.valid") or "")):
            found["finetune.valid"] = str(valid)
        config = load_config(None, defaults | model | stated | self.given | found)
        for name, value in config.model:
            if (key := f"model.{name}") in model and key not in _FREE and value != model[key]:
                raise InputError(
                    f"{self.pretrained.name} was built with {key}={model[key]}, not {value}."
                )
        if config.data.tokenizer != "auto" and "data.tokenizer" in self.given:
            raise InputError("A pretrained model keeps its tokenizer: leave data.tokenizer out.")
        return config

    def scheduled(self, config: Config, rows: int) -> Config:
        """With the steps that `finetune.epochs` makes of `rows`, and a tenth of them as warm-up."""
        latest = (
            self.given if self.given.keys() & {"train.steps", "finetune.epochs"} else self.stated
        )
        steps = config.train.steps
        if "train.steps" not in latest:
            steps = math.ceil(config.finetune.epochs * math.ceil(rows / config.train.batch_size))
        still = "train.warmup" in self.stated and self.stated.get("train.steps", steps) == steps
        warmup = config.train.warmup if still or "train.warmup" in self.given else steps // 10
        return load_config(config, {"train.steps": steps, "train.warmup": warmup})
