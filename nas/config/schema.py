"""The one config: every setting of every command."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationError, field_validator, model_validator

from ...evaluate.config import (
    CheckpointConfig,
    EvalConfig,
    FinetuneConfig,
    HealConfig,
    Lengths,
    ProfileConfig,
    TrainConfig,
)
from ...evaluate.data import DataConfig
from ...evaluate.measure.runtimes import RUNTIMES, Runtime, Workload
from ...evaluate.tasks.examples import ExampleReader
from ...evaluate.tasks.registry import TASKS, TaskKind, finetuning_tasks
from ...evaluate.training.loggers import LOGGERS
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ...search_spaces.config import Settings
from ...search_spaces.errors import suggest
from ...search_spaces.plugins import load_modules
from ...supernet import ModelConfig
from .search import SearchConfig

OF_THE_TASK = "encoder", "encoder_decoder", "head"  # the model settings that follow the task
_SHORTEST_ROW = 5  # of an encoder: three special tokens and two others


def module_names(given: Any) -> Any:
    """The setting `plugins` as a list. It may be one text, with commas or spaces."""
    return given.replace(",", " ").split() if isinstance(given, str) else given or ()


def _keep_name(name: Any) -> str:
    """pydantic's own check would turn a `StoredName` into a plain, trusted one."""
    if not isinstance(name, str):
        raise ValueError("give the names of modules")
    return name


class PruneConfig(Settings):
    """For pretrained models. The budget and its metric are `search.budget` and `search.cost`."""

    # auto: narrow, but sliding with `context` and gates with `drop_attention`
    method: Literal["auto", "narrow", "sliding", "gates", "greedy", "cosine", "last"] = "auto"
    original: str | None = None  # for a pruned run: where its original is now
    context: int | None = Field(default=None, ge=32)  # tokens, for which `sliding` chooses
    sliding_window: int | None = Field(default=None, ge=2)  # tokens; default: chosen too
    stock: bool = False  # only what the model's own class can hold
    drop_attention: int | None = Field(default=None, ge=1)  # in place of a budget
    keep: float | None = Field(default=None, gt=0, le=1)  # or a share of a task's metric
    # For a model with a task: the tokens of the batches that are timed. Default: as in the texts.
    lengths: tuple[Annotated[int, Field(ge=1)], ...] = Field(default=(), max_length=64)
    query_prefix: str | None = None  # for an embedder; default: its own prompt
    passage_prefix: str | None = None
    window: int = Field(default=128, ge=4)  # tokens
    windows: int = Field(default=8, ge=1)  # that a choice is evaluated on
    steps: int | None = Field(default=None, ge=1)  # of the search
    calibration: int = Field(default=128, ge=1, le=2**16)  # windows that `narrow` measures on
    own_text: float = Field(default=0.5, ge=0, le=1)  # the share of them that the model writes
    stories: float = Field(default=0, ge=0, le=0.75)  # the share of those that open as fiction
    attention_weight: float = Field(default=1, gt=0)  # on the damage of narrowing an attention
    refit: int = Field(default=512, ge=1, le=2**16)  # windows that the final matrices are fitted to
    scored_windows: int = Field(default=64, ge=1)
    repeats: int = Field(default=10, ge=3, le=10**6)  # timed rounds
    heal: HealConfig = HealConfig()  # healing: LoRA distillation from the original, after pruning


