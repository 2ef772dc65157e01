"""Tokenizers: text to ids and back."""

import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ....search_spaces.errors import InputError
from ...runtime.files import write_json
from .. import cache
from .chat import ChatTokens

FILE = "vocabulary.json"
VERSION = 3  # Version 2 added end_of_document, and version 3 chat.
END_OF_LINE = "<eos>"
UNKNOWN_WORD = "<unk>"
UNKNOWN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CODE_POINTS = 0x110000

Ids = Sequence[int] | np.ndarray
# The least that a tokenizer must see at once: text is cut only between such units.
Unit = Literal["byte", "character", "word"]


class Tokenizer(ABC):
    """Maps text to ids from 0 to `size` - 1.

    `unknown` is the id of out-of-vocabulary text, and `end_of_document` the id that follows each
    document of a corpus. Either may be None. Only a model that chats has `chat`.
    """

    kind: str
    size: int
    unit: Unit
    unknown: int | None = None
    end_of_document: int | None = None
    chat: ChatTokens | None = None

    @abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """The ids of `text` as int64, with nothing added before or after."""

    def locate(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `text`, and (ids, 2) each token's start and end, as character offsets."""
        if self.unit == "word":
            words = list(re.finditer(r"\S+", text))
            spans = np.array([word.span() for word in words], np.int64).reshape(-1, 2)
            return self.encode(" ".join(word[0] for word in words)), spans
        starts = np.arange(len(text))
        if self.unit == "byte":
            starts = starts.repeat([len(self.encode(character)) for character in text])
        return self.encode(text), np.stack([starts, starts + 1], 1)

    def special(self, name: str) -> int | None:
        """The id of a token such as [MASK], if the tokenizer has it."""
        return None

    def decode(self, ids: Ids) -> str:
        """The text that `ids` stand for."""
        numbers = [int(number) for number in ids]
        if wrong := [number for number in numbers if not 0 <= number < self.size]:
            raise InputError(f"{wrong[0]} is not a token id: they run from 0 to {self.size - 1}.")
        return self._decode(numbers)

    @property
    def end_tokens(self) -> list[int]:
        """Those at which generation stops."""
        ends = self.chat.end if self.chat else None, self.end_of_document
        return [end for end in dict.fromkeys(ends) if end is not None]

    def save(self, folder: Path | str) -> None:
        """Write the file that `load_tokenizer(folder)` reads."""
        write_json(Path(folder) / FILE, self.stored(), VERSION)

    def encode_corpus(self, chunks: Iterable[str], *, ends: bool) -> Iterator[np.ndarray]:
        """The ids of chunks of whole units. `ends` says that they run to the end of a file."""
        return map(self.encode, chunks)

    def encode_pieces(self, texts: Sequence[str], ended: Sequence[bool]) -> list[np.ndarray]:
        """The ids of each part of a chunk. `ended` says which run to the end of a document."""
        pairs = zip(texts, ended, strict=True)
        pieces = (self.encode_corpus([text], ends=ends) if text else [] for text, ends in pairs)
        return [np.concatenate([np.empty(0, np.int64), *arrays]) for arrays in pieces]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that two tokenizers share only if they give the same ids."""
        return cache.digest(list(self.stored().values()))

    def stored(self) -> dict[str, Any]:
        """The tokenizer as the JSON that `restore_tokenizer` reads."""
        content: dict[str, Any] = {"kind": self.kind, "state": self.state()}
        if self.end_of_document is not None:  # A null would change the fingerprints in stored runs.
            content["end_of_document"] = self.end_of_document
        return content | ({"chat": self.chat.ids} if self.chat else {})

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON can hold them."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


class ByteTokenizer(Tokenizer):
    """A file's bytes as they are; a string's in UTF-8."""

    kind = "byte"
    size = 256
    unit = "byte"

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode("utf-8", "surrogateescape"), np.uint8).astype(np.int64)

    def encode_corpus(self, chunks: Iterable[str], *, ends: bool) -> Iterator[np.ndarray]:
        # The reader hands over one character for each byte.
        return (np.frombuffer(chunk.encode("latin-1"), np.uint8) for chunk in chunks)

    def state(self) -> dict[str, Any]:
        return {}

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode("utf-8", "replace")


class CharTokenizer(Tokenizer):
    """One id for each of `characters`, among which U+FFFD stands for all others."""

    kind = "char"
    unit = "character"

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.size = len(characters)
        self.unknown = characters.index(UNKNOWN_CHARACTER)
        points = _code_points(characters)
        # Clipping sends every higher code point to the table's last entry, which is unknown.
        self._table = np.full(int(points.max()) + 2, self.unknown, np.int64)
        self._table[points] = np.arange(self.size)

    @classmethod
    def learn(cls, chunks: Iterable[str], limit: int | None) -> "CharTokenizer":
        totals = np.zeros(_CODE_POINTS, np.int64)
        for chunk in chunks:
            in_chunk = np.bincount(_code_points(chunk))
            totals[: len(in_chunk)] += in_chunk
        counts = Counter({chr(point): int(totals[point]) for point in np.flatnonzero(totals)})
        return cls("".join(_rank(counts, UNKNOWN_CHARACTER, limit)))

    def encode(self, text: str) -> np.ndarray:
        return self._table.take(_code_points(text), mode="clip")

    def state(self) -> dict[str, Any]:
        return {"characters": self.characters}

    def _decode(self, ids: list[int]) -> str:
        return "".join(self.characters[number] for number in ids)


class WordTokenizer(Tokenizer):
    """Words between white space, and `<eos>` for each line end if `words` has it."""

    kind = "word"
    unit = "word"

    def __init__(self, words: Sequence[str], lowercase: bool = False) -> None:
        self.words = list(words)
        self.lowercase = lowercase
        self.size = len(self.words)
        self._ids = {word: number for number, word in enumerate(self.words)}
        self.unknown = self._ids.get(UNKNOWN_WORD, self._ids.get(UNKNOWN_WORD.upper()))
        if not self.words:
            raise InputError("The vocabulary is empty. Give at least one word.")
        if len(self._ids) < self.size:
            twice = next(word for at, word in enumerate(self.words) if self._ids[word] != at)
            raise InputError(f"The vocabulary holds '{twice}' twice. List each word once.")

    @classmethod
    def learn(cls, chunks: Iterable[str], limit: int | None, lowercase: bool) -> "WordTokenizer":
        counts: Counter[str] = Counter()
        for chunk in chunks:
            counts.update((chunk.lower() if lowercase else chunk).split())
        del counts[END_OF_LINE]  # It is id 0 however rare, as in Transformer-XL.
        return cls([END_OF_LINE, *_rank(counts, UNKNOWN_WORD, limit and limit - 1)], lowercase)

    def encode(self, text: str) -> np.ndarray:
        if self.lowercase:
            text = text.lower()
        if END_OF_LINE in self._ids:
            text = text.replace("\r\n", "\n").replace("\n", f" {END_OF_LINE} ")
        words = text.split()
        missing = -1 if self.unknown is None else self.unknown
        ids = np.fromiter(map(self._ids.get, words, repeat(missing)), np.int64, len(words))
        if self.unknown is None and (ids < 0).any():
            raise InputError(
                f"The vocabulary has neither '{words[ids.argmin()][:40]}' nor {UNKNOWN_WORD} to "
                "stand for it. Use text that is prepared like the model's training data."
            )
        return ids

    def encode_corpus(self, chunks: Iterable[str], *, ends: bool) -> Iterator[np.ndarray]:
        chunk = "\n"
        for chunk in chunks:
            yield self.encode(chunk)
        if ends and not chunk.endswith("\n"):  # A last line without a newline gets `<eos>` too.
            yield self.encode("\n")

    def state(self) -> dict[str, Any]:
        return {"words": self.words, "lowercase": self.lowercase}

    def _decode(self, ids: list[int]) -> str:
        words = (self.words[number] for number in ids)
        text = " ".join("\n" if word == END_OF_LINE else word for word in words)
        return text.replace(" \n", "\n").replace("\n ", "\n")


class IdTokenizer(Tokenizer):
    """For a model without a vocabulary: the text is the ids themselves, between white space."""

    kind = "id"
    unit = "word"

    def __init__(self, size: int) -> None:
        if not 0 < size < 2**31:
            raise InputError(f"A vocabulary has from 1 to {2**31 - 1:,} ids, not {size}.")
        self.size = size

    def encode(self, text: str) -> np.ndarray:
        words = text.split()
        for word in words:
            if not (word.isdecimal() and len(word) <= 10 and int(word) < self.size):
                raise InputError(
                    f"'{word[:40]}' is not a token id. This model has no vocabulary, so its text "
                    f"must be whole numbers from 0 to {self.size - 1}, between spaces."
                )
        return np.fromiter(map(int, words), np.int64, len(words))

    def state(self) -> dict[str, Any]:
        return {"size": self.size}

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


def on_all_cores(work: Callable[[str], np.ndarray], chunks: Iterable[str]) -> Iterator[np.ndarray]:
    """`map`, for work that releases the GIL. It reads only a few chunks ahead."""
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[np.ndarray]] = deque()
        for chunk in chunks:
            started.append(pool.submit(work, chunk))
            if len(started) > 2 * threads:
                yield started.popleft().result()
        yield from (each.result() for each in started)


def _rank(counts: Counter[str], unknown: str, limit: int | None) -> list[str]:
    """The tokens by frequency, as adaptive softmax needs; ties stay in the order of `counts`."""
    counts.setdefault(unknown, 0)
    if limit is not None:
        known = [token for token, _ in counts.most_common() if token != unknown]
        for token in known[limit - 1 :]:
            counts[unknown] += counts.pop(token)
    return [token for token, _ in counts.most_common()]


def _code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode("ascii"), np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
