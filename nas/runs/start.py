"""`train --from`: the run or the export whose weights and tokenizer a training goes on from."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...evaluate.data import Tokenizer, load_tokenizer
from ...evaluate.data.files import Input
from ...evaluate.data.tokenization.vocabulary import restore_tokenizer
from ...evaluate.runtime.extras import require_installed
from ...evaluate.runtime.files import read_json, write_json
from ...search_spaces import Architecture, InputError
from ...supernet import Model, ModelConfig
from ...supernet.weights import assemble, read_model
from ..config.loading import NO_SETTINGS, ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from .designs import Design, Given, resolve
from .run import TRAINED, Result, Run

ORIGIN = "parsearch-model.json"  # in an exported folder: what is needed to go on from it
FORMAT_VERSION = 1
_MAY_CHANGE = "dropout", "attention_dropout", "rope_base"  # the model settings that no weight has
_RATES = {"lr", "muon_lr", "final_lr"}
_TOKENIZER = "tokenizer", "max_vocabulary", "end_of_document"
_EXPORTED = "task", "model", "train", "eval"  # the settings that an export keeps; none has a path


@dataclass(frozen=True)
class Start:
    folder: Path
    architecture: Architecture
    chosen_width: int | None
    config: Config  # with the learning rates of the training from scratch that began the weights
    tokenizer: Tokenizer
    steps: int  # that its weights have had in parsearch, over all runs
    is_export: bool = False

    @classmethod
    def open(cls, folder: str | Path) -> "Start":
        if Path(folder, ORIGIN).is_file():
            return cls._of_export(Path(folder))
        if Path(folder, "config.json").is_file():
            raise InputError(
                f"{folder} is in transformers' format, but has no {ORIGIN}. If it came from a run, "
                "give that, or export it again. Otherwise, train it with transformers' Trainer."
            )
        return cls.of_run(Run.open(folder, *TRAINED))

    @classmethod
    def of_run(cls, run: Run) -> "Start":
        log = run.metrics() if (run.folder / "metrics.jsonl").exists() else []
        steps = max((entry.get("step", 0) for entry in log), default=0)
        steps += run.result.as_dict().get("started_from", {}).get("steps", 0)
        blocks, width = Architecture(run.result.architecture), run.result.chosen_width
        return cls(run.folder, blocks, width, run.config(), load_tokenizer(run.folder), steps)

    def save(self, folder: Path) -> None:
        """Beside an export of the weights."""
        settings = self.config.model_dump(mode="json", include={*_EXPORTED})
        settings["data"] = {"end_of_document": self.config.data.end_of_document}
        content: Result = {"architecture": str(self.architecture), "d_model": self.chosen_width}
        content |= {"steps": self.steps, "settings": settings, "tokenizer": self.tokenizer.stored()}
        write_json(folder / ORIGIN, content, FORMAT_VERSION)

    @classmethod
    def _of_export(cls, folder: Path) -> "Start":
        require_installed("transformers", "export", "An exported model")
        content = read_json(folder / ORIGIN, FORMAT_VERSION)
        try:
            settings = {name: content["settings"][name] for name in _EXPORTED}
            settings["data.end_of_document"] = content["settings"]["data"]["end_of_document"]
            config, tokenizer = (
                load_config(NO_SETTINGS, settings),
                restore_tokenizer(content["tokenizer"]),
            )
            blocks, width = Architecture(content["architecture"]), content["d_model"]
            return cls(
                folder, blocks, width and int(width), config, tokenizer, int(content["steps"]), True
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{folder / ORIGIN} is damaged ({error}). Export it again.") from None

    @property
    def file(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def fingerprint(self) -> str:
        return Input(self.file.name, self.file).digest

    @property
    def rates(self) -> dict[str, float]:
        return self.config.train.model_dump(include=_RATES)

    def describe(self, loss: float) -> Result:
        """A result's `started_from`."""
        return {"run": str(self.folder), "steps": self.steps, "rates": self.rates, "loss": loss}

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
        stored, changes = self.config, flatten(overrides or {})
        changes = ({"data.chat": True} if "data.source" in changes else {}) | changes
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
                    f"The weights of {self.folder} need {key}={fixed[key]}. Of the model's "
                    f"settings, only {', '.join(_MAY_CHANGE)} may change."
                )
        if settings.data.source is None:
            raise InputError(f"{self.folder} names no data. Give some with --data.")
        blocks = self.architecture
        if architecture and resolve(architecture, settings, None).designs[0].architecture != blocks:
            raise InputError(f"The weights are those of {blocks}. With --from, leave ARCH out.")
        settings.require_fit(blocks)
        return Design(blocks, settings.model, self.chosen_width), settings

    def model(self, config: ModelConfig) -> Model:
        """Built again with `config`, which may have another dropout, base of RoPE or vocabulary."""
        stored = self._read_export() if self.is_export else read_model(self.file)
        blocks, vocabulary = str(self.architecture), max(config.vocabulary or 0, stored.vocabulary)
        with torch.device("meta"):
            wanted = dict(Model(blocks, config, vocabulary).named_parameters())
        weights = {
            k: _grown(w, len(wanted[k])) if w.ndim else w for k, w in stored.named_parameters()
        }
        return assemble(blocks, config, vocabulary, weights)

    def _read_export(self) -> Model:
        from ...supernet.convert.hugging_face import read_weights  # This needs transformers.

        shape = self.config.model
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # It sets the last bits.
            model = Model(self.architecture, shape, shape.vocabulary or self.tokenizer.size)
        read_weights(model, self.config.eval_lengths.window, self.folder)
        return model


def _grown(weight: Tensor, rows: int) -> Tensor:
    """A new token starts as the mean of the others, so that it changes no prediction by much."""
    mean = weight.mean(0, keepdim=True)
    return torch.cat([weight, mean.expand(rows - len(weight), *weight.shape[1:])])
