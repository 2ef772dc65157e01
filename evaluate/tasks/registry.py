"""The tasks, by the names that the config gives them. Nothing else branches on those names.

An entry says what a config must know of a task before PyTorch is loaded.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ...search_spaces import InputError
from ..data import Corpus, DataConfig, Tokenizer, load_corpus
from ..data.example_corpus import ExampleCorpus, ExampleFormat
from ..runtime.files import read_json, write_json
from .classify.data import LabelReader
from .examples import ExampleReader
from .image.data import ImageReader, Images
from .multihop.data import HotpotReader, WikiHopReader
from .span.data import QuestionReader
from .translate.data import Pairs

if TYPE_CHECKING:
    from .base import PretrainingTask
    from .finetuning import FinetuningTask

FORMAT_VERSION = 1  # of task.json


@dataclass(frozen=True)
class TaskKind:
    implementation: str  # "module:class", imported only when needed because it loads PyTorch
    encoder: bool = True
    head: str = "tokens"  # the value of `ModelConfig.head`
    permutes: bool = False  # whether the tokens of a row may stand in any order
    reader: type[ExampleReader] | None = None  # only for a task that fine-tunes on examples
    form: type[ExampleFormat] | None = None  # only for a corpus that is not one text
    encoder_decoder: bool = False
    smooths: bool = False  # whether it follows `train.label_smoothing`
    preset: str | None = None  # what `--task` alone starts from, in place of the defaults
    portable: bool = True  # whether other runtimes can take its models
    tuned_as: str | None = None  # for a decoder: the one task for which it can be fine-tuned

    @property
    def streams(self) -> bool:
        """Whether it reads one long text, with a memory of earlier segments."""
        return not (self.encoder or self.form or self.reader)

    @property
    def links(self) -> bool:
        """Whether its rows have global tokens, and positions that start again in each paragraph."""
        return self.head == "linked"

    def corpus(self, data: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
        if self.form is None:
            return load_corpus(data, tokenizer)
        return ExampleCorpus(self.form(data, tokenizer), tokenizer)

    @property
    def finetunes(self) -> bool:
        return self.reader is not None

    def load(self) -> Any:
        module, name = self.implementation.split(":")
        return getattr(import_module(module, __package__), name)


TASKS = {
    "lm": TaskKind(".causal:CausalLM", encoder=False),
    "mlm": TaskKind(".masked:MaskedLM"),
    "mpnet": TaskKind(".permuted:PermutedLM", permutes=True),
    "classify": TaskKind(".classify.task:Classification", head="label", reader=LabelReader),
    "span": TaskKind(".span.task:Spans", head="span", reader=QuestionReader),
    "wikihop": TaskKind(
        ".multihop.wikihop:WikiHop", head="linked", reader=WikiHopReader, portable=False
    ),
    "hotpotqa": TaskKind(
        ".multihop.hotpotqa:HotpotQA", head="linked", reader=HotpotReader, portable=False
    ),
    "translate": TaskKind(
        ".translate.task:Translation",
        encoder=False,
        form=Pairs,
        encoder_decoder=True,
        smooths=True,
        preset="tiny-translate",
        portable=False,
    ),
    "image": TaskKind(
        ".image.task:PixelModelling",
        encoder=False,
        form=Images,
        preset="tiny-image",
        portable=False,
        tuned_as="image-classify",
    ),
    "image-classify": TaskKind(
        ".image.classify:ImageClassification",
        encoder=False,
        head="pooled",
        reader=ImageReader,
        form=Images,
        portable=False,
        tuned_as="image-classify",
    ),
}


def finetuning_tasks(encoder: bool = False) -> list[str]:
    """With `encoder`, only those that start from one."""
    return [name for name, kind in TASKS.items() if kind.finetunes and kind.encoder >= encoder]


def pretraining(name: str, tokenizer: Tokenizer, vocabulary: int) -> "PretrainingTask":
    return TASKS[name].load().of(tokenizer, vocabulary)


def save_task(task: "FinetuningTask", folder: Path) -> None:
    write_json(folder / "task.json", {"task": task.model_dump(mode="json")}, FORMAT_VERSION)


def load_task(name: str, folder: Path) -> "FinetuningTask":
    content = read_json(folder / "task.json", FORMAT_VERSION)
    try:
        return TASKS[name].load().model_validate(content.get("task"))
    except ValidationError:
        raise InputError(f"{folder / 'task.json'} is damaged.") from None
