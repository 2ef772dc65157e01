"""A pretrained encoder to start from: a run folder, or a Hugging Face BERT by name or folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..evaluate.data import Tokenizer, load_tokenizer
from ..evaluate.data.downloads import model_file
from ..evaluate.data.inputs import Input
from ..evaluate.data.marks import Marks
from ..evaluate.data.subwords import read_subwords, read_word_pieces
from ..search_spaces import Architecture, InputError
from ..search_spaces.parser import parse_blocks
from ..search_spaces.patterns import NAMED
from ..search_spaces.spec import BlockSpec
from ..supernet import ModelConfig, bert
from .identity import Identity
from .runs import TRAINED, Run, run_config

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Start:
    name: str  # finds it again from any folder
    architecture: Architecture
    config: ModelConfig
    tokenizer: Tokenizer
    file: Path
    foreign: bool  # whether the weights have transformers' names
    plugins: tuple[str, ...] = ()

    @classmethod
    def open(cls, given: str | Path) -> "Start":
        folder = Path(given).expanduser()
        name = str(folder.resolve() if folder.is_dir() else given)
        is_run = (folder / "result.json").exists() or Identity.path(folder).exists()
        start = cls._of_run(name) if is_run else cls.of_bert(name)
        if (needed := Marks.of(start.tokenizer).vocabulary) > (start.config.vocabulary or 0):
            raise InputError(
                f"The tokenizer of {given} needs {needed:,} ids with [CLS], [SEP], [MASK] and "
                f"[PAD], and the model has {start.config.vocabulary}."
            )
        return start

    @classmethod
    def _of_run(cls, name: str) -> "Start":
        run, config = Run.open(name, *TRAINED), run_config(name)
        if not config.model.encoder:
            raise InputError(
                f"{name} is a causal language model. Fine-tuning needs an encoder: train one "
                "with --set task=mlm, or name a Hugging Face BERT."
            )
        architecture, tokenizer = Architecture(run.result["architecture"]), load_tokenizer(name)
        file = Path(name, "model.safetensors")
        return cls(name, architecture, config.model, tokenizer, file, False, config.plugins)

    @classmethod
    def of_bert(cls, name: str) -> "Start":
        architecture, config = bert.read_config(model_file(name, "config.json"), name)
        mend = "Other files of weights are pickles: save the model again with save_pretrained."
        tokenizer, file = _bert_tokenizer(name), model_file(name, "model.safetensors", mend)
        return cls(name, architecture, config, tokenizer, file, foreign=True)

    @property
    def fingerprint(self) -> str:
        return Input(self.file.name, self.file).digest

    def weights(self) -> dict[str, "Tensor"]:
        from ..supernet.storage import read_tensors  # This loads PyTorch.

        found = read_tensors(self.file)[0]
        return bert.rename(found, self.config) if self.foreign else found

    def body(self) -> dict[str, "Tensor"]:
        from ..supernet.inheriting import body_weights

        return body_weights(self.architecture, self.config, self.weights())

    def kept(self, keep: str | None) -> dict[int, BlockSpec]:
        """By the number of the pretrained block, the one that starts from it.

        Each block of `keep` takes the next pretrained one that fits, and `i` passes over one.
        """
        left, found = enumerate(self.architecture), {}
        for spec in self.architecture if keep is None else parse_blocks(NAMED.get(keep, keep)):
            fitting = (k for k, own in left if spec.kind.skips or spec.takes_over(own))
            if (number := next(fitting, None)) is None:
                raise InputError(
                    f"'{keep}' is not a part of the pretrained {self.architecture}: no block is "
                    f"left for one of its '{spec}'. Keep blocks in their order."
                )
            found[number] = spec
        return {number: spec for number, spec in found.items() if not spec.kind.skips}


def _bert_tokenizer(name: str) -> Tokenizer:
    try:
        file = model_file(name, "tokenizer.json")
    except InputError:
        file = model_file(name, "vocab.txt", "Save the model's tokenizer beside it.")
    else:
        return read_subwords(file)
    try:
        settings = json.loads(model_file(name, "tokenizer_config.json").read_bytes())
        lowercase = settings["do_lower_case"]
    except (ValueError, KeyError, TypeError):
        lowercase = True  # as in transformers
    return read_word_pieces(file, bool(lowercase))
