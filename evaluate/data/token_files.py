"""Files of token ids as nanoGPT and llm.c write them, read in place as one array.

nanoGPT's are bare ids. llm.c's begin with 256 int32: a magic number, a version and the ids' count.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...search_spaces.errors import InputError
from ..runtime.progress import Bar
from . import cache
from .files import Input
from .notes import Notes
from .splits import split_of

_HEADER_BYTES = 1024
_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLM_C_MAGICS = range(20240101, 20260101)  # Its weights and its tasks' files have such dates too.
_SAMPLE_BYTES = 2**16
_MOST_IDS = 2**24
_IDS_AT_ONCE = 2**22
_COMPANIONS = re.compile(r"(readme|licen[cs]e).*|prepare\.py|meta\.pkl|tokenizer.*")
_LEAST_TEXT = 0.1  # beside token files, as a share of their size, that makes the text the corpus


class Part(NamedTuple):
    """Consecutive ids of one file."""

    path: str
    dtype: str
    offset: int  # in bytes
    length: int

    def between(self, start: int, stop: int) -> "Part":
        start, stop = (min(max(0, each), self.length) for each in (start, stop))
        offset = self.offset + start * np.dtype(self.dtype).itemsize
        return self._replace(offset=offset, length=max(0, stop - start))


class TokenFiles:
    """The ids of `parts` in a row. It takes slices and arrays of indices, as a 1-D array does."""

    ndim = 1

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = [part for part in parts if part.length]
        self.starts = np.cumsum([0, *(part.length for part in self.parts)])
        self.dtype = np.result_type("<u2", *(part.dtype for part in self.parts))

    @classmethod
    def of(cls, files: Sequence[Input]) -> "TokenFiles":
        return cls(list(map(_part_of, files)))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def between(self, start: int, stop: int) -> "TokenFiles":
        firsts = zip(self.parts, self.starts.tolist(), strict=False)
        return TokenFiles([part.between(start - first, stop - first) for part, first in firsts])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            return self.between(start, stop) if step == 1 else self[np.arange(start, stop, step)]
        places = np.where(np.asarray(index) < 0, index + len(self), index)
        owners = self.starts.searchsorted(places, "right") - 1
        ids = np.empty(places.shape, self.dtype)
        for k in np.flatnonzero(np.bincount(owners.ravel())):
            inside = owners == k
            ids[inside] = _mapped(self.parts[k])[places[inside] - self.starts[k]]
        return ids[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        arrays = [np.empty(0, self.dtype), *map(_mapped, self.parts)]
        return np.concatenate(arrays, dtype=dtype or self.dtype)


def _mapped(part: Part) -> np.ndarray:
    first = part.offset // np.dtype(part.dtype).itemsize
    stat = Path(part.path).stat()
    return _map(part.path, part.dtype, stat.st_size, stat.st_mtime_ns)[first : first + part.length]


@lru_cache(maxsize=128)  # A map keeps its file open, and a corpus may have thousands.
def _map(path: str, dtype: str, *version: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r"))


def token_files_among(files: Sequence[Input], notes: Notes) -> list[Input]:
    """The files of ids, if they are the corpus. Beside the text itself, they are not."""
    plain = [f for f in files if f.plain_name.suffix == ".bin" and not (f.archive or f.compression)]
    # A search must not open the test split, so its name has to do.
    opened = [file for file in plain if split_of(file) != "test" or len(files) == 1]
    chosen = [file for file in opened if _header(file)[:2] in _LLM_C]
    chosen = chosen or [file for file in opened if split_of(file) and not _is_text(file)]
    if not chosen:
        return []
    chosen += [file for file in plain if file not in opened]
    others = [file for file in files if file not in chosen]
    text = (f for f in others if f not in plain and not _COMPANIONS.fullmatch(f.plain_name.name))
    if sum(file.size for file in text) > _LEAST_TEXT * sum(file.size for file in chosen):
        return []
    for file in others:
        notes.add("Left out, as the corpus is the files of token ids", file.name)
    return sorted(chosen, key=lambda file: file.name)


def largest_id(files: Sequence[Input]) -> int:
    """It takes one pass over each file, and hashes it too. Both are cached."""

    def scan(file: Input) -> cache.Record:
        part, largest = _part_of(file), 0
        with file.open() as stream:
            stream.seek(part.offset)
            while block := stream.read(_IDS_AT_ONCE * np.dtype(part.dtype).itemsize):
                largest = max(largest, int(np.frombuffer(block, part.dtype).max()))
        if largest >= _MOST_IDS:
            raise InputError(f"{file.name} holds no token ids: one would be {largest:,}.")
        return {"largest": largest}

    def of_file(file: Input) -> int:
        return cache.remember("largest", file.digest, lambda: scan(file))["largest"]

    found = [0]
    with Bar("token files", None) as bar, ThreadPoolExecutor() as pool:
        for largest in pool.map(of_file, files):
            found.append(largest)
            bar.advance()
    return max(found)


def _start(file: Input) -> bytes:
    with file.open() as stream:
        return stream.read(_SAMPLE_BYTES)


def _header(file: Input) -> tuple[int, ...]:
    return tuple(np.frombuffer(_start(file)[:12].ljust(12, b"\0"), "<i4").tolist())


def _is_text(file: Input) -> bool:
    """Ids have control characters among their bytes."""
    return not re.search(rb"[\x00-\x08]", _start(file))


def _part_of(file: Input) -> Part:
    magic, version, count = _header(file)
    if dtype := _LLM_C.get((magic, version)):
        if file.size != _HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise InputError(
                f"{file.name} is cut short or damaged: its header promises {count:,} ids, and it "
                f"has {file.size:,} bytes. Copy it again."
            )
        return Part(str(file.path), dtype, _HEADER_BYTES, count)
    if magic in _LLM_C_MAGICS and 0 < version < 100:
        raise InputError(f"{file.name} is a file of llm.c's, but none of token ids ({magic}).")
    if file.size % 2:
        raise InputError(f"{file.name} is cut short, or holds no token ids: its size is odd.")
    width = _id_bytes(_start(file), file.size)
    return Part(str(file.path), "<i8" if width == 8 else f"<u{width}", 0, file.size // width)


def _id_bytes(start: bytes, size: int) -> int:
    """nanoGPT's ids have two bytes. Its forks' wider ones show by upper halves that are near 0."""
    halves = np.frombuffer(start, "<u2")
    if size % 4 or not len(halves):
        return 2
    low, high = halves[::2].max(), halves[1::2].max()
    if size % 8 == 0 and not (halves[2::4].any() or halves[3::4].any()):
        return 8
    return 4 if high == 0 or (high < 16 and low > 2**12) else 2
