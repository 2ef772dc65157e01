"""Where a command may write: never over an input, a run's own file, or a file nobody named."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...evaluate.data.files import list_inputs, locate
from ...evaluate.data.notes import Notes
from ...evaluate.runtime.ownership import DERIVED_RECORD, owned_files
from ...evaluate.runtime.stored import ANALYSIS_HEADER, UNRECORDED_EXPORTS
from ...search_spaces import InputError
from ..config.schema import Config
from .derived import EXPORT_RECORD, has_changed, unchanged

PICTURE_MARK = "Drawn by parsearch"  # in the metadata of every picture
_MARKS = (
    PICTURE_MARK.encode(),
    ANALYSIS_HEADER,
    b'{"format_version": 1, "architecture"',  # ONNX
    b"parsearch.format_version",  # GGUF, and newer ONNX
)
_MARKED_BYTES = 2**16  # at either end of a file
_DEEPEST = 3  # of a run's files within its folder


def input_files(config: Config, *others: object) -> list[Path]:
    """The local files that `config` names, and those of `others` that are files."""
    files = [Path(f"{name}.py") for name in config.plugins]
    files += [Path(other) for other in others if isinstance(other, str | Path)]
    media = config.task_kind.form is not None
    for source in config.data.source, config.finetune.valid:
        if path := locate(source or ""):
            with suppress(InputError):  # It is refused where it is read.
                files += [file.path for file in list_inputs(path, Notes(), media)]
    if tokenizer := locate(config.data.tokenizer):
        files += [tokenizer, tokenizer / "tokenizer.json", tokenizer / "vocabulary.json"]
    if pretrained := locate(config.pretrained or ""):
        files += pretrained.glob("*")
    return [file for file in files if os.path.isfile(file)]  # noqa: PTH113


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether `path` is one of `files`, even through a link or in another letter case."""
    return path.exists() and any(file.exists() and path.samefile(file) for file in files)


def require_output(
    path: Path, inputs: Iterable[Path], *, named: bool = True, renews: Iterable[Path] = ()
) -> None:
    """Refuse a `path` that must stay. `renews` are the files of a run that this command makes anew.

    A file that the user has not `named` is replaced only if it is as parsearch made it.
    """
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a file is to be written. Choose another --out.")
    if is_among(path, inputs):
        raise InputError(f"{path} is an input, so it is never replaced. Choose another --out.")
    if folder := _owner(path):
        if not is_among(path, renews):
            raise InputError(f"{path} belongs to the run in {folder}. Choose another --out.")
    elif not named and has_changed(path):
        raise InputError(
            f"{path} has changed since parsearch wrote it, so it is never replaced. Move it, or "
            "choose another --out."
        )
    elif not (named or is_marked(path)):
        raise InputError(
            f"{path} is in the way: parsearch did not write it, so it is never replaced. Move it, "
            "or choose another --out."
        )


def require_picture_format(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw into {path}: its name must end in .png, .svg or .pdf.")


def exported_files(folder: Path) -> set[str]:
    """The files of an earlier export into `folder`, but for those that the user has changed."""
    return unchanged(folder / EXPORT_RECORD)


def derived_files(run: Path) -> set[str]:
    """The unchanged files in a run's folder that were derived from it, such as exports."""
    names = {n for n in UNRECORDED_EXPORTS if is_marked(run / n) and not has_changed(run / n)}
    names |= {"model.onnx.data"} if "model.onnx" in names else set()
    names |= {f"transformers/{name}" for name in exported_files(run / "transformers")}
    return unchanged(run / DERIVED_RECORD) | {name for name in names if (run / name).is_file()}


def files_in(folder: Path) -> list[str]:
    """A model's files. An embedder's modules and named chat templates are one folder down."""
    patterns = "*", "[0-9]*_*/*", "additional_chat_templates/*"
    files = (file for pattern in patterns for file in folder.glob(pattern))
    return sorted(file.relative_to(folder).as_posix() for file in files if not file.is_dir())


def pruned_files(folder: Path, listed: list[str]) -> list[str]:
    """The model's files in a pruning's folder. `listed` are the top-level names in its result."""
    return [name for name in files_in(folder) if name.partition("/")[0] in listed]


def require_model_folder(folder: Path, names: Iterable[str], inputs: list[Path]) -> None:
    """Refuse a folder in which a model with these files would replace more than an earlier one."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(
            f"{folder} is a file, and a folder is to be written. Choose another --out."
        )
    earlier = exported_files(folder)
    for name in sorted({*names, *earlier}):
        require_output(folder / name, inputs, named=name in earlier)


def is_marked(path: Path) -> bool:
    """Whether it is one of our pictures, tables of `analyze` or exported models, or is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        ends = file.read(_MARKED_BYTES)
        file.seek(max(0, path.stat().st_size - _MARKED_BYTES))
        ends += file.read()
    return not ends or any(mark in ends for mark in _MARKS)


def _owner(path: Path) -> Path | None:
    for place in path.absolute(), path.resolve():
        for folder in place.parents[:_DEEPEST]:
            if is_among(path, (folder / name for name in owned_files(folder))):
                return folder
    return None
