"""`train --from`: the trained run whose weights and tokenizer a new training goes on from."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from ...evaluate.data import Tokenizer, load_tokenizer
from ...evaluate.data.files import Input
from ...search_spaces import Architecture, InputError
from ...supernet import Model, ModelConfig
from ...supernet.weights import assemble, read_model
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from .designs import Design, Given, resolve
from .run import TRAINED, Result, Run

_MAY_CHANGE = "dropout", "attention_dropout", "rope_base"  # the model settings that no weight has
_RATES = {"lr", "muon_lr", "final_lr"}
_TOKENIZER = "tokenizer", "max_vocabulary", "end_of_document"


@dataclass(frozen=True)
class Start:
    run: Run

    @classmethod
    def open(cls, folder: str | Path) -> "Start":
        if Path(folder, "config.json").is_file():
            raise InputError(
                f"{folder} is in transformers' format, as exports and pruned runs are. Give the "
                "run that it was exported from, or train it with transformers' Trainer."
            )
        return cls(Run.open(folder, *TRAINED))

    @property
    def file(self) -> Path:
        return self.run.folder / "model.safetensors"

    @property
    def fingerprint(self) -> str:
        return Input(self.file.name, self.file).digest

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.run.folder)

    @cached_property
    def steps(self) -> int:
        """Those that its weights have had in parsearch, over all runs."""
        own = max((entry.get("step", 0) for entry in self.run.metrics()), default=0)
        return own + self.run.result.as_dict().get("started_from", {}).get("steps", 0)

    @property
    def rates(self) -> dict[str, float]:
        """The learning rates of the training from scratch, with which its weights began."""
        return self.run.config().train.model_dump(include=_RATES)

    def describe(self, loss: float) -> Result:
        """A result's `started_from`."""
        return {"run": str(self.run.folder), "steps": self.steps, "rates": self.rates, "loss": loss}

    def _gentler_rates(self, steps: int) -> dict[str, float]:
        """The first rates would undo the decay that has ended the earlier training.

        On Tiny Shakespeare, as many steps again do best at 0.3 of them, and a tenth as many at 0.1.
        """
        share = min(1, 0.3 * math.sqrt(steps / self.steps)) if self.steps else 0.1
        return {f"train.{name}": float(f"{share * rate:.3g}") for name, rate in self.rates.items()}

    def design(
        self, architecture: Given | None, config: ConfigSource, overrides: Overrides
    ) -> tuple[Design, Config]:
        """The run's model, tokenizer and task hold. All else may come from `config`."""
        stored, changes = self.run.config(), flatten(overrides or {})
        fixed = {"task": stored.task} | flatten({"model": stored.model.model_dump()})
        fixed |= {f"data.{name}": getattr(stored.data, name) for name in _TOKENIZER}
        given = load_config(config or stored)
        data = {} if given.data.source else {"data": stored.data.model_dump()}
        search = {"search": stored.search.model_dump()}  # Its blocks must suit the model.
        settings = load_config(given, flatten(data | search) | fixed | changes)
        if config is None:
            settings = load_config(settings, self._gentler_rates(settings.train.steps) | changes)
        now = flatten(settings.model_dump())
        for key in sorted(fixed.keys() & changes.keys()):
            if now[key] != fixed[key] and key.removeprefix("model.") not in _MAY_CHANGE:
                raise InputError(
                    f"The weights of {self.run.folder} need {key}={fixed[key]}. Of the model's "
                    f"settings, only {', '.join(_MAY_CHANGE)} may change."
                )
        if settings.data.source is None:
            raise InputError(f"{self.run.folder} was imported without data. Name some with --data.")
        blocks = Architecture(self.run.result.architecture)
        if architecture and resolve(architecture, settings, None).designs[0].architecture != blocks:
            raise InputError(f"The weights are those of {blocks}. With --from, leave ARCH out.")
        settings.require_fit(blocks)
        return Design(blocks, settings.model, self.run.result.chosen_width), settings

    def model(self, config: ModelConfig) -> Model:
        """Built again with `config`, which may have another dropout or base of RoPE."""
        stored = read_model(self.file)
        weights: dict[str, Tensor] = dict(stored.named_parameters())
        return assemble(self.run.result.architecture, config, stored.vocabulary, weights)
