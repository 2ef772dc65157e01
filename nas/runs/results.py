"""What a stored result.json and metrics.jsonl must hold for the commands that read them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError, model_validator

from ...search_spaces import InputError
from ..config.search import ARCHITECTURE, WIDEST

Table = list[list[FiniteFloat]]  # (slots, candidates)


class _Data(BaseModel):
    source: str
    fingerprints: dict[str, str]


class _Imported(BaseModel):
    architecture: str
    built_in: list[str] = []


class _Trained(_Imported):
    data: _Data


class _Candidate(BaseModel):
    block: str
    name: str


class _Choice(_Imported):
    candidates: list[_Candidate]
    path: list[int]
    probabilities: Table

    def fits(self, table: Table) -> bool:
        return [len(row) for row in table] == [len(self.candidates)] * len(self.path)

    @model_validator(mode="after")
    def _check_shapes(self) -> "_Choice":
        known = set(self.path) <= set(range(len(self.candidates)))
        tables = self.probabilities, getattr(self, "logits", self.probabilities)
        if not (self.path and known and all(map(self.fits, tables))):
            raise ValueError("its path, candidates, probabilities and logits do not agree")
        return self


class _Pruned(_Choice):
    files: list[str]
    model: str
    baseline: str
    method: str
    masked: bool
    stock: bool
    data: _Data
    parameters_before: int
    parameters_after: int


class _Width(BaseModel):
    d_model: int = Field(ge=2, le=WIDEST)
    probability: FiniteFloat


class _Point(BaseModel):
    architecture: str
    d_model: int = Field(ge=2, le=WIDEST)
    budget: float | str


class _Searched(_Choice):
    logits: Table
    race_probabilities: Table | None = None
    d_model: int | None = None
    widths: list[_Width] | None = None
    front: list[_Point] = []

    @model_validator(mode="after")
    def _check_race(self) -> "_Searched":
        if not self.fits(self.race_probabilities or self.probabilities):
            raise ValueError("its race_probabilities are not for its slots and candidates")
        if self.widths is not None and self.d_model not in [w.d_model for w in self.widths]:
            raise ValueError("its d_model is not among its widths")
        return self


class _Entry(BaseModel):
    step: int
    phase: str
    loss: float
    probabilities: Table | None = None


class _SearchEntry(_Entry):
    temperature: float
    probabilities: Table


_SCHEMAS: dict[str, type[BaseModel]] = {
    "search": _Searched,
    "prune": _Pruned,
    "train": _Trained,
    "finetune": _Trained,
    "import": _Imported,
}
# What is printed of a finished run.
_SHOWN = {
    "search": "verdict cost race",
    "prune": "verdict masked stock",
    "train": "loss bits_per_token perplexity tokens split settings seconds",
    "finetune": "metrics baseline examples split",
    "compare": "results verdict noise seeds",
}


def check_result(result: dict[str, Any], path: Path) -> None:
    if schema := _SCHEMAS.get(result["kind"]):
        _check(schema, result, path)


def require_whole(result: dict[str, Any], path: Path) -> None:
    if missing := [key for key in _SHOWN[result["kind"]].split() if key not in result]:
        raise _damaged(path, f"it has no '{missing[0]}'")


def check_log(log: list[Any], result: dict[str, Any], path: Path) -> None:
    """Refuse a log from which the pictures of a search or a pruning cannot be drawn."""
    searched = result["kind"] == "search"
    entries = _check(list[_SearchEntry] if searched else list[_Entry], log, path)
    choice = _Choice.model_validate(result)
    drawn = [entry for entry in entries if entry.probabilities is not None]
    if not all(choice.fits(entry.probabilities) for entry in drawn):
        raise _damaged(path, "its probabilities are not for the slots and blocks of result.json")
    moved = any(entry.phase == ARCHITECTURE for entry in drawn)
    if (searched and len(drawn) < 2) or (drawn and not moved):
        raise _damaged(path, "it is cut short")


def _check(schema: Any, content: Any, path: Path) -> Any:
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            raise _damaged(path, f"it has no '{key}'") from None
        raise _damaged(path, f"{key}: {problem}" if key else problem) from None


def _damaged(path: Path, problem: str) -> InputError:
    return InputError(f"{path} is damaged: {problem}. Restore it, or make the run again.")


def has_width(result: Mapping[str, Any]) -> bool:
    """Whether its width was chosen with its blocks, so that its string ends in @WIDTH."""
    return ("widths" if "candidates" in result else "d_model") in result
