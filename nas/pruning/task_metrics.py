"""The assessment of a classifier, tagger, answerer or embedder, by its task's own metrics."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...evaluate.data.cache import digest
from ...evaluate.measure.runtimes import Runtime
from ...evaluate.measure.runtimes.pytorch import PyTorch
from ...evaluate.tasks.examples import Dataset
from ...evaluate.tasks.pretrained import labels
from ...evaluate.tasks.pretrained.base import EncoderTask, RowWindows, stacked
from ...evaluate.tasks.pretrained.data import READERS
from ...evaluate.tasks.pretrained.embeddings import Embeddings
from ...evaluate.tasks.pretrained.report import compare_answers
from ...evaluate.tasks.pretrained.spans import Answers
from ...evaluate.tasks.pretrained.tags import Tags
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ...supernet.pretrained.embedder import Embedder
from ...supernet.pretrained.families import family_of
from ..config.loading import load_config
from ..config.schema import Config
from ..runs.run import Result
from .assessment import Assessment

_LENGTHS = 4  # that are timed
_SELECTED, _MOST_SELECTED = 0.2, 2000  # the examples on which `keep` chooses: a share, and a count


def open_task(name: str, model_config: Any, tokenizer: Any, config: Config) -> EncoderTask:
    # A copy, because truncating changes a tokenizer, and the model is saved with this one.
    given = model_config, copy.deepcopy(tokenizer), config.prune.window, config.finetune
    match family_of(model_config).task:
        case "embed":
            return Embeddings(*given, Embedder.read(name))
        case "tag":
            return Tags(*given)
        case "span":
            return Answers(*given)
    return labels.for_config(model_config)(*given)


def scoring_runtime(config: Config) -> Runtime:
    is_int8 = config.eval.precision == "int8"  # Each runtime rounds in its own way.
    return config.timer() if is_int8 else PyTorch(config.eval, config.device)


class Scorer:
    """Answers some examples with any of the task's models, in the precision that is timed."""

    def __init__(self, task: EncoderTask, examples: Sequence[Any], config: Config) -> None:
        self.task, self.examples = task, examples
        self.truths, self.rows = task.truths(examples), task.encode(examples)
        if not self.rows:
            raise InputError("None of the texts to score on has a token.")
        self.runtime = scoring_runtime(config)
        self._before: list[Any] | None = None

    def answers(self, model: Any) -> list[Any]:
        outputs = self.task.run(self.runtime.forward(model), self.rows)
        return self.task.answers(self.examples, self.rows, outputs)

    def compare(self, original: Any, model: Any) -> Result:
        """`original` must compute the same in every call."""
        self._before = self._before or self.answers(original)
        after = self._before if model is original else self.answers(model)
        found = compare_answers(self.task, self.truths, self._before, after)
        counts = {"examples": len(self.examples), "labelled": found.pop("labelled")}
        cut = len({row.example for row in self.rows if row.cut})
        return found | {"scored": counts | {"truncated": cut, "window": self.task.longest}}


class TaskMetrics(Assessment):
    def __init__(self, config: Config, task: EncoderTask, dataset: Dataset) -> None:
        self.task, self.name = task, family_of(task.config).task or ""
        train, valid = dataset.splits["train"], dataset.splits["valid"]
        task.truths(train)  # It refuses labels that the model does not have.
        self.scored = Scorer(task, valid, config)
        self.data = dataset.describe() | {"chosen_on": "train", "scored_on": "valid"}
        if config.prune.keep:
            held, train = self._hold_out(train)
            self.selecting = Scorer(task, held, config)
            self.data["fingerprints"]["train"] = digest(train)
        rows = task.encode(train)
        if not rows:
            raise InputError(f"None of the texts of {dataset.source} has a token.")
        self.choosing = RowWindows(task, rows, config.seed)
        self.sample = stacked(self.scored.rows, [0])[0]
        lengths = config.prune.lengths or usual_lengths([len(r.tokens) for r in self.scored.rows])
        self.length = round(np.mean(lengths))
        self.config = load_config(config, {"data.source": dataset.source, "prune.lengths": lengths})

    def before_healing(self, original: Any, pruned: Any, store: Checkpointer) -> Result:
        found = store.once("prune-metrics", lambda: self.scored.compare(original, pruned))
        return found | {"task": self.name, "metrics_unhealed": found["metrics_after"]}

    def healed_before(self, earlier: Result, now: Result) -> Result:
        is_same = earlier["data"]["fingerprints"]["valid"] == self.data["fingerprints"]["valid"]
        return {"metrics_unhealed": earlier["metrics_unhealed"]} if is_same else {}

    def at_the_end(self, original: Any, pruned: Any, healed: bool) -> Result:
        return self.scored.compare(original, pruned) if healed else {}

    def in_brief(self, original: Any, pruned: Any) -> Result:
        return {"metrics": self.scored.compare(original, pruned)["metrics_after"]}

    @property
    def files(self) -> dict[str, Path]:
        return self.task.embedder.files if isinstance(self.task, Embeddings) else {}

    def _hold_out(self, examples: list[Any]) -> tuple[list[Any], list[Any]]:
        """The first of the shuffled examples, with all that share their texts; and the rest."""
        keys = list(map(READERS[self.name].group, examples))
        sizes = Counter(keys)
        wanted = min(_MOST_SELECTED, math.ceil(_SELECTED * len(keys)))
        count = 1 + int(np.cumsum(list(sizes.values())).searchsorted(wanted))
        if count >= len(sizes):
            raise InputError("--keep needs more texts: some to fit to, and others to choose on.")
        held = set(list(sizes)[:count])
        pairs = list(zip(keys, examples, strict=True))
        return [e for key, e in pairs if key in held], [e for key, e in pairs if key not in held]


def as_point(found: Result) -> Result:
    """What a front or a comparison shows of `Scorer.compare`'s result."""
    return {
        "score": found["metrics_after"][found["task_metric"]],
        "metrics": found["metrics_after"],
        "kept": found["kept"],
        "interval": found["intervals"]["kept"],
        "examples": found["scored"]["examples"],
    }


def usual_lengths(lengths: Sequence[int]) -> list[int]:
    """The mean of the shortest quarter, of the next, and so on."""
    parts = np.array_split(np.sort(lengths), min(_LENGTHS, len(lengths)))
    return [round(part.mean()) for part in parts]