class Config(Settings):
    task: str = "lm"
    pretrained: str | None = None  # a run or a Hugging Face BERT, for a task that fine-tunes
    plugins: tuple[Annotated[str, PlainValidator(_keep_name)], ...] = ()  # modules with blocks
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = "auto"
    runtime: str = "torch"  # in which models are timed
    workers: int | None = Field(default=None, ge=1, le=1024)  # processes that run trials
    tensorboard: bool = False
    wandb: bool = False
    mlflow: bool = False
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    profile: ProfileConfig = ProfileConfig()
    search: SearchConfig = SearchConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    prune: PruneConfig = PruneConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @property
    def task_kind(self) -> TaskKind:
        return TASKS[self.task]

    @property
    def loggers(self) -> list[str]:
        return [name for name in LOGGERS if getattr(self, name)]

    def example_reader(self) -> ExampleReader:
        """The reader of the labelled examples. Only a task that fine-tunes has one."""
        assert self.task_kind.reader is not None
        return self.task_kind.reader(self.data, self.finetune)

    @property
    def supernet_recipe(self) -> TrainConfig:
        steps = self.search.steps or max(2, round(self.search.steps_factor * self.train.steps))
        return self.train.phases[0].model_copy(update=self.search.recipe | {"steps": steps})

    @property
    def widths(self) -> list[int]:
        """The model widths of a search, rising. A multiple is rounded so that it has even heads."""
        base = self.model.d_model
        step = math.gcd(base, 8)
        widths = {
            each if isinstance(each, int) else step * max(1, round(float(each[:-1]) * base / step))
            for each in self.search.widths
        }
        return sorted(widths) or [base]

    def at_width(self, width: int) -> "Config":
        return self.model_copy(update={"model": self.model.at_width(width)})

    @property
    def eval_lengths(self) -> Lengths:
        return self.eval.lengths(self.train)

    @property
    def profile_lengths(self) -> Lengths:
        size = self._timed_rows(self.search.cost == "decode")
        sentence = {"segment": self.profile.sentence} if self.model.encoder_decoder else {}
        return self.eval_lengths.model_copy(update={"batch_size": size} | sentence)

    def _timed_rows(self, decoding: bool) -> int:
        return self.profile.rows(decoding) if RUNTIMES[self.runtime].batches else 1

    @property
    def workload(self) -> Workload:
        """The shapes at which a search or a comparison times its models."""
        return Workload(self.profile_lengths, self.search.cost == "decode")

    @property
    def pruned_workload(self) -> Workload:
        """What is timed of a pretrained model: one window, or batches of its task's lengths."""
        if segments := self.prune.lengths:
            mean = round(sum(segments) / len(segments))
            return Workload(Lengths(batch_size=self.profile.rows(), segment=mean), False, segments)
        decoding = self.workload.decoding
        size = self._timed_rows(decoding) if decoding else 1
        return Workload(Lengths(batch_size=size, segment=self.prune.window), decoding)

    def timer(self, cached: bool = True) -> Runtime:
        return RUNTIMES[self.runtime](self.eval, self.device, cached)

    def require_fit(self, blocks: Iterable[BlockSpec]) -> None:
        """Refuse a block that cannot work with this model, task or length."""
        if self.model.encoder_decoder and isinstance(blocks, Architecture) and not blocks.crosses:
            raise InputError(
                f"{blocks} cannot translate. Write the encoder, a bar, and a decoder with "
                "cross-attention, as in '(sf)x3|(sxf)x3'."
            )
        recipes = *self.train.phases, self.supernet_recipe
        longest = max(self.eval_lengths.keys, *(each.segment + each.memory for each in recipes))
        for spec in dict.fromkeys(blocks):
            spec.require_fit(self.model)
            if self.task_kind.permutes and spec.kind.attends and not spec.kind.any_mask:
                raise InputError(
                    f"'{spec}' needs its tokens in order, and {self.task} permutes them."
                )
            if spec.kind.bounded and longest > self.model.max_length:
                raise InputError(
                    f"'{spec}' has weights for {self.model.max_length} positions, and the context "
                    f"has {longest}. Raise model.max_length."
                )

    def require_candidates(self) -> None:
        """Refuse a block of `search.blocks` that does not fit at one of the widths."""
        try:
            for width in self.widths:
                self.at_width(width).require_fit(self.search.candidates)
        except InputError as error:
            raise InputError(f"search.blocks: {error}") from None

    def require_search(self) -> None:
        """Refuse `search.blocks` unless they make a space for this model."""
        self.require_candidates()
        if self.model.encoder_decoder and not self.search.source_slots:
            raise InputError(
                "A translator's search.blocks are the encoder's, a bar, and the decoder's, as in "
                "'sf|sxfi'. The preset tiny-translate has them."
            )

    @model_validator(mode="before")
    @classmethod
    def _load_plugins(cls, values: Any) -> Any:
        """Import the plug-ins first, because other settings may name their blocks."""
        if not isinstance(values, dict):
            return values
        names = module_names(values.get("plugins"))
        if not isinstance(names, list | tuple):
            raise ValueError("plugins: give a list of the names of modules")
        load_modules(name for name in names if isinstance(name, str))
        return values | {"plugins": names}

    @field_validator("task", "runtime")
    @classmethod
    def _check_registered(cls, name: str, info: Any) -> str:
        known = TASKS if info.field_name == "task" else RUNTIMES
        if name not in known:
            raise ValueError(f"'{name}' is not a {info.field_name}. {suggest(name, known)}")
        return name

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", name):
            raise ValueError(f"'{name}' is not a device. Choose auto, cpu, cuda, cuda:N or mps")
        return name

    @model_validator(mode="before")
    @classmethod
    def _follow_task(cls, values: Any) -> Any:
        """An encoder's settings default to BERT's. An image is one segment."""
        kind = TASKS.get(str(values.get("task"))) if isinstance(values, dict) else None
        if kind is None or kind.streams:
            return values
        usual = {name: getattr(kind, name) for name in OF_THE_TASK}
        if kind.encoder:
            usual |= {"positions": "learned", "activation": "gelu"}
        model, train = values.get("model", {}), values.get("train", {})
        if kind.form and isinstance(train, dict):
            with suppress(ValidationError):  # It is reported where `data` is checked.
                length = kind.form.row_length(DataConfig.model_validate(values.get("data", {})))
                values = values | {"train": train | {"segment": length}} if length else values
        return values | {"model": usual | model if isinstance(model, dict) else model}

    @model_validator(mode="after")
    def _check_task(self) -> "Config":
        task, kind, model = self.task, self.task_kind, self.model
        if any(getattr(model, name) != getattr(kind, name) for name in OF_THE_TASK):
            raise ValueError("model.encoder and model.head follow the task: set task instead")
        if self.train.label_smoothing and not kind.smooths:
            raise ValueError(f"the task {task} has no label smoothing: set it to 0")
        if self.train.label_smoothing and model.cutoffs:
            raise ValueError("label smoothing needs a plain softmax: leave model.cutoffs out")
        if kind.portable and model.positions == "sinusoidal":
            raise ValueError(f"the task {task} takes no sinusoidal positions")
        if not kind.portable and self.runtime != "torch":
            raise ValueError(f"a model for {task} runs only in the runtime torch")
        if self.pretrained and not kind.finetunes:
            raise ValueError(
                f"pretrained weights are for the tasks {', '.join(finetuning_tasks())}"
            )
        if not self.search.widths:  # With widths, only a search checks the candidates.
            self.require_candidates()
        if kind.streams:
            return self
        what = "an encoder" if kind.encoder else f"a model for {task}"
        if self.train.memory or self.supernet_recipe.memory or self.eval_lengths.memory:
            raise ValueError(f"{what} has no memory: set train.memory and eval.memory to 0")
        if not kind.encoder and (self.eval.segment or self.train.second_phase.share):
            raise ValueError(f"{what} reads whole examples: no eval.segment or second phase")
        if kind.encoder_decoder:
            return self._check_translator()
        if not kind.encoder:
            return self
        if self.search.cost == "cache":
            raise ValueError("an encoder has no cache: choose another search.cost")
        if self.search.cost == "decode":
            raise ValueError("an encoder generates no tokens: choose another search.cost or budget")
        if self.search.cache_budget is not None:
            raise ValueError("an encoder has no cache: leave search.cache_budget out")
        if kind.finetunes and (self.train.compile is True or self.train.second_phase.share):
            raise ValueError(
                f"the rows of {task} differ in length: it takes no train.compile or second phase"
            )
        recipes = *self.train.phases, self.supernet_recipe
        lengths = [self.eval_lengths.segment, *(recipe.segment for recipe in recipes)]
        if min(lengths) < _SHORTEST_ROW:
            raise ValueError(f"an encoder's segments need {_SHORTEST_ROW} tokens at least")
        if model.positions == "learned" and not kind.links and max(lengths) > model.max_length:
            raise ValueError(
                f"rows of {max(lengths)} tokens are longer than model.max_length "
                f"({model.max_length}), the positions that are learned"
            )
        return self

    def _check_translator(self) -> "Config":
        if self.search.cost in ("cache", "decode") or self.search.cache_budget is not None:
            raise ValueError("a translator's budget is on a sentence: latency, flops or parameters")
        if self.train.compile is True:
            raise ValueError("sentences differ in length: leave train.compile out")
        return self

    @model_validator(mode="after")
    def _check_lengths(self) -> "Config":
        for recipe in *self.train.phases, self.supernet_recipe:
            if recipe.accumulation > recipe.batch_size:
                raise ValueError(
                    f"train.accumulation ({recipe.accumulation}) cuts a batch into micro-batches, "
                    f"so it cannot exceed the batch size ({recipe.batch_size})"
                )
        if self.eval.same_length and not self.eval_lengths.memory:
            raise ValueError("eval.same_length needs eval.memory above 0")
        if self.eval.clamp_len and self.model.positions != "relative":
            raise ValueError("eval.clamp_len needs model.positions=relative")
        return self
