"""The result of each kind of run, as result.json stores it and `--json` prints it.

A class has the fields that parsearch reads again, and keeps all others as they are. A field without
a default must be in every stored result. Tables, such as a race's entrants, are lists of dicts.
"""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from ...search_spaces import InputError
from ..config.search import ARCHITECTURE, WIDEST

Row = dict[str, Any]
Table = list[list[FiniteFloat]]  # (slots, candidates)


def _with_fields(schema: type[BaseModel]) -> AfterValidator:
    """For a `Row` that must have the fields of `schema`."""
    return AfterValidator(lambda row: schema.model_validate(row) and row)


class _Data(BaseModel):
    source: str
    fingerprints: dict[str, str]  # of the tokens or examples, by split


class _Candidate(BaseModel):
    block: str
    name: str


class _Width(BaseModel):
    d_model: int = Field(ge=2, le=WIDEST)
    probability: FiniteFloat


class _FrontPoint(BaseModel):
    architecture: str
    d_model: int = Field(ge=2, le=WIDEST)
    budget: float | str


class RunResult(BaseModel):
    model_config = ConfigDict(extra="allow")
    printed: ClassVar[str] = ""  # the further fields without which it cannot be printed

    verdict: list[str] = []
    notes: list[str] = []
    warnings: list[str] = []
    runtime: str = "torch"
    built_in: list[str] = []  # see letters.py
    out: str = ""  # its folder, which is not stored

    def as_dict(self, exclude: set[str] | None = None) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude=exclude)

    def require_printable(self, path: Path) -> None:
        if missing := [key for key in self.printed.split() if key not in self.model_fields_set]:
            raise _damaged(path, f"it has no '{missing[0]}'")


class ModelResult(RunResult):
    """Of any run that names one architecture."""

    architecture: str
    d_model: int | None = None
    data: Row | None = None

    @property
    def chosen_width(self) -> int | None:
        """The model's width, if that was chosen with its blocks."""
        return self.d_model

    @property
    def headline(self) -> str:
        """The architecture as the commands take it."""
        return self.architecture + (f"@{self.chosen_width}" if self.chosen_width else "")


class ImportResult(ModelResult):
    parameters: int = 0
    tokenizer: str = ""  # its kind


class TrainResult(ModelResult):
    printed = "loss bits_per_token perplexity tokens split settings seconds"

    data: Annotated[Row, _with_fields(_Data)]
    task: str = "lm"
    split: str = "valid"
    parameters: int = 0
    seconds: float = 0


class FinetuneResult(TrainResult):
    printed = "metrics baseline examples split"

    pretrained: str = ""
    head: str = "new"  # how much of the pretrained model's head it has kept
    steps: int = 0


class ChoiceResult(ModelResult):
    """Of a search of either kind."""

    candidates: list[Annotated[Row, _with_fields(_Candidate)]]
    path: list[int]
    probabilities: Table
    baseline: str = ""
    method: str = ""
    metric: str = ""
    budget: float | str | None = None
    cost: float = 1
    timing: Row = {}

    def has_shape_of(self, table: Table) -> bool:
        return [len(row) for row in table] == [len(self.candidates)] * len(self.path)

    @model_validator(mode="after")
    def _check_shapes(self) -> "ChoiceResult":
        known = set(self.path) <= set(range(len(self.candidates)))
        tables = self.probabilities, getattr(self, "logits", self.probabilities)
        if not (self.path and known and all(map(self.has_shape_of, tables))):
            raise ValueError("its path, candidates, probabilities and logits do not agree")
        return self


