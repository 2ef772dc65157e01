"""The tasks, by the names that the config gives them. Nothing else branches on those names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...search_spaces import InputError
from ..data import Corpus, DataConfig, Tokenizer, load_corpus
from ..data.example_corpus import ExampleCorpus, ExampleFormat
from ..runtime.files import read_json, write_json
from .base import PretrainingTask
from .causal import CausalLM
from .classify.data import LabelReader, TextReader
from .classify.task import Classification
from .examples import ExampleReader
from .finetuning import FinetuningTask
from .image.data import ImageReader, Images
from .image.task import ImageClassification, PixelModelling
from .masked import MaskedLM
from .multihop.data import HotpotReader, WikiHopReader
from .multihop.hotpotqa import HotpotQA
from .multihop.wikihop import WikiHop
from .permuted import PermutedLM
from .ranking.data import CandidateReader, QueryReader
from .span.data import OpenQuestionReader, QuestionReader
from .span.task import Spans
from .tag.data import TagReader
from .translate.data import Pairs
from .translate.task import Translation

FORMAT_VERSION = 1  # of task.json


@dataclass(frozen=True)
class TaskKind:
    """A task's class, and what the config and the commands must know of it."""

    task_class: type[Any]  # a `PretrainingTask`, or with a `reader` a `FinetuningTask`
    encoder: bool = True
    head: str = "tokens"  # the value of `ModelConfig.head`
    permutes: bool = False  # whether the tokens of a row may stand in any order
    reader: type[ExampleReader] | None = None  # only for a task that fine-tunes on examples
    form: type[ExampleFormat] | None = None  # only for a corpus that is not one text
    encoder_decoder: bool = False
    smooths: bool = False  # whether it follows `train.label_smoothing`
    preset: str | None = None  # what it starts from without --config, in place of the defaults
    portable: bool = True  # whether other runtimes can time its models, and all can take them
    tuned_as: str | None = None  # for a decoder: the one task for which it can be fine-tuned

    @property
    def streams(self) -> bool:
        """Whether it reads one long text, with a memory of earlier segments."""
        return not (self.encoder or self.form or self.reader)

    @property
    def has_onnx(self) -> bool:
        return not self.links

    @property
    def links(self) -> bool:
        """Whether its rows have global tokens, and positions that start again in each paragraph."""
        return self.head == "linked"

    def corpus(
        self, data: DataConfig, tokenizer: Tokenizer | None = None, may_grow: bool = False
    ) -> Corpus:
        """With `may_grow`, a given tokenizer gains the special tokens that the data needs."""
        if self.form is None:
            return load_corpus(data, tokenizer, chats=self.streams, may_grow=may_grow)
        return ExampleCorpus(self.form(data, tokenizer), tokenizer)

    @property
    def finetunes(self) -> bool:
        return self.reader is not None


TASKS = {
    "lm": TaskKind(CausalLM, encoder=False, preset="modern"),
    "mlm": TaskKind(MaskedLM),
    "mpnet": TaskKind(PermutedLM, permutes=True),
    "classify": TaskKind(Classification, head="label", reader=LabelReader),
    "span": TaskKind(Spans, head="span", reader=QuestionReader),
    "wikihop": TaskKind(WikiHop, head="linked", reader=WikiHopReader, portable=False),
    "hotpotqa": TaskKind(HotpotQA, head="linked", reader=HotpotReader, portable=False),
    "translate": TaskKind(
        Translation,
        encoder=False,
        form=Pairs,
        encoder_decoder=True,
        smooths=True,
        preset="tiny-translate",
        portable=False,
    ),
    "image": TaskKind(
        PixelModelling,
        encoder=False,
        form=Images,
        preset="tiny-image",
        portable=False,
        tuned_as="image-classify",
    ),
    "image-classify": TaskKind(
        ImageClassification,
        encoder=False,
        head="pooled",
        reader=ImageReader,
        form=Images,
        portable=False,
        tuned_as="image-classify",
    ),
}

# The readers for the tasks of Hugging Face encoders, whose examples need no labels.
READERS: dict[str, type[ExampleReader]] = {
    "classify": TextReader,
    "tag": TagReader,
    "span": OpenQuestionReader,
    "embed": QueryReader,
    "rerank": CandidateReader,
}


def finetuning_tasks(encoder: bool = False) -> list[str]:
    """The names of the fine-tuning tasks. With `encoder`, only those for an encoder."""
    names = [name for name, kind in TASKS.items() if kind.finetunes]
    return [name for name in names if TASKS[name].encoder or not encoder]


def pretraining(name: str, tokenizer: Tokenizer, vocabulary: int) -> PretrainingTask:
    return TASKS[name].task_class.of(tokenizer, vocabulary)


def save_task(task: FinetuningTask, folder: Path) -> None:
    write_json(folder / "task.json", {"task": task.model_dump(mode="json")}, FORMAT_VERSION)


def load_task(name: str, folder: Path) -> FinetuningTask:
    content = read_json(folder / "task.json", FORMAT_VERSION)
    try:
        return TASKS[name].task_class.model_validate(content.get("task"))
    except ValidationError:
        raise InputError(f"{folder / 'task.json'} is damaged.") from None
