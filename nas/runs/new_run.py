"""A run's folder while the run goes on: one process at a time, and resumed only as it began.

Results are written into a draft, which takes the place of an earlier run once it is whole.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...evaluate.runtime import interrupts, ownership
from ...evaluate.runtime.files import (
    PRIVATE,
    make_scratch,
    remove_leftovers,
    sync,
    write_json,
    write_lines,
)
from ...evaluate.runtime.ownership import RECORD, owned_files
from ...evaluate.runtime.private import conceal, conceal_local
from ...evaluate.runtime.progress import running, show_warning
from ...evaluate.runtime.stored import RESULT_FILES
from ...evaluate.runtime.world import SINGLE_PROCESS, World
from ...search_spaces import InputError
from ..config.loading import load_config, save_config
from ..config.schema import Config
from .dry_run import DryRun, rehearsed
from .letters import built_in_letters, strings_of
from .manifest import CHECKPOINT, FILE, REPLACEMENT, Manifest
from .outputs import derived_files, input_files, is_among
from .results import RunResult
from .run import FORMAT_VERSION, WINNER, Result, Run

_LIVE = "config.yaml", "metrics.jsonl"  # written from the start, unless another run's are there
_FULL = errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@dataclass
class NewRun:
    """A reserved folder. An earlier run in it stands until `finish`."""

    folder: Path
    kind: str
    world: World
    resumes: bool  # whether a run is there to go on with
    subfolder: str  # for its checkpoints
    inputs: list[Path]  # the files that it reads; those that its config names are added later
    dry: DryRun | None = None  # if so, the folder is a scratch one
    manifest: Manifest | None = None
    began: bool = False
    draft: Path | None = None
    _read: set[str] = field(default_factory=set)  # the earlier run's files among the inputs

    @property
    def replaces(self) -> bool:
        return self.subfolder == REPLACEMENT or (self.folder / "result.json").exists()

    def identify(self, config: Config, data: Result, **arguments: Any) -> Result | None:
        """Make the manifest, which a resumed run must match. Returns its result if finished."""
        strings = [arguments.get("architecture", ""), *arguments.get("architectures", [])]
        if self.kind == "search":
            strings = [config.search.blocks]
        if letters := built_in_letters(strings):
            arguments["built_in"] = letters
        settings, fingerprints = config.model_dump(mode="json"), data["fingerprints"]
        self.manifest = Manifest(
            kind=self.kind, config=settings, fingerprints=fingerprints, arguments=arguments
        )
        if self.dry:
            self.dry.start(config, data)
        if not self.resumes:
            return None
        stored = Manifest.read(self.folder)
        self.world.on_rank0(lambda: None)  # A barrier: all ranks read it before rank 0 changes it.
        stored.require_same(self.manifest, self.folder)
        if not stored.finished:
            return None
        result = Run.open(self.folder, self.kind).result
        result.require_printable(self.folder / "result.json")
        return result.as_dict() | {"out": str(self.folder)}

    def begin(self, config: Config) -> None:
        """The first change to the folder. From here on the run can be resumed."""

        def prepare() -> None:
            self._protect_inputs(config)
            self.began = True
            for name in ".", CHECKPOINT, REPLACEMENT:
                remove_leftovers(self.folder / name)
            if not self.resumes:
                self._remove(self._checkpoint_files())
                assert self.manifest is not None
                self.manifest.write(ownership.claim(self.folder, f"{self.subfolder}/{FILE}"))
            if not self.replaces:
                ownership.claim(self.folder, "metrics.jsonl").touch()
                save_config(config, ownership.claim(self.folder, "config.yaml"))

        self.world.on_rank0(prepare)
        if not all(self.world.gather((self.folder / self.subfolder / FILE).exists())):
            raise InputError(f"Not every rank sees {self.folder}. Put it on a shared file system.")

    def conceal_paths(self, config: Config) -> Config:
        """Take the local paths out of the manifest and `config`, since the folder may be shared."""
        self._protect_inputs(config)
        paths = {"data.source": config.data.source, "finetune.valid": config.finetune.valid}
        tokens = {key: conceal_local(path) for key, path in paths.items()}
        shared = load_config(config, tokens | {"prune.original": None})
        assert self.manifest is not None
        arguments = dict(self.manifest.arguments)
        if "heals" in arguments:
            arguments["heals"] = conceal(arguments["heals"])
        changes = {"config": shared.model_dump(mode="json"), "arguments": arguments}
        self.manifest = self.manifest.model_copy(update=changes)
        return shared

    def publishing(self, config: Config, metrics: Iterable[Mapping[str, Any]] = ()) -> Path:
        """Make the draft folder, which the results go into. Only rank 0 calls this and `finish`."""
        self._protect_inputs(config)
        self.draft = make_scratch(self.folder)
        save_config(config, self.draft / "config.yaml")
        write_lines(self.draft / "metrics.jsonl", metrics)
        return self.draft

    def finish(self, finished: RunResult, keep: Iterable[Path] = ()) -> Result:
        """Put the draft in place. The checkpoints in `keep` stay with the finished run."""
        if self.dry:
            return self.dry.plan(self.kind)
        folder, draft = self.folder, self.draft
        assert draft is not None
        result = write_result(draft, self.kind, finished)
        if self.manifest is not None:
            self.manifest.model_copy(update={"finished": True}).write(draft / CHECKPOINT / FILE)
        # By the name that each file will have, where it is now.
        sources = {p.relative_to(draft).as_posix(): p for p in draft.rglob("*") if p.is_file()}
        sources |= {f"{CHECKPOINT}/{path.name}": path for path in keep if path.exists()}
        ownership.write_record(draft / RECORD, sources)
        sources[RECORD] = draft / RECORD
        sources["result.json"] = sources.pop("result.json")  # It comes last.
        for path in sources.values():
            sync(path)
        old = self._replaceable(sources)
        if "result.json" in old:  # What was made from the earlier run goes with it.
            derived = derived_files(folder)
            if f"{WINNER}/result.json" in old:
                derived |= {f"{WINNER}/{name}" for name in derived_files(folder / WINNER)}
            old |= {name for name in derived if not is_among(folder / name, self.inputs)}
        moves = {
            path.relative_to(folder).as_posix(): name
            for name, path in sources.items()
            if path != folder / name
        }
        with interrupts.deferred():
            ownership.replace_files(folder, moves, old - sources.keys())
        return result | {"out": str(folder)}

    def abandon(self) -> None:
        """After a failure: a run that has saved no work leaves no trace."""
        work = self._checkpoint_files()
        manifest = f"{self.subfolder}/{FILE}"
        setup = {name for name in work if name.startswith(f"{self.subfolder}/setup-")}
        if not self.began or self.resumes or work - setup - {manifest}:
            return
        live = set() if self.replaces else owned_files(self.folder) & {*_LIVE}
        self._remove([*setup, *live, *work - setup])
        if owned_files(self.folder) == {RECORD}:
            (self.folder / RECORD).unlink()

    def _protect_inputs(self, config: Config) -> None:
        """Add the config's files to the inputs, and refuse a result that would replace one."""
        self.inputs = inputs = list({*self.inputs, *input_files(config)})
        self._read = {n for n in owned_files(self.folder) if is_among(self.folder / n, inputs)}
        if "vocabulary.json" in RESULT_FILES[self.kind]:  # It is written again as it was read.
            self._read.discard("vocabulary.json")
        if self.kind == "import":  # A BERT's config names its own folder for the new tokenizer.
            self._read.discard("tokenizer.json")
        names = _result_files(self.kind)
        if self.kind == "search" and config.search.finish:
            names += [f"{WINNER}/{name}" for name in _result_files("train")]
        self._replaceable(names)

    def _replaceable(self, names: Iterable[str]) -> set[str]:
        """The earlier run's files that may go. Refuses if another file has one of `names`."""
        if clashes := sorted(self._read.intersection(names)):
            raise InputError(
                f"{self.folder / clashes[0]} is an input, so it is never replaced. Choose another "
                "--out."
            )
        old = owned_files(self.folder) - self._read
        ownership.require_free(self.folder, names, old)
        return old

    def _checkpoint_files(self) -> set[str]:
        return {name for name in owned_files(self.folder) if name.startswith(f"{self.subfolder}/")}

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            ownership.remove(self.folder, name)


