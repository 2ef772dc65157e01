"""Special tokens: the end of a document, those of a chat, and the four that an encoder needs."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from ....search_spaces.config import Settings
from .chat import MARKS, NAMES, ChatTokens, spelling
from .tokenizer import Tokenizer, on_all_cores

# Stands for the end of a document in a stream of text. No decoded text holds a lone surrogate.
BOUNDARY = "\udfff"
ANY_MARK = re.compile(f"([{BOUNDARY}{''.join(MARKS.values())}])")
END_OF_DOCUMENT = "<|endoftext|>"
# As GPT-2, Llama 3, DeepSeek, Gemma, Llama 2 and T5, and BERT spell it.
_USUAL_NAMES = (
    *(END_OF_DOCUMENT, "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<eos>", "</s>", "[EOS]", "<|im_end|>", "[SEP]"),
)
# As BERT and as RoBERTa spell them.
ENCODER_NAMES = {
    "start": ("[CLS]", "<s>"),
    "separator": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "padding": ("[PAD]", "<pad>"),
}


class ExtendedTokenizer(Tokenizer):
    """`inner` with an end-of-document token, the chat format's tokens, or both.

    Each is one of its ids, or a new id after its last.
    """

    def __init__(self, inner: Tokenizer, end: int | None, chat: ChatTokens | None = None) -> None:
        self.inner, self.end_of_document, self.chat = inner, end, chat
        self.kind, self.unit, self.unknown = inner.kind, inner.unit, inner.unknown
        named = [(MARKS[name], spelling(name), k) for name, k in (chat.ids if chat else {}).items()]
        named += [] if end is None else [(BOUNDARY, END_OF_DOCUMENT, end)]
        if not all(isinstance(k, int) and k >= 0 for _, _, k in named):
            raise ValueError("a special token must be an id")
        self._marks = {mark: np.array([k]) for mark, _, k in named}
        self.added = dict(sorted((k, text) for _, text, k in named if k >= inner.size))
        self.size = inner.size + len(self.added)
        if [*self.added] != [*range(inner.size, self.size)]:
            raise ValueError(f"new tokens must have the ids from {inner.size} on")

    def encode(self, text: str) -> np.ndarray:
        return self.inner.encode(text)

    def locate(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.locate(text)

    def special(self, name: str) -> int | None:
        return self.inner.special(name)

    def encode_corpus(self, chunks: Iterable[str], *, ends: bool) -> Iterator[np.ndarray]:
        last = ""

        def noting_the_last() -> Iterator[str]:
            nonlocal last
            for chunk in chunks:
                last = chunk[-1:]
                yield chunk

        def encode(chunk: str) -> np.ndarray:
            parts = ANY_MARK.split(chunk)
            marks = parts[1::2]
            *pieces, rest = self.inner.encode_pieces(
                parts[::2], [m == BOUNDARY for m in [*marks, ""]]
            )
            pairs = zip(pieces, map(self._marks.get, marks), strict=True)
            return np.concatenate([*chain.from_iterable(pairs), rest])

        yield from on_all_cores(encode, noting_the_last())
        if ends and last not in ("", "\n", *self._marks):  # What `inner` adds to an unended line.
            yield from self.inner.encode_corpus([""], ends=True)

    def state(self) -> dict[str, Any]:
        return self.inner.state()

    def _decode(self, ids: list[int]) -> str:
        return "".join(
            "".join(map(self.added.__getitem__, run)) if is_added else self.inner.decode(list(run))
            for is_added, run in groupby(ids, self.added.__contains__)
        )


def without_extension(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer.inner if isinstance(tokenizer, ExtendedTokenizer) else tokenizer


def with_chat_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Those that it has under the same spelling keep their ids."""
    spare, own = count(tokenizer.size), {name: tokenizer.special(spelling(name)) for name in NAMES}
    chat = ChatTokens(**{name: next(spare) if k is None else k for name, k in own.items()})
    return ExtendedTokenizer(without_extension(tokenizer), tokenizer.end_of_document, chat)


def find_end_token(tokenizer: Tokenizer, folder: Path | None = None) -> int | None:
    """The id of the `eos_token` in the folder's tokenizer_config.json, or else of a usual name."""
    names = list(_USUAL_NAMES)
    if folder:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stated = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
            names.insert(0, str(stated["content"] if isinstance(stated, dict) else stated))
    return _first_special(tokenizer, names)


def _first_special(tokenizer: Tokenizer, names: Iterable[str]) -> int | None:
    return next((token for token in map(tokenizer.special, names) if token is not None), None)


class SpecialTokens(Settings):
    """The ids of an encoder's [CLS], [SEP], [MASK] and [PAD]."""

    start: int
    separator: int
    mask: int
    padding: int
    ordinary: int  # the tokenizer's size; ids that were added start here

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "SpecialTokens":
        """The tokenizer's special tokens. Each that it lacks gets a new id after its last."""
        spare = count(tokenizer.size)
        ids = {}
        for role, names in ENCODER_NAMES.items():
            token = _first_special(tokenizer, names)
            ids[role] = next(spare) if token is None else token
        return cls(ordinary=tokenizer.size, **ids)

    @property
    def vocabulary(self) -> int:
        return max(self.ordinary - 1, self.start, self.separator, self.mask, self.padding) + 1
