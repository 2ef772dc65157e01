"""From the value of `data.source` to the files of each split."""

import os
import sysconfig
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from ...search_spaces.errors import InputError
from ..runtime.files import write_text
from ..runtime.progress import show_note
from . import cache
from .config import SPLITS, DataConfig
from .downloads import HUB_PREFIX, PUBLISHED, download_corpus
from .files import Input, list_inputs, locate
from .notes import Notes
from .sifting import sift_corpus, sift_labelled, sift_unopened
from .splits import Layout, assign_splits, recognise, require_most_used, split_of

# Not every Python ships these, and some hold files in odd encodings on purpose.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_BUILT_IN = {
    "pydoc": "Reading Python's manual (pydoc), which is built in. Name your own text with --data.",
    "stdlib": f"Reading Python's standard library (stdlib) from {sysconfig.get_path('stdlib')}.",
}


@dataclass(frozen=True)
class Source:
    """The files of each split that has its own. `name` finds them again from any folder."""

    name: str
    files: dict[str, list[Input]]
    layout: Layout | None = None
    notes: list[str] = field(default_factory=list)
    path: Path | None = None  # None for the built-in corpora
    unchecked: frozenset[str] = frozenset()  # the test's files, not yet known to hold text

    @property
    def all_files(self) -> list[Input]:
        return [file for split in SPLITS for file in self.files.get(split, [])]


def open_source(name: str | None, config: DataConfig, *, labelled: bool = False) -> Source:
    """Say where `name` is, and find the files that hold text or, with `labelled`, tables."""
    source = _find(name, config, labelled)
    if source.path is None:
        show_note(_BUILT_IN[source.name])
    elif source.name == str(source.path):
        show_note(f"Reading {source.path}.")
    else:
        show_note(f"Reading {source.name} from {source.path}.")
    return source


def find_source(name: str | None) -> Source:
    """List the files that `name` stands for, without opening any but archives."""
    return _find(name, None, labelled=False)


def _find(name: str | None, config: DataConfig | None, labelled: bool) -> Source:
    if name is None or name == "pydoc":
        return Source("pydoc", {"train": [_pydoc()]})
    if name == "stdlib":
        return Source("stdlib", {"train": _stdlib()})
    if path := locate(name):
        return _local(str(path), path, config, labelled)
    if name in PUBLISHED or name.startswith(HUB_PREFIX):
        return _local(name, download_corpus(name), config, labelled)
    names = ["pydoc", "stdlib", *PUBLISHED]
    folder = locate(str(Path(name).parent))
    siblings = [file.name for file in folder.glob("*")] if folder else []
    near = get_close_matches(Path(name).name, names + siblings, n=1)
    raise InputError(
        f"There is no file or folder '{name}'. "
        + (f"Did you mean '{near[0]}'? " if near else "")
        + f"Give a path, hf:NAME, or one of {', '.join(names)}."
    )


def _local(name: str, path: Path, config: DataConfig | None, labelled: bool) -> Source:
    notes, rule = Notes(), config.splits if config else "names"
    files = list_inputs(path, notes)
    unchecked = set[str]()
    # A file that is named directly is never left out.
    if config and (path.is_dir() or len(files) > 1):
        tests = [file for file in files if split_of(file) == "test"]
        if labelled:
            files = sift_labelled(files, config, notes)
        elif rule != "cut" and (rest := _sift_all_but(tests, files, config, notes)):
            tests = sift_unopened(tests, notes)
            unchecked = {file.name for file in tests}
            files = sorted(rest + tests, key=lambda file: file.name)
        else:
            files = sift_corpus(files if rule == "cut" else tests, config, notes)
    if not files:
        raise InputError(
            " ".join([f"{path} is empty: it holds no text files.", *notes.lines(), "Add some."])
        )
    if rule == "cut":
        return Source(name, {"train": files}, None, notes.lines(), path)
    layout, own = recognise(files, notes)
    splits = assign_splits(own, notes)
    if rule == "auto" and name == str(path):  # A download's splits are those of its publisher.
        require_most_used(files, splits, layout, labelled)
    recognised = [f"Recognised as {layout.title}."] if layout else []
    return Source(name, splits, layout, recognised + notes.lines(), path, frozenset(unchecked))


def _sift_all_but(
    tests: list[Input], files: list[Input], config: DataConfig, notes: Notes
) -> list[Input]:
    names = {file.name for file in tests}
    return sift_corpus([file for file in files if file.name not in names], config, notes)


def _pydoc() -> Input:
    from pydoc_data.topics import topics

    text = "\n".join(topics[topic] for topic in sorted(topics))
    path = cache.entry("builtin", text).with_suffix(".txt")
    if not path.exists():
        with cache.writing():
            write_text(path, text)
    return Input("pydoc", path)


def _stdlib() -> list[Input]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
    for parent, folders, files in os.walk(root):
        folders[:] = set(folders) - _NOT_STDLIB
        paths += [Path(parent, file) for file in files if file.endswith(".py")]
    if not paths:
        raise InputError("This Python has no source of its standard library. Use pydoc instead.")
    inputs = [Input(path.relative_to(root).as_posix(), path) for path in paths]
    return sorted(inputs, key=lambda file: file.name)