@contextmanager
def new_run(
    kind: str,
    out: str | Path | None,
    overwrite: bool,
    resume: bool = False,
    world: World = SINGLE_PROCESS,
    inputs: Iterable[str | Path | None] = (),
    dry_run: bool = False,
) -> Iterator[NewRun]:
    """Check and lock the folder before the work. By default it is `runs/KIND-1`, then `-2`.

    `inputs` are files that the run reads, besides those that its config names.
    """
    if resume and out is None:
        raise InputError("--resume needs the run's folder: give it with --out.")
    with interrupts.caught(), running(kind), ExitStack() as stack:
        dry = stack.enter_context(rehearsed(out, world, overwrite or resume)) if dry_run else None
        if dry:
            out, resume = dry.folder, False

        def reserve() -> tuple[str, bool, str]:
            folder = stack.enter_context(_locked(kind, out))
            return str(folder), *_plan(folder, kind, overwrite, resume)

        name, resumes, subfolder = world.on_rank0(reserve)
        read = [Path(path) for path in inputs if path]
        run = NewRun(Path(name), kind, world, resumes, subfolder, read, dry)
        try:
            yield run
        except interrupts.Interrupted as stop:
            stop.folder = None if dry else run.folder
            raise
        except (InputError, OSError) as error:
            if world.is_rank0 and not _committed(run.folder):
                with suppress(OSError):
                    run.abandon()
            if isinstance(error, OSError) and error.errno in _FULL:
                raise InputError(_disk_full_message(run, error)) from None
            raise
        finally:
            if run.draft and not _committed(run.folder):
                shutil.rmtree(run.draft, ignore_errors=True)


