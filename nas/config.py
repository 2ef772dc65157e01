"""The one config: every setting of every command."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, PositiveFloat, field_validator, model_validator

from ..evaluate.config import (
    CheckpointConfig,
    EvalConfig,
    FinetuneConfig,
    HealConfig,
    Lengths,
    ProfileConfig,
    TrainConfig,
)
from ..evaluate.data import DataConfig
from ..search_spaces import Architecture, InputError
from ..search_spaces.parser import MAX_BLOCKS, parse_blocks
from ..search_spaces.patterns import alternating
from ..search_spaces.plugins import load_modules
from ..search_spaces.settings import Settings
from ..search_spaces.spec import BlockSpec
from ..supernet import ModelConfig
from .budgeting.costs import Budget, Metric

WARM_UP, WEIGHTS, ARCHITECTURE = "warm-up", "weights", "architecture"  # the phases

DOWNSTREAM = "classify", "span"  # the tasks that start from pretrained weights

_MOST_CANDIDATES = 32
_HEADS = {"classify": "label", "span": "span"}
_SHORTEST_ROW = 5  # of an encoder: three marks and two tokens


class PhaseConfig(Settings):
    """When and how fast the logits learn. These defaults are the paper's and FBNet's."""

    frozen: float = Field(default=0.25, ge=0, lt=1)  # the share of steps before the logits move
    cycles: int = Field(default=3, ge=1)  # pairs of weight and architecture phases after that
    share: float = Field(default=0.2, gt=0, le=1)  # the architecture phase's share of a cycle
    lr: float = Field(default=0.01, gt=0)
    weight_decay: float = Field(default=5e-4, ge=0)
    temperature: tuple[PositiveFloat, PositiveFloat] = (5.0, 0.087)  # first and last


class ParConfig(PhaseConfig):
    # Stop when the argmax has stood for this share of an architecture phase; null: never.
    stable: float | None = Field(default=0.75, gt=0, le=1)
    # Multiply the architecture loss by alpha * ln(expected microseconds) ** beta, as FBNet does.
    latency_loss: bool = False
    alpha: float = Field(default=0.2, gt=0)
    beta: float = Field(default=0.6, gt=0)


class RaceConfig(PhaseConfig):
    frozen: float = Field(default=0.7, ge=0, lt=1)
    cycles: int = Field(default=5, ge=1)
    share: float = Field(default=0.4, gt=0, le=1)
    lr: float = Field(default=0.05, gt=0)
    temperature: tuple[PositiveFloat, PositiveFloat] = (2.0, 1.0)
    uniform: float = Field(default=0.5, ge=0, le=1)  # the share of weight steps that ignore logits
    paths: int = Field(default=4, ge=2)  # compared on each batch of an architecture phase
    shortlist: int = Field(default=40, ge=1, le=10_000)  # paths that the supernet scores again
    entrants: int = Field(default=8, ge=1)  # the best of those, which race with the rule-made ones
    first_round: float = Field(default=0.14, ge=0, le=1)  # a share of search.steps; 0: no race


class SearchConfig(Settings):
    method: Literal["race", "par"] = "race"
    slots: int = Field(default=12, ge=1, le=MAX_BLOCKS)
    blocks: str = "sfir"  # the candidates for every slot
    within: str | None = None  # each slot keeps its block of this architecture, or stays empty
    budget: float | str | None = None
    cost: Metric = "latency"
    cache_budget: float | str | None = None  # a second limit, beside that on `cost`
    steps: int | None = Field(default=None, ge=2)  # of both phases together; default: train.steps
    held_out: float = Field(default=0.2, gt=0, lt=1)  # the end of the training text, which judges
    judging_batches: int = Field(default=16, ge=1)  # how much of it scores a candidate
    norm: Literal["pre", "post"] | None = None  # the supernet's; default: model.norm
    recipe: dict[str, Any] = Field(default={})  # settings of `train` that differ for the supernet
    par: ParConfig = ParConfig()
    race: RaceConfig = RaceConfig()

    @property
    def candidates(self) -> tuple[BlockSpec, ...]:
        return tuple(parse_blocks(self.blocks))

    @property
    def baseline(self) -> Architecture:
        """The model that fills the slots: `within`, or else the interleaved one."""
        return Architecture(self.within) if self.within else alternating(self.slots)

    @property
    def menu(self) -> list[list[bool]] | None:
        """(slots, candidates): what each slot may hold, unless that is anything."""
        if not self.within:
            return None
        return [
            [c.kind.skips or c.takes_over(own) for c in self.candidates] for own in self.baseline
        ]

    @field_validator("blocks", mode="before")
    @classmethod
    def _read_blocks(cls, blocks: Any) -> str:
        """Also takes a list, and commas between the blocks."""
        text = "".join(map(str, blocks)) if isinstance(blocks, list | tuple) else str(blocks)
        specs = parse_blocks(re.sub(r",(?![^\[]*\])", " ", text))
        if not 2 <= len(set(specs)) == len(specs) <= _MOST_CANDIDATES:
            raise ValueError(f"give 2 to {_MOST_CANDIDATES} blocks, each once, as in 'sfi'")
        return "".join(map(str, specs))

    @field_validator("budget", "cache_budget")
    @classmethod
    def _check_budget(cls, budget: float | str | None) -> float | str | None:
        if budget is None:
            return None
        parsed = Budget.parse(budget)
        return budget if parsed.metric else float(parsed.amount)

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        return TrainConfig(**recipe).model_dump(exclude_unset=True)

    @model_validator(mode="after")
    def _check_latency_loss(self) -> "SearchConfig":
        if self.par.latency_loss and (self.method, self.cost) != ("par", "latency"):
            raise ValueError("par.latency_loss needs search.method=par and search.cost=latency")
        return self

    @model_validator(mode="after")
    def _check_cache_budget(self) -> "SearchConfig":
        if self.cache_budget is None:
            return self
        if Budget.parse(self.cache_budget).metric not in (None, "cache"):
            raise ValueError("cache_budget is a fraction of the baseline's cache, or such as 64MB")
        if self.cost == "cache":
            raise ValueError("with cost=cache the budget limits the cache: leave cache_budget out")
        return self

    @model_validator(mode="after")
    def _check_within(self) -> "SearchConfig":
        if len(self.baseline) != self.slots:
            raise ValueError(f"within has {len(self.baseline)} blocks, so slots must be that too")
        if self.within and not {*self.baseline, BlockSpec("i")} <= {*self.candidates}:
            raise ValueError(f"blocks must include i and those of {self.baseline}")
        return self


class PruneConfig(Settings):
    """For pretrained models. The budget and its metric are `search.budget` and `search.cost`."""

    method: Literal["gates", "greedy", "cosine", "last"] = "gates"
    drop_attention: int | None = Field(default=None, ge=1)  # in place of a budget
    window: int = Field(default=128, ge=4)  # tokens
    windows: int = Field(default=8, ge=1)  # that judge a choice
    steps: int | None = Field(default=None, ge=1)  # of the gates
    scored_windows: int = Field(default=64, ge=1)
    repeats: int = Field(default=10, ge=3)  # timed rounds
    heal: HealConfig = HealConfig()


class Config(Settings):
    task: Literal["lm", "mlm", "mpnet", "classify", "span"] = "lm"
    pretrained: str | None = None  # a run or a Hugging Face BERT, for the last two tasks
    plugins: tuple[str, ...] = ()  # modules that register blocks
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = "auto"
    workers: int | None = Field(default=None, ge=1, le=1024)  # trainings side by side
    tensorboard: bool = False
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
    def supernet_recipe(self) -> TrainConfig:
        steps = self.search.steps or max(2, self.train.steps)
        return self.train.phases[0].model_copy(update=self.search.recipe | {"steps": steps})

    @property
    def eval_lengths(self) -> Lengths:
        return self.eval.lengths(self.train)

    @property
    def profile_lengths(self) -> Lengths:
        return self.eval_lengths.model_copy(update={"batch_size": self.profile.batch_size})

    def require_fit(self, blocks: Iterable[BlockSpec]) -> None:
        """Refuse a block that cannot work with this model, task or length."""
        recipes = *self.train.phases, self.supernet_recipe
        longest = max(self.eval_lengths.keys, *(each.segment + each.memory for each in recipes))
        for spec in dict.fromkeys(blocks):
            spec.require_fit(self.model)
            if self.task == "mpnet" and spec.kind.attends and not spec.kind.any_mask:
                raise InputError(f"'{spec}' needs its tokens in order, and mpnet permutes them.")
            if spec.kind.bounded and longest > self.model.max_length:
                raise InputError(
                    f"'{spec}' has weights for {self.model.max_length} positions, and the context "
                    f"has {longest}. Raise model.max_length."
                )

    @model_validator(mode="before")
    @classmethod
    def _load_plugins(cls, values: Any) -> Any:
        """Before anything else, because other settings may name their blocks."""
        if not isinstance(values, dict):
            return values
        names = values.get("plugins") or ()
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        if isinstance(names, list | tuple):
            load_modules(map(str, names))
        return values | {"plugins": names}

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", name):
            raise ValueError(f"'{name}' is not a device. Choose auto, cpu, cuda, cuda:N or mps")
        return name

    @model_validator(mode="before")
    @classmethod
    def _follow_task(cls, values: Any) -> Any:
        """Every task but `lm` takes an encoder, which is BERT's unless the settings differ."""
        if not isinstance(values, dict) or values.get("task", "lm") == "lm":
            return values
        head = _HEADS.get(str(values["task"]), "tokens")
        usual = {"encoder": True, "head": head, "positions": "learned", "activation": "gelu"}
        model = values.get("model", {})
        return values | {"model": usual | model if isinstance(model, dict) else model}

    @model_validator(mode="after")
    def _check_task(self) -> "Config":
        task, model = self.task, self.model
        if (model.encoder, model.head) != (task != "lm", _HEADS.get(task, "tokens")):
            raise ValueError("model.encoder and model.head follow the task: set task instead")
        if self.pretrained and task not in DOWNSTREAM:
            raise ValueError("pretrained weights are for the tasks classify and span")
        self.require_fit(self.search.candidates)
        if task == "lm":
            return self
        if self.train.memory or self.supernet_recipe.memory or self.eval_lengths.memory:
            raise ValueError("an encoder has no memory: set train.memory and eval.memory to 0")
        if self.search.cost == "cache":
            raise ValueError("an encoder has no cache: choose another search.cost")
        if self.search.cache_budget is not None:
            raise ValueError("an encoder has no cache: leave search.cache_budget out")
        if task in DOWNSTREAM and (self.train.compile is True or self.train.second_phase.share):
            raise ValueError(
                f"the rows of {task} differ in length: it takes no train.compile or second phase"
            )
        recipes = *self.train.phases, self.supernet_recipe
        lengths = [self.eval_lengths.segment, *(recipe.segment for recipe in recipes)]
        if min(lengths) < _SHORTEST_ROW:
            raise ValueError(f"an encoder's segments need {_SHORTEST_ROW} tokens at least")
        if model.positions == "learned" and max(lengths) > model.max_length:
            raise ValueError(
                f"rows of {max(lengths)} tokens are longer than model.max_length "
                f"({model.max_length}), the positions that are learned"
            )
        return self

    @model_validator(mode="after")
    def _check_lengths(self) -> "Config":
        for recipe in *self.train.phases, self.supernet_recipe:
            if recipe.accumulation > recipe.batch_size:
                raise ValueError(
                    f"train.accumulation ({recipe.accumulation}) cuts a batch into pieces, so it "
                    f"cannot exceed the batch size ({recipe.batch_size})"
                )
        if self.eval.same_length and not self.eval_lengths.memory:
            raise ValueError("eval.same_length needs eval.memory above 0")
        if self.eval.clamp_len and self.model.positions != "relative":
            raise ValueError("eval.clamp_len needs model.positions=relative")
        return self
