"""What `eval`, `generate`, `predict` and `export` need of a run's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ...evaluate.data import Corpus
from ...evaluate.tasks.examples import Dataset, ExampleReader
from ..config.loading import Overrides
from ..config.schema import Config
from ..runs.results import ModelResult
from ..runs.run import Result, Run

if TYPE_CHECKING:
    from ...evaluate.tasks.harness import Harness


class Prompt(NamedTuple):
    """A prompt, and a model that is ready to continue it."""

    next_token: Callable[[Tensor], Tensor]  # as a `Stream`'s
    tokens: list[int]
    end_tokens: list[int]
    positions: int | None  # the most tokens that the model can hold
    decode: Callable[[list[int]], str]  # the new tokens to the text to show
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class SavedModel(ABC):
    run: Run[ModelResult]

    @property
    def name(self) -> str:
        return str(self.run.folder)

    @abstractmethod
    def settings(self, command: str, overrides: Overrides) -> Config:
        """The run's config with `overrides`. Refuses those that contradict the model."""

    @abstractmethod
    def reader(self, config: Config) -> type[ExampleReader] | None:
        """For a model that answers examples. None for one that models a text."""

    @abstractmethod
    def score_text(self, config: Config, split: str | None) -> Result: ...

    @abstractmethod
    def score_examples(self, dataset: Dataset, config: Config) -> Result: ...

    @abstractmethod
    def predict(
        self, examples: Sequence[Any], config: Config, as_queries: bool = False
    ) -> tuple[list[Result], list[str]]:
        """A record for each example, and warnings. `as_queries` is for an embedder's texts."""

    @abstractmethod
    def prompt(self, text: str, config: Config, chat: bool) -> Prompt: ...

    @abstractmethod
    def continues_text(self, config: Config) -> bool: ...

    @abstractmethod
    def score_tasks(self, harness: "Harness", config: Config) -> Result: ...

    def examples(self, config: Config, split: str | None) -> Dataset:
        """By default the validation examples, or all of other data that has no such split."""
        reader_class = self.reader(config)
        assert reader_class
        reader = reader_class(config.data, config.finetune)
        has_valid = config.finetune.valid or "valid" in reader.source.files
        is_usual = self._was_made_with(reader.source.name, config) or has_valid
        return reader.split(split or ("valid" if is_usual else "all"))

    def split_to_score(
        self, corpus: Corpus, config: Config, asked: str | None, default: str = "valid"
    ) -> tuple[str, list[str]]:
        """By default all of another text without splits. Warns if the run's text has changed."""
        is_same = self._was_made_with(corpus.source, config)
        split = asked or (default if is_same or corpus.comes_in_splits else "all")
        stored = self._data["fingerprints"].get(split) if is_same else None
        if stored and stored != corpus.fingerprint(split):
            return split, [f"The {split} text is no longer the one that {self.name} was made with."]
        return split, []

    @property
    def _data(self) -> Result:
        return self.run.result.data or {"source": "", "fingerprints": {}}

    def _was_made_with(self, source: str, config: Config) -> bool:
        return self._data["source"] in (source, config.data.source)


def truncation_warnings(rows: Sequence[Any], which: str, setting: str) -> list[str]:
    count = len({row.example for row in rows if row.cut})
    text = f"{count:,} {which} examples are too long for {setting}, and lose their ends."
    return [text] if count else []