def write_result(folder: Path, kind: str, finished: RunResult) -> Result:
    result = {"kind": kind} | finished.as_dict(exclude={"out"})
    if letters := built_in_letters(strings_of(result)):
        result["built_in"] = letters
    write_json(folder / "result.json", result, FORMAT_VERSION)
    return result


def _committed(folder: Path) -> bool:
    """Whether a whole draft is on its way into place."""
    return (folder / ownership.JOURNAL).exists()


def _result_files(kind: str) -> list[str]:
    names = ["result.json", *_LIVE, *RESULT_FILES[kind], RECORD]
    if kind == "train":  # Version 0.1.0 did not write these, so they are not in `RESULT_FILES`.
        names += ["trigrams.safetensors", "probe.png"]
    return names if kind == "import" else [*names, f"{CHECKPOINT}/{FILE}"]


def _plan(folder: Path, kind: str, overwrite: bool, resume: bool) -> tuple[bool, str]:
    """Whether to go on with the run in `folder`, and where the checkpoints go."""
    ownership.complete_replacement(folder)
    owned = owned_files(folder)
    begun = [name for name in (REPLACEMENT, CHECKPOINT) if f"{name}/{FILE}" in owned]
    if RECORD in owned and not begun and "result.json" not in owned:
        (folder / RECORD).unlink()  # The run was deleted by hand, and its names are free again.
        owned = set()
    resumes = False
    if begun and (resume or not overwrite):
        finished = Manifest.read(folder).finished
        if not finished and not resume:
            raise InputError(
                f"{folder} holds an unfinished run. Add --resume to go on with it, or --overwrite "
                "to start again."
            )
        resumes = resume and not (finished and overwrite)
    if owned and not (resumes or overwrite):
        raise InputError(
            f"{folder} already holds a finished run. Choose another --out, or add --overwrite."
        )
    subfolder = begun[0] if resumes else REPLACEMENT if owned else CHECKPOINT
    ownership.require_free(folder, _result_files(kind), owned)
    return resumes, subfolder


@contextmanager
def _locked(kind: str, out: str | Path | None) -> Iterator[Path]:
    """Make and lock the folder. The system drops the lock when the process dies."""
    folder, created = _make_folder(kind, out)
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to the folder {folder}.")
    made = [folder / name for name in (REPLACEMENT, CHECKPOINT) if not (folder / name).exists()]
    # filelock's own fallback is a marker file, which outlives a killed job and blocks --resume.
    lock = FileLock(folder / f"{PRIVATE}lock", timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another parsearch process is working in {folder}. Wait for it, or stop it."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        show_warning(f"{folder} is on a file system without locks. Start one run in it at a time.")
    try:
        yield folder
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        for empty in [*made, folder] if created else made:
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


def _disk_full_message(run: NewRun, error: OSError) -> str:
    text = f"There is no room to write in {run.folder}: {error.strerror}. Free some space"
    if not (run.folder / run.subfolder / FILE).exists():
        return f"{text}, or choose another --out."
    return f"{text} or move the folder, and add --resume. The last checkpoint is whole."
