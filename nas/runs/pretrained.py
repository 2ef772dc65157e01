"""A pretrained encoder to start from: a run folder, or a Hugging Face BERT by name or folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ...evaluate.data import Tokenizer, load_tokenizer
from ...evaluate.data.files import Input
from ...evaluate.data.tokenization.special import SpecialTokens
from ...evaluate.data.tokenization.subwords import read_subwords, read_word_pieces
from ...evaluate.tasks.finetuning import HEAD, TrainedHead
from ...evaluate.tasks.registry import TASKS, load_task
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec, parse_blocks
from ...search_spaces.patterns import NAMED
from ...supernet import ModelConfig
from ...supernet.convert import bert
from ...supernet.pretrained.families import read_foreign_config
from ...supernet.pretrained.hub import find_model, model_file, optional_file, weight_files
from ...supernet.weights import body_weights, read_tensors
from .manifest import Manifest
from .run import TRAINED, Run


@dataclass(frozen=True)
class PretrainedEncoder:
    name: str  # an absolute path, or its name on the hub
    architecture: Architecture
    config: ModelConfig
    tokenizer: Tokenizer
    files: tuple[Path, ...]  # of the weights
    task: str | None  # that of a run; None for a Hugging Face model
    plugins: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None  # of a Hugging Face classifier, in the order of its head
    head: Mapping[str, Tensor] = field(default_factory=dict)  # what `body` adds for a new task

    @classmethod
    def open(cls, given: str | Path) -> "PretrainedEncoder":
        folder = Path(name := find_model(given))
        is_run = (folder / "result.json").exists() or Manifest.path(folder).exists()
        pretrained = cls._of_run(name) if is_run else cls.of_bert(name)
        needed = SpecialTokens.of(pretrained.tokenizer).vocabulary
        if pretrained.config.encoder and needed > (pretrained.config.vocabulary or 0):
            raise InputError(
                f"The tokenizer of {given} needs {needed:,} ids with [CLS], [SEP], [MASK] and "
                f"[PAD], and the model has {pretrained.config.vocabulary}."
            )
        return pretrained

    @classmethod
    def _of_run(cls, name: str) -> "PretrainedEncoder":
        run = Run.open(name, *TRAINED, "prune")
        if run.kind == "prune" and run.result.masked:
            return cls.of_bert(name)
        config = run.whole_config()
        if not (config.model.encoder or config.task_kind.tuned_as):
            what = "translator" if config.model.encoder_decoder else "causal language model"
            raise InputError(
                f"{name} is a {what}. Fine-tuning needs an encoder: train one "
                "with --set task=mlm, or name a Hugging Face BERT."
            )
        architecture = Architecture(run.result.architecture)
        tokenizer = load_tokenizer(name)
        files = (Path(name, "model.safetensors"),)
        return cls(name, architecture, config.model, tokenizer, files, config.task, config.plugins)

    @classmethod
    def of_bert(cls, name: str) -> "PretrainedEncoder":
        description = model_file(name, "config.json")
        architecture, config = bert.read_config(description, name)
        tokenizer = _bert_tokenizer(name)
        files = tuple(weight_files(name))
        labels = bert.read_labels(description)
        return cls(name, architecture, config, tokenizer, files, task=None, labels=labels)

    @property
    def is_hugging_face(self) -> bool:
        """Whether the weights have transformers' names."""
        return self.task is None

    @property
    def only_task(self) -> str | None:
        """The only task for which a model that is no encoder can be fine-tuned."""
        return TASKS[self.task].tuned_as if self.task else None

    @property
    def fingerprint(self) -> str:
        digests = [Input(file.name, file).digest for file in self.files]
        if len(digests) == 1:
            return digests[0]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[: len(digests[0])]

    def require_same(self, run: Run) -> None:
        """Refuse a run that started from other weights under this name."""
        has_manifest = Manifest.path(run.folder).exists()
        then = Manifest.read(run.folder).arguments.get("weights") if has_manifest else None
        if then not in (None, self.fingerprint) and run.config().pretrained == self.name:
            raise InputError(f"{self.name} is no longer the model that {run.folder} started from.")

    def stored(self) -> dict[str, Tensor]:
        """The weights, under the names that they have in the files."""
        shards = (read_tensors(file)[0] for file in self.files)
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    def weights(self) -> dict[str, Tensor]:
        if self.is_hugging_face:
            return bert.rename(self.stored(), self.architecture, self.config)
        return self.stored()

    def body(self) -> dict[str, Tensor]:
        return body_weights(self.architecture, self.config, self.weights()) | dict(self.head)

    def trained_head(self) -> TrainedHead | None:
        """The output layer, if the model has been fine-tuned before."""
        stored = self.stored()
        for name in ("classifier", "qa_outputs") if self.is_hugging_face else (HEAD,):
            if f"{name}.weight" in stored and f"{name}.bias" in stored:
                weight, bias = (stored[f"{name}.{part}"].float() for part in ("weight", "bias"))
                break
        else:
            return None
        head = TrainedHead("something else", weight, bias, foreign=self.is_hugging_face)
        if bias.ndim != 1 or weight.shape != (len(bias), self.config.d_model):
            return head
        if self.task is not None:
            return load_task(self.task, Path(self.name)).trained_head(weight, bias)
        if name == "qa_outputs":
            return head._replace(predicts="spans") if len(bias) == 2 else head
        if self.labels is None or len(self.labels) not in (0, len(bias)):
            return head
        if len(bias) == 1:
            return head._replace(predicts="numbers")
        labels = self.labels or bert.unnamed_labels(len(bias))
        return head._replace(predicts="labels", labels=labels)

    def kept(self, keep: str | None) -> dict[int, BlockSpec]:
        """The new model's blocks, each by the number of the pretrained block that initialises it.

        Each block of `keep` takes the next pretrained one that fits, and `i` passes over one.
        """
        left = enumerate(self.architecture)
        blocks = {}
        for spec in self.architecture if keep is None else parse_blocks(NAMED.get(keep, keep)):
            fitting = (k for k, source in left if spec.kind.skips or spec.takes_over(source))
            if (number := next(fitting, None)) is None:
                raise InputError(
                    f"'{keep}' is not a part of the pretrained {self.architecture}: no block is "
                    f"left for one of its '{spec}'. Keep blocks in their order."
                )
            blocks[number] = spec
        return {number: spec for number, spec in blocks.items() if not spec.kind.skips}


def _bert_tokenizer(name: str) -> Tokenizer:
    if file := optional_file(name, "tokenizer.json"):
        return read_subwords(file)
    pieces = model_file(name, "vocab.txt", "Save the model's tokenizer beside it.")
    file = optional_file(name, "tokenizer_config.json")
    settings = read_foreign_config(file) if file else {}
    accents = settings.get("strip_accents")
    return read_word_pieces(  # The defaults are those of transformers.
        pieces,
        lowercase=bool(settings.get("do_lower_case", True)),
        strip_accents=None if accents is None else bool(accents),
        split_chinese=bool(settings.get("tokenize_chinese_chars", True)),
    )
