"""Cost tables, which price any architecture."""

import math
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationError, model_validator

from ...evaluate.runtime.files import read_json, write_json
from ...search_spaces import Architecture, InputError
from ...search_spaces.config import Settings
from ...supernet.convert.layers import Fillers
from ..config.search import Budget, Metric

FORMAT_VERSION = 3  # Version 2 added other widths, and version 3 decoding and other runtimes.
_UNITS = {
    "latency": "ms",
    "decode": "ms/token",
    "flops": "flops",
    "parameters": "params",
    "cache": "B",
}


class CostTable(Settings):
    """Prices in whole ticks, so that sums and comparisons are exact."""

    metric: Metric
    tick: PositiveFloat  # the unit of the prices, in milliseconds, FLOPs, parameters or bytes
    base: NonNegativeInt  # embedding and head
    blocks: dict[str, NonNegativeInt]
    # The handover: a block's extra price when a later one reads its attention scores (RealFormer).
    handover: dict[str, NonNegativeInt] = Field(default={})
    cache: dict[str, NonNegativeInt] = Field(default={})  # each block's KV cache, in bytes
    runtime: str = "torch"
    fillers: Fillers | None = None  # the runtime's zero sublayers, which are priced as blocks
    shapes: dict[str, Any] = Field(default={})  # what the prices hold for
    hardware: dict[str, Any] | None = None
    check: dict[str, Any] | None = None  # the error on strings that the table was not fitted to
    widths: dict[int, "CostTable"] = Field(default={})  # for other model widths, in the same ticks
    # Set by `at_width`: the table of the baseline's width, of whose cost budgets are fractions.
    reference: "CostTable | None" = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _check_record(self) -> "CostTable":
        """Require the keys that the report needs now, so that no search fails at its end."""
        needed = {"strings", "mean_error", "max_error", "name", "threads", "dtype"}
        if self.check and (missing := needed - {*self.check, *(self.hardware or {})}):
            raise ValueError(f"its check or hardware lacks {', '.join(sorted(missing))}")
        return self

    @property
    def of_cache(self) -> "CostTable":
        reference = self.reference and self.reference.of_cache
        return CostTable(
            metric="cache",
            tick=1,
            base=0,
            blocks=self.cache,
            fillers=self.fillers,
            reference=reference,
        )

    def at_width(self, width: int) -> "CostTable":
        if width == self.shapes.get("d_model", width):
            return self
        if width not in self.widths:
            raise InputError(f"The cost table has no prices for the width {width}.")
        return self.widths[width].model_copy(update={"reference": self})

    def whole(self, baseline: Architecture) -> int:
        """The baseline's cost in ticks, at the baseline's width."""
        return (self.reference or self).ticks(baseline)

    def ticks(self, architecture: Architecture) -> int:
        total = self.base
        pending = 0  # the handover price of the latest attention scores
        for spec in self.fillers.pad(architecture) if self.fillers else architecture:
            if str(spec) not in self.blocks:
                raise InputError(f"The cost table has no price for the block '{spec}'.")
            total += self.blocks[str(spec)]
            if spec.kind.reads_scores:
                total += pending
            if spec.kind.writes_scores:
                pending = self.handover.get(str(spec), 0)
        return total

    def fraction(self, architecture: Architecture, baseline: Architecture) -> float:
        return self.ticks(architecture) / self.whole(baseline)

    def within(self, architecture: Architecture, limit: int | None, cache: int | None) -> bool:
        """Whether it takes `limit` ticks and `cache` bytes at most. None is no limit."""
        return (limit is None or self.ticks(architecture) <= limit) and (
            cache is None or self.of_cache.ticks(architecture) <= cache
        )

    def limit(self, budget: Budget, baseline: Architecture) -> int:
        """The most ticks that `budget` allows."""
        if budget.of_blocks:
            ends = (self.reference or self).base
            return ends + math.floor(budget.amount * (self.whole(baseline) - ends))
        if budget.metric is None:
            return math.floor(budget.amount * self.whole(baseline))
        if budget.metric != self.metric and (budget.metric, self.metric) != ("latency", "decode"):
            raise InputError(
                f"The budget is an amount of {budget.metric}, but cost is {self.metric} here. "
                f"Give a fraction, or search with --set search.cost={budget.metric}."
            )
        return math.floor(budget.amount / Fraction(str(self.tick)))

    def describe(self, ticks: int) -> str:
        """`ticks` as an amount with its unit, in the form that a budget takes."""
        return f"{ticks * self.tick:.12g}{_UNITS[self.metric]}"

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"), FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path) -> "CostTable":
        content = read_json(path, FORMAT_VERSION)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "file"
            raise InputError(f"{path} is not a cost table: {key}: {first['msg']}.") from None
