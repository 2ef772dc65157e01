"""Imports plug-ins: users' modules that register blocks.

A config names them under `plugins`, or a package under an entry point. A stored run may come from
anyone, so the modules that it names are imported only when one of its letters needs them.
"""

import json
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

from .blocks.base import BLOCKS, RESERVED_LETTERS, Block, is_built_in
from .errors import InputError

GROUP = "parsearch.blocks"  # the entry-point group
_LISTING_ORDER = "sfircdwabpmehlktygx"  # in `parsearch blocks`; any other letters follow
# In a stored run these are built in unless it says otherwise. Never add to them: an older run may
# have given a new block's letter to a plug-in.
BUILT_IN_BY_DEFAULT = RESERVED_LETTERS | frozenset("wabpmehlkty")
_REPLACEMENT_MANIFEST = "checkpoint/replacement/run.json"

_imported_letters: set[str] = set()  # registered by a config's modules or by entry points
_waiting: list["StoredName"] = []  # the latest config's stored modules, not yet imported
_refusals: list[str] = []  # why some of them could not be imported


class StoredName(str):
    """The name of a module, as read from the run in `folder`."""

    folder: Path
    records: list[list[str]]  # the run's `built_in`; see `was_built_in`

    @classmethod
    def of(cls, name: str, folder: Path) -> "StoredName":
        stored = cls(name)
        stored.folder = folder.resolve()
        stored.records = _built_in_records(folder)
        return stored


def find_kind(letter: str) -> type[Block] | None:
    """The block class of this letter, after importing the plug-ins that may register it."""
    if letter in RESERVED_LETTERS or not "a" <= letter <= "z":
        return BLOCKS.get(letter)
    _load_entry_points()
    while _waiting and _needs_plugin(letter, _waiting[0]):
        try:
            _load_stored(_waiting.pop(0), letter)
        except InputError as error:
            _refusals.append(str(error))
    return BLOCKS.get(letter)


def was_built_in(letter: str, record: Container[str]) -> bool:
    """Whether a run had the built-in block. `record` is its `built_in`, such as ["c", "not w"]."""
    return f"not {letter}" not in record if letter in BUILT_IN_BY_DEFAULT else letter in record


def _needs_plugin(letter: str, name: StoredName) -> bool:
    """Whether the letter is unknown, or is built in here and was not in the run."""
    if not is_built_in(letter):
        return letter not in BLOCKS
    return not all(was_built_in(letter, record) for record in name.records)


def _built_in_records(run: Path) -> list[list[str]]:
    """The `built_in` lists in a run's result or manifest, and in a replacement's manifest."""
    finished = (run / "result.json").exists()
    records = []
    for name in "result.json" if finished else "checkpoint/run.json", _REPLACEMENT_MANIFEST:
        with suppress(OSError, ValueError, RecursionError, AttributeError, TypeError):
            stored = json.loads((run / name).read_bytes())
            records.append(list(stored.get("arguments", stored).get("built_in", [])))
    return records or [[]]


def refusals() -> list[str]:
    """The errors from importing a stored run's modules, which may explain a missing block."""
    return list(_refusals)


def all_kinds() -> dict[str, type[Block]]:
    """Every block class by its letter, those of installed plug-ins included."""
    _load_entry_points()
    return {letter: BLOCKS[letter] for letter in (*_LISTING_ORDER, *BLOCKS)}


def found_anywhere(letter: str) -> bool:
    """Whether a worker process with the same config gets this block too."""
    return is_built_in(letter) or letter in _imported_letters


def load_modules(names: Iterable[str]) -> None:
    """Import a config's modules. Those of a stored run wait until a letter needs them."""
    _waiting.clear()
    _refusals.clear()
    for name in names:
        if isinstance(name, StoredName):
            _waiting.append(name)
        else:
            with _findable(name):
                _load(name, partial(import_module, name))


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
    """Whether the file is inside the folder `run`, or inside any other run's."""
    for folder in {*file.parent.resolve().parents, file.parent.resolve(), *file.resolve().parents}:
        # A project may hold both a run and the virtual environment that is running this.
        prefix = Path(sys.prefix).resolve()
        if prefix.is_relative_to(folder) and file.resolve().is_relative_to(prefix):
            continue
        if folder == run or looks_like_a_run(folder):
            return True
    return False


def looks_like_a_run(folder: Path) -> bool:
    """Whether it is a run's folder, judged by file names: their content cannot be trusted."""
    if (folder / "checkpoint" / "run.json").exists():
        return True
    return (folder / "result.json").exists() and (folder / "config.yaml").exists()


@cache
def _load_entry_points() -> None:
    for point in entry_points(group=GROUP):
        _load(point.value, point.load)


def _load(name: str, load: Callable[[], object]) -> None:
    before = dict(BLOCKS)
    try:
        load()
    except Exception as error:  # It is the user's code.
        raise InputError(f"Cannot load the blocks of {name}: {error!r}.") from None
    _imported_letters.update(key for key, block in BLOCKS.items() if block is not before.get(key))
