"""The files of a source, wherever they lie: on disk, in an archive, or compressed."""

import bz2
import gzip
import hashlib
import lzma
import mimetypes
import os
import sys
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ...search_spaces.errors import InputError
from ..runtime.files import atomic
from ..runtime.ownership import DERIVED_RECORD, is_run_folder, owned_files
from ..runtime.progress import show_note
from . import cache
from .notes import Notes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 18  # the bytes or characters that are read at a time
READ_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(zipfile.BadZipFile, tarfile.TarError),
)
# The short endings of compressed tar archives.
SHORT_FORMS = {".tgz": ".gz", ".tbz": ".bz2", ".tbz2": ".bz2", ".txz": ".xz", ".tzst": ".zst"}

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
# Python's own table, not the system's, so that every machine reads the same files.
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]
_MEDIA = ("image/", "audio/", "video/", "application/pdf")
_OTHER_MEDIA = {".webp", ".avif", ".heic", ".docx", ".pptx", ".odt", ".ods", ".epub"}
_RUN = "Left out, as written by a run of parsearch"

Filter = Callable[[str], bool]  # whether a file of this name is wanted

# Large dumps are written with `zstd --long=31`.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@dataclass(frozen=True)
class Input:
    """One file. `name` is its path within the source, and tells its format and its split."""

    name: str
    path: Path
    archive: zipfile.ZipFile | Path | None = None  # an open zip, or an uncompressed tar
    member: Any = None  # the ZipInfo or TarInfo

    @cached_property
    def plain_name(self) -> PurePosixPath:
        """The name in lower case, as it would be after decompression."""
        name = PurePosixPath(self.name.lower())
        if name.suffix in SHORT_FORMS:
            return name.with_suffix(".tar")
        return name.with_suffix("") if name.suffix in DECOMPRESSORS else name

    @property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self.name).suffix.lower()
        return suffix if suffix in DECOMPRESSORS else SHORT_FORMS.get(suffix)

    @cached_property
    def size(self) -> int:
        """In bytes, before decompression."""
        if self.archive:
            return self.member.size if isinstance(self.archive, Path) else self.member.file_size
        with _reading(self.name):
            return self.path.stat().st_size

    @contextmanager
    def open(self, *, decompress: bool = True) -> Iterator[IO[bytes]]:
        with _reading(self.name), ExitStack() as stack:
            file = stack.enter_context(self._open_stored(stack))
            if decompress and self.compression:
                file = stack.enter_context(DECOMPRESSORS[self.compression](file))
            yield file

    def blocks(self, *, decompress: bool = True) -> Iterator[bytes]:
        with self.open(decompress=decompress) as file:
            while block := file.read(BLOCK):
                yield block

    def _open_stored(self, stack: ExitStack) -> Any:
        if isinstance(self.archive, Path):
            return stack.enter_context(tarfile.TarFile(self.archive)).extractfile(self.member)
        try:
            return self.archive.open(self.member) if self.archive else self.path.open("rb")
        except RuntimeError as error:  # A password, or a compression that Python lacks.
            raise InputError(f"Cannot read {self.name}: {error}. Unpack {self.path}.") from None

    @cached_property
    def digest(self) -> str:
        """The hash of the content. For a large file it is cached until the file changes."""
        with _reading(self.name):
            stat = self.path.stat()
        # A second edit within one tick of the file system's clock would leave the times alone.
        settled = time.time() - max(stat.st_mtime, stat.st_ctime) > 2
        if self.size < 16 * BLOCK or not settled:
            return self._hash()
        times = stat.st_mtime_ns, stat.st_ctime_ns
        key = [str(self.path), self.name, stat.st_ino, self.size, *times]
        return cache.remember("hashes", key, lambda: {"hash": self._hash()})["hash"]

    def _hash(self) -> str:
        content = hashlib.sha256()
        for block in self.blocks(decompress=False):
            content.update(block)
        return content.hexdigest()


def locate(name: str) -> Path | None:
    """The absolute path of `name`, or None. A link keeps its name, which tells its format."""
    path = os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111
    return Path(path) if name and os.path.lexists(path) else None


