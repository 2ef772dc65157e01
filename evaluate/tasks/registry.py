"""Tasks by the names that the config gives them."""

from pathlib import Path

from pydantic import ValidationError

from ...search_spaces import InputError
from ..data import Tokenizer
from ..data.tokenization.special import SpecialTokens
from ..runtime.files import read_json, write_json
from .base import PretrainingTask, Task
from .causal import CausalLM
from .classify.task import Classification
from .finetuning import FinetuningTask
from .masked import MaskedLM
from .permuted import PermutedLM
from .span.task import Spans

FORMAT_VERSION = 1  # of task.json
TASKS: dict[str, type[Task]] = {
    "lm": CausalLM,
    "mlm": MaskedLM,
    "mpnet": PermutedLM,
    "classify": Classification,
    "span": Spans,
}


def pretraining(name: str, tokenizer: Tokenizer, vocabulary: int) -> PretrainingTask:
    marks = {} if name == "lm" else {"marks": SpecialTokens.of(tokenizer)}
    task = TASKS[name].model_validate({"vocabulary": vocabulary} | marks)
    assert isinstance(task, PretrainingTask)
    return task


def save_task(task: FinetuningTask, folder: Path) -> None:
    write_json(folder / "task.json", {"task": task.model_dump(mode="json")}, FORMAT_VERSION)


def load_task(name: str, folder: Path) -> FinetuningTask:
    content = read_json(folder / "task.json", FORMAT_VERSION)
    try:
        task = TASKS[name].model_validate(content.get("task"))
    except ValidationError:
        raise InputError(f"{folder / 'task.json'} is damaged.") from None
    assert isinstance(task, FinetuningTask)
    return task