class SearchResult(ChoiceResult):
    printed = "verdict cost race"

    logits: Table
    task: str = "lm"
    origin: str = ""  # what proposed the result
    supernet_choice: str = ""
    argmax: str = ""
    steps: int = 0
    converged: bool = False
    undecided: list[int] = []
    race: list[Row] = []
    width_race: list[Row] = []
    rivals: list[Row] = []  # the rule-made entrants of the race, the best first
    heatmap: Table | None = None  # see reporting/evidence.py
    packed: bool | None = None  # whether a slot is empty only when the budget is spent
    finalists: int = 0  # the entrants that were trained to the end
    model: str | None = None  # the folder of the trained winner
    loss: float | None = None  # the trained winner's, on the validation text
    plain: Row | None = None  # the best plain Transformer in the race
    cache: float | None = None
    cache_budget: float | str | None = None
    baseline_d_model: int | None = None
    widths: list[Annotated[Row, _with_fields(_Width)]] | None = None  # with `search.widths`
    front: list[Annotated[Row, _with_fields(_FrontPoint)]] = []  # with `search.budgets`
    agreement: Row | None = None  # with several seeds
    kept: str | None = None  # within a pretrained encoder: the string with its empty slots
    encoder_slots: int = 0  # of a translator

    @property
    def chosen_width(self) -> int | None:
        return None if self.widths is None else self.d_model

    @model_validator(mode="after")
    def _check_race(self) -> "SearchResult":
        if not self.has_shape_of(self.heatmap or self.probabilities):
            raise ValueError("its heatmap is not for its slots and candidates")
        if self.widths is not None and self.d_model not in [w["d_model"] for w in self.widths]:
            raise ValueError("its d_model is not among its widths")
        return self


class PruneResult(ChoiceResult):
    printed = "verdict masked stock"

    model: str  # the original's name
    baseline: str
    method: str
    masked: bool  # whether it is an encoder
    stock: bool
    data: Annotated[Row, _with_fields(_Data)]
    files: list[str]  # the model's, at the top of the folder
    parameters_before: int
    parameters_after: int
    cache_bytes_before: int = 0
    cache_bytes_after: int = 0
    original_weights: str | None = None  # a hash of them
    removed: Row = {}
    narrowed: Row = {}
    finalists: list[Row] = []
    healing: Row | None = None
    scored: Row = {}
    # Of a language model.
    perplexity_before: float = 0
    perplexity_unhealed: float = 0
    perplexity_after: float = 0
    general: Row = {}
    answers: list[Row] = []
    retrieval: Row | None = None
    quantized: Row | None = None  # the original in 8 bits, beside a narrowed decoder
    # Of one with sliding windows.
    context: int | None = None
    sliding_window: int = 0
    full_attention: list[int] = []  # layers
    cache: float = 1
    # Of a classifier, tagger, answerer or embedder.
    task: str | None = None
    library: str = "transformers"
    task_metric: str = ""
    metrics_before: Row = {}
    metrics_unhealed: Row = {}
    metrics_after: Row = {}
    kept: float = 1  # the share of `task_metric`
    intervals: Row = {}
    classes: list[Row] = []
    timed: Row = {}
    keep: float | None = None
    front: list[Row] = []


class ComparisonResult(RunResult):
    printed = "results verdict noise seeds"

    results: list[Row] = []
    noise: float | None = None
    seeds: list[int] = []
    decoding: bool = False
    split: str = "validation"
    windows: int | None = None  # on which pruned language models were scored
    task_metric: str = ""  # by which pruned models with a task were scored
    scored: Row = {}


RESULTS: dict[str, type[RunResult]] = {
    "search": SearchResult,
    "prune": PruneResult,
    "train": TrainResult,
    "finetune": FinetuneResult,
    "import": ImportResult,
    "compare": ComparisonResult,
}


class _LogEntry(BaseModel):
    step: int
    phase: str
    loss: float
    probabilities: Table | None = None


class _SearchLogEntry(_LogEntry):
    temperature: float
    probabilities: Table


def parse_result(content: Row, path: Path) -> Any:
    return _parse(RESULTS[content["kind"]], content, path)


def check_log(log: list[Any], result: ChoiceResult, path: Path) -> None:
    """Refuse a log from which the pictures of a search or a pruning cannot be drawn."""
    searched = isinstance(result, SearchResult)
    entries = _parse(list[_SearchLogEntry] if searched else list[_LogEntry], log, path)
    drawn = [entry for entry in entries if entry.probabilities is not None]
    if not all(result.has_shape_of(entry.probabilities) for entry in drawn):
        raise _damaged(path, "its probabilities are not for the slots and blocks of result.json")
    moved = any(entry.phase == ARCHITECTURE for entry in drawn)
    if (searched and len(drawn) < 2) or (drawn and not moved):
        raise _damaged(path, "it is cut short")


def _parse(schema: Any, content: Any, path: Path) -> Any:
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
