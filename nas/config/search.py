"""The settings under `search`, and how a budget is written."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from pydantic import Field, PositiveFloat, field_validator, model_validator

from ...evaluate.config import TrainConfig
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import MAX_BLOCKS, BlockSpec, parse_blocks, spell_blocks
from ...search_spaces.config import Settings
from ...search_spaces.patterns import alternating, translator

WARM_UP, WEIGHTS, ARCHITECTURE = "warm-up", "weights", "architecture"  # the phases
_MOST_CANDIDATES = 32
_MOST_WIDTHS = _MOST_BUDGETS = 16
WIDEST = 2**16

Metric = Literal["latency", "decode", "flops", "parameters", "cache"]
TIMED = "latency", "decode"  # the metrics that are measured, and not counted
Limit = float | str | None  # a budget as it is stored: a fraction, an amount with its unit, or none
# For each metric, the suffixes of an absolute budget. A table counts in the one that is 1.
_TIMES = {"us": 1e-3, "µs": 1e-3, "ms": 1, "s": 1e3}
_UNITS: dict[Metric, dict[str, float]] = {
    "latency": _TIMES,
    "decode": {f"{unit}/token": size for unit, size in _TIMES.items()},
    "flops": {"flops": 1, "kflops": 1e3, "mflops": 1e6, "gflops": 1e9},
    "parameters": {"params": 1, "kparams": 1e3, "mparams": 1e6, "bparams": 1e9},
    "cache": {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30},
}


@dataclass(frozen=True)
class Budget:
    amount: Fraction
    metric: Metric | None = None  # None: `amount` is a fraction of the baseline's cost
    of_blocks: bool = False  # whether that fraction leaves out the embedding and the head

    @classmethod
    def parse(cls, text: str | float) -> "Budget":
        """`0.65`, `65%` or `0.65x` of the baseline; `0.5blocks`; or an amount, such as `12ms`."""
        number = r"(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[+-]?\d{1,2})?"
        if match := re.fullmatch(rf"({number})\s*(\S*)", str(text).strip().lower()):
            amount, unit = Fraction(match[1]), match[2]
            if unit in ("", "x", "×", "%"):
                return cls(amount / 100 if unit == "%" else amount)
            if unit == "blocks":
                return cls(amount, of_blocks=True)
            for metric, units in _UNITS.items():
                if unit in units:
                    return cls(amount * Fraction(str(units[unit])), metric)
        raise InputError(
            f"'{text}' is not a budget. Give a fraction of the baseline's cost, such as 0.65, "
            "or of its blocks' cost, such as 0.5blocks, "
            "or an amount such as 12ms, 2ms/token, 3Mflops, 150Mparams or 64MB."
        )


class PhaseConfig(Settings):
    """When and how fast the logits learn. These defaults are the PAR paper's and FBNet's."""

    frozen: float = Field(default=0.25, ge=0, lt=1)  # the share of steps before the logits move
    cycles: int = Field(default=3, ge=1)  # pairs of weight and architecture phases after that
    share: float = Field(default=0.2, gt=0, le=1)  # the architecture phase's share of a cycle
    lr: float = Field(default=0.01, gt=0)
    weight_decay: float = Field(default=5e-4, ge=0)
    temperature: tuple[PositiveFloat, PositiveFloat] = (5.0, 0.087)  # first and last
    # The share of the weight steps that train a rule-made string. Random paths hardly ever give
    # one, and they undervalue feed-forwards, which gain most from an input that stays the same.
    rule_share: float = Field(default=0, ge=0, le=1)


class ParConfig(PhaseConfig):
    """For the method `par`: a Gumbel-softmax mixture in every slot."""

    # Stop when the argmax has stood for this share of an architecture phase; null: never.
    stable: float | None = Field(default=0.75, gt=0, le=1)
    # Multiply the architecture loss by alpha * ln(expected microseconds) ** beta, as FBNet does.
    latency_loss: bool = False
    alpha: float = Field(default=0.2, gt=0)
    beta: float = Field(default=0.6, gt=0)
    # Mix each slot's candidates by their marginals over the strings that fill the budget.
    within_budget: bool = False


class RaceConfig(PhaseConfig):
    """For the method `race`: a single-path supernet, then successive halving."""

    frozen: float = Field(default=0.7, ge=0, lt=1)
    cycles: int = Field(default=5, ge=1)
    share: float = Field(default=0.4, gt=0, le=1)
    lr: float = Field(default=0.05, gt=0)
    temperature: tuple[PositiveFloat, PositiveFloat] = (2.0, 1.0)
    uniform: float = Field(default=0.5, ge=0, le=1)  # the share of weight steps that ignore logits
    paths: int = Field(default=4, ge=2, le=10_000)  # compared in each step on the logits
    shortlist: int = Field(default=40, ge=1, le=10_000)  # paths that the supernet scores again
    entrants: int = Field(default=8, ge=1)  # the best of those, which race with the rule-made ones
    # The steps of the first rung, as a share of search.steps; 0: no successive halving.
    first_round: float = Field(default=0.14, ge=0, le=1)
    # The least lead that counts, as a share of the loss. Each entrant has one seed, and two
    # trainings of one small model differ by about so much.
    least_lead: float = Field(default=0.01, ge=0, lt=1)
    rule_made: bool = True  # false: of the rule-made strings, only plain models and hybrids enter
    # What is equally likely before any learning: each string, or each kind of block to come next.
    prior: Literal["strings", "blocks"] = "strings"


class SearchConfig(Settings):
    method: Literal["race", "par"] = "race"
    slots: int = Field(default=12, ge=1, le=MAX_BLOCKS)
    blocks: str = "sfir"  # the candidates for every slot
    encoder_slots: int | None = Field(default=None, ge=2)  # of a translator; see `source_slots`
    widths: tuple[int | str, ...] = ()  # of the model: each a d_model, or a multiple such as 1.5x
    # The steps of a race for the width, as a share of `steps`; 0: each width gets a supernet.
    width_round: float = Field(default=0, ge=0, le=1)
    # No feed-forward in the first slot. A supernet overrates it: only there is its input the same
    # on every path.
    mixer_first: bool = False
    nested: bool = False  # narrower candidates use a part of the widest one's weights
    within: str | None = None  # each slot keeps its block of this architecture, or stays empty
    budget: float | str | None = None
    default_budget: float | str = 1.0  # of a search that must fill one, and is given none
    budgets: tuple[float | str, ...] = ()  # further ones, for a front from the same supernet
    cost: Metric = "latency"
    cache_budget: float | str | None = None  # on the KV cache, beside the budget on `cost`
    steps: int | None = Field(default=None, ge=2)  # of both phases together, at each width
    steps_factor: float = Field(default=1.0, gt=0, le=100)  # default `steps`, in train.steps
    steps_budget: float = Field(default=1.0, ge=0.1, le=1)  # above it, those fall in proportion
    # The winner trains on until it has had this share of train.steps, and is saved; 0: it is not.
    finish: float = Field(default=0, ge=0, le=100)
    held_out: float = Field(default=0.2, gt=0, lt=1)  # the last share of the training text
    judging_batches: int = Field(default=16, ge=1)  # held-out batches that score a path
    norm: Literal["pre", "post"] | None = None  # the supernet's; default: model.norm
    recipe: dict[str, Any] = Field(default={})  # settings of `train` that differ for the supernet
    par: ParConfig = ParConfig()
    race: RaceConfig = RaceConfig()

    @property
    def candidates(self) -> tuple[BlockSpec, ...]:
        return tuple(parse_blocks(self.blocks))

    @property
    def source_slots(self) -> int:
        """How many slots are a translator's encoder: by default, room for twice the layers."""
        return (self.encoder_slots or self.slots * 4 // 7) if "|" in self.blocks else 0

    @property
    def baseline(self) -> Architecture:
        """The model that fills the slots: `within`, or else the interleaved one.

        A translator's fills the decoder's slots, and has as many layers in its encoder.
        """
        if source := self.source_slots:
            layers = (self.slots - source) // 3
            return translator(min(layers, source // 2), layers)
        return Architecture(self.within) if self.within else alternating(self.slots)

    @property
    def all_budgets(self) -> list[Limit]:
        """`budget`, for which the search recommends, and then the other `budgets`."""
        return list(dict.fromkeys([self.budget, *self.budgets]))

    def with_budget(self, budget: Limit) -> "SearchConfig":
        return self.model_copy(update={"budget": budget})

    @property
    def menu(self) -> list[list[bool]] | None:
        """(slots, candidates): whether a slot may hold a block. None if all may hold any."""
        if source := self.source_slots:
            return [
                [c.kind.skips or c.encodes == (slot < source) for c in self.candidates]
                for slot in range(self.slots)
            ]
        if self.mixer_first:
            first = [c.kind.attends for c in self.candidates]
            return [first, *[[True] * len(first)] * (self.slots - 1)]
        if not self.within:
            return None
        return [
            [c.kind.skips or c.takes_over(spec) for c in self.candidates] for spec in self.baseline
        ]

    @model_validator(mode="before")
    @classmethod
    def _follow_budget(cls, values: Any) -> Any:
        """A budget such as 2ms/token sets `cost` to decode."""
        if not isinstance(values, dict) or values.get("cost", "latency") != "latency":
            return values
        per_token = "/token" in f"{values.get('budget')} {values.get('budgets')}".lower()
        return values | {"cost": "decode"} if per_token else values

    @field_validator("blocks", mode="before")
    @classmethod
    def _read_blocks(cls, blocks: Any) -> str:
        """Also takes a list, and commas between the blocks."""
        text = "".join(map(str, blocks)) if isinstance(blocks, list | tuple) else str(blocks)
        specs = parse_blocks(re.sub(r",(?![^\[]*\])", " ", text))
        if not 2 <= len(set(specs)) == len(specs) <= _MOST_CANDIDATES:
            raise ValueError(f"give 2 to {_MOST_CANDIDATES} blocks, each once, as in 'sfi'")
        return spell_blocks(sorted(specs, key=lambda spec: not spec.encodes))

    @field_validator("widths", mode="before")
    @classmethod
    def _read_widths(cls, given: Any) -> list[int | str]:
        widths: list[int | str] = []
        for text in _as_list(given, _MOST_WIDTHS):
            if re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,6})?x", text) and float(text[:-1]):
                widths.append(text)
            elif re.fullmatch("[0-9]{1,6}", text) and 2 <= int(text) <= WIDEST:
                widths.append(int(text))
            else:
                raise ValueError(
                    f"'{text}' is neither a width from 2 to {WIDEST:,} nor a multiple such as 1.5x"
                )
        return widths

    @field_validator("budget", "default_budget", "cache_budget")
    @classmethod
    def _check_budget(cls, budget: Limit) -> Limit:
        return None if budget is None else _as_stored(budget)

    @field_validator("budgets", mode="before")
    @classmethod
    def _read_budgets(cls, given: Any) -> list[float | str]:
        return list(dict.fromkeys(map(_as_stored, _as_list(given, _MOST_BUDGETS))))

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        return TrainConfig(**recipe).model_dump(exclude_unset=True)

    @model_validator(mode="after")
    def _check_method(self) -> "SearchConfig":
        if self.par.latency_loss and (self.method != "par" or self.cost not in TIMED):
            raise ValueError(
                "par.latency_loss needs search.method=par and search.cost=latency or decode"
            )
        if self.budgets and self.method != "race":
            raise ValueError("budgets needs search.method=race")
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
    def _check_stacks(self) -> "SearchConfig":
        if "|" not in self.blocks:
            if self.encoder_slots:
                raise ValueError("encoder_slots is for a translator, whose blocks have a '|'")
            return self
        if not 2 <= self.source_slots <= self.slots - 3:
            raise ValueError("a translator needs 2 slots for its encoder and 3 more at least")
        if not Architecture(self.blocks).crosses or BlockSpec("i") not in self.candidates:
            raise ValueError("a translator's blocks must include x and i, as in 'sf|sxfi'")
        if self.within or self.nested:
            raise ValueError("a translator's search takes neither within nor nested")
        return self

    @model_validator(mode="after")
    def _check_first(self) -> "SearchConfig":
        if self.mixer_first and (self.nested or self.within or self.source_slots):
            raise ValueError("mixer_first goes with neither nested, within nor a translator")
        if self.mixer_first and not any(c.kind.attends for c in self.candidates):
            raise ValueError("mixer_first needs a block that mixes tokens, such as s")
        return self

    @model_validator(mode="after")
    def _check_within(self) -> "SearchConfig":
        if self.within and len(self.baseline) != self.slots:
            raise ValueError(f"within has {len(self.baseline)} blocks, so slots must be that too")
        if self.within and not {*self.baseline, BlockSpec("i")} <= {*self.candidates}:
            raise ValueError(f"blocks must include i and those of {self.baseline}")
        if self.within and (self.widths or self.nested):
            raise ValueError("within keeps each block's size: set widths=[] and nested=false")
        return self


def _as_list(given: Any, most: int) -> list[str]:
    """A setting that is a list, which may also be one text with commas."""
    listed = given if isinstance(given, list | tuple) else str(given or "").split(",")
    if len(listed) > most:
        raise ValueError(f"give {most} at most")
    return [text for item in listed if (text := str(item).strip())]


def _as_stored(budget: float | str) -> float | str:
    parsed = Budget.parse(budget)
    return budget if parsed.metric or parsed.of_blocks else float(parsed.amount)