def list_inputs(path: Path, notes: Notes, media: bool = False) -> list[Input]:
    """The files at or under `path` in order of name, with archives opened like folders.

    Images, sound and the like are left out, unless `media` is set.
    """
    wanted = partial(_wanted, notes=notes, media=media)
    files = _walk(path, notes, wanted) if path.is_dir() else [Input(path.name, path)]
    inputs = []
    for file in files:
        with _reading(file.name):
            if not file.path.is_file():
                if file.path == path or file.path.is_symlink():
                    raise InputError(
                        f"{file.path} is a pipe, a device or a broken link. "
                        "Save the text to a file."
                    )
                notes.add("Left out, as not text", file.name)
                continue
        # The source's own name never tells a split, whether it is a folder or an archive.
        prefix = "" if file.path == path else f"{file.name}/"
        if file.path.suffix.lower() == ".zip":
            inputs += _zip_members(file, prefix, wanted)
        elif file.plain_name.suffix == ".tar":
            inputs += _tar_members(file, prefix, notes, wanted)
        else:
            inputs.append(file)
    return sorted(inputs, key=lambda file: file.name)


def _walk(root: Path, notes: Notes, wanted: Filter) -> Iterator[Input]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = {root.resolve(), cache.cache_folder().resolve()}
    owned = owned_files(root) | {DERIVED_RECORD}
    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        place = Path(parent).relative_to(root)
        for folder in sorted(folders):
            name = (place / folder).as_posix()
            target = Path(parent, folder).resolve()
            if target in seen:
                notes.add("Left out, as the cache or a link to a folder already read", name)
            if target in seen or not wanted(name):
                folders.remove(folder)
            elif is_run_folder(target):
                notes.add(_RUN, name)
                folders.remove(folder)
            seen.add(target)
        folders.sort()
        for file in sorted(files):
            if (name := (place / file).as_posix()) in owned:
                notes.add(_RUN, name)
            elif wanted(name):
                yield Input(name, root / name)


def _zip_members(file: Input, prefix: str, wanted: Filter) -> list[Input]:
    with _reading(file.name):
        archive = zipfile.ZipFile(file.path)  # Stays open: its index is slow to read again.
    return [
        Input(prefix + info.filename, file.path, archive, info)
        for info in archive.infolist()
        if not info.is_dir() and wanted(info.filename)
    ]


def _tar_members(file: Input, prefix: str, notes: Notes, wanted: Filter) -> list[Input]:
    archive = _decompressed(file) if file.compression else file.path
    with _reading(file.name), tarfile.TarFile(archive) as tar:
        # Of two members with one name, the later replaces the earlier.
        members = {PurePosixPath(info.name).as_posix().lstrip("/"): info for info in tar}
    inputs = []
    for name, info in members.items():
        if info.isdir() or not wanted(name):
            continue
        if not info.isfile():
            notes.add("Left out, as a link or a device in an archive", prefix + name)
        elif prefix and os.path.isfile(file.path.parent / name):  # noqa: PTH113
            notes.add("Left out, as unpacked beside its archive", prefix + name)
        else:
            inputs.append(Input(prefix + name, file.path, archive, info))
    return inputs


def _decompressed(file: Input) -> Path:
    """A decompressed copy in the cache. Without it, each member costs a pass over the archive."""
    path = cache.entry("archives", file.digest).with_suffix(".tar")
    if not os.path.isfile(path):  # noqa: PTH113
        show_note(f"Decompressing {file.path} into the cache.")
        with cache.writing(), atomic(path) as temporary, temporary.open("wb") as copy:
            copy.writelines(file.blocks())
    return path


def _wanted(name: str, notes: Notes, media: bool) -> bool:
    path = PurePosixPath(name.lower())
    if any(part.startswith((".", "~$")) or part in _CLUTTER for part in path.parts):
        notes.add("Left out, as hidden or made by the system", name)
        return False
    is_media = path.suffix in _OTHER_MEDIA or _MEDIA_TYPES.get(path.suffix, "").startswith(_MEDIA)
    if is_media and not media:
        notes.add("Left out, as not text", name)
        return False
    return True


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {name}: {reason}.") from None
        raise InputError(
            f"{name} is damaged, or is not what its ending says ({error}). "
            "Copy it again or rename it."
        ) from None
