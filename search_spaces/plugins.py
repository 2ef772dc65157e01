"""Finds the blocks that are not declared in `kinds`: the heavier built-in ones, and users' own."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

from .errors import InputError
from .kinds import KINDS, YIELDING, Kind, yields_letter

GROUP = "parsearch.blocks"  # the entry-point group
LETTERS = "wabpmehlkty"  # the built-in blocks outside `kinds`, in the order of `parsearch blocks`

_found_anywhere: set[str] = {*KINDS, *LETTERS} - {*YIELDING}  # letters that other processes know
_waiting: list["StoredName"] = []  # the latest config's stored modules, not yet imported
_refusals: list[str] = []  # why some of them could not be imported


class StoredName(str):
    """A module that a stored run names. A run is untrusted, so it is imported only if needed."""

    folder: Path

    @classmethod
    def of(cls, name: str, folder: Path) -> "StoredName":
        stored = cls(name)
        stored.folder = folder.resolve()
        return stored


def find_kind(letter: str) -> type[Kind] | None:
    """The block of this letter, after importing whatever may register it."""
    if letter not in KINDS and letter in LETTERS:
        import_module(".blocks", __package__)  # This loads PyTorch.
    elif _is_open(letter):
        _load_entry_points()
    while _waiting and _is_open(letter) and "a" <= letter <= "z":
        try:
            _load_stored(_waiting.pop(0), letter)
        except InputError as error:
            _refusals.append(str(error))
    return KINDS.get(letter)


def _is_open(letter: str) -> bool:
    """Whether a plug-in could still take the letter."""
    return letter not in KINDS or yields_letter(letter)


def refusals() -> list[str]:
    """Why a block of a stored run may be missing."""
    return list(_refusals)


def all_kinds() -> dict[str, type[Kind]]:
    import_module(".blocks", __package__)
    _load_entry_points()
    return {letter: KINDS[letter] for letter in (*"sfircd", *LETTERS, *"gx", *KINDS)}


def found_anywhere(letter: str) -> bool:
    """Whether another process with the same config knows this block."""
    return letter in _found_anywhere or yields_letter(letter)


def load_modules(names: Iterable[str]) -> None:
    """Import a config's modules. Those that a stored run names wait for an unknown letter."""
    _waiting.clear()
    _refusals.clear()
    for name in names:
        if isinstance(name, StoredName):
            _waiting.append(name)
        else:
            with _findable(name):
                _load(name, lambda name=name: import_module(name))  # type: ignore[misc]


@contextmanager
def _findable(name: str) -> Iterator[None]:
    """Let `import` find NAME.py in the working directory, unless that is a run's folder."""
    if not all(part.isidentifier() and not part.startswith("__") for part in name.split(".")):
        raise InputError(f"'{name}' is not a module's name. For my_blocks.py, give my_blocks.")
    local = Path(f"{name}.py").is_file() and not Path("result.json").exists()
    if not local or "." in name or find_spec(name):
        yield
        return
    sys.path.append(folder := str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(folder)


def _load_stored(name: StoredName, letter: str) -> None:
    if name in sys.modules or name.partition(".")[0] in sys.stdlib_module_names:
        return

    def load() -> None:
        # Finding a module imports its package, so the packages are checked first.
        for module in accumulate(name.split("."), "{}.{}".format):
            if (spec := find_spec(module)) is None:
                raise ModuleNotFoundError("it is neither installed nor in the working directory")
            if spec.origin and _lies_in_a_run(Path(spec.origin), name.folder):
                raise ImportError(
                    f"{spec.origin} lies in a run folder, from which no code is run. If you trust "
                    "it, move it out of there"
                )
            if spec.origin and module not in sys.modules:
                note = f"Note: Importing {spec.origin}, which {name.folder} names, for '{letter}'."
                print(note, file=sys.stderr)
        import_module(name)

    with _findable(name):
        _load(name, load)


def _lies_in_a_run(file: Path, run: Path) -> bool:
    for folder in {*file.parent.resolve().parents, file.parent.resolve(), *file.resolve().parents}:
        # A project may hold both a run and the virtual environment that is running this.
        prefix = Path(sys.prefix).resolve()
        if prefix.is_relative_to(folder) and file.resolve().is_relative_to(prefix):
            continue
        if folder == run or looks_like_a_run(folder):
            return True
    return False


def looks_like_a_run(folder: Path) -> bool:
    """Decided by file names alone, because their content cannot be trusted."""
    if (folder / "checkpoint" / "run.json").exists():
        return True
    return (folder / "result.json").exists() and (folder / "config.yaml").exists()


@cache
def _load_entry_points() -> None:
    for point in entry_points(group=GROUP):
        _load(point.value, point.load)


def _load(name: str, load: Callable[[], object]) -> None:
    before = dict(KINDS)
    try:
        load()
    except Exception as error:  # It is the user's code.
        raise InputError(f"Cannot load the blocks of {name}: {error!r}.") from None
    _found_anywhere.update(letter for letter in KINDS if KINDS[letter] is not before.get(letter))
