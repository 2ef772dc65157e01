"""The settings of a fine-tuning, or of a search on a downstream task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...evaluate.config import FinetuneConfig
from ...evaluate.data.files import locate
from ...evaluate.data.tokenization.palette import Palette
from ...evaluate.tasks.registry import TASKS, finetuning_tasks
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec, parse_blocks
from ...supernet.pretrained.hub import find_model
from ..config.loading import ConfigSource, Overrides, flatten, load_config, read_settings
from ..config.schema import Config
from .designs import Design, Designs, Given, names_a_run
from .pretrained import PretrainedEncoder
from .run import TRAINED, Run

_FREE = "model.dropout", "model.attention_dropout"  # the others belong to the pretrained weights
_LONGEST_ROW = 512  # BERT's


@dataclass(frozen=True)
class FinetuneSetup:
    """A pretrained encoder, and the user's settings for it, by dotted key."""

    pretrained: PretrainedEncoder
    stated: dict[str, Any]  # in the preset, file or run
    given: dict[str, Any]  # as overrides

    @classmethod
    def open(cls, config: ConfigSource, overrides: Overrides) -> "FinetuneSetup":
        given = flatten(overrides or {})
        stated = read_settings(config)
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
    def architecture(self) -> Architecture:
        """The pretrained blocks. For a task with links, attention becomes `finetune.attention`."""
        asked, blocks = self.stated | self.given, self.pretrained.architecture
        if not TASKS[asked["task"]].links:
            return blocks
        if self.pretrained.task == asked["task"] and "finetune.attention" not in asked:
            return blocks
        attention = asked.get("finetune.attention", FinetuneConfig().attention)
        first, *others = parse_blocks(str(attention))
        if others or not any(map(first.takes_over, blocks)):
            raise InputError(
                f"finetune.attention must be one block that can take the weights of the attention "
                f"in {blocks}, such as g or g[residual]."
            )
        return Architecture(first if first.takes_over(spec) else spec for spec in blocks)

    def _without_globals(self) -> list[BlockSpec]:
        """What a search may choose in place of each block that has global tokens."""
        linked = (spec for spec in self.architecture if spec.letter == "g")
        options = (sorted((dict(spec.options) | {"globals": False}).items()) for spec in linked)
        return [BlockSpec("g", tuple(pairs)) for pairs in options]

    @cached_property
    def config(self) -> Config:
        """BERT's recipe, with the user's settings over it. `scheduled` sets the steps later."""
        shape = self.pretrained.config
        asked = self.stated | self.given
        kind = TASKS[asked["task"]]
        reader = kind.reader
        assert reader is not None
        longest = shape.max_length if shape.positions == "learned" and not kind.links else math.inf
        blocks = "".join(map(str, dict.fromkeys([*self.architecture, *self._without_globals()])))
        defaults = {
            "train.batch_size": reader.batch_size,
            "train.segment": min(reader.segment, longest),
            # 3e-5 suits BERT Base, and narrower models need far more.
            "train.lr": float(f"{3e-5 * (768 / shape.d_model) ** 1.5:.2g}"),
            "train.hold": 0,
            "eval.batch_size": 32,
            "profile.batch_size": 1,
            "plugins": self.pretrained.plugins,
            "search.blocks": f"{blocks}i",
        }
        if kind.links:
            defaults |= {"train.activation_checkpointing": True, "eval.batch_size": 1}
        model = flatten({"model": shape.model_dump(exclude={"head", "labels", "pooler"})})
        stated = {k: v for k, v in self.stated.items() if k in _FREE or not k.startswith("model.")}
        fixed = {
            "pretrained": self.pretrained.name,
            "search.within": str(self.architecture),
            "search.slots": max(1, len(self.pretrained.architecture)),
        }
        if isinstance(palette := self.pretrained.tokenizer, Palette):
            fixed["data.image_size"] = palette.side
        if valid := locate(str(asked.get("finetune.valid") or "")):
            fixed["finetune.valid"] = str(valid)
        config = load_config(None, defaults | model | stated | self.given | fixed)
        for name, value in config.model:
            if (key := f"model.{name}") in model and key not in _FREE and value != model[key]:
                raise InputError(
                    f"{self.pretrained.name} was built with {key}={model[key]}, not {value}."
                )
        if config.data.tokenizer != "auto" and "data.tokenizer" in self.given:
            raise InputError("A pretrained model keeps its tokenizer: leave data.tokenizer out.")
        return config

    @property
    def longest_row(self) -> int:
        """The tokens to which `train.segment` grows by default, if examples would be cut."""
        shape, asked = self.config.model, self.stated | self.given
        may_grow = shape.positions == "learned" and "train.segment" not in asked
        return min(shape.max_length, _LONGEST_ROW) if may_grow else self.config.train.segment

    def for_rows_of(self, length: int) -> dict[str, int]:
        """The settings for rows of `length` tokens. A micro-batch keeps its number of tokens."""
        recipe = self.config.train
        parts = min(recipe.batch_size, math.ceil(length / recipe.segment))
        is_free = "train.accumulation" not in self.stated | self.given
        return {"train.segment": length} | ({"train.accumulation": parts} if is_free else {})

    def scheduled(self, config: Config, rows: int) -> Config:
        """`config` with the steps for `finetune.epochs` over `rows`, a tenth of them as warm-up."""
        overrides_length = self.given.keys() & {"train.steps", "finetune.epochs"}
        latest = self.given if overrides_length else self.stated
        steps = config.train.steps
        if "train.steps" not in latest:
            steps = math.ceil(config.finetune.epochs * math.ceil(rows / config.train.batch_size))
        still = "train.warmup" in self.stated and self.stated.get("train.steps", steps) == steps
        warmup = config.train.warmup if still or "train.warmup" in self.given else steps // 10
        return load_config(config, {"train.steps": steps, "train.warmup": warmup})


def kept_blocks(run: Run) -> str:
    """The pretrained blocks that a fine-tuning or a search has kept, as `finetune.keep`."""
    if run.kind != "search":
        return run.config().finetune.keep or run.result.architecture
    if run.result.kept is None:
        raise InputError(f"{run.folder / 'result.json'} is damaged: it has no 'kept'.")
    return run.result.kept


def resolve_parts(
    names: Sequence[Given], config: ConfigSource, overrides: Overrides
) -> tuple[Designs, FinetuneSetup]:
    """As `resolve`, where each run or string stands for some blocks of one pretrained model."""
    strings, runs = [], []
    origin: dict[str, str] = {}
    for name in names:
        if not names_a_run(name):
            strings.append(str(name))
            continue
        runs.append(run := Run.open(str(name), "search", *TRAINED))
        if (start := run.config().pretrained) is None:
            raise InputError(
                f"{name} is no run of 'finetune' or of 'search --from'. Name a pretrained model "
                "with --from."
            )
        if origin.setdefault("pretrained", start) != start:
            raise InputError(
                f"{name} has started from {start}, and the first run from {origin['pretrained']}. "
                "Give runs on one pretrained model."
            )
        strings.append(kept_blocks(run))
    setup = FinetuneSetup.open(config, origin | flatten(overrides or {}) | {"finetune.keep": None})
    for run in runs:
        setup.pretrained.require_same(run)
    designs = []
    for kept in strings:
        setup.config.require_fit(blocks := setup.pretrained.kept(kept).values())
        designs.append(Design(Architecture(blocks), setup.config.model, kept=kept))
    return Designs(designs, setup.config, runs, []), setup
