"""A run's folder while the run goes on: one process at a time, and resumed only as it began."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..evaluate import interrupts
from ..evaluate.files import remove_leftovers, write_json, write_lines
from ..evaluate.team import ALONE, Team
from ..search_spaces import InputError
from .config import Config
from .identity import Identity
from .loading import save_config
from .runs import FORMAT_VERSION, Result, Run

# All that a finished run may hold, and all that work in progress keeps in `checkpoint`.
# Nothing else in the folder is ever touched.
_FILES = (
    "result.json",
    "config.yaml",
    "metrics.jsonl",
    "architecture.txt",
    "probabilities.csv",
    "costs.json",
    "checkpoint/supernet.safetensors",
    "model.safetensors",
    "vocabulary.json",
    "task.json",
    "predictions.jsonl",
    "predictions.json",
    "analysis/entropy.*",
    "analysis/divergence.*",
    "results.csv",
    "heatmap.png",
    "evolution.png",
    "curves.png",
    "tradeoff.png",
    "report.html",
)
# What a pruned model adds, as far as transformers' own choice of files can be foreseen.
_MODEL_FILES = (
    "README.md",
    "config.json",
    "generation_config.json",
    "modeling_pruned.py",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "healing.png",
)
_SETUP = ("setup-*.json",)
_PROGRESS = tuple(
    f"{name}.{kind}"
    for name in ("train.[0-9]*", "search-[0-9]*", "race-[0-9]*", "training-[0-9]*", "prune-*")
    for kind in ("json", "safetensors")
)
_FULL = errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)


class NewRun:
    """A reserved folder. An earlier finished run in it stands until `publishing`."""

    def __init__(self, folder: Path, kind: str, team: Team, resumes: bool) -> None:
        self.folder, self.kind, self.team = folder, kind, team
        self.resumes = resumes  # whether a run is there to go on with
        self.identity: Identity | None = None
        self.began = False

    @property
    def replaces(self) -> bool:
        return (self.folder / "result.json").exists()

    def identify(self, config: Config, data: Result, **arguments: Any) -> Result | None:
        """Say what this run is. Returns its result if it is resumed and has finished already."""
        self.identity = Identity.of(self.kind, config, data, arguments)
        if not self.resumes:
            return None
        stored = Identity.read(self.folder)
        self.team.lead(lambda: None)  # Every rank has read it before the first may change it.
        stored.require_same(self.identity, self.folder)
        if not stored.finished:
            return None
        return Run.open(self.folder, self.kind).result | {"out": str(self.folder)}

    def begin(self, config: Config) -> None:
        """The first change to the folder. From here on the run can be resumed."""

        def prepare() -> None:
            for folder in self.folder, self.folder / "checkpoint":
                remove_leftovers(folder)
            if not self.resumes:
                Identity.path(self.folder).unlink(missing_ok=True)
                self._remove(*_SETUP, *_PROGRESS)
                assert self.identity is not None
                self.identity.write(self.folder)
            if not self.replaces:
                (self.folder / "metrics.jsonl").touch()
                save_config(config, self.folder / "config.yaml")

        self.began = True
        self.team.lead(prepare)
        if not all(self.team.gather(Identity.path(self.folder).exists())):
            raise InputError(f"Not every rank sees {self.folder}. Put it on a shared file system.")

    def publishing(self, config: Config, metrics: Iterable[Mapping[str, Any]] = ()) -> Path:
        """The folder that the results go into. For the first rank alone, as is `finish`."""
        for path in _results_in(self.folder, self.kind):
            path.unlink()
        save_config(config, self.folder / "config.yaml")
        write_lines(self.folder / "metrics.jsonl", metrics)
        return self.folder

    def finish(self, result: Result, keep: Path | None = None) -> Result:
        """`keep` is a checkpoint that stays with the finished run."""
        result = {"kind": self.kind} | result
        write_json(self.folder / "result.json", result, FORMAT_VERSION)
        if self.identity is None:
            Identity.path(self.folder).unlink(missing_ok=True)
        else:
            self.identity.model_copy(update={"finished": True}).write(self.folder)
        self._remove(*_SETUP, *_PROGRESS, keep=keep)
        return result | {"out": str(self.folder)}

    def abandon(self) -> None:
        """After a failure: a run that has saved no work leaves no trace."""
        if self.began and not self.resumes and not self._find(*_PROGRESS):
            self._remove(*_SETUP, Identity.path(self.folder).name)
            for name in () if self.replaces else ("config.yaml", "metrics.jsonl"):
                (self.folder / name).unlink(missing_ok=True)

    def _find(self, *patterns: str) -> list[Path]:
        return [path for name in patterns for path in (self.folder / "checkpoint").glob(name)]

    def _remove(self, *patterns: str, keep: Path | None = None) -> None:
        for path in self._find(*patterns):
            if path != keep:
                path.unlink(missing_ok=True)


@contextmanager
def new_run(
    kind: str, out: str | Path | None, overwrite: bool, resume: bool = False, team: Team = ALONE
) -> Iterator[NewRun]:
    """Check and lock the folder before the work. By default it is `runs/KIND-1`, then `-2`."""
    if resume and out is None:
        raise InputError("--resume needs the run's folder: give it with --out.")
    with interrupts.caught(), ExitStack() as stack:

        def reserve() -> tuple[str, bool]:
            folder = stack.enter_context(_locked(kind, out))
            return str(folder), _resumes(folder, kind, overwrite, resume)

        name, resumes = team.lead(reserve)
        run = NewRun(Path(name), kind, team, resumes)
        try:
            yield run
        except interrupts.Interrupted as stop:
            stop.folder = run.folder
            raise
        except (InputError, OSError) as error:
            if team.leads:
                run.abandon()
            if isinstance(error, OSError) and error.errno in _FULL:
                raise InputError(_disk_is_full(run.folder, error)) from None
            raise


def _results_in(folder: Path, kind: str) -> list[Path]:
    """The files that a run of `kind` would replace, result.json first."""
    with suppress(InputError):
        kind = Run.open(folder, "prune").result["kind"]
    names = _FILES + _MODEL_FILES * (kind == "prune")
    return [path for name in names for path in folder.glob(name)]


def _resumes(folder: Path, kind: str, overwrite: bool, resume: bool) -> bool:
    """Whether to go on with the run in `folder`. Refuses to replace one unasked."""
    if overwrite and not resume:
        return False
    if Identity.path(folder).exists():
        finished = Identity.read(folder).finished
        if not finished and not resume:
            raise InputError(
                f"{folder} holds an unfinished run. Add --resume to go on with it, or --overwrite "
                "to start again."
            )
        if resume and not (finished and overwrite):
            return True
    taken = [path.name for path in _results_in(folder, kind)]
    if taken and not overwrite:
        what = "a finished run" if "result.json" in taken else f"a {taken[0]}"
        raise InputError(
            f"{folder} already holds {what}. Choose another --out, or add --overwrite."
        )
    return False


@contextmanager
def _locked(kind: str, out: str | Path | None) -> Iterator[Path]:
    """The system drops the lock when the process dies, so a killed run leaves none behind."""
    folder, created = _make_folder(kind, out)
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to the folder {folder}.")
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another parsearch process is working in {folder}. Wait for it, or stop it."
        ) from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        for empty in folder / "checkpoint", *[folder] * created:
            with suppress(OSError):
                empty.rmdir()


def _make_folder(kind: str, out: str | Path | None) -> tuple[Path, bool]:
    """The folder, and whether it is new. Creating it is what claims a number."""
    numbered = (Path("runs", f"{kind}-{number}") for number in count(1))
    for folder in numbered if out is None else [Path(out)]:
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if out is None and folder.exists():
                continue
            if not folder.is_dir():
                raise InputError(f"Cannot create the folder {folder}: {error.strerror}.") from None
            return folder, False
        break
    return folder, True


def _disk_is_full(folder: Path, error: OSError) -> str:
    text = f"There is no room to write in {folder}: {error.strerror}. Free some space"
    if not Identity.path(folder).exists():
        return f"{text}, or choose another --out."
    return f"{text} or move the folder, and add --resume. The last checkpoint is whole."
