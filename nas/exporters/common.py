"""What the exports of a model share."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...evaluate.data import Tokenizer
from ...evaluate.data.tokenization.special import without_extension
from ...evaluate.data.tokenization.tokenizer import UNKNOWN_CHARACTER
from ...evaluate.runtime.files import make_scratch
from ...search_spaces import Architecture, InputError
from ...supernet.weights import raising_os_errors
from ..models import load_pruned
from ..runs.outputs import files_in, input_files, require_output
from ..runs.run import Run

SAMPLE = (
    "The ferry left at 7:45, and didn't wait.\n\n\"Who's there?\" asked Zoë.  Nobody was.\n"
    "def total(rows):\n    return sum(row[2] for row in rows)  # 1234567\n"
)
_COMMONEST = 64  # tokens of a learned vocabulary


@contextmanager
def drafting(folder: Path, earlier: Iterable[str] = ()) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` if the block ends without an error.

    They take the place of the `earlier` files.
    """
    new_folders = list(takewhile(lambda place: not place.exists(), [folder, *folder.parents]))
    try:
        draft = make_scratch(folder)
        try:
            with raising_os_errors(folder):
                yield draft
            names = set(files_in(draft))
            # The file that names the others goes last.
            for name in sorted(names, key=lambda name: name.endswith((".onnx", "config.json"))):
                (folder / name).parent.mkdir(exist_ok=True)
                (draft / name).replace(folder / name)
            for name in set(earlier) - names:
                (folder / name).unlink(missing_ok=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    finally:
        for empty in new_folders:
            with suppress(OSError):
                empty.rmdir()


def output_file(run: Run, out: str | Path | None, title: str, ending: str) -> Path:
    path = Path(out or run.folder / f"model{ending}")
    if path.suffix.lower() != ending:
        raise InputError(f"Cannot write {title} to {path}: its name must end in {ending}.")
    require_output(path, input_files(run.config()), named=out is not None)
    return path


def require_float32(title: str, precision: str | None) -> None:
    if precision not in (None, "float32"):
        raise InputError(
            f"For {title} the weights stay as they are. Only GGUF takes --precision, and the ONNX "
            "of a pruned classifier or embedder takes int8."
        )


def load_in_float32(folder: Path) -> tuple[Any, Any]:
    """A pruned folder's transformers model, and its tokenizer."""
    model, tokenizer = load_pruned(folder)
    return model.to(torch.float32), tokenizer


def sample_text(tokenizer: Tokenizer) -> str:
    """A text for checks, which has no token that the tokenizer does not know."""
    if tokenizer.kind in ("byte", "bpe", "huggingface"):
        return SAMPLE
    numbers = range(min(_COMMONEST, tokenizer.size))
    known = [k for k in numbers if k != tokenizer.unknown and k < without_extension(tokenizer).size]
    sample = tokenizer.decode(tokenizer.encode(SAMPLE)) if tokenizer.kind == "char" else ""
    return sample.replace(UNKNOWN_CHARACTER, "") + tokenizer.decode(known)


class SampleChat(NamedTuple):
    question: str
    text: str  # as the template must write it, up to the answer
    ids: list[int]


def sample_chat(tokenizer: Tokenizer) -> SampleChat | None:
    """None for a model that does not chat."""
    if not tokenizer.chat:
        return None
    question = sample_text(tokenizer)
    ids = tokenizer.chat.prompt(tokenizer.encode(question).tolist())
    return SampleChat(
        question, tokenizer.decode(ids[:2]) + question + tokenizer.decode(ids[-2:]), ids
    )


def context_notes(architecture: Architecture, context: int, runtime: str) -> list[str]:
    if not architecture.attention_count:
        return []
    return [
        f"The model has learned to attend over {context:,} tokens, and in {runtime} it has no "
        "sliding window, so it does worse on longer texts. For those, raise train.segment."
    ]
